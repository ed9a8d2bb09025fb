"""What the network can tell an n-gram model: text, more bigrams, and better probabilities.

A context is only the end of a history. So it is led in by words that the corpus has before it, and
the network's probabilities are averaged over several such histories (after Adel et al.).
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from nce_lm import core
from nce_lm.base.arrays import Doubles, Floats, Ids, Integers
from nce_lm.base.progress import ProgressCallback
from nce_lm.lm.backends.base import LogZMethod
from nce_lm.lm.backends.network import NetworkBackend
from nce_lm.lm.ngrams.backoff import NgramIndex, NgramWords
from nce_lm.lm.ngrams.kneser_ney import IndexedCounts
from nce_lm.text.encoded_text import EncodedText

_SEQUENCES, _SAMPLED_WORDS = 1024, 2048  # at each step of sampling
_LEAD_IN = 2  # words, before a context of one. A longer context has one
_MOST_HISTORIES = 16  # for a context of one word. A longer context has one
_CONTEXTS_AT_ONCE, _NGRAMS_AT_ONCE = 2048, 1 << 13
_PROPOSED_WORDS = 16384  # the commonest
_LEAST_WORTH = 0.03  # of a new bigram, in nats over a text as long as the corpus
_LEAST_REST = 0.02  # for the unlisted words, against their frequency


def sample_text(network: NetworkBackend, tokens: int, update: ProgressCallback) -> Ids:
    """Of the network alone. Each step draws from a new shortlist, as all V words would be slow."""
    random, sequences = np.random.default_rng(0), min(_SEQUENCES, 1 + tokens // 200)
    latest, memory, (vectors, offsets) = (
        network.line_start_words(sequences),
        None,
        network.output_layer(),
    )
    text = np.full((1 + tokens // sequences, sequences), network.model.vocabulary.end_id, np.int32)
    for step in range(len(text) - 1):
        hidden, memory = network.advance_network(latest, memory)
        factors = network.shortlist(
            LogZMethod("shortlist", False, _SAMPLED_WORDS, shortlist_phase=random.random())
        )
        listed = np.flatnonzero(factors)
        sums = _softmax(hidden, vectors[listed], offsets[listed] + np.log(factors[listed])).cumsum(
            1
        )
        text[step] = listed[
            (sums < random.random((sequences, 1), np.float32) * sums[:, -1:]).sum(1)
        ]
        latest = np.column_stack([latest[:, 1:], text[step]])
        update(step * sequences)
    return text.T.ravel()


def _softmax(hidden: Floats, vectors: Floats, offsets: Floats) -> Floats:
    scores: Floats = hidden @ vectors.T + offsets
    scores -= scores.max(1, keepdims=True)
    np.exp(scores, out=scores)
    scores /= scores.sum(1, keepdims=True)
    return scores


class Teacher:
    def __init__(self, network: NetworkBackend, tallies: IndexedCounts) -> None:
        self._network, self._tallies, listing = network, tallies, tallies.index
        self._random, self._words = np.random.default_rng(0), network.output_layer()
        if head := network.model.log_z_head:
            self._terms = head["vectors"], head["offsets"]
        else:
            factors = network.shortlist(LogZMethod("shortlist", False, 4 * _SAMPLED_WORDS))
            vectors, offsets = network.output_layer(listed := np.flatnonzero(factors))
            self._terms = vectors, offsets + np.log(factors[listed])
        # The bigrams by their second words, to draw a word that comes before another.
        order = listing.last_words(1).argsort(kind="stable")
        self._before, self._sums = (
            listing.context_indices(1)[order],
            tallies.counts[1][order].cumsum(),
        )
        edges = listing.last_words(1)[order].searchsorted(np.arange(listing.vocabulary_size + 1))
        self._edges = np.append(0, self._sums)[edges]

    def new_bigrams(self, update: ProgressCallback) -> NgramWords:
        """Those that the network expects far more often than backing off would."""
        tallies, found = self._tallies, [np.zeros((2, 0), np.int64)]
        vectors, offsets = (x[:_PROPOSED_WORDS] for x in self._words)
        own, spare = tallies.discounted(0)
        usual = (own + spare / len(own))[:_PROPOSED_WORDS].astype(np.float32)
        unexplained = (tallies.counts[0] * tallies.discounted(1).leftover).astype(np.float32)
        for contexts, hidden in self._histories(tallies.index, 1, _CONTEXTS_AT_ONCE // 16):
            chances = np.mean([_softmax(x, vectors, offsets) for x in hidden], 0) + 1e-30
            worths = np.log(chances / usual) * chances * unexplained[contexts, None]
            places, words = np.nonzero(worths > _LEAST_WORTH)
            found.append(np.array([contexts[places], words]))
            update(contexts[-1] / len(own))
        return np.hstack(found)

    def chances(self, listing: NgramIndex, level: int, update: ProgressCallback) -> Doubles:
        """Of a level's n-grams."""
        contexts, words = listing.context_indices(level), listing.last_words(level)
        chances, (vectors, offsets) = np.zeros(len(words)), self._words
        for some, hidden in self._histories(listing, level, _CONTEXTS_AT_ONCE):
            log_zs = core.log_partition(hidden, *self._terms).reshape(len(hidden), -1)
            first, last = contexts.searchsorted([some[0], some[-1] + 1])
            for start in range(first, last, count := _NGRAMS_AT_ONCE // len(hidden)):
                part = slice(start, min(start + count, last))
                own = some.searchsorted(contexts[part])
                scores = np.einsum("hnd,nd->hn", hidden[:, own], vectors[words[part]])
                scores += offsets[words[part]] - log_zs[:, own]
                chances[part] = np.exp(scores.clip(-60, 0)).mean(0)
            update(last / len(words))
        # ln Z is not exact, and the words that are not listed must have a share, if there are any.
        unigram, sums = (
            self._network.model.vocabulary.unigram(),
            listing.sum_by_context(level, chances),
        )
        rest = (1 - listing.sum_by_context(level, unigram[words])).clip(min=0)
        wanted = 1 - (1 - sums).clip(_LEAST_REST * rest, rest / _LEAST_REST)
        scaled: Doubles = chances * (wanted / sums.clip(min=1e-300))[contexts]
        return scaled

    def _histories(
        self, listing: NgramIndex, level: int, most: int
    ) -> Iterator[tuple[Integers, Floats]]:
        """Some of that level's contexts, and [histories, contexts, dim] hidden vectors."""
        used = np.flatnonzero(np.bincount(listing.context_indices(level)))
        for start in range(0, len(used), most):
            contexts, histories = used[start : start + most], 1
            if level == 1:
                times = self._tallies.counts[0][contexts].max()
                histories = int(np.clip(math.sqrt(times), 1, _MOST_HISTORIES))
            rows = [*np.tile(listing.ngram_words(level - 1, contexts), histories)]
            for _ in range(_LEAD_IN if level == 1 else 1):
                rows.insert(0, self._word_before(rows[0]))
            # The end of a line comes after each, so that its hidden vector is worked out.
            ids = np.array([*rows, np.full_like(rows[0], listing.end_id)], np.int32).T.ravel()
            text = EncodedText(ids, np.zeros(1, np.int64), 0)
            hidden = self._network.run_network(text, LogZMethod("mean")).hidden[
                len(rows) :: len(rows) + 1
            ]
            yield contexts, hidden.reshape(histories, len(contexts), -1).copy()

    def _word_before(self, words: NDArray[np.integer]) -> NDArray[np.integer]:
        end_id, low, high = self._tallies.index.end_id, self._edges[words], self._edges[words + 1]
        places = self._sums.searchsorted(
            low + self._random.random(len(words)) * (high - low), "right"
        )
        drawn = self._before.take(places, mode="clip")
        return np.where((words != end_id) & (low < high), drawn, end_id)
