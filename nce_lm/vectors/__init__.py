"""Word vectors in use: their files, their neighbours and their measures. It needs no torch."""
