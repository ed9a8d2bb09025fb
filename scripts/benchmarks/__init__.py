"""The sections of scripts/benchmark."""
