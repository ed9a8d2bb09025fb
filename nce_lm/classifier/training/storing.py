"""Reads the examples into the temporary files of `Examples`.

Which labels there are is known only when all the training text has been read: two spellings may
prove to be one label, and a scorer's labels depend on all the scores. So the labels are written in
a second pass, from the names or the scores that the first has saved.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain

import numpy as np

from nce_lm.base.arrays import Array, Integers
from nce_lm.base.errors import log
from nce_lm.base.names import option
from nce_lm.base.strings import format_count
from nce_lm.classifier.copies import MAX_TEXT_BYTES
from nce_lm.classifier.example import Example
from nce_lm.classifier.label_sets import LabelMatcher, settle_labels
from nce_lm.classifier.packed_examples import ExampleBatch, PackedExamples
from nce_lm.classifier.score_scale import ScoreScale
from nce_lm.classifier.training.disk_arrays import NewArray, disk_arrays
from nce_lm.classifier.training.examples import Examples, Role
from nce_lm.io.packed import PackedTexts

_NUM_FIRST_OF_LABEL = 2  # See `Role.FIRST_OF_LABEL`.
_BLOCK_EXAMPLES = 1 << 15

# Given a block of examples, it returns the index in the block and the label's id, for each label
# of each example, in order.
_FindLabels = Callable[[slice], tuple[Integers, Integers]]


def store_examples(
    batches_by_role: Mapping[Role, Iterable[ExampleBatch]],
    read_validation: Callable[[list[str]], Iterable[list[Example]]],
    parent_labels: Sequence[str],
    parent_scale: ScoreScale | None,
) -> Examples:
    """Read the training batches, and then those that `read_validation` gives for their labels.

    The parent's labels keep their ids, and new labels follow them.
    """
    with disk_arrays() as new_array:
        writer = _ExampleWriter(new_array, parent_labels)
        for role, batches in batches_by_role.items():
            for batch in batches:
                writer.add_training(batch, role)
        writer.settle_labels(parent_scale)
        for batch in read_validation(writer.label_names):
            writer.add_validation(batch)
        examples = writer.finish()
    if writer.num_blank:
        log.warning(
            f"left out {format_count(writer.num_blank, 'example')} with a label and no text."
        )
    if writer.num_with_unknown_labels:
        log.warning(
            f"left out {format_count(writer.num_with_unknown_labels, 'example')} of "
            f"{option('--valid')} with only labels that the training text lacks."
        )
    return examples


class _Lists:
    """A list of ids for each example, in temporary files."""

    def __init__(self, new_array: NewArray) -> None:
        self.ids = new_array(np.int32)
        self.offsets = new_array(np.int64)
        self.offsets.extend([0])

    def extend(self, ids: Sequence[int] | Array, sizes: Sequence[int] | Array) -> None:
        self.offsets.extend(len(self.ids) + np.cumsum(sizes, dtype=np.int64))
        self.ids.extend(ids)


class _ExampleWriter:
    """Builds the arrays of `Examples`, and counts the examples that it has to leave out."""

    def __init__(self, new_array: NewArray, parent_labels: Sequence[str]) -> None:
        self._text_bytes = new_array(np.uint8)
        self._text_offsets = new_array(np.int64)
        self._text_offsets.extend([0])
        self._roles = new_array(np.int8)
        self._text_hashes = new_array(np.uint32)
        self._group_hashes = new_array(np.uint32)
        self._scores = new_array(np.float64)
        self._names = _Lists(new_array)  # As the training text has them.
        self._labels = _Lists(new_array)

        self._name_ids: dict[str, int] = {}
        self._name_counts = Counter[str]()
        self._has_lists = False
        self._num_training = 0
        self._scale: ScoreScale | None = None
        self._label_counts = np.zeros(0, np.int64)
        self.label_names = list(parent_labels)
        self.num_blank = 0
        self.num_with_unknown_labels = 0

    def add_training(self, batch: ExampleBatch, role: Role) -> None:
        if not isinstance(batch, PackedExamples):
            batch = PackedExamples.from_examples(batch)
        self.num_blank += len(batch.blanks)
        self._num_training += len(batch.texts)
        self._write_texts(batch, role, batch.text_hashes)
        name_counts = np.bincount(batch.name_ids).tolist()
        self._name_counts.update(dict(zip(batch.names, name_counts, strict=True)))
        self._has_lists |= role == Role.ORDINARY and bool((batch.num_labels != 1).any())
        ids = self._name_ids
        overall_ids = np.array([ids.setdefault(name, len(ids)) for name in batch.names], np.int32)
        self._names.extend(overall_ids[batch.name_ids], batch.num_labels)

    def settle_labels(self, parent_scale: ScoreScale | None) -> None:
        """Decide which labels there are, and write those of the training examples."""
        if len(self._scores):
            self._scale = ScoreScale.from_scores(self._scores.mapped(), parent_scale)
            self.label_names = self._scale.label_names
            find_labels = self._labels_by_score(self._scale)
        else:
            find_labels = self._labels_by_name()
        self._label_counts = np.zeros(len(self.label_names), np.int64)
        roles = self._roles.mapped()
        for start in range(0, self._num_training, _BLOCK_EXAMPLES):
            block = slice(start, min(start + _BLOCK_EXAMPLES, self._num_training))
            owners, label_ids = find_labels(block)
            self._labels.extend(label_ids, np.bincount(owners, minlength=block.stop - start))
            may_be_first = self._label_counts[label_ids] < _NUM_FIRST_OF_LABEL
            rare_ids = label_ids[may_be_first]
            earlier_counts = self._label_counts[rare_ids] + _count_earlier_equals(rare_ids)
            first_examples = start + owners[may_be_first][earlier_counts < _NUM_FIRST_OF_LABEL]
            roles[first_examples] = np.maximum(roles[first_examples], Role.FIRST_OF_LABEL)
            self._label_counts += np.bincount(label_ids, minlength=len(self.label_names))

    def add_validation(self, batch: list[Example]) -> None:
        matcher = LabelMatcher(self.label_names)
        ids_by_name = {name: index for index, name in enumerate(self.label_names)}
        examples = []
        label_lists = []
        for example in batch:
            if not example.text:
                self.num_blank += 1
                continue
            if self._scale and example.score is not None:
                label_ids = np.flatnonzero(example.score >= self._scale.thresholds).tolist()
            else:
                names = matcher.match(example.labels)
                label_ids = [ids_by_name[name] for name in names if name in ids_by_name]
            if example.labels and not label_ids:
                self.num_with_unknown_labels += 1
                continue
            examples.append(example)
            label_lists.append(label_ids)
        packed = PackedExamples.from_examples(examples)
        self._write_texts(packed, Role.VALIDATION, np.zeros(len(examples), np.uint32))
        self._labels.extend(list(chain.from_iterable(label_lists)), list(map(len, label_lists)))

    def finish(self) -> Examples:
        return Examples(
            text_bytes=self._text_bytes.mapped(),
            text_offsets=self._text_offsets.mapped(),
            label_ids=self._labels.ids.mapped(),
            label_offsets=self._labels.offsets.mapped(),
            roles=self._roles.mapped(),
            text_hashes=self._text_hashes.mapped(),
            group_hashes=self._group_hashes.mapped(),
            label_names=self.label_names,
            label_counts=self._label_counts,
            num_training=self._num_training,
            scale=self._scale,
            scores=self._scores.mapped(),
        )

    def _write_texts(self, examples: PackedExamples, role: Role, hashes: Array) -> None:
        texts = examples.texts
        if (texts.sizes > MAX_TEXT_BYTES).any():
            texts = PackedTexts.from_texts([text[:MAX_TEXT_BYTES] for text in texts])
        self._text_offsets.extend(len(self._text_bytes) + texts.ends)
        self._text_bytes.extend(np.frombuffer(texts.data, np.uint8))
        self._roles.extend(np.full(len(texts), role))
        self._text_hashes.extend(hashes)
        self._group_hashes.extend(hashes)  # Until near copies are found, each text is a group.
        self._scores.extend(examples.scores)

    def _labels_by_score(self, scale: ScoreScale) -> _FindLabels:
        scores = self._scores.mapped()

        def find_labels(block: slice) -> tuple[Integers, Integers]:
            owners, label_ids = np.nonzero(scores[block, None] >= scale.thresholds)
            return owners, label_ids

        return find_labels

    def _labels_by_name(self) -> _FindLabels:
        """Add the new labels to `label_names`, and return the function that finds them."""
        labels_by_name = settle_labels(self._name_counts, self._has_lists, self.label_names)
        all_labels = list(chain.from_iterable(labels_by_name.values()))
        self.label_names = list(dict.fromkeys(self.label_names + all_labels))
        label_ids = {label: index for index, label in enumerate(self.label_names)}
        # The labels of the name with id n are the `sizes[n]` from `flat_ids[starts[n]]` on.
        flat_ids = np.array([label_ids[label] for label in all_labels], np.int64)
        sizes = np.array(list(map(len, labels_by_name.values())), np.int64)
        starts = np.cumsum(sizes) - sizes
        name_ids, name_offsets = self._names.ids.mapped(), self._names.offsets.mapped()

        def find_labels(block: slice) -> tuple[Integers, Integers]:
            offsets = name_offsets[block.start : block.stop + 1]
            names = name_ids[offsets[0] : offsets[-1]]
            owners = np.arange(len(offsets) - 1).repeat(np.diff(offsets)).repeat(sizes[names])
            name_places = np.arange(len(names)).repeat(sizes[names])
            labels = flat_ids[starts[names[name_places]] + _count_earlier_equals(name_places)]
            is_new = _count_earlier_equals(owners * len(label_ids) + labels) == 0
            return owners[is_new], labels[is_new]

        return find_labels


def _count_earlier_equals(values: Integers) -> Integers:
    """Return, for each value, how many times it has come before. None may be negative."""
    order = np.argsort(values, kind="stable")
    sorted_values = values[order]
    counts = np.empty(len(values), np.int64)
    places = np.arange(len(values))
    starts_run = np.diff(sorted_values, prepend=-1) != 0
    run_starts = np.maximum.accumulate(np.where(starts_run, places, 0))
    counts[order] = places - run_starts
    return counts
