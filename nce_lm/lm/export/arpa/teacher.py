"""Asks the network what it knows about n-grams, so that a back-off model can learn from it.

The network predicts from a whole history, and an n-gram's context h is only the end of one. So a
history is made up for it: h is *led in* by a word or two, drawn from those that the corpus has
before it. The network's probabilities are averaged over several such histories (after Adel et al.):

    network(w | h) = the mean over lead-ins x of softmax(w | x, h)
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nce_lm import core
from nce_lm.base.arrays import Doubles, Floats, Integers
from nce_lm.base.progress import ProgressCallback
from nce_lm.lm.backends.base import LogZMethod
from nce_lm.lm.backends.network import NetworkBackend
from nce_lm.lm.ngrams.blending import Blender
from nce_lm.lm.ngrams.indexing import NgramIndex, NgramIndices, NgramWords
from nce_lm.lm.ngrams.kneser_ney import IndexedCounts
from nce_lm.storage.tensors import Arrays
from nce_lm.text.encoded_text import EncodedText

# A context of one word gets up to this many histories, each with this many words of lead-in. A
# longer context says more by itself, and gets one history with one word of lead-in.
_MAX_HISTORIES_OF_ONE_WORD = 16
_LEAD_IN_OF_ONE_WORD = 2

# For a model without an ln Z head, ln Z is estimated from a shortlist of this many words.
_SHORTLIST_SIZE = 8192
# The words that are not listed after a context keep between 1 / 50 and 50 times their frequency.
_MIN_UNLISTED_RATIO = 0.02

# A new bigram must end with one of this many commonest words.
_MAX_PROPOSED_WORDS = 16384
# The search for new bigrams assumes that p / unigram(w) · ln(p / unigram(w)) is at most this. On
# the Penn Treebank, 100 took three times the work and gave the same perplexity.
_MAX_GAIN = 20

# These sizes of batches bound the memory. The random lead-ins depend on them.
_CONTEXTS_PER_BATCH = 2048
_CONTEXTS_PER_PROPOSAL_BATCH = 128  # Each context has a probability for every proposed word.


class _Histories(NamedTuple):
    """What the network makes of the made-up histories of some contexts."""

    contexts: NgramIndices  # their indices, in ascending order
    hidden: Floats  # [contexts, histories, dim]
    log_zs: Floats  # [contexts, histories]


class Teacher:
    """A network, with the counts that its lead-ins are drawn from."""

    def __init__(
        self, network: NetworkBackend, counts: IndexedCounts, log_z_head: Arrays | None
    ) -> None:
        self._network = network
        self._word_counts = counts.counts[0]
        self._vectors, self._offsets = network.output_layer()
        self._log_z_vectors, self._log_z_offsets = _log_z_terms(network, log_z_head)
        self._predecessors = _PredecessorSampler(counts)

    def propose_bigrams(
        self, blender: Blender, min_nats_saved: float, update: ProgressCallback
    ) -> NgramWords:
        """Return the bigrams that the network expects far more often than backing off would.

        Some of them may be listed already. With p for network(w | h), listing (h, w) saves about

            count(h) · leftover(h) · p · ln(p / unigram(w))  nats

        in a text as long as the corpus. The first two factors are how often a word after h is
        predicted by backing off. The rarer that is, the commoner w must be to save enough, so most
        contexts are tried with only a few words. Here p is the geometric mean over the histories,
        which needs only their mean hidden vector.
        """
        index = blender.index
        unigram_probs = blender.unigram_probs().astype(np.float32)
        words = np.argsort(-unigram_probs, kind="stable")[:_MAX_PROPOSED_WORDS]
        unigram_probs = unigram_probs[words]
        vectors = self._vectors[words]
        offsets = self._offsets[words] - np.log(unigram_probs)
        backoff_counts = (self._word_counts * blender.discounted[1].leftover).astype(np.float32)

        # The word w is tried after the contexts that back off more often than this.
        min_backoff_counts = min_nats_saved / (_MAX_GAIN * unigram_probs)
        all_contexts = index.used_contexts(1)
        all_contexts = all_contexts[backoff_counts[all_contexts] > min_backoff_counts[0]]

        bigrams = [np.zeros((2, 0), np.int64)]
        batches = self._run_contexts(index, 1, all_contexts, _CONTEXTS_PER_PROPOSAL_BATCH)
        for contexts, hidden, log_zs in batches:
            tried = slice(min_backoff_counts.searchsorted(backoff_counts[contexts].mean()))
            # This is ln(p / unigram(w)), as [contexts, tried words].
            log_ratios = hidden.mean(1) @ vectors[tried].T
            log_ratios += offsets[tried]
            log_ratios -= log_zs.mean(1, keepdims=True)
            with np.errstate(over="ignore"):
                nats_saved = np.exp(log_ratios) * log_ratios
            nats_saved *= unigram_probs[tried]
            nats_saved *= backoff_counts[contexts, None]
            # This is several times as fast as `np.nonzero` on the matrix.
            chosen = np.flatnonzero(nats_saved > min_nats_saved)
            rows, columns = np.unravel_index(chosen, nats_saved.shape)
            bigrams.append(np.array([contexts[rows], words[columns]]))
            update(contexts[-1] / index.vocabulary_size)
        return np.hstack(bigrams)

    def ngram_probs(self, index: NgramIndex, level: int, update: ProgressCallback) -> Floats:
        """Return network(w | h) for each of the index's n-grams (h, w) of `level` + 1 words."""
        ngram_contexts = index.context_indices[level]  # They are in ascending order.
        words = index.last_words[level]
        probs = np.zeros(len(words), np.float32)
        unigram = self._network.model.vocabulary.unigram()
        batches = self._run_contexts(index, level, index.used_contexts(level), _CONTEXTS_PER_BATCH)
        for contexts, hidden, log_zs in batches:
            # The n-grams of this batch's contexts are consecutive.
            first = ngram_contexts.searchsorted(contexts[0])
            end = ngram_contexts.searchsorted(contexts[-1], "right")
            ngrams = slice(first, end)
            starts = np.append(ngram_contexts[ngrams].searchsorted(contexts), end - first)
            mean_probs = core.mean_word_probs(
                hidden, log_zs, starts, words[ngrams], self._vectors, self._offsets
            )
            probs[ngrams] = _leave_mass_unlisted(mean_probs, unigram[words[ngrams]], starts)
            update(end / len(words))
        return probs

    def _run_contexts(
        self, index: NgramIndex, level: int, all_contexts: NgramIndices, batch_size: int
    ) -> Iterator[_Histories]:
        """Run the network on made-up histories for those contexts of a level's n-grams."""
        for start in range(0, len(all_contexts), batch_size):
            contexts = all_contexts[start : start + batch_size]
            if level == 1:
                # The lead-ins of a common word are more varied, and its bigrams matter more.
                highest_count = self._word_counts[contexts].max()
                num_histories = int(
                    np.clip(math.sqrt(highest_count), 1, _MAX_HISTORIES_OF_ONE_WORD)
                )
                lead_in_length = _LEAD_IN_OF_ONE_WORD
            else:
                num_histories = 1
                lead_in_length = 1
            histories = index.ngram_words(level - 1, contexts).repeat(num_histories, axis=1)
            for _ in range(lead_in_length):
                histories = np.vstack([self._predecessors.draw(histories[0]), histories])
            hidden = self._hidden_after(histories)
            log_zs = core.log_partition(hidden, self._log_z_vectors, self._log_z_offsets)
            shape = len(contexts), num_histories
            yield _Histories(contexts, hidden.reshape(*shape, -1), log_zs.reshape(shape))

    def _hidden_after(self, histories: NgramWords) -> Floats:
        """Return the hidden vector after each of [length, histories] words, as [histories, dim]."""
        # Each history becomes a line. The vector that predicts its </s> has read all of it.
        length, num_histories = histories.shape
        line_ends = np.full(num_histories, self._network.model.vocabulary.end_id)
        ids = np.vstack([histories, line_ends], dtype=np.int32).T.ravel()
        text = EncodedText(ids, document_starts=np.zeros(1, np.int64), byte_count=0)
        # No probability is wanted here, and a constant ln Z costs nothing.
        hidden = self._network.run_network(text, LogZMethod("mean")).hidden
        return hidden[length :: length + 1].copy()


