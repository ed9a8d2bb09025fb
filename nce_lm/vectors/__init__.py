"""Word vectors: their training, their files and their use. Only training needs torch."""
