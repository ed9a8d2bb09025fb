"""Keeps a classifier from learning a secret that one text has.

An export drops every feature that only one text has. That is not enough for a password, because its
character n-grams also come in other texts by chance, and together they would remember it. So the
strings that may be secrets are marked before training, by the rule in `core/secret_finder.h`. A
marked string teaches only the features that many such strings share. That still lets a model learn
what they have in common, such as the prefix of a product code.
"""

from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from nce_lm import core
from nce_lm.base.progress import task
from nce_lm.base.workers import threaded_map
from nce_lm.classifier.examples import Examples, new_columns
from nce_lm.classifier.features import alphabet

# A marked string may teach a feature that the marked strings share more often than random ones
# would. That takes this share of the texts that have such a string, within these limits. They were
# chosen on passwords, keys and card numbers that were planted in four labelled sets.
_SHARE_BEYOND_CHANCE = 0.2
_MIN_BEYOND_CHANCE = 15
_MAX_BEYOND_CHANCE = 300
# If the marked strings are this share of the bytes, they may be what decides the label, as codes
# do. Then half a label's worth of texts with the feature are enough, and at least this many.
_SHARE_OF_CODES = 0.25
_MIN_AMONG_CODES = 5
_MARK = 0xFF  # as in `core/terms.h`
_MARK_BYTES = 3  # with its spaces


class MarkedTexts(NamedTuple):
    """The examples' texts with their possible secrets marked. Those of --valid are empty."""

    texts: core.Texts
    min_shared: int  # A feature may learn from the marked strings if this many of them have it.


def unmarked(examples: Examples) -> MarkedTexts:
    """Return the texts as they are, for a user who wants every string to be learnt."""
    return MarkedTexts(examples.texts, 1)


def mark_secrets(examples: Examples, threads: int) -> MarkedTexts:
    """Find the possible secrets of the training examples."""
    num_with_secrets = 0
    secret_bytes = 0
    finder = core.SecretFinder(alphabet())
    with ExitStack() as stack, task("Finding secrets", 2 * examples.count) as update:
        for first, end in examples.ranges():
            finder.count(examples.texts, first, examples.groups(slice(first, end)))
            update(end)

        text, edges = new_columns(stack, np.uint8, np.int64)
        edges.extend([0])
        marked_ranges = threaded_map(
            lambda bounds: finder.mark(examples.texts, *bounds), examples.ranges(), threads
        )
        for marked, ends in marked_ranges:
            edges.extend(len(text) + ends)
            text.extend(marked)
            marks = np.flatnonzero(marked == _MARK)
            num_with_secrets += len(np.unique(ends.searchsorted(marks, "right")))
            secret_bytes += int((marks[1::2] - marks[::2]).sum()) - _MARK_BYTES * len(marks) // 2
            update(examples.count + len(edges) - 1)
        edges.extend(np.full(len(examples.edges) - len(edges), len(text)))
        texts = core.Texts(text.mapped(), edges.mapped())

    if secret_bytes >= _SHARE_OF_CODES * examples.size:
        half_a_label = examples.count // len(examples.names) // 2
        return MarkedTexts(texts, min(max(half_a_label, _MIN_AMONG_CODES), _MIN_BEYOND_CHANCE))
    beyond_chance = int(_SHARE_BEYOND_CHANCE * num_with_secrets)
    return MarkedTexts(texts, min(max(beyond_chance, _MIN_BEYOND_CHANCE), _MAX_BEYOND_CHANCE))
