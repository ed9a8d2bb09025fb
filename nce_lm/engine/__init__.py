"""A trained model at work: scores, perplexities and sampled text."""
