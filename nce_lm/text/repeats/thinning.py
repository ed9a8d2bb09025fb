"""Drops a corpus's exact copies and then its near copies, each only if there are enough of them."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from nce_lm.base.progress import progress_task
from nce_lm.io.documents import CleanText
from nce_lm.text.repeats.exact_copies import LineCounts, count_lines, write_without_exact_copies
from nce_lm.text.repeats.near_copies import find_near_copies, write_without_near_copies

# Exact copies are left alone unless they are more than this fraction of the bytes.
MIN_EXACT_COPY_FRACTION = 0.02
# The same for near copies. News and dictionaries naturally have about 3% of those.
MIN_NEAR_COPY_FRACTION = 0.05
# If less than this fraction would be left without the near copies, the corpus is made of templates.
# New text will then be made of them too, so they stay.
MIN_ORIGINAL_FRACTION = 0.02
# A corpus is kept whole rather than cut to less than this.
MIN_REMAINING_BYTES = 1000


@contextmanager
def thin_repeats(
    text: CleanText, folder: Path | None = None, drops_near_copies: bool = True, threads: int = 1
) -> Iterator[tuple[CleanText, float]]:
    """Yield the text without its copies, and the fraction of its bytes that repeat an earlier line.

    That fraction counts every exact copy, even those that stay, and the near copies that are
    dropped. The thinned text is in a temporary file in `folder`, which lasts until the block ends.
    """
    original_size = text.size
    with (
        tempfile.TemporaryFile(dir=folder) as exact_output,
        tempfile.TemporaryFile(dir=folder) as near_output,
    ):
        line_counts = count_lines(text, folder, threads)
        repeated_fraction = line_counts.repeated_fraction
        text = _drop_exact_copies(text, line_counts, exact_output)
        if drops_near_copies:
            size_before = text.size
            text = _drop_near_copies(text, line_counts.num_distinct, near_output, folder, threads)
            repeated_fraction += (size_before - text.size) / original_size
        yield text, round(min(repeated_fraction, 1), 4)


def _drop_exact_copies(text: CleanText, line_counts: LineCounts, output: BinaryIO) -> CleanText:
    """Return the text without exact copies, or as it is if too little or too much would go."""
    if line_counts.repeated_fraction <= MIN_EXACT_COPY_FRACTION:
        return text
    with progress_task("Thinning repeats"):
        thinned = write_without_exact_copies(text, line_counts, output)
    if MIN_REMAINING_BYTES <= thinned.size < (1 - MIN_EXACT_COPY_FRACTION) * text.size:
        return thinned
    return text


def _drop_near_copies(
    text: CleanText, num_distinct_lines: int, output: BinaryIO, folder: Path | None, threads: int
) -> CleanText:
    """Return the text without near copies, or as it is if too little or too much would go."""
    with tempfile.TemporaryFile(dir=folder) as offsets_file:
        blocks = find_near_copies(text, num_distinct_lines, offsets_file, folder, threads)
        remaining_bytes = text.size - sum(block.copied_bytes for block in blocks)
        min_bytes = max(MIN_REMAINING_BYTES, MIN_ORIGINAL_FRACTION * text.size)
        if min_bytes <= remaining_bytes < (1 - MIN_NEAR_COPY_FRACTION) * text.size:
            return write_without_near_copies(text, blocks, offsets_file, output)
    return text
