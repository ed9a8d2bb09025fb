"""Chooses subsets of the examples: those that a model learns from, and those that are held out.

Examples are held out by their group hashes. So a text and its near copies are always on the same
side of a split, wherever they lie in the file.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Booleans, Integers
from nce_lm.classifier.copies import HASH_RANGE
from nce_lm.classifier.example import Example
from nce_lm.classifier.training.examples import BLOCK_EXAMPLES, Examples, Role

ENOUGH_HELD_OUT = 200  # So many examples are enough to tune and to calibrate on.

# The fraction of the training examples that is held out. It is lower for a large text, because the
# final model then never learns from them.
_HELD_OUT_FRACTION = 0.15
_HELD_OUT_FRACTION_OF_LARGE_TEXT = 0.05
_MAX_HELD_OUT = 10_000

# The examples that a run folder keeps, and the bytes of each.
_MAX_KEPT_EXAMPLES = 5000
_MIN_KEPT_PER_LABEL = 2
_MAX_KEPT_BYTES = 2000

_INVERSE_GOLDEN_RATIO = 0.618


class Sample(NamedTuple):
    """A subset of the examples."""

    examples: Examples
    is_member: Booleans  # [examples]

    @property
    def size(self) -> int:
        """The number of its examples."""
        return int(np.count_nonzero(self.is_member))

    @property
    def num_groups(self) -> int:
        """The number of its examples if copies count once. This is slow for a large sample."""
        is_validation = self.examples.roles[self.is_member] == Role.VALIDATION
        group_hashes = self.examples.group_hashes[self.is_member]
        # The examples of --valid are not compared with each other, so each is a group.
        return len(np.unique(group_hashes[~is_validation])) + int(is_validation.sum())

    def first_shuffled(self, max_examples: int) -> list[int]:
        """Return the indices of up to so many of its examples, chosen at random."""
        indices: list[int] = []
        for block in self.shuffled_blocks():
            indices += block[: max_examples - len(indices)].tolist()
        return indices

    def shuffled_blocks(self, seed: int = 0) -> Iterator[Integers]:
        """Yield the indices of its examples in a random order, a block at a time.

        A permutation of all the examples would take much memory. Instead, step i of a walk visits
        example (origin + i · stride) mod n. The stride is coprime with n, so the walk visits each
        example once. It is near n / the golden ratio, so any block of steps is spread evenly over
        the file. Each block is then shuffled.
        """
        random = np.random.default_rng(seed)
        num_examples = len(self.examples)
        stride = int(_INVERSE_GOLDEN_RATIO * num_examples)
        while math.gcd(stride, num_examples) != 1:
            stride += 1
        origin = int(random.integers(num_examples))
        for first_step in range(0, num_examples, BLOCK_EXAMPLES):
            block_origin = origin + first_step * stride % num_examples
            steps = np.arange(min(BLOCK_EXAMPLES, num_examples - first_step))
            indices = (block_origin + steps * stride) % num_examples
            yield random.permutation(indices[self.is_member[indices]])


def training_examples(examples: Examples) -> Sample:
    """Return all the examples that are not from --valid."""
    return Sample(examples, examples.roles >= Role.ORDINARY)


def validation_examples(examples: Examples) -> Sample:
    """Return the examples from --valid, without any copies of training texts."""
    return Sample(examples, examples.roles == Role.VALIDATION)


def new_examples(examples: Examples) -> Sample:
    """Return the training examples that the parent is sure not to have learnt."""
    roles = examples.roles
    return Sample(examples, (roles >= Role.ORDINARY) & (roles < Role.SEEN_BY_PARENT))


class Split(NamedTuple):
    """How the examples are divided for tuning and calibration."""

    held_out: Sample  # Those of --valid and, if they are too few, some training examples.
    rest: Sample  # The training examples that are not held out.
    for_trials: Sample  # As much of the rest as each trial can afford to learn from.
    holds_out_training_examples: bool
    is_small: bool  # Whether the trials can afford all of the rest.


def split_examples(examples: Examples, max_trial_bytes: float) -> Split:
    """Divide the examples, given how much text one trial may learn from."""
    is_small = (1 - _HELD_OUT_FRACTION) * examples.training_bytes <= max_trial_bytes

    validation = validation_examples(examples)
    is_held_out = validation.is_member
    holds_out_training_examples = validation.size < ENOUGH_HELD_OUT
    if holds_out_training_examples:
        max_fraction = _HELD_OUT_FRACTION if is_small else _HELD_OUT_FRACTION_OF_LARGE_TEXT
        fraction = min(max_fraction, _MAX_HELD_OUT / examples.num_training)
        has_low_hash = examples.group_hashes < fraction * HASH_RANGE
        is_held_out = is_held_out | (has_low_hash & (examples.roles == Role.ORDINARY))
    held_out = Sample(examples, is_held_out)
    rest = Sample(examples, training_examples(examples).is_member & ~is_held_out)

    for_trials = rest
    if not is_small:
        affordable_fraction = max_trial_bytes / examples.training_bytes
        has_high_hash = examples.group_hashes >= (1 - affordable_fraction) * HASH_RANGE
        is_first_of_label = examples.roles == Role.FIRST_OF_LABEL
        for_trials = Sample(examples, rest.is_member & (has_high_hash | is_first_of_label))
    return Split(held_out, rest, for_trials, holds_out_training_examples, is_small)


def split_for_fold(examples: Examples, fold: int, num_folds: int) -> tuple[Sample, Sample]:
    """Return the examples that one fold's model learns from, and those that it holds out."""
    folds = np.floor(examples.group_hashes / HASH_RANGE * num_folds)
    is_held_out = new_examples(examples).is_member & (folds == fold)
    is_learnt = training_examples(examples).is_member & ~is_held_out
    return Sample(examples, is_learnt), Sample(examples, is_held_out)


