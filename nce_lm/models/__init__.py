"""Histories to hidden vectors, and the table of word vectors."""
