"""Normalised log-probabilities of text, and their totals."""
