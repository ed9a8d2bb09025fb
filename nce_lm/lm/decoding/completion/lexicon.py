"""Which sequences of subwords spell real words, according to a model's n-gram counts.

A network gives some probability to any sequence of subwords, such as `Legis` + `land`. The counts
know which sequences the corpus had. An exported file's counts lack whatever only one line had, so
its lexicon lacks those words too.
"""

from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Array, Booleans, Indices
from nce_lm.lm.decoding.states import TokenIds
from nce_lm.lm.model import LanguageModel, ScoringModel, language_models_in
from nce_lm.lm.ngrams.counts import NONE


class Continuations(NamedTuple):
    """What the corpus had after the beginning of a word."""

    token_ids: Indices  # The tokens that went on with the word.
    was_seen_to_end: bool  # Whether the word ever ended there.
    is_mostly_pruned: bool  # Whether over half of what came next is missing from the counts.


class _Successors(NamedTuple):
    """What one model's counts have for a sequence of tokens."""

    context_count: int  # How often the sequence came.
    ids: Array  # The tokens that followed it.
    total_count: int  # The sum of their counts, which pruning makes less than `context_count`.


_UNSEEN = _Successors(0, np.zeros(0, np.intp), 0)


class Lexicon:
    """Looks up the beginnings of words in the counts of a model, or of a mixture's members."""

    def __init__(self, model: ScoringModel, continues_word: Booleans) -> None:
        """`continues_word` says of each token whether it goes on with the word before it."""
        self._continues_word = continues_word
        self._members = [
            _MemberCounts(member, model) for member in language_models_in(model) if member.counts
        ]

    @property
    def has_counts(self) -> bool:
        """Whether there are any counts to look in. A network alone has none."""
        return bool(self._members)

    def continuations(self, ids: TokenIds) -> Continuations | None:
        """Return what followed those tokens, or None if the corpus never had them.

        Of a word that is longer than the counts' n-grams, only the latest tokens are looked up.
        """
        context_count = 0
        successor_count = 0
        ids_by_member = []
        for member in self._members:
            successors = member.look_up(ids)
            context_count += successors.context_count
            successor_count += successors.total_count
            ids_by_member.append(successors.ids)
        if context_count == 0:
            return None
        if len(ids_by_member) == 1:
            next_ids = ids_by_member[0]
        else:
            next_ids = np.unique(np.concatenate(ids_by_member))
        continues_word = self._continues_word[next_ids]
        return Continuations(
            token_ids=next_ids[continues_word],
            was_seen_to_end=not continues_word.all(),
            is_mostly_pruned=2 * successor_count < context_count,
        )


class _MemberCounts:
    """The counts of one member of a mixture, looked up by the token ids of the whole mixture.

    A single model is treated as its own only member.
    """

    def __init__(self, member: LanguageModel, mixture: ScoringModel) -> None:
        assert member.counts
        self._trie = member.counts
        self._vocabulary = member.vocabulary
        if member is mixture:
            self._to_member_ids = np.arange(len(member.vocabulary), dtype=np.int32)
            self._to_mixture_ids = self._to_member_ids
        else:
            self._to_member_ids = mixture.vocabulary.map_ids_to(member.vocabulary)
            self._to_mixture_ids = member.vocabulary.map_ids_to(mixture.vocabulary)

    def look_up(self, ids: TokenIds) -> _Successors:
        """Return what followed the last `order - 1` of those tokens in this member's corpus.

        Both the ids that it takes and those that it returns are the mixture's.
        """
        max_context_length = self._trie.order - 1
        context = self._to_member_ids[list(ids[-max_context_length:])]
        if context.min() < 0:  # The member lacks one of the tokens.
            return _UNSEEN
        context_id, context_count = self._find_ngram(context)
        if context_count == 0:
            return _UNSEEN
        next_ids, counts = self._trie.list_successors(context_id)
        return _Successors(context_count, self._to_mixture_ids[next_ids], int(counts.sum()))

    def _find_ngram(self, member_ids: Array) -> tuple[int, int]:
        """Return an n-gram's id in the trie, and its count, which is 0 if the trie lacks it."""
        # The trie looks up a batch, with an n-gram in each column and NONE after a short one's end.
        batch = np.full((self._trie.order, 1), NONE, np.int32)
        batch[: len(member_ids), 0] = member_ids
        ngram_ids, counts = self._trie.find_ngrams(batch)
        if len(member_ids) == 1:  # A single token's count is taken from the vocabulary.
            return int(ngram_ids[0]), int(self._vocabulary.counts[member_ids[0]])
        return int(ngram_ids[0]), int(counts[0])
