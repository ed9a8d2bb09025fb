"""Scores fragments: lines whose first token has no history, not even the start of a line."""

import numpy as np

from nce_lm.base.arrays import Doubles, Ids, Indices
from nce_lm.lm.backends.base import LogZMethod
from nce_lm.lm.scoring.plain import TokenScorer
from nce_lm.text.vocabulary import Vocabulary


class FirstTokenScorer:
    """Scores a fragment's first token, by its frequency in the corpus alone."""

    def __init__(self, vocabulary: Vocabulary, method: LogZMethod) -> None:
        self._vocabulary = vocabulary
        self._method = method
        self._log_unigram = np.log(vocabulary.unigram())

    def __call__(self, ids: Ids) -> Doubles:
        log_frequencies: Doubles = self._log_unigram[self._vocabulary.replace_oov(ids)]
        return log_frequencies + self._method.spelling_log_probs(ids)


class FragmentScorer:
    """A `TokenScorer` for which each line is a fragment.

    The model reads <unk> before each, so that it does not take it for the beginning of a line.
    """

    def __init__(
        self, score_lines: TokenScorer, vocabulary: Vocabulary, method: LogZMethod
    ) -> None:
        self._score_lines = score_lines
        self._vocabulary = vocabulary
        self._score_first_tokens = FirstTokenScorer(vocabulary, method)

    def __call__(self, ids: Ids, record_ends: Indices, document_starts: Indices) -> Doubles:
        line_ends = np.flatnonzero(ids == self._vocabulary.end_id) + 1
        line_starts = np.append(0, line_ends[:-1])
        with_unks = np.insert(ids, line_starts, self._vocabulary.unk_id)
        unk_positions = line_starts + np.arange(len(line_starts))
        one_record = np.array([len(with_unks)])
        log_probs = self._score_lines(with_unks, one_record, document_starts)
        log_probs = np.delete(log_probs, unk_positions)
        log_probs[line_starts] = self._score_first_tokens(ids[line_starts])
        return log_probs