class _PredecessorSampler:
    """Draws the word before a given one, in proportion to the counts of the bigrams.

    Each word has a *pool* to draw from evenly, with as many places as the word has predecessors.
    The places are filled by a systematic sample: the counts of the bigrams that end with the word
    are laid end to end, that interval is cut into equal parts, and a point in each picks a bigram.
    """

    def __init__(self, counts: IndexedCounts) -> None:
        index = counts.index
        self._end_id = index.end_id
        self._random = np.random.default_rng(0)
        second_words = index.last_words[1]
        self._pool_sizes = np.bincount(second_words, minlength=index.vocabulary_size)
        self._pool_starts = self._pool_sizes.cumsum() - self._pool_sizes
        totals = np.bincount(second_words, counts.counts[1], index.vocabulary_size)
        self._has_predecessor = totals > 0
        self._has_predecessor[self._end_id] = False

        part_lengths = (totals / self._pool_sizes.clip(min=1)).repeat(self._pool_sizes)
        points = part_lengths.cumsum() - part_lengths * self._random.random(len(part_lengths))
        by_second_word = second_words.argsort(kind="stable")
        picked = counts.counts[1][by_second_word].cumsum().searchsorted(points)
        self._pools = index.context_indices[1][by_second_word.take(picked, mode="clip")]

    def draw(self, words: NDArray[np.integer]) -> NDArray[np.integer]:
        """Return a predecessor for each word. That is <s> for <s>, and for a word that has none."""
        places = (self._random.random(len(words)) * self._pool_sizes[words]).astype(int)
        drawn = self._pools.take(self._pool_starts[words] + places, mode="clip")
        return np.where(self._has_predecessor[words], drawn, self._end_id)


