"""A loaded model: scores, states, next words, sampling and mixtures."""
