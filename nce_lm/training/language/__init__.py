"""Trains a language model: its plan, its step, and its closing evaluation."""
