"""Tokenizers, the vocabulary, held-out text, repeats, and the cached file of ids."""
