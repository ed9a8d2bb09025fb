"""Asks the network what it knows about n-grams, so that a back-off model can learn from it.

The network predicts from a whole history, and an n-gram's context h is only the end of one. So a
history is made up for it: h is *led in* by a word or two, drawn from those that the corpus has
before it. The network's probabilities are averaged over several such histories (after Adel et al.):

    network(w | h) = the mean over lead-ins x of softmax(w | x, h)
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from nce_lm import core
from nce_lm.base.arrays import Doubles, Floats, Integers
from nce_lm.base.progress import ProgressCallback
from nce_lm.lm.backends.base import LogZMethod
from nce_lm.lm.backends.network import NetworkBackend
from nce_lm.lm.export.arpa.sampling import softmax
from nce_lm.lm.ngrams.backoff import NgramIndex, NgramWords
from nce_lm.lm.ngrams.kneser_ney import IndexedCounts
from nce_lm.text.encoded_text import EncodedText

# A context of one word gets up to this many histories, each with this many words of lead-in. A
# longer context says more by itself, and gets one history with one word of lead-in.
_MAX_HISTORIES_OF_ONE_WORD = 16
_LEAD_IN_OF_ONE_WORD = 2

# For a model without an ln Z head, ln Z is estimated from a shortlist of this many words.
_SHORTLIST_SIZE = 8192
# A log-probability is raised to at least this, so that its float32 probability is never 0.
_MIN_LOG_PROB = -60
# The words that are not listed after a context keep between 1 / 50 and 50 times their frequency.
_MIN_UNLISTED_RATIO = 0.02

# A new bigram must end with one of this many commonest words.
_NUM_PROPOSED_WORDS = 16384
# It must also promise to save this many nats, in a text as long as the corpus.
_MIN_NATS_SAVED = 0.03

# These sizes of batches bound the memory. The random lead-ins depend on the first two.
_CONTEXTS_PER_BATCH = 2048
_CONTEXTS_PER_PROPOSAL_BATCH = 128  # Each history has a probability for every proposed word.
_SCORES_PER_BATCH = 1 << 13


class Teacher:
    """A network, with the counts that its lead-ins are drawn from."""

    def __init__(self, network: NetworkBackend, counts: IndexedCounts) -> None:
        self._network = network
        self._counts = counts
        self._word_counts = counts.counts[0]
        self._vectors, self._offsets = network.output_layer()
        self._log_z_vectors, self._log_z_offsets = _log_z_terms(network)
        self._predecessors = _PredecessorSampler(counts)

    def propose_bigrams(self, update: ProgressCallback) -> NgramWords:
        """Return the bigrams that the network expects far more often than backing off would.

        Some of them may be listed already. With p for network(w | h), listing (h, w) saves about

            count(h) · leftover(h) · p · ln(p / unigram(w))  nats

        where the first two factors are how often a word after h is predicted by backing off.
        """
        counts = self._counts
        vocabulary_size = counts.index.vocabulary_size
        proposed = slice(_NUM_PROPOSED_WORDS)
        vectors = self._vectors[proposed]
        offsets = self._offsets[proposed]
        unigrams = counts.discounted(0)
        unigram_probs = unigrams.probabilities + unigrams.leftover / vocabulary_size
        unigram_probs = unigram_probs[proposed].astype(np.float32)
        backoff_counts = (self._word_counts * counts.discounted(1).leftover).astype(np.float32)

        bigrams = [np.zeros((2, 0), np.int64)]
        batches = self._run_contexts(counts.index, level=1, batch_size=_CONTEXTS_PER_PROPOSAL_BATCH)
        for contexts, hidden in batches:
            # This is the mean over the histories, as [contexts, proposed words].
            probs = np.mean([softmax(matrix, vectors, offsets) for matrix in hidden], axis=0)
            probs += 1e-30  # So that the logarithm is finite.
            nats_saved = np.log(probs / unigram_probs) * probs * backoff_counts[contexts, None]
            rows, words = np.nonzero(nats_saved > _MIN_NATS_SAVED)
            bigrams.append(np.array([contexts[rows], words]))
            update(contexts[-1] / vocabulary_size)
        return np.hstack(bigrams)

    def ngram_probs(self, index: NgramIndex, level: int, update: ProgressCallback) -> Doubles:
        """Return network(w | h) for each of the index's n-grams (h, w) of `level` + 1 words."""
        ngram_contexts = index.context_indices(level)  # They are in ascending order.
        words = index.last_words(level)
        probs = np.zeros(len(words))
        for contexts, hidden in self._run_contexts(index, level, _CONTEXTS_PER_BATCH):
            num_histories = len(hidden)
            log_zs = core.log_partition(hidden, self._log_z_vectors, self._log_z_offsets)
            log_zs = log_zs.reshape(num_histories, len(contexts))
            # The n-grams of this batch's contexts are consecutive.
            first, end = ngram_contexts.searchsorted([contexts[0], contexts[-1] + 1])
            batch_size = _SCORES_PER_BATCH // num_histories
            for start in range(first, end, batch_size):
                ngrams = slice(start, min(start + batch_size, end))
                columns = contexts.searchsorted(ngram_contexts[ngrams])
                probs[ngrams] = self._mean_probs(
                    words[ngrams], hidden[:, columns], log_zs[:, columns]
                )
            update(end / len(words))
        return _leave_mass_unlisted(probs, index, level, self._network.model.vocabulary.unigram())

    def _mean_probs(self, words: Integers, hidden: Floats, log_zs: Floats) -> Floats:
        """Return each word's mean probability after its histories.

        `hidden` is [histories, words, dim], and `log_zs` is [histories, words].
        """
        log_probs = np.einsum("hwd,wd->hw", hidden, self._vectors[words])
        log_probs += self._offsets[words] - log_zs
        return np.asarray(np.exp(log_probs.clip(_MIN_LOG_PROB, 0)).mean(0))

    def _run_contexts(
        self, index: NgramIndex, level: int, batch_size: int
    ) -> Iterator[tuple[Integers, Floats]]:
        """Run the network on made-up histories for all the contexts of a level's n-grams.

        Yield batches of the contexts' indices, in ascending order, each with their hidden vectors
        as [histories, contexts, dim].
        """
        used_contexts = np.flatnonzero(np.bincount(index.context_indices(level)))
        for start in range(0, len(used_contexts), batch_size):
            contexts = used_contexts[start : start + batch_size]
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
            histories = np.tile(index.ngram_words(level - 1, contexts), num_histories)
            for _ in range(lead_in_length):
                histories = np.vstack([self._predecessors.draw(histories[0]), histories])
            hidden = self._hidden_after(histories)
            yield contexts, hidden.reshape(num_histories, len(contexts), -1).copy()

    def _hidden_after(self, histories: NgramWords) -> Floats:
        """Return the hidden vector after each of [length, histories] words, as [histories, dim]."""
        # Each history becomes a line. The vector that predicts its </s> has read all of it.
        length, num_histories = histories.shape
        line_ends = np.full(num_histories, self._counts.index.end_id)
        ids = np.vstack([histories, line_ends], dtype=np.int32).T.ravel()
        text = EncodedText(ids, document_starts=np.zeros(1, np.int64), byte_count=0)
        # No probability is wanted here, and a constant ln Z costs nothing.
        hidden = self._network.run_network(text, LogZMethod("mean")).hidden
        return hidden[length :: length + 1]


