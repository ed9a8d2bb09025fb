"""The examples to train on. They lie in temporary files, so that memory need not hold them all."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Array, Doubles, Ids, Integers
from nce_lm.base.properties import cached_property
from nce_lm.classifier.example import Example
from nce_lm.classifier.score_scale import ScoreScale

# Work on all the examples goes a block at a time. Blocks are small, so that there are enough for
# many threads, and so that the results of all the threads fit in little memory.
_BLOCK_BYTES = 1 << 19
BLOCK_EXAMPLES = 1 << 18

_MAX_EVENLY_SPACED_BYTES = 16 << 20

# Up to this many labels for each text, on average, second labels pass for mistakes.
_MAX_EXCLUSIVE_LABELS_PER_TEXT = 1.01


class Role(IntEnum):
    """What an example may be used for.

    The roles from ORDINARY on are those of training examples. The higher such a role is, the more
    reason there is not to hold the example out.
    """

    UNUSED = -2  # It is from --valid, but is a copy of a training text.
    VALIDATION = -1  # It is from --valid.
    ORDINARY = 0
    FIRST_OF_LABEL = 1  # It is one of its label's first two, which every trial must learn from.
    SEEN_BY_PARENT = 2  # The parent may have learnt it, so it can never be held out.
    KEPT_BY_PARENT = 3  # It is one of the few examples that the parent's run folder has kept.


@dataclass(frozen=True)
class Examples:
    """Labelled texts. The training examples come first, and those of --valid last.

    `grouping.py` changes the `roles` and the `group_hashes` in place, when it has found the copies.
    """

    # The text of example i is text_bytes[text_offsets[i] : text_offsets[i + 1]]. Its labels lie in
    # `label_ids` in the same way.
    text_bytes: Array
    text_offsets: Integers
    label_ids: Ids
    label_offsets: Integers

    # Each of these has an entry for each example. The hashes have 32 bits, and are 0 for --valid.
    roles: Array
    text_hashes: Array  # Only exact copies have the same one.
    group_hashes: Array  # Near copies have the same one too. Any range of them is a fair sample.

    label_names: list[str]
    label_counts: Integers  # How many training examples have each label.
    num_training: int

    # A scorer has these. An example's labels are then the thresholds that its score reaches.
    scale: ScoreScale | None
    scores: Doubles

    def __len__(self) -> int:
        return len(self.roles)

    def __getitem__(self, index: int) -> Example:
        text = self.text_bytes[self.text_offsets[index] : self.text_offsets[index + 1]]
        label_ids = self.label_ids[self.label_offsets[index] : self.label_offsets[index + 1]]
        labels = [self.label_names[label] for label in label_ids.tolist()]
        return Example(text.tobytes(), labels, float(self.scores[index]) if self.scale else None)

    @property
    def texts(self) -> core.Texts:
        """All the texts, in the form that the core takes."""
        return core.Texts(self.text_bytes, self.text_offsets)

    @property
    def training_bytes(self) -> int:
        """The size of the training examples' texts."""
        return int(self.text_offsets[self.num_training])

    @property
    def num_labels(self) -> int:
        """How many distinct labels there are, with any that only the parent has."""
        return len(self.label_names)

    @property
    def have_several_labels(self) -> bool:
        """Whether more than a stray few of the training texts have more than one label."""
        return bool(self.label_counts.sum() > _MAX_EXCLUSIVE_LABELS_PER_TEXT * self.num_training)

    @property
    def score_range(self) -> list[float] | None:
        """For a scorer, the lowest and the highest of its training scores."""
        return [self.scale.lowest, self.scale.highest] if self.scale else None

    @cached_property
    def may_lack_labels(self) -> bool:
        """Whether some training texts have none of the labels. That needs a sigmoid for each."""
        offsets = self.label_offsets[: self.num_training + 1]
        return bool(self.scale or (offsets[1:] == offsets[:-1]).any())

    def text_sizes(self, indices: Integers) -> Integers:
        """Return the number of bytes in each of those examples' texts."""
        return self.text_offsets[indices + 1] - self.text_offsets[indices]

    def training_blocks(self) -> Iterator[slice]:
        """Yield consecutive slices of the training examples, each with about 0.5 MB of text."""
        start = 0
        while start < self.num_training:
            stop = int(self.text_offsets.searchsorted(self.text_offsets[start] + _BLOCK_BYTES))
            stop = min(stop, start + BLOCK_EXAMPLES, self.num_training)
            yield slice(start, stop)
            start = stop

    def evenly_spaced(self, max_examples: int) -> Integers:
        """Return the indices of training examples that lie evenly apart, of about 16 MB at most."""
        num_affordable = _MAX_EVENLY_SPACED_BYTES * self.num_training // self.training_bytes
        num_chosen = max(min(max_examples, num_affordable, self.num_training), 1)
        return np.arange(num_chosen) * self.num_training // num_chosen
