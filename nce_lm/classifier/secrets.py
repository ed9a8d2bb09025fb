"""Keeps a classifier from learning a secret that one text has.

An export drops every feature that only one text has. That is not enough for a password, because its
character n-grams also come in other texts by chance, and together they would remember it. So the
strings that may be secrets are marked before training, by the rule in `core/secret_finder.h`. A
marked string teaches only features that are common anyway. That still lets a model learn what many
such strings share, such as the prefix of a product code.
"""

from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from nce_lm import core
from nce_lm.classifier.examples import Examples, new_columns
from nce_lm.classifier.features import alphabet
from nce_lm.progress import task
from nce_lm.workers import threaded_map

# A feature is common if at least this many texts have it. It was chosen on passwords, keys and card
# numbers that were planted in `banking77`, in `mr` and in Japanese sentences.
_COMMON_TEXTS = 15
# Many random strings share their short n-grams by chance. So a feature that mostly they have must
# be in this share of them, or in so many texts that one hardly matters.
_COMMON_SHARE_OF_SECRETS = 0.2
_PLENTY_OF_TEXTS = 100
# If most texts have a possible secret, those may be what decides the label, as codes do. A feature
# is then also common if half a label's worth of texts have it, and at least this many.
_COMMON_TEXTS_AMONG_CODES = 5
_MARK = 0xFF  # as in `core/terms.h`


class MarkedTexts(NamedTuple):
    """The examples' texts with their possible secrets marked. Those of --valid are empty."""

    texts: core.Texts
    # A feature may learn from marked strings if this many texts have it outside them,
    min_common_texts: int
    # or if this many have it inside them.
    min_common_secrets: int


def unmarked(examples: Examples) -> MarkedTexts:
    """Return the texts as they are, for a user who wants every string to be learnt."""
    return MarkedTexts(examples.texts, _COMMON_TEXTS, _COMMON_TEXTS)


def mark_secrets(examples: Examples, threads: int) -> MarkedTexts:
    """Find the possible secrets of the training examples."""
    num_with_secrets = 0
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
            owners = ends.searchsorted(np.flatnonzero(marked == _MARK), "right")
            num_with_secrets += len(np.unique(owners))
            update(examples.count + len(edges) - 1)
        edges.extend(np.full(len(examples.edges) - len(edges), len(text)))
        texts = core.Texts(text.mapped(), edges.mapped())

    if 2 * num_with_secrets <= examples.count:
        beyond_chance = min(int(_COMMON_SHARE_OF_SECRETS * num_with_secrets), _PLENTY_OF_TEXTS)
        return MarkedTexts(texts, _COMMON_TEXTS, max(beyond_chance, _COMMON_TEXTS))
    half_a_label = examples.count // len(examples.names) // 2
    min_texts = min(max(half_a_label, _COMMON_TEXTS_AMONG_CODES), _COMMON_TEXTS)
    return MarkedTexts(texts, min_texts, min_texts)