def _log_z_terms(network: NetworkBackend, head: Arrays | None) -> tuple[Floats, Floats]:
    """Return vectors and offsets for which ln Z ≈ logsumexp(hidden @ vectors.T + offsets)."""
    if head:
        return head["vectors"], head["offsets"]
    shortlist_weights = network.shortlist(LogZMethod("shortlist", shortlist_size=_SHORTLIST_SIZE))
    listed = np.flatnonzero(shortlist_weights)
    vectors, offsets = network.output_layer(listed)
    return vectors, offsets + np.log(shortlist_weights[listed])


def _leave_mass_unlisted(probs: Floats, frequencies: Doubles, starts: Integers) -> Doubles:
    """Scale each context's probabilities, so that they leave a plausible mass to the other words.

    ln Z was only estimated, so the listed words could otherwise sum to more than 1. If every word
    is listed, they are made to sum to exactly 1. `frequencies` has that of each n-gram's last word,
    and `starts` has the boundaries of the contexts' n-grams.
    """
    listed_mass = np.add.reduceat(probs, starts[:-1], dtype=float)
    unlisted_frequency = (1 - np.add.reduceat(frequencies, starts[:-1])).clip(min=0)
    unlisted_mass = (1 - listed_mass).clip(
        _MIN_UNLISTED_RATIO * unlisted_frequency, unlisted_frequency / _MIN_UNLISTED_RATIO
    )
    factors = (1 - unlisted_mass) / listed_mass
    scaled: Doubles = probs * factors.repeat(np.diff(starts))
    return scaled
