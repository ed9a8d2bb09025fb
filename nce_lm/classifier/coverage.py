"""Decides how much of a text a classifier must know before its answer is trusted.

A text's *coverage* is the share of its characters that lie in words which the model knows. With a
low coverage the scores come from the labels' frequencies and from stray features, and not from the
text. What is low depends on the label: a model knows less of a new Finnish sentence than of an
English one. So each label has a *full coverage*, which nearly all of its new texts reach. Below
that, the core moves the probabilities towards even.
"""

from dataclasses import dataclass

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Booleans, Floats, Ids
from nce_lm.classifier.features import dictionary_of
from nce_lm.classifier.model import texts_of
from nce_lm.classifier.reading import Example
from nce_lm.config.schema import ClassifierConfig
from nce_lm.storage.tensors import Arrays

# A label's full coverage is a share of a low quantile of its texts' coverages. The share leaves
# room for text of another domain. They were checked on subsets of the web text in 186 languages,
# with the development sentences of FLORES as new text.
_QUANTILE = 0.1
_SHARE_OF_QUANTILE = 0.75
MIN_FULL_COVERAGE = 0.05

_MAX_TEXTS_OF_A_LABEL = 100
_MAX_TEXT_BYTES = 500
# A label with fewer texts than this is never held to a higher coverage than all the texts reach.
_ENOUGH_TEXTS = 20

# Numbers, punctuation and emoji are evidence for a label only if this share of its texts consist of
# hardly anything else, such as the codes of products or the junk of a crawl.
_LETTERLESS_SHARE = 0.02
_HARDLY_ANY_LETTERS = 0.1  # of a text's characters


@dataclass(frozen=True)
class TypicalTexts:
    """A sample of each label's training texts."""

    texts: core.Texts
    labels: Ids  # one for each text. A text with several labels comes several times.
    counts_symbols: Booleans  # for each label: whether words without letters are evidence for it

    @classmethod
    def of(cls, examples: list[Example], names: list[str]) -> "TypicalTexts":
        """Take them from examples that are in a random order."""
        texts_by_label: dict[str, list[bytes]] = {name: [] for name in names}
        for example in examples:
            for name in example.labels:
                texts_by_label[name].append(example.text[:_MAX_TEXT_BYTES])
        counts_symbols = _have_letterless_texts(list(texts_by_label.values()))
        samples = [texts[:_MAX_TEXTS_OF_A_LABEL] for texts in texts_by_label.values()]
        return cls(*_flattened(samples), counts_symbols)


def full_coverages(weights: Arrays, features: ClassifierConfig, typical: TypicalTexts) -> Floats:
    """Return each label's full coverage, for a model that has learnt the typical texts.

    To see such a text as a new one, it leaves out the features that would have had no row without
    that text and its near copies.
    """
    counts = weights["counts"]
    lowest_count = int(counts.min()) if len(counts) else 1
    known_buckets = weights["buckets"][counts > max(lowest_count, int(weights["copies_per_text"]))]
    dictionary = dictionary_of(features, int(weights["reference_length"]), known_buckets)
    by_letters, by_all_words = dictionary.coverage(typical.texts).reshape(-1, 2).T
    coverages = np.where(typical.counts_symbols[typical.labels], by_all_words, by_letters)

    num_labels = len(typical.counts_symbols)
    sizes = np.bincount(typical.labels, minlength=num_labels)
    by_label_and_coverage = coverages[np.lexsort([coverages, typical.labels])]
    places = np.cumsum(sizes) - sizes + (_QUANTILE * sizes).astype(np.int64)
    quantiles = by_label_and_coverage.take(places, mode="clip")
    overall = np.quantile(coverages, _QUANTILE)
    quantiles = np.where(sizes < _ENOUGH_TEXTS, np.minimum(quantiles, overall), quantiles)
    return np.asarray(np.maximum(_SHARE_OF_QUANTILE * quantiles, MIN_FULL_COVERAGE), np.float32)


def _have_letterless_texts(texts_by_label: list[list[bytes]]) -> Booleans:
    """Return, for each label, whether more than a stray one of its texts have no letters."""
    texts, labels = _flattened(texts_by_label)
    knows_every_word = dictionary_of(ClassifierConfig(), reference_length=1)
    letter_shares = knows_every_word.coverage(texts)[::2]
    sizes = np.bincount(labels, minlength=len(texts_by_label))
    num_letterless = np.bincount(labels, letter_shares < _HARDLY_ANY_LETTERS, len(sizes))
    is_no_stray = (num_letterless > 1) | (2 * num_letterless >= sizes)
    result: Booleans = is_no_stray & (num_letterless >= _LETTERLESS_SHARE * sizes)
    return result


def _flattened(texts_by_label: list[list[bytes]]) -> tuple[core.Texts, Ids]:
    """Return all the texts, and the number of each one's label."""
    labels = np.repeat(np.arange(len(texts_by_label)), [len(texts) for texts in texts_by_label])
    return texts_of([text for texts in texts_by_label for text in texts]), labels.astype(np.int32)
