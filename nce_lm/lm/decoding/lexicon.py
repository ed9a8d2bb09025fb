"""Which sequences of subwords spell real words, according to a model's n-gram counts.

A network gives some probability to any sequence of subwords, such as `Legis` + `land`. The counts
know which sequences the corpus had. An export's counts lack whatever only one line had, so its
lexicon lacks those words too.
"""

from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Array, Booleans, Indices
from nce_lm.lm.model import LanguageModel, ScoringModel, language_models_in
from nce_lm.lm.ngrams.counts import NONE


class Continuations(NamedTuple):
    """What the corpus had after the beginning of a word."""

    tokens: Indices  # those that went on with the word
    has_ended: bool  # whether the word was seen to end there
    is_mostly_pruned: bool  # whether most of what came next is missing from the counts


class Lexicon:
    """Looks up the beginnings of words in the counts of a model, or of a mixture's parts."""

    def __init__(self, model: ScoringModel, continues_word: Booleans) -> None:
        """`continues_word` says of each token whether it goes on with the word before it."""
        self._continues_word = continues_word
        self._parts = [
            _Part(member, model) for member in language_models_in(model) if member.counts
        ]

    @property
    def has_counts(self) -> bool:
        return bool(self._parts)

    def continuations(self, tokens: tuple[int, ...]) -> Continuations | None:
        """Return what followed those tokens, or None if the corpus never had them.

        Of a word that is longer than the counts' n-grams, only the latest tokens are looked up.
        """
        total, seen, followers = 0, 0, []
        for part in self._parts:
            count, ids, counts = part.look_up(tokens)
            total += count
            seen += int(counts.sum())
            followers.append(ids)
        if total == 0:
            return None
        ids = followers[0] if len(followers) == 1 else np.unique(np.concatenate(followers))
        goes_on = self._continues_word[ids]
        return Continuations(ids[goes_on], not goes_on.all(), 2 * seen < total)


class _Part:
    """One model's counts, with the token ids of the whole mixture."""

    def __init__(self, member: LanguageModel, whole: ScoringModel) -> None:
        assert member.counts
        self._counts = member.counts
        self._vocabulary = member.vocabulary
        if member is whole:
            self._own_ids = self._whole_ids = np.arange(len(self._vocabulary), dtype=np.int32)
        else:
            self._own_ids = whole.vocabulary.map_ids_to(self._vocabulary)
            self._whole_ids = self._vocabulary.map_ids_to(whole.vocabulary)

    def look_up(self, tokens: tuple[int, ...]) -> tuple[int, Array, Array]:
        """Return the count of the tokens, and the ids and counts of those that followed them."""
        order = self._counts.order
        context = self._own_ids[list(tokens[1 - order :])]
        nothing = np.zeros(0, np.intp)
        if context.min() < 0:
            return 0, nothing, nothing
        ngram = np.full((order, 1), NONE, np.int32)
        ngram[: len(context), 0] = context
        number, count = self._counts.find_ngrams(ngram)[:, 0].tolist()
        if len(context) == 1:
            count = int(self._vocabulary.counts[context[0]])
        if count == 0:
            return 0, nothing, nothing
        followers, counts = self._counts.list_successors(number)
        return count, self._whole_ids[followers], counts
