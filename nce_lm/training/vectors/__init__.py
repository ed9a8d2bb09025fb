"""Trains word vectors: by a compiled kernel on CPUs, and in batches on an accelerator."""
