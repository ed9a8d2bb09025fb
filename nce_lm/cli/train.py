"""TEMPORARY: tests/helpers.py imports this name from here."""

from nce_lm.cli.settings import parse_assignments

assigned = parse_assignments  # TEMPORARY
