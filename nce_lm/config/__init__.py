"""Typed settings, from presets, YAML files, options and Python."""
