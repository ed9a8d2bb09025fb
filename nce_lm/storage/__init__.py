"""Runs and exported files, and the upgrade of their older formats."""
