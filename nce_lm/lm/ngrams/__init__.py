"""Counts of n-grams: building them, looking them up and pruning them. Nothing here needs torch."""
