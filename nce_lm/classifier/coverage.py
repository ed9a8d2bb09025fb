"""Decides how much of a text a classifier must know before its answer is trusted.

A text's *coverage* is the fraction of its characters that lie in words which the model knows. With
a low coverage the scores come from the labels' frequencies and from stray features, and not from
the text. What is low depends on the label: a model knows less of a new Finnish sentence than of an
English one. So each label has a *full coverage*, which nearly all of its new texts reach. A text's
*trust* is 1 if it reaches that for its likeliest label, and falls linearly to 0 at a third of it.

    probability = trust · calibrated probability + (1 - trust) / number of labels

*Symbols* are words without letters: numbers, punctuation and emoji. They count as unknown, unless
they are evidence for the label, as they are for the codes of products or the junk of a crawl.
"""

from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Booleans, Floats, Ids, Integers
from nce_lm.classifier.example import Example
from nce_lm.classifier.features import build_dictionary, pack_texts
from nce_lm.classifier.weights import Weights
from nce_lm.config.schema import ClassifierConfig

# A label's full coverage is a fraction of a low quantile of its texts' coverages. The fraction
# leaves room for text of another domain. These were checked on subsets of the web text in 186
# languages, with the development sentences of FLORES as new text.
_QUANTILE = 0.1
_FRACTION_OF_QUANTILE = 0.75
MIN_FULL_COVERAGE = 0.05

# These bound the time that measuring takes, which every trial of training spends.
_MAX_TEXTS_PER_LABEL = 100
_MAX_TEXT_BYTES = 500
# A label with fewer texts than this is never held to a higher coverage than all the texts reach.
_ENOUGH_TEXTS = 20

# Symbols are evidence for a label if this fraction of its texts have hardly any letters.
_MIN_LETTERLESS_FRACTION = 0.02
_HARDLY_ANY_LETTERS = 0.1  # This is a fraction of a text's characters.


@dataclass(frozen=True)
class TypicalTexts:
    """A sample of each label's training texts, on which coverage is measured."""

    texts: core.Texts  # A text with several labels comes once for each.
    label_ids: Ids  # [texts]
    symbols_are_evidence: Booleans  # [labels]

    @classmethod
    def from_examples(cls, examples: list[Example], label_names: list[str]) -> Self:
        """Take the sample from examples that are in a random order."""
        texts_by_label: dict[str, list[bytes]] = {name: [] for name in label_names}
        if examples[0].score is not None:  # A scorer's labels are no kinds of text.
            examples = [Example(text, label_names) for text, *_ in examples[:_MAX_TEXTS_PER_LABEL]]
        for example in examples:
            for name in example.labels:
                texts_by_label[name].append(example.text[:_MAX_TEXT_BYTES])
        symbols_are_evidence = _have_letterless_texts(list(texts_by_label.values()))
        samples = [texts[:_MAX_TEXTS_PER_LABEL] for texts in texts_by_label.values()]
        texts, label_ids = _flatten(samples)
        return cls(texts, label_ids, symbols_are_evidence)


def measure_full_coverage(weights: Weights, typical: TypicalTexts) -> Floats:
    """Return each label's full coverage, for a model that has learnt the typical texts."""
    coverages = _coverages_as_if_new(weights, typical)
    num_texts = np.bincount(typical.label_ids, minlength=len(typical.symbols_are_evidence))
    quantiles = _quantile_of_each_label(coverages, typical.label_ids, num_texts)
    overall_quantile = np.quantile(coverages, _QUANTILE)
    has_few_texts = num_texts < _ENOUGH_TEXTS
    quantiles = np.where(has_few_texts, np.minimum(quantiles, overall_quantile), quantiles)
    return np.asarray(np.maximum(_FRACTION_OF_QUANTILE * quantiles, MIN_FULL_COVERAGE), np.float32)


def _coverages_as_if_new(weights: Weights, typical: TypicalTexts) -> Floats:
    """Return the coverage that each typical text would have if the model had not learnt it.

    The features that might have had no row without that text count as unknown. They are those with
    the table's lowest count, since one text fewer would put them below any that has a row, and
    those so rare that the text and its near copies may be all that have them.
    """
    lowest_count = int(weights.counts.min()) if weights.num_rows else 1
    is_known = weights.counts > max(lowest_count, weights.copies_per_text)
    known_buckets = weights.buckets[is_known]
    dictionary = build_dictionary(weights.features, weights.reference_length, known_buckets)
    # The core gives two coverages for each text: with its symbols as unknown, and as words.
    without_symbols, with_symbols = dictionary.measure_coverage(typical.texts).reshape(-1, 2).T
    return np.where(typical.symbols_are_evidence[typical.label_ids], with_symbols, without_symbols)


def _quantile_of_each_label(coverages: Floats, label_ids: Ids, num_texts: Integers) -> Floats:
    """Return the _QUANTILE of each label's coverages. `num_texts` counts each label's texts."""
    by_label_then_coverage = coverages[np.lexsort([coverages, label_ids])]
    label_starts = np.cumsum(num_texts) - num_texts
    positions = label_starts + (_QUANTILE * num_texts).astype(np.int64)
    quantiles: Floats = by_label_then_coverage.take(positions, mode="clip")
    return quantiles


def _have_letterless_texts(texts_by_label: list[list[bytes]]) -> Booleans:
    """Return, for each label, whether enough of its texts have hardly any letters.

    One such text may be a mistake, so it is enough only for a label that has just one or two texts.
    """
    texts, label_ids = _flatten(texts_by_label)
    # If every word is known, the coverage without symbols is the fraction in words with letters.
    knows_every_word = build_dictionary(ClassifierConfig(), reference_length=1)
    letter_fractions = knows_every_word.measure_coverage(texts).reshape(-1, 2)[:, 0]
    is_letterless = letter_fractions < _HARDLY_ANY_LETTERS

    num_labels = len(texts_by_label)
    num_texts = np.bincount(label_ids, minlength=num_labels)
    num_letterless = np.bincount(label_ids[is_letterless], minlength=num_labels)
    are_not_stray = (num_letterless > 1) | (2 * num_letterless >= num_texts)
    are_common = num_letterless >= _MIN_LETTERLESS_FRACTION * num_texts
    result: Booleans = are_not_stray & are_common
    return result


def _flatten(texts_by_label: list[list[bytes]]) -> tuple[core.Texts, Ids]:
    """Return all the texts, and the id of each one's label."""
    num_texts = [len(texts) for texts in texts_by_label]
    label_ids = np.repeat(np.arange(len(texts_by_label), dtype=np.int32), num_texts)
    return pack_texts(list(chain.from_iterable(texts_by_label))), label_ids
