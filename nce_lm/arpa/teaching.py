"""What the network can tell an n-gram model: text, more bigrams, and better probabilities.

A context is only the end of a history. So it is led in by words that the corpus has before it, and
the network's probabilities are averaged over several such histories (after Adel et al.).
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nce_lm.arpa.backoff import Floats, Listing, Rows
from nce_lm.arpa.smoothing import Tallies
from nce_lm.engine.backend import Way
from nce_lm.engine.reference import Reference
from nce_lm.ngrams.evidence import Numbers
from nce_lm.nn.distributions import shortlist_weights
from nce_lm.nn.networks import State
from nce_lm.nn.softmax import word_scores
from nce_lm.progress import Update

_SEQUENCES, _SAMPLED_WORDS = 1024, 2048  # at each step of sampling
_LEAD_IN = 2  # words, before a context of one. A longer context has one
_MOST_HISTORIES = 16  # for a context of one word. A longer context has one
_CONTEXTS_AT_ONCE, _NGRAMS_AT_ONCE = 2048, 1 << 13
_PROPOSED_WORDS = 16384  # the commonest
_LEAST_WORTH = 0.03  # of a new bigram, in nats over a text as long as the corpus
_LEAST_REST = 0.02  # for the unlisted words, against their frequency


@torch.no_grad()
def sample_text(reference: Reference, tokens: int, update: Update) -> NDArray[np.int32]:
    """Of the network alone. Each step draws from a new shortlist, as all V words would be slow."""
    model, runtime, vocabulary = reference.model, reference.runtime, reference.parts.vocabulary
    random, unigram = np.random.default_rng(0), vocabulary.unigram()
    sequences = min(_SEQUENCES, 1 + tokens // 200)
    text = np.full((2 + tokens // sequences, sequences), vocabulary.end_id, np.int32)
    state: State = ()
    for step in range(1, len(text) - 1):
        words = runtime.tensor(text[step - 1 : step]).long()
        hidden, state = model.read(words, words == vocabulary.end_id, state)
        factors = shortlist_weights(unigram, _SAMPLED_WORDS, random.random())
        vectors, offsets = model.lookup(runtime.tensor(listed := np.flatnonzero(factors)))
        scores = torch.addmm(offsets + runtime.tensor(factors[listed]).log(), hidden[0], vectors.T)
        sums = scores.softmax(1).cumsum(1)
        points = runtime.tensor(random.random((sequences, 1), np.float32)) * sums[:, -1:]
        text[step] = listed[torch.searchsorted(sums, points)[:, 0].cpu().numpy()]
        update(step * sequences)
    return text[1:].T.ravel()


class Teacher:
    def __init__(self, reference: Reference, way: Way, tallies: Tallies) -> None:
        self._reference, self._normaliser = reference, reference.normaliser(way)
        self._tallies, listing = tallies, tallies.listing
        self._tensor, self._random = reference.runtime.tensor, np.random.default_rng(0)
        # The bigrams by their second words, to draw a word that comes before another.
        order = listing.words(1).argsort(kind="stable")
        self._before, self._sums = listing.contexts(1)[order], tallies.counts[1][order].cumsum()
        edges = listing.words(1)[order].searchsorted(np.arange(listing.size + 1))
        self._edges = np.append(0, self._sums)[edges]

    @torch.no_grad()
    def new_bigrams(self, update: Update) -> Rows:
        """Those that the network expects far more often than backing off would."""
        tallies, found = self._tallies, [np.zeros((2, 0), np.int64)]
        vectors, offsets = (x[:_PROPOSED_WORDS] for x in self._reference.model.lookup())
        own, spare = tallies.discounted(0)
        usual = self._tensor((own + spare / len(own))[:_PROPOSED_WORDS]).float()
        unexplained = self._tensor(tallies.counts[0] * tallies.discounted(1).spare).float()
        for contexts, hidden in self._histories(tallies.listing, 1, _CONTEXTS_AT_ONCE // 16):
            each = (torch.addmm(offsets, x, vectors.T).softmax(1) for x in hidden)
            chances = sum(each) / len(hidden)
            worths = (chances / usual).log_().mul_(chances).mul_(unexplained[contexts, None])
            places, words = (worths > _LEAST_WORTH).nonzero().T.cpu().numpy()
            found.append(np.array([contexts[places], words]))
            update(contexts[-1] / len(own))
        return np.hstack(found)

    @torch.no_grad()
    def chances(self, listing: Listing, level: int, update: Update) -> Floats:
        """Of a level's n-grams."""
        contexts, words = listing.contexts(level), listing.words(level)
        chances, lookup = np.zeros(len(words)), self._reference.model.lookup
        for some, hidden in self._histories(listing, level, _CONTEXTS_AT_ONCE):
            # Any target will do whose own term is nothing.
            nothing = hidden.new_full((hidden[..., 0].numel(),), -math.inf)
            log_zs = self._normaliser.log_z(hidden.flatten(0, 1), nothing.isnan().long(), nothing)
            first, last = contexts.searchsorted([some[0], some[-1] + 1])
            for start in range(first, last, count := _NGRAMS_AT_ONCE // len(hidden)):
                part = slice(start, min(start + count, last))
                own = self._tensor(some.searchsorted(contexts[part]))
                scores = word_scores(hidden[:, own], self._tensor(words[part]), lookup)
                scores -= log_zs.view(len(hidden), -1)[:, own]
                chances[part] = scores.clamp(-60, 0).exp().mean(0).cpu().numpy()
            update(last / len(words))
        # ln Z is not exact, and the words that are not listed must have a share, if there are any.
        unigram, sums = self._reference.parts.vocabulary.unigram(), listing.sums(level, chances)
        rest = (1 - listing.sums(level, unigram[words])).clip(min=0)
        wanted = 1 - (1 - sums).clip(_LEAST_REST * rest, rest / _LEAST_REST)
        scaled: Floats = chances * (wanted / sums.clip(min=1e-300))[contexts]
        return scaled

    def _histories(
        self, listing: Listing, level: int, most: int
    ) -> Iterator[tuple[Numbers, Tensor]]:
        """Some of that level's contexts, and [histories, contexts, dim] hidden vectors."""
        used = np.flatnonzero(np.bincount(listing.contexts(level)))
        for start in range(0, len(used), most):
            contexts, histories = used[start : start + most], 1
            if level == 1:
                times = self._tallies.counts[0][contexts].max()
                histories = int(np.clip(math.sqrt(times), 1, _MOST_HISTORIES))
            rows = [*np.tile(listing.rows(level - 1, contexts), histories)]
            for _ in range(_LEAD_IN if level == 1 else 1):
                rows.insert(0, self._word_before(rows[0]))
            words = self._tensor(np.array([np.full_like(rows[0], listing.end_id), *rows])).long()
            hidden = self._reference.model.read(words, words == listing.end_id)[0][-1]
            yield contexts, hidden.view(histories, len(contexts), -1)

    def _word_before(self, words: NDArray[np.integer]) -> NDArray[np.integer]:
        end_id, low, high = self._tallies.listing.end_id, self._edges[words], self._edges[words + 1]
        places = self._sums.searchsorted(
            low + self._random.random(len(words)) * (high - low), "right"
        )
        drawn = self._before.take(places, mode="clip")
        return np.where((words != end_id) & (low < high), drawn, end_id)
