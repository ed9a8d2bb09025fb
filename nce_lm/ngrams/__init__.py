"""Counts of a corpus's n-grams, which the network takes as features."""
