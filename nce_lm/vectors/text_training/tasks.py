"""What the trainer needs from a source of partners: a teacher, or pairs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from nce_lm.base.arrays import Floats, Integers
from nce_lm.embedding.bags import Bags
from nce_lm.embedding.encoders import SubwordEncoder
from nce_lm.storage.tensors import Arrays
from nce_lm.vectors.text_training.learner import BATCH_TEXTS, TableLearner, count_texts_with_row
from nce_lm.vectors.word_vectors import unit_rows

MIN_RECORDS_TO_HOLD_OUT = 100
_HELD_OUT_FRACTION = 0.05
_MIN_HELD_OUT = 20
_MAX_HELD_OUT = 300


class Task(ABC):
    """Texts with their partners. It is first *prepared*, which may take long, and then learnt."""

    encoder: SubwordEncoder
    dim: int
    default_epochs: float
    default_rate: float

    def prepare(self, deadline: float) -> Iterator[float]:
        """Do the slow work that comes before the first step, and yield the fraction that is done.

        The caller may stop at any yield, and go on later from the `state`. By the `deadline`, which
        is a time of `time.monotonic`, it makes do with what it has.
        """
        return iter(())

    def state(self) -> Arrays:
        """Return what `prepare` has done so far."""
        return {}

    def load_state(self, state: Arrays) -> None:  # noqa: B027
        """Go back to a saved `state`."""

    @abstractmethod
    def make_learner(self) -> TableLearner:
        """Return a learner with the table to start from. The task must have been prepared."""

    @property
    @abstractmethod
    def num_records(self) -> int:
        """How many texts or pairs it has, with those that are held out."""

    @abstractmethod
    def learn(
        self, learner: TableLearner, batch: Integers, rate: float, random: np.random.Generator
    ) -> float:
        """Take a step on the records with those indices, and return its mean loss."""

    @abstractmethod
    def measure(self, table: Floats) -> float:
        """Return how well a table does on the held-out records, from 0 to 1."""

    @property
    def num_held_out(self) -> int:
        """How many of the first records are not learnt from."""
        if self.num_records < MIN_RECORDS_TO_HOLD_OUT:
            return 0
        return int(np.clip(_HELD_OUT_FRACTION * self.num_records, _MIN_HELD_OUT, _MAX_HELD_OUT))

    @property
    def steps_per_epoch(self) -> int:
        return max((self.num_records - self.num_held_out) // BATCH_TEXTS, 1)

    def list_batches(self, seed: int, epoch: int) -> list[Integers]:
        """Return the indices of each step's records in that epoch."""
        indices = np.arange(self.num_held_out, self.num_records)
        np.random.default_rng([seed, epoch]).shuffle(indices)
        return np.array_split(indices, self.steps_per_epoch)


def find_shared_rows(records: Bags, encoder: SubwordEncoder) -> tuple[Integers, Integers]:
    """Return how many records have each row, and how often it occurs in all.

    Both are 0 for a row that only one record has. That row is then left as it would be without the
    record, so that the table does not give away a word of one text.
    """
    num_rows = len(encoder.tokens)
    num_records = count_texts_with_row(records, num_rows)
    is_shared = num_records > 1
    if encoder.unk_id is not None:
        is_shared[encoder.unk_id] = False
    return num_records * is_shared, np.bincount(records.rows, minlength=num_rows) * is_shared


def embed_bags(bags: Bags, table: Floats) -> Floats:
    return unit_rows(bags.sums(table))
