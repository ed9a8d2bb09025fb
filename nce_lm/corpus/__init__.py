"""Bytes to clean text, to tokens, to a memory-mapped file of ids, to batches."""
