"""fastText's supervised models, `.bin` and `.ftz`, with any loss."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Array, Floats, Ids
from nce_lm.base.errors import NceLmError
from nce_lm.classifier.model import FASTTEXT_SIGMOIDS, FASTTEXT_TREE, PREFIX, SOFTMAX, Labeller
from nce_lm.io.file_identity import file_stamp
from nce_lm.io.files import Source, mapped
from nce_lm.storage.fasttext_file import DAMAGE, Header, read_header

# For the losses hs, ns, softmax and ova.
_OUTPUTS = {1: FASTTEXT_TREE, 2: FASTTEXT_SIGMOIDS, 3: SOFTMAX, 4: FASTTEXT_SIGMOIDS}
_CENTROIDS = 256


def read_labeller(path: Path, source: Source, blocks: Iterator[bytes]) -> Labeller:
    data = mapped(source, blocks)
    try:
        if not (header := read_header(data)).is_supervised:
            raise NceLmError(
                f"{path} holds fastText's word vectors, and no labels. `nce-lm vectors` reads it."
            )
        model = _classifier(header, _Tables(data, header.end))
    except (*DAMAGE, LookupError) as error:
        raise NceLmError(
            f"cannot read the fastText model {path}: {error}. Download it again."
        ) from None
    labels = [
        x.decode(errors="replace").removeprefix(PREFIX) for x in header.entries[header.words :]
    ]
    return Labeller(path, labels, model, [path], file_stamp(path))


@np.errstate(all="ignore")  # the core reports numbers that are not finite
def _classifier(header: Header, tables: "_Tables") -> core.Classifier:
    """Return the core's model, which reads the input table where it lies in the file."""
    (is_quantised,) = tables.fields("<?")
    inputs = tables.quantised() if is_quantised else tables.plain()
    (is_output_quantised,) = tables.fields("<?")
    if is_quantised and is_output_quantised:
        outputs = tables.quantised().decompressed()
    else:
        outputs = tables.plain().copy()
    label_counts = header.counts[header.words :]
    if (inputs.shape[1], *outputs.shape) != (header.dim, len(label_counts), header.dim):
        raise ValueError("its sizes do not agree")

    kept_buckets: Any = ()
    if header.pruned is not None:
        # The core wants the rows in the order of their buckets.
        kept_buckets, bucket_rows = header.pruned[header.pruned[:, 0].argsort()].T.copy()
        inputs = inputs[np.append(np.arange(header.words), header.words + bucket_rows)]
    if isinstance(inputs, _QuantisedTable):
        table: object = inputs.in_core()
    else:
        table = [(len(inputs), 32, inputs.view(np.uint8), (), ())]

    ngram_lengths = header.buckets.lengths or [0]
    dictionary = core.Dictionary(
        alphabet=None,
        fasttext_words=b"\n".join([*header.entries[: header.words], b""]),
        kept_buckets=kept_buckets,
        keeps_all=header.pruned is None,
        num_buckets=header.buckets.size,
        min_ngram=ngram_lengths[0],
        max_ngram=ngram_lengths[-1],
        word_ngrams=max(header.word_ngrams, 1),
        reference_length=0,
    )
    output = _OUTPUTS[header.loss]
    return core.Classifier(
        dictionary=dictionary,
        table=table,
        dim=header.dim,
        vectors=outputs,
        biases=np.zeros(len(label_counts), np.float32),
        output=output,
        children=_huffman_tree(label_counts) if output == FASTTEXT_TREE else (),
        competition=0.0,
        knots=(),
        knot_logits=(),
        full_coverage=(),
        counts_symbols=(),
    )


def _huffman_tree(counts: list[int]) -> Ids:
    """The two children of each inner node, for falling counts. On a tie, an inner node is first."""
    children, totals, leaf, inner = list[int](), [*counts], len(counts) - 1, len(counts)
    while len(children) < 2 * len(counts) - 2:
        if leaf >= 0 and (inner == len(totals) or totals[leaf] < totals[inner]):
            children.append((leaf := leaf - 1) + 1)
        else:
            children.append((inner := inner + 1) - 1)
        if len(children) % 2 == 0:
            totals.append(totals[children[-2]] + totals[children[-1]])
    return np.array(children, np.int32)


@dataclass(frozen=True)
class _QuantisedTable:
    """A table under product quantisation. `core/product_table.h` explains its parts."""

    dim: int
    part_width: int
    codes: Array
    centroids: Floats
    norm_codes: Array
    norms: Floats

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.dim

    def __getitem__(self, rows: Array) -> "_QuantisedTable":
        norm_codes = self.norm_codes[rows] if len(self.norms) else self.norm_codes
        return replace(self, codes=self.codes[rows], norm_codes=norm_codes)

    def in_core(self) -> core.ProductTable:
        return core.ProductTable(
            self.dim, self.part_width, self.codes, self.centroids, self.norm_codes, self.norms
        )

    def decompressed(self) -> Floats:
        return self.in_core().decompress().reshape(self.shape)


class _Tables:
    """Reads on from a place in the file."""

    def __init__(self, data: Any, at: int) -> None:
        self._data, self._at = data, at

    def fields(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self._array("u1", struct.calcsize(layout)).tobytes())

    def plain(self) -> Floats:
        return self._array("<f4", *self.fields("<2q"))

    def quantised(self) -> _QuantisedTable:
        has_norms, num_rows, _, num_codes = self.fields("<?2qi")
        codes = self._array("u1", num_rows, num_codes // max(num_rows, 1))
        dim, part_width, centroids = self._codebook()
        norm_codes = np.zeros(0, np.uint8)
        norms = np.zeros(0, np.float32)
        if has_norms:
            norm_codes = self._array("u1", num_rows)
            _, _, norms = self._codebook()
        return _QuantisedTable(dim, part_width, codes, centroids, norm_codes, norms)

    def _codebook(self) -> tuple[int, int, Floats]:
        """Return the width of a row, that of its parts, and the centroids of all the parts."""
        dim, _, part_width, _ = self.fields("<4i")
        # They may lie at any address in the file, and the copy is aligned.
        return dim, part_width, self._array("<f4", _CENTROIDS * dim).copy()

    def _array(self, kind: str, *shape: int) -> Array:
        size = np.dtype(kind).itemsize * shape[0] * (*shape, 1)[1]
        if min(shape) < 0 or self._at + size > len(self._data):
            raise ValueError("it is cut short")
        self._at += size
        return np.frombuffer(self._data, np.uint8, size, self._at - size).view(kind).reshape(shape)
