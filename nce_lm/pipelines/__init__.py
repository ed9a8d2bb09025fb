"""Lines in, answers out: score, filter and rescore, and their formats."""
