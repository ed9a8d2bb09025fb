"""The one reader: any supported source to clean text."""