def choose_kept_examples(examples: Examples) -> list[Example]:
    """Return a random sample, in which long texts are cut. A classifier's is balanced by label."""
    if examples.scale:
        indices = training_examples(examples).first_shuffled(_MAX_KEPT_EXAMPLES)
    else:
        indices = _choose_from_each_label(examples)
    chosen = map(examples.__getitem__, indices)
    return [example._replace(text=example.text[:_MAX_KEPT_BYTES]) for example in chosen]


def _choose_from_each_label(examples: Examples) -> list[int]:
    quota = max(_MAX_KEPT_EXAMPLES // examples.num_labels, _MIN_KEPT_PER_LABEL)
    no_label = examples.num_labels  # The texts with none of the labels have a quota too.
    num_taken = np.zeros(examples.num_labels + 1, np.int64)
    chosen = []
    for indices in _in_small_parts(training_examples(examples).shuffled_blocks()):
        starts = examples.label_offsets[indices]
        ends = examples.label_offsets[indices + 1]
        # The loop below is slow, so it skips the examples whose only label had its quota already.
        first_labels = np.where(
            ends > starts, examples.label_ids.take(starts, mode="clip"), no_label
        )
        may_be_needed = (num_taken[first_labels] < quota) | (ends - starts > 1)
        candidates = np.stack([indices, starts, ends], axis=1)[may_be_needed]
        for index, start, end in candidates.tolist():
            label_ids = examples.label_ids[start:end].tolist() or [no_label]
            fewest_taken = min(map(num_taken.item, label_ids))  # This is quicker than indexing.
            if fewest_taken < quota:
                num_taken[label_ids] += 1
                chosen.append(index)
    return chosen


def _in_small_parts(blocks: Iterable[Integers]) -> Iterator[Integers]:
    """Yield the blocks' indices in parts that have about as many as are kept."""
    for block in blocks:
        for start in range(0, len(block), _MAX_KEPT_EXAMPLES):
            yield block[start : start + _MAX_KEPT_EXAMPLES]
