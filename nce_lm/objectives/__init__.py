"""Scores of targets and noise words to losses."""
