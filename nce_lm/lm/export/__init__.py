"""A model written for others: as one file, or as ARPA."""
