"""Learns from pairs of texts, such as questions and their answers."""

import numpy as np

from nce_lm.base.arrays import Floats, Integers
from nce_lm.embedding.encoders import SubwordEncoder
from nce_lm.vectors.text_training import spans
from nce_lm.vectors.text_training.learner import TableLearner
from nce_lm.vectors.text_training.sampling import Sample
from nce_lm.vectors.text_training.tasks import Task, embed_bags, find_shared_rows
from nce_lm.vectors.text_training.word_pieces import CONTINUATION_MARK
from nce_lm.vectors.word_vectors import row_norms

MIN_PAIRS = 20

# A new table gets about this many steps, within the limits on its epochs. One that is trained
# further should keep what it knows, so it gets fewer steps and smaller ones.
_STEPS = 200
_MIN_EPOCHS = 3
_MAX_EPOCHS = 40
_RATE = 0.5
_FURTHER_STEPS = 100
_FURTHER_RATE = 0.15


class PairTask(Task):
    """Ranks each text's partner above those of the batch's other texts.

    A few pairs would soon be known by heart, so each step also learns from spans of the same texts.
    """

    def __init__(
        self, sample: Sample, encoder: SubwordEncoder, dim: int, seed: int, table: Floats | None
    ) -> None:
        """`table` is that of an earlier model, if this one starts from one."""
        self.encoder = encoder
        self.dim = dim
        self._seed = seed
        self._earlier_table = table
        self._firsts, self._seconds = map(encoder.encode, sample.columns)
        # The two texts of each training pair, as one.
        training = np.arange(self.num_held_out, self.num_records)
        self._whole_pairs = self._firsts.select(training).joined(self._seconds.select(training))

        steps = _STEPS if table is None else _FURTHER_STEPS
        self.default_epochs = min(max(steps // self.steps_per_epoch, _MIN_EPOCHS), _MAX_EPOCHS)
        self.default_rate = _RATE if table is None else _FURTHER_RATE

    @property
    def num_records(self) -> int:
        return len(self._firsts.sizes)

    def make_learner(self) -> TableLearner:
        num_pairs_with_row, _ = find_shared_rows(self._whole_pairs, self.encoder)
        if self._earlier_table is None:
            table = spans.initial_table(
                spellings=[token.removeprefix(CONTINUATION_MARK) for token in self.encoder.tokens],
                num_texts_with_row=num_pairs_with_row,
                num_texts=self.num_records,
                dim=self.dim,
                random=np.random.default_rng(self._seed),
            )
            table[self.encoder.unk_id] = 0
        else:
            table = self._earlier_table / row_norms(self._earlier_table).mean()
        return TableLearner(table, num_pairs_with_row > 0, spans.INERTIA)

    def learn(
        self, learner: TableLearner, batch: Integers, rate: float, random: np.random.Generator
    ) -> float:
        spans.learn_spans(learner, self._whole_pairs, rate, random)
        return learner.learn_pairs(self._firsts.select(batch), self._seconds.select(batch), rate)

    def measure(self, table: Floats) -> float:
        """Return the fraction of the first texts whose partner is the nearest of all partners."""
        held_out = np.arange(self.num_held_out)
        firsts = embed_bags(self._firsts.select(held_out), table)
        cosines = firsts @ embed_bags(self._seconds.select(held_out), table).T
        # A partner that several pairs have ties with its copies, and counts as right.
        own_cosines = cosines.diagonal()
        return float(np.mean((own_cosines >= cosines.max(1)) & (own_cosines > 0)))
