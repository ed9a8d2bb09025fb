"""Sources to lines, to tokens, to a mapped file of ids."""
