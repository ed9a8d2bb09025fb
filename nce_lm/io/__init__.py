"""Files, compression, encodings and records, to clean lines."""
