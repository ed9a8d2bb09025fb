"""The examples to train on. They lie in temporary files, so that memory need not hold them all."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Array, Ids, Integers
from nce_lm.base.errors import log
from nce_lm.base.names import option
from nce_lm.classifier.copies import MAX_TEXT_BYTES, hash_texts
from nce_lm.classifier.reading import Example
from nce_lm.classifier.training.disk_arrays import NewArray, disk_arrays

# Work on all the examples goes a block at a time. The core takes well under a second for so many
# bytes, so Ctrl-C is prompt.
BLOCK_BYTES = 4 << 20
BLOCK_EXAMPLES = 1 << 18

_MAX_EVENLY_SPACED_BYTES = 16 << 20

_NUM_FIRST_OF_LABEL = 2  # See `Role.FIRST_OF_LABEL`.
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

    def __len__(self) -> int:
        return len(self.roles)

    def __getitem__(self, index: int) -> Example:
        text = self.text_bytes[self.text_offsets[index] : self.text_offsets[index + 1]]
        label_ids = self.label_ids[self.label_offsets[index] : self.label_offsets[index + 1]]
        return Example(text.tobytes(), [self.label_names[label] for label in label_ids.tolist()])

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

    def training_blocks(self) -> Iterator[slice]:
        """Yield consecutive slices of the training examples, each with a few MB of text at most."""
        start = 0
        while start < self.num_training:
            stop = int(self.text_offsets.searchsorted(self.text_offsets[start] + BLOCK_BYTES))
            stop = min(stop, start + BLOCK_EXAMPLES, self.num_training)
            yield slice(start, stop)
            start = stop

    def evenly_spaced(self, max_examples: int) -> Integers:
        """Return the indices of training examples that lie evenly apart, of about 16 MB at most."""
        num_affordable = _MAX_EVENLY_SPACED_BYTES * self.num_training // self.training_bytes
        num_chosen = max(min(max_examples, num_affordable, self.num_training), 1)
        return np.arange(num_chosen) * self.num_training // num_chosen


def store_examples(
    batches_by_role: Mapping[Role, Iterable[list[Example]]], parent_labels: Sequence[str]
) -> Examples:
    """Read all the batches into temporary files. Those with the role VALIDATION must come last.

    The parent's labels keep their ids, and new labels follow them.
    """
    with disk_arrays() as new_array:
        writer = _ExampleWriter(new_array, parent_labels)
        for role, batches in batches_by_role.items():
            for batch in batches:
                writer.add(batch, role)
        examples = writer.finish()
    if writer.num_blank:
        log.warning(
            f"{writer.num_blank:,} of the examples have a label and no text, and are left out."
        )
    if writer.num_with_unknown_labels:
        log.warning(
            f"{writer.num_with_unknown_labels:,} examples of {option('--valid')} have only labels "
            "that the training text lacks, and are left out."
        )
    return examples


class _ExampleWriter:
    """Builds the arrays of `Examples`, and counts the examples that it has to leave out."""

    def __init__(self, new_array: NewArray, parent_labels: Sequence[str]) -> None:
        self._text_bytes = new_array(np.uint8)
        self._text_offsets = new_array(np.int64)
        self._label_ids = new_array(np.int32)
        self._label_offsets = new_array(np.int64)
        self._roles = new_array(np.int8)
        self._text_hashes = new_array(np.uint32)
        self._group_hashes = new_array(np.uint32)
        self._text_offsets.extend([0])
        self._label_offsets.extend([0])

        self._ids_by_name = {name: index for index, name in enumerate(parent_labels)}
        self._label_counts = Counter[str]()
        self._num_training = 0
        self.num_blank = 0
        self.num_with_unknown_labels = 0

    def add(self, batch: list[Example], role: Role) -> None:
        examples = [example for example in batch if example.text]
        self.num_blank += len(batch) - len(examples)
        if role == Role.VALIDATION:
            examples = self._drop_unknown_labels(examples)
            roles: list[Role] = [role] * len(examples)
            hashes = np.zeros(len(examples), np.uint32)
        else:
            self._num_training += len(examples)
            roles = self._count_labels_and_assign_roles(examples, role)
            hashes = hash_texts(example.text for example in examples)
        self._roles.extend(roles)
        self._text_hashes.extend(hashes)
        self._group_hashes.extend(hashes)  # Until near copies are found, each text is a group.
        self._write_texts(examples)
        self._write_labels(examples)

    def finish(self) -> Examples:
        label_names = list(self._ids_by_name)
        return Examples(
            text_bytes=self._text_bytes.mapped(),
            text_offsets=self._text_offsets.mapped(),
            label_ids=self._label_ids.mapped(),
            label_offsets=self._label_offsets.mapped(),
            roles=self._roles.mapped(),
            text_hashes=self._text_hashes.mapped(),
            group_hashes=self._group_hashes.mapped(),
            label_names=label_names,
            label_counts=np.array([self._label_counts[name] for name in label_names], np.int64),
            num_training=self._num_training,
        )

    def _count_labels_and_assign_roles(self, examples: list[Example], role: Role) -> list[Role]:
        """Give new labels their ids, and promote each label's first ordinary examples."""
        ids_by_name = self._ids_by_name
        counts = self._label_counts
        is_ordinary = role == Role.ORDINARY
        roles = [role] * len(examples)
        for index, example in enumerate(examples):
            for name in example.labels:
                ids_by_name.setdefault(name, len(ids_by_name))
                counts[name] += 1
                if is_ordinary and counts[name] <= _NUM_FIRST_OF_LABEL:
                    roles[index] = Role.FIRST_OF_LABEL
        return roles

    def _drop_unknown_labels(self, examples: list[Example]) -> list[Example]:
        """Return the examples with only the known labels, and without those that then have none."""
        remaining = []
        for text, labels in examples:
            known_labels = [name for name in labels if name in self._ids_by_name]
            if known_labels:
                remaining.append(Example(text, known_labels))
        self.num_with_unknown_labels += len(examples) - len(remaining)
        return remaining

    def _write_texts(self, examples: list[Example]) -> None:
        texts = [example.text[:MAX_TEXT_BYTES] for example in examples]
        self._text_offsets.extend(len(self._text_bytes) + np.cumsum([len(text) for text in texts]))
        self._text_bytes.extend(np.frombuffer(b"".join(texts), np.uint8))

    def _write_labels(self, examples: list[Example]) -> None:
        names = []
        ends = []
        for example in examples:
            names += example.labels
            ends.append(len(names))
        self._label_offsets.extend(len(self._label_ids) + np.array(ends, np.int64))
        self._label_ids.extend([self._ids_by_name[name] for name in names])
