"""fastText's supervised models, `.bin` and `.ftz`, with any loss."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from nce_lm import core
from nce_lm.arrays import Array, Floats, Ids
from nce_lm.classifier.model import PREFIX, SOFTMAX, STEPPED, TREE, Labeller
from nce_lm.errors import NceLmError
from nce_lm.outputs import file_stamp
from nce_lm.sources.files import Source, mapped
from nce_lm.vectors.fasttext import DAMAGE, Header, read_header

_OUTPUTS = {1: TREE, 2: STEPPED, 3: SOFTMAX, 4: STEPPED}  # for hs, ns, softmax and ova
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
    (is_quantised,) = tables.fields("<?")
    inputs = tables.quantised() if is_quantised else tables.plain()
    outputs = tables.quantised() if tables.fields("<?")[0] and is_quantised else tables.plain()
    words, counts, lengths = (
        header.words,
        header.counts[header.words :],
        header.buckets.lengths or [0],
    )
    if (inputs.shape[1], *outputs.shape) != (header.dim, len(counts), header.dim):
        raise ValueError("its sizes do not agree")
    kept: Any = ()
    if header.pruned is not None:  # our rows go by their buckets
        kept, rows = header.pruned[header.pruned[:, 0].argsort()].T.copy()
        inputs = inputs[np.append(np.arange(words), words + rows)]
    listed = b"\n".join([*header.entries[:words], b""])
    sizes = header.buckets.size, lengths[0], lengths[-1], header.word_ngrams
    return core.Classifier(
        dictionary=core.Dictionary((), listed, kept, header.pruned is None, *sizes),
        table=[(len(inputs), 32, inputs.view(np.uint8), (), ())],
        dim=header.dim,
        vectors=outputs.copy(),
        biases=np.zeros(len(counts), np.float32),
        output=_OUTPUTS[header.loss],
        children=_huffman_tree(counts) if _OUTPUTS[header.loss] == TREE else (),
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


class _Tables:
    """Reads on from a place in the file."""

    def __init__(self, data: Any, at: int) -> None:
        self._data, self._at = data, at

    def fields(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self._array("u1", struct.calcsize(layout)).tobytes())

    def plain(self) -> Floats:
        return self._array("<f4", *self.fields("<2q"))

    def quantised(self) -> Floats:
        has_norms, rows, _, size = self.fields("<?2qi")
        table = self._decoded(self._array("u1", rows, size // max(rows, 1)))
        return table * self._decoded(self._array("u1", rows, 1)) if has_norms else table

    def _decoded(self, codes: Array) -> Floats:
        """Each code picks a centroid for one part of its row."""
        _, parts, width, last = self.fields("<4i")
        if parts != codes.shape[1]:
            raise ValueError("its sizes do not agree")
        books = [self._array("<f4", _CENTROIDS, x) for x in [width] * (parts - 1) + [last]]
        return np.hstack([book[column] for book, column in zip(books, codes.T, strict=True)])

    def _array(self, kind: str, *shape: int) -> Array:
        size = np.dtype(kind).itemsize * shape[0] * (*shape, 1)[1]
        if min(shape) < 0 or self._at + size > len(self._data):
            raise ValueError("it is cut short")
        self._at += size
        return np.frombuffer(self._data, np.uint8, size, self._at - size).view(kind).reshape(shape)
