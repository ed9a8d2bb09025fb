"""`nce-lm vectors` and its commands."""
