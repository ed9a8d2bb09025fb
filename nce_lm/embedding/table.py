"""A tokenizer with a table of its tokens' vectors, which together embed any text."""

import zlib
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Floats
from nce_lm.base.properties import cached_property
from nce_lm.embedding.encoders import SubwordEncoder
from nce_lm.io.packed import PackedTexts
from nce_lm.storage.quantisation import FLOAT_BITS, dequantise, is_valid_tier, quantise
from nce_lm.storage.tensors import Arrays, decompress_text

_STORED_BITS = 8  # A text's cosine with what float32 would give is then over 0.9999.
_ROWS_AT_ONCE = 1 << 12  # This keeps the temporary arrays small.


class Embedder(Protocol):
    """Anything that embeds texts: `TextEmbeddings`, or the like for word vectors."""

    @property
    def dim(self) -> int: ...

    def embed(self, texts: PackedTexts, out: Floats | None = None) -> Floats:
        """Return [texts, dim] vectors of length 1, which are written to `out` if that is given.

        The texts must be clean. One that has no known token gets zeros. Threads may call this at
        the same time.
        """


@dataclass(frozen=True)
class TextEmbeddings:
    """The `Embedder` that other libraries call a static embedding model."""

    encoder: SubwordEncoder
    # Either "codes" of float32, or all of a tier of 8 bits as `storage/quantisation.py` has it.
    table: Arrays

    def __post_init__(self) -> None:
        """Raise ValueError if the table does not fit the tokenizer."""
        codes = self.table["codes"]
        if codes.ndim != 2 or len(codes) < len(self.encoder.tokens) or not codes.size:
            raise ValueError("its table does not have a row for each token")
        if not is_valid_tier(self.table, self.dim, self._bits):
            raise ValueError("the arrays of its table do not fit each other")
        _ = self._core_table

    @classmethod
    def from_floats(cls, encoder: SubwordEncoder, rows: Floats) -> Self:
        """Return the embeddings with exactly those rows, except that unknown text adds nothing."""
        rows = np.array(rows, np.float32)
        if encoder.unk_id is not None:
            rows[encoder.unk_id] = 0
        return cls(encoder, {"codes": rows})

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        """Return the embeddings that `as_arrays` has stored."""
        table = dict(arrays)
        definition = decompress_text(table.pop("tokenizer").data, "tokenizer").decode()
        return cls(SubwordEncoder(definition), table)

    def as_arrays(self) -> Arrays:
        """Return the table and the tokenizer as arrays, to be stored inside another model."""
        compressed = zlib.compress(self.encoder.definition.encode())
        return self.table | {"tokenizer": np.frombuffer(compressed, np.uint8)}

    @property
    def dim(self) -> int:
        return int(self.table["codes"].shape[1])

    def quantised(self) -> "TextEmbeddings":
        """Return the embeddings in a quarter of the memory, in which they are also quicker."""
        if self._bits == _STORED_BITS:
            return self
        rows = self.table["codes"]
        blocks = np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE))
        tiers = [quantise(block, _STORED_BITS, is_centred=False) for block in blocks]
        table = {
            "codes": np.concatenate([tier["codes"] for tier in tiers]),
            "scales": np.concatenate([tier["scales"] for tier in tiers]),
            "mean": tiers[0]["mean"],
        }
        return TextEmbeddings(self.encoder, table)

    def rows(self) -> Floats:
        """Return the [tokens, dim] numbers that the table stands for."""
        rows = self.table["codes"] if self._bits == FLOAT_BITS else dequantise(self.table, 8)
        return rows[: len(self.encoder.tokens)]

    def embed(self, texts: PackedTexts, out: Floats | None = None) -> Floats:
        """See `Embedder`."""
        if out is None:
            out = np.empty((len(texts), self.dim), np.float32)
        self._core_table.sum_bags(*self.encoder.encode(texts), True, out)
        return out

    @property
    def _bits(self) -> int:
        return _STORED_BITS if "scales" in self.table else FLOAT_BITS

    @cached_property
    def _core_table(self) -> core.EmbeddingTable:
        codes = self.table["codes"]
        scales = self.table.get("scales", ())
        mean = self.table.get("mean", ())
        tier = (len(codes), self._bits, codes.view(np.uint8), scales, mean)
        return core.EmbeddingTable([tier], len(codes), self.dim)
