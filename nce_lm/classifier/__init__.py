"""Classifiers of text: ours, and fastText's."""
