"""Gives a run of word vectors a second matrix, which is for embedding texts.

Word vectors say which words can stand in each other's place. A search needs to know which words
tell texts apart, and which come in the same ones. `spans.py` learns that in a second or two.
"""

import numpy as np

from nce_lm.base.arrays import Floats
from nce_lm.base.progress import progress_task
from nce_lm.base.units import parse_duration
from nce_lm.config.schema import Config
from nce_lm.embedding.bags import NO_ROW, Bags
from nce_lm.text.corpus import Corpus
from nce_lm.vectors.text_training import spans
from nce_lm.vectors.text_training.learner import TableLearner, count_texts_with_row
from nce_lm.vectors.weights import real_word_ids

# The lines come from stretches all over the corpus. A very long one counts as several.
_STRETCH_TOKENS = 1 << 13
_MAX_STRETCHES = 256
_MAX_LINE_TOKENS = 512
# Spans are taken only from lines of this many tokens. Those of shorter lines say little about their
# words' topics, and would undo what the word vectors know.
_MIN_LINE_TOKENS = 40
_MIN_LONG_LINES = 100

_TOKENS_PER_STEP = 400  # There is a step for each so many tokens of long lines.
_MAX_STEPS = 600
_SECONDS_PER_STEP = 3e-3
_MAX_TIME_FRACTION = 0.1


def estimate_seconds(plan: Config, corpus: Corpus) -> float:
    """Return about how long `train_text_matrix` will take, if the corpus has long lines."""
    return _SECONDS_PER_STEP * _count_steps(plan, len(corpus.text.ids))


def train_text_matrix(plan: Config, corpus: Corpus, word_matrix: Floats) -> Floats:
    """Return what each word adds to a text, given the words' finished vectors."""
    word_ids = real_word_ids(corpus.vocabulary)
    lines = _sample_lines(corpus, word_ids)
    num_lines = len(lines.sizes)
    random = np.random.default_rng(plan.train.seed)
    table = spans.initial_table(
        spellings=[corpus.vocabulary.words[word_id] for word_id in word_ids],
        num_texts_with_row=count_texts_with_row(lines, len(word_ids)),
        num_texts=num_lines,
        dim=word_matrix.shape[1],
        random=random,
        meanings=word_matrix,
    )
    long_lines = lines.select(np.flatnonzero(lines.sizes >= _MIN_LINE_TOKENS))
    if len(long_lines.sizes) < _MIN_LONG_LINES:
        return table

    learner = TableLearner(table, np.ones(len(table), bool), spans.INERTIA)
    num_steps = _count_steps(plan, len(long_lines.rows))
    with progress_task("Learning to embed texts", num_steps) as update:
        for step in range(num_steps):
            spans.learn_spans(learner, long_lines, spans.RATE * (1 - step / num_steps), random)
            update(step + 1)
    return learner.table


def _count_steps(plan: Config, num_tokens: int) -> int:
    num_steps = min(num_tokens // _TOKENS_PER_STEP, _MAX_STEPS)
    if plan.train.time:
        seconds = _MAX_TIME_FRACTION * parse_duration(plan.train.time)
        return min(num_steps, int(seconds / _SECONDS_PER_STEP))
    return num_steps


def _sample_lines(corpus: Corpus, word_ids: list[int]) -> Bags:
    """Return some of the corpus's lines, as rows of a table that has only those words."""
    ids = corpus.text.ids
    if len(ids) > _MAX_STRETCHES * _STRETCH_TOKENS:
        starts = np.linspace(0, len(ids) - _STRETCH_TOKENS, _MAX_STRETCHES).astype(np.int64)
        ids = np.concatenate([ids[start : start + _STRETCH_TOKENS] for start in starts])

    positions = np.arange(len(ids))
    opens_line = np.append(True, ids[:-1] == corpus.vocabulary.end_id)
    positions_in_line = positions - np.maximum.accumulate(positions * opens_line)
    line_ids = np.cumsum(positions_in_line % _MAX_LINE_TOKENS == 0) - 1

    row_by_id = np.full(len(corpus.vocabulary), NO_ROW, np.int32)
    row_by_id[word_ids] = np.arange(len(word_ids))
    return Bags.from_pairs(line_ids, row_by_id[ids], int(line_ids[-1]) + 1)
