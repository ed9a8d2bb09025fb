"""What Python and the memory's machine code agree on."""

from ctypes import Structure, c_int64

# The memory's parts: the length of the n-grams, and the tokens in which their counts fade by 1/e.
PARTS = (1, 80), (1, 600), (2, 600), (3, 600)
WINDOW = 3072  # tokens that are remembered
LONGEST = 1 << 15  # stretch of text: the counts' scale grows along it, and must stay finite
NODE_CELLS = 8  # an n-gram's key, its count, its total as a context, and its quickly fading count


class Text(Structure):
    """A stretch is three numbers: where its history starts, its first token, and its end."""

    _fields_ = [(name, c_int64) for name in ("ids", "chances", "stretches", "stretch_count")]


class Recalled(Structure):
    """The results, each a row for each part and a column for each token; and room to work in."""

    _fields_ = [
        *((name, c_int64) for name in ("columns", "probabilities", "totals", "helps")),
        *((name, c_int64) for name in ("slots", "nodes", "trail")),
    ]
