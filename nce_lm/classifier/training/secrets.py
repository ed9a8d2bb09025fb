"""Keeps a classifier from learning a secret that one text has.

An export drops every feature that only one text has. That is not enough for a password, because its
character n-grams also come in other texts by chance, and together they would remember it. So the
strings that may be secrets are marked before training, by the rule in
`core/classifier/secret_finder.h`. A marked string teaches only the features that many such strings
share. That still lets a model learn what they have in common, such as the prefix of a product code.
"""

from typing import NamedTuple

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Array, Integers
from nce_lm.base.progress import progress_task
from nce_lm.base.workers import map_in_threads
from nce_lm.classifier.features import alphabet
from nce_lm.classifier.training.disk_arrays import disk_arrays
from nce_lm.classifier.training.examples import Examples

# A marked string may teach a feature that the marked strings share more often than random ones
# would. That takes this fraction of the texts that have such a string, within these limits. They
# were chosen on passwords, keys and card numbers that were planted in four labelled sets.
_FRACTION_BEYOND_CHANCE = 0.2
_MIN_BEYOND_CHANCE = 15
_MAX_BEYOND_CHANCE = 300
# If the marked strings are this fraction of the bytes, they may be what decides the label, as codes
# do. Then half a label's worth of texts with the feature are enough, and at least this many.
_FRACTION_IN_CODES = 0.25
_MIN_AMONG_CODES = 5

# The core marks b"hunter2" as b" \xff hunter2 \xff ". UTF-8 never has that byte.
_MARK = 0xFF
_OVERHEAD_BYTES = 3  # The distance between a string's two marks is its length plus this.


class MarkedTexts(NamedTuple):
    """The examples' texts with their possible secrets marked. Those of --valid are empty."""

    texts: core.Texts
    # A feature may learn from the marked strings if those of this many texts have it.
    min_shared: int


def mark_nothing(examples: Examples) -> MarkedTexts:
    """Return the texts as they are, for a user who wants every string to be learnt."""
    return MarkedTexts(examples.texts, min_shared=1)


def mark_secrets(examples: Examples, threads: int) -> MarkedTexts:
    """Return a copy of the training texts, in a temporary file, with possible secrets marked.

    It takes two passes. The first finds the strings that only one group has, since no other can be
    a secret. The second marks those of them that have a digit or look random.
    """
    finder = core.SecretFinder(alphabet())

    def list_strings(block: slice) -> tuple[slice, core.StringList]:
        return block, finder.list_strings(examples.texts, block.start, examples.group_hashes[block])

    def mark_block(block: slice) -> tuple[Array, Integers, tuple[int, int]]:
        marked, text_ends = finder.mark(examples.texts, block.start, block.stop)
        return marked, text_ends, _count_secrets(marked, text_ends)

    num_texts_with_secrets = 0
    secret_bytes = 0
    with (
        progress_task("Finding secrets", 2 * examples.num_training) as update,
        disk_arrays() as new_array,
    ):
        for block, strings in map_in_threads(list_strings, examples.training_blocks(), threads):
            finder.count(strings)
            update(block.stop)

        text_bytes = new_array(np.uint8)
        offsets = new_array(np.int64)
        offsets.extend([0])
        marked_blocks = map_in_threads(mark_block, examples.training_blocks(), threads)
        for marked, text_ends, (num_texts, num_bytes) in marked_blocks:
            offsets.extend(len(text_bytes) + text_ends)
            text_bytes.extend(marked)
            num_texts_with_secrets += num_texts
            secret_bytes += num_bytes
            num_marked = len(offsets) - 1
            update(examples.num_training + num_marked)
        # Each example of --valid gets an empty text, so that all the indices stay valid.
        offsets.extend(np.full(len(examples) - examples.num_training, len(text_bytes)))
        texts = core.Texts(text_bytes.mapped(), offsets.mapped())
    return MarkedTexts(texts, _choose_min_shared(examples, num_texts_with_secrets, secret_bytes))


def _count_secrets(marked: Array, text_ends: Integers) -> tuple[int, int]:
    """Return how many of a block's texts have a marked string, and those strings' size in bytes."""
    marks = np.flatnonzero(marked == _MARK)
    text_ids = text_ends.searchsorted(marks, "right")
    opening_marks = marks[::2]
    closing_marks = marks[1::2]
    lengths = closing_marks - opening_marks - _OVERHEAD_BYTES
    return len(np.unique(text_ids)), int(lengths.sum())


def _choose_min_shared(examples: Examples, num_texts_with_secrets: int, secret_bytes: int) -> int:
    """Return in how many texts the marked strings must have a feature before they may teach it."""
    are_codes = secret_bytes >= _FRACTION_IN_CODES * examples.training_bytes
    if are_codes:
        half_a_label = examples.num_training // examples.num_labels // 2
        return min(max(half_a_label, _MIN_AMONG_CODES), _MIN_BEYOND_CHANCE)
    beyond_chance = int(_FRACTION_BEYOND_CHANCE * num_texts_with_secrets)
    return min(max(beyond_chance, _MIN_BEYOND_CHANCE), _MAX_BEYOND_CHANCE)
