"""A model as back-off n-grams, for tools that read only ARPA files."""
