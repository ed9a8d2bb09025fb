"""Holds a batch of examples in a few arrays, so that Python need not handle them one by one.

A worker process packs the examples that it has read. The main process can then receive and store
them in a small fraction of the time that reading took.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Self

import numpy as np

from nce_lm.base.arrays import Array, Doubles, Ids
from nce_lm.classifier.copies import hash_texts
from nce_lm.classifier.example import Example
from nce_lm.io.packed import PackedTexts


@dataclass(frozen=True)
class PackedExamples:
    """Examples. Those whose text is empty are kept apart, in `blanks`, and are in no array."""

    texts: PackedTexts
    text_hashes: Array
    names: list[str]  # The distinct labels, in the order in which they first come.
    name_ids: Ids  # The labels of each example in turn, as indices into `names`.
    num_labels: Ids  # How many labels each example has.
    scores: Doubles  # It is empty unless the examples have scores.
    blanks: list[Example]

    @classmethod
    def from_examples(cls, batch: Sequence[Example]) -> Self:
        examples = [example for example in batch if example.text]
        texts = [example.text for example in examples]
        labels = [name for example in examples for name in example.labels]
        ids_by_name = {name: index for index, name in enumerate(dict.fromkeys(labels))}
        return cls(
            texts=PackedTexts.from_texts(texts),
            text_hashes=hash_texts(texts),
            names=list(ids_by_name),
            name_ids=np.array([ids_by_name[name] for name in labels], np.int32),
            num_labels=np.array([len(example.labels) for example in examples], np.int32),
            scores=np.array([example.score for example in examples if example.score is not None]),
            blanks=[example for example in batch if not example.text],
        )

    def __iter__(self) -> Iterator[Example]:
        """Yield the examples again, with the blanks last."""
        labels = (self.names[name_id] for name_id in self.name_ids.tolist())
        scores = self.scores.tolist() or [None] * len(self.texts)
        for text, count, score in zip(self.texts, self.num_labels.tolist(), scores, strict=True):
            yield Example(text, list(islice(labels, count)), score)
        yield from self.blanks


ExampleBatch = list[Example] | PackedExamples


def distinct_labels(batch: ExampleBatch) -> set[str]:
    """Return the names of all the labels that the examples have."""
    if isinstance(batch, PackedExamples):
        return set(batch.names) | distinct_labels(batch.blanks)
    return {name for example in batch for name in example.labels}
