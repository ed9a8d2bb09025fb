"""Typed settings, from presets, YAML files and options."""