class _PredecessorSampler:
    """Draws the word before a given one, in proportion to the counts of the bigrams.

    The bigrams are sorted by their second words, and their counts are laid end to end. The bigrams
    that end with a word then fill one interval, and a random point in it picks one of them.
    """

    def __init__(self, counts: IndexedCounts) -> None:
        index = counts.index
        self._end_id = index.end_id
        self._random = np.random.default_rng(0)
        second_words = index.last_words(1)
        by_second_word = second_words.argsort(kind="stable")
        self._first_words = index.context_indices(1)[by_second_word]
        self._cumulative_counts = counts.counts[1][by_second_word].cumsum()
        # The interval of the word w runs from boundaries[w] to boundaries[w + 1].
        starts = second_words[by_second_word].searchsorted(np.arange(index.vocabulary_size + 1))
        self._boundaries = np.append(0, self._cumulative_counts)[starts]

    def draw(self, words: NDArray[np.integer]) -> NDArray[np.integer]:
        """Return a predecessor for each word. That is <s> for <s>, and for a word that has none."""
        low = self._boundaries[words]
        high = self._boundaries[words + 1]
        points = low + self._random.random(len(words)) * (high - low)
        bigrams = self._cumulative_counts.searchsorted(points, "right")
        drawn = self._first_words.take(bigrams, mode="clip")
        has_predecessor = (words != self._end_id) & (low < high)
        return np.where(has_predecessor, drawn, self._end_id)


def _log_z_terms(network: NetworkBackend) -> tuple[Floats, Floats]:
    """Return vectors and offsets for which ln Z ≈ logsumexp(hidden @ vectors.T + offsets)."""
    head = network.model.log_z_head
    if head:
        return head["vectors"], head["offsets"]
    shortlist_weights = network.shortlist(LogZMethod("shortlist", shortlist_size=_SHORTLIST_SIZE))
    listed = np.flatnonzero(shortlist_weights)
    vectors, offsets = network.output_layer(listed)
    return vectors, offsets + np.log(shortlist_weights[listed])


def _leave_mass_unlisted(
    probs: Doubles, index: NgramIndex, level: int, unigram: Doubles
) -> Doubles:
    """Scale each context's probabilities, so that they leave a plausible mass to the other words.

    ln Z was only estimated, so the listed words could otherwise sum to more than 1. If every word
    is listed, they are made to sum to exactly 1.
    """
    listed_mass = index.sum_by_context(level, probs)
    listed_frequency = index.sum_by_context(level, unigram[index.last_words(level)])
    unlisted_frequency = (1 - listed_frequency).clip(min=0)
    unlisted_mass = (1 - listed_mass).clip(
        _MIN_UNLISTED_RATIO * unlisted_frequency, unlisted_frequency / _MIN_UNLISTED_RATIO
    )
    factors = (1 - unlisted_mass) / listed_mass.clip(min=1e-300)
    scaled: Doubles = probs * factors[index.context_indices(level)]
    return scaled
