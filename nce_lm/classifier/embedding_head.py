"""The part of a classifier that reads a text's embedding. `--init-from` with vectors gives it one.

    score = own_weight · (the score of the classifier's own features) + vector · embedding + bias

`training/head_fitting.py` fits it.
"""

from typing import NamedTuple, Self

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Floats
from nce_lm.embedding.table import TextEmbeddings
from nce_lm.io.packed import PackedTexts
from nce_lm.storage.tensors import Arrays, arrays_under, with_prefix


class EmbeddingHead(NamedTuple):
    """A linear layer over text embeddings, which are never changed."""

    embeddings: TextEmbeddings
    vectors: Floats  # [labels, the embeddings' dim]
    biases: Floats  # [labels]
    own_weight: float = 1.0

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self | None:
        """Return the head among a stored classifier's arrays, or None if it has none."""
        if "head/vectors" not in arrays:
            return None
        embeddings = TextEmbeddings.from_arrays(arrays_under("embeddings", arrays))
        own_weight = float(arrays["head/own_weight"])
        return cls(embeddings, arrays["head/vectors"], arrays["head/biases"], own_weight)

    def as_arrays(self) -> Arrays:
        """Return the arrays that a stored classifier has for it."""
        return with_prefix("embeddings", self.embeddings.as_arrays()) | {
            "head/vectors": self.vectors,
            "head/biases": self.biases,
            "head/own_weight": np.array(self.own_weight, np.float32),
        }


def embed_texts(embeddings: TextEmbeddings | None, texts: core.Texts) -> Floats | tuple[()]:
    """Return the texts' embeddings as the core takes them, which is nothing if a model has none."""
    if embeddings is None:
        return ()
    return embeddings.embed(PackedTexts(*texts.copy_range(0, len(texts))))
