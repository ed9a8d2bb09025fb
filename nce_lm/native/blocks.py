"""What Python and the word vectors' machine code agree on: its two records, and its room."""

from ctypes import Structure, c_double, c_float, c_int64

from nce_lm.native.layout import LANES, PANEL

SAMPLE, LEARN = range(2)  # the tasks
BLOCK_WORDS = PANEL - LANES  # that share their noise. A vector's lanes may start at the last
STRIP = 6  # rows of a banded product that are taken together


class Tables(Structure):
    """The model and the corpus, which all threads share without locks."""

    _fields_ = [
        *((name, c_int64) for name in ("dim", "width", "window", "draws", "is_cbow", "end_id")),
        *((name, c_int64) for name in ("inputs", "contexts", "input_rates", "context_rates")),
        *((name, c_int64) for name in ("bag_starts", "bag_rows", "offsets", "band", "diagonal")),
        # A frequent word's *memo* is two rows: its bag's mean, and the change that the bag is owed.
        *((name, c_int64) for name in ("slots", "memos", "memo_rates", "periods", "uses_left")),
        *((name, c_int64) for name in ("corpus", "keep", "size", "kept_to", "aliases")),
        ("ratio", c_float),
    ]


class Piece(Structure):
    """One thread's text, its results, and its room to work in."""

    _fields_ = [
        *((name, c_int64) for name in ("spans", "span_count", "seed", "words", "count", "noise")),
        *((name, c_int64) for name in ("vectors", "changes", "hidden", "gradients", "columns")),
        *((name, c_int64) for name in ("targets", "target_changes", "weights", "errors")),
        *((name, c_int64) for name in ("lines", "own_lines", "pairs", "zeros")),
        ("rate", c_float),
        ("loss", c_double),
        ("measured", c_double),  # the pairs that the loss is of
    ]


def room_of(tables: Tables) -> dict[str, int]:
    """How many cells each of a piece's working arrays takes."""
    around, width = BLOCK_WORDS + 2 * tables.window + STRIP, tables.width
    return {
        **dict.fromkeys(["vectors", "changes"], around * width),
        **dict.fromkeys(["hidden", "gradients"], BLOCK_WORDS * width),
        **dict.fromkeys(["targets", "target_changes"], (around + tables.draws) * width),
        **dict.fromkeys(["weights", "errors"], (around + tables.draws) * PANEL),
        **dict.fromkeys(["own_lines", "pairs"], PANEL),
        "columns": width * PANEL,
        "lines": around,
        "zeros": width + PANEL,
    }
