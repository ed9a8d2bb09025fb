"""Loads fastText's supervised models, `.bin` and `.ftz`, with any loss.

`storage/fasttext_file.py` describes the file, and reads its header. Two tables follow the header.
The input table has a row for each word and each bucket, and the output table one for each label.
In a `.ftz` file, the input table is quantised, and the output table may be.
"""

import math
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Array, Floats, Ids, aligned_zeros
from nce_lm.base.errors import NceLmError
from nce_lm.base.names import command
from nce_lm.classifier.model import ClassifierModel, OutputKind
from nce_lm.config.schema import LABEL_PREFIX
from nce_lm.io.file_identity import file_stamp
from nce_lm.io.files import decompress_source, find_sources, map_contents
from nce_lm.storage.exported import is_exported
from nce_lm.storage.fasttext_file import DAMAGE_ERRORS, MAGIC, Header, read_header

# The keys are fastText's codes for its losses.
_OUTPUT_KINDS = {
    1: OutputKind.FASTTEXT_TREE,  # hs, the hierarchical softmax
    2: OutputKind.FASTTEXT_SIGMOIDS,  # ns, negative sampling
    3: OutputKind.SOFTMAX,
    4: OutputKind.FASTTEXT_SIGMOIDS,  # ova, one versus all
}
_NUM_CENTROIDS = 256  # Each part of a quantised row has so many, since its code is one byte.
_FLOAT_BITS = 32
# A quantised table of up to 4 MB, as that of lid.176.ftz is, is quicker to read as floats.
_MAX_DECOMPRESSED_NUMBERS = 1 << 20


def load_if_fasttext(path: Path, allows_vectors: bool = False) -> ClassifierModel | None:
    """Load a fastText classifier, which may be compressed. Return None for any other format.

    fastText's word vectors are an error, unless it `allows_vectors`. They then give None too.
    """
    if not path.is_file() or is_exported(path):
        return None
    (source,) = find_sources([path])
    first_bytes, blocks = decompress_source(source, source.blocks())
    if not first_bytes.startswith(MAGIC):
        return None

    data = map_contents(source, blocks)
    try:
        header = read_header(data)
        if not header.is_supervised and allows_vectors:
            return None
        if not header.is_supervised:
            raise NceLmError(
                f"{path} holds fastText's word vectors, and no labels. {command('vectors')} reads "
                "it."
            )
        core_model = _build_core_model(header, _TableReader(data, header.tables_offset))
    except (*DAMAGE_ERRORS, LookupError) as error:
        raise NceLmError(
            f"cannot read the fastText model {path}: {error}. Download it again."
        ) from None
    label_words = [entry.decode(errors="replace") for entry in header.entries[header.num_words :]]
    return ClassifierModel(
        path,
        labels=[word.removeprefix(LABEL_PREFIX) for word in label_words],
        core_model=core_model,
        files=[path],
        identity=file_stamp(path),
        label_words=label_words,
        output_kind=_OUTPUT_KINDS[header.loss],
        contents=data,
    )


@np.errstate(all="ignore")  # The core reports any numbers that are not finite.
def _build_core_model(header: Header, reader: "_TableReader") -> core.Classifier:
    """Return the core's model. Unless it was pruned, it reads the input table from the file."""
    input_table, output_table = reader.read_both_tables()
    label_counts = header.counts[header.num_words :]
    if input_table.shape[1] != header.dim or output_table.shape != (len(label_counts), header.dim):
        raise ValueError("its sizes do not agree")

    kept_buckets = None
    if header.kept_buckets is not None:
        # The core wants the buckets' rows in the order of their buckets, after those of the words.
        # The header has a (bucket, row) pair for each.
        by_bucket = header.kept_buckets[header.kept_buckets[:, 0].argsort()]
        kept_buckets, bucket_rows = by_bucket.T.copy()
        word_rows = np.arange(header.num_words)
        input_table = input_table[np.append(word_rows, header.num_words + bucket_rows)]

    dictionary = _build_dictionary(header, kept_buckets)
    output_kind = _OUTPUT_KINDS[header.loss]
    return core.Classifier(
        dictionary=dictionary,
        input_table=_core_table(input_table),
        dim=header.dim,
        embedding_dim=0,
        vectors=output_table,
        biases=np.zeros(len(label_counts), np.float32),
        output_kind=output_kind,
        children=_huffman_tree(label_counts) if output_kind == OutputKind.FASTTEXT_TREE else (),
        # fastText does not calibrate its probabilities, and trusts every text.
        competition=0.0,
        knots=(),
        knot_logits=(),
        full_coverage=(),
        counts_symbols=(),
    )


def _build_dictionary(header: Header, kept_buckets: Ids | None) -> core.Dictionary:
    """Return the core's map from texts to rows, which reads a text as fastText does."""
    ngram_lengths = header.buckets.lengths or [0]
    return core.Dictionary(
        alphabet=None,
        fasttext_words=b"\n".join([*header.entries[: header.num_words], b""]),
        fasttext_labels=b"\n".join([*header.entries[header.num_words :], b""]),
        kept_buckets=() if kept_buckets is None else kept_buckets,
        keeps_all=kept_buckets is None,
        num_buckets=header.buckets.size,
        min_ngram=ngram_lengths[0],
        max_ngram=ngram_lengths[-1],
        word_ngrams=max(header.word_ngrams, 1),
        reference_length=0,
    )


def _core_table(table: "Floats | _QuantisedTable") -> core.ProductTable | list[tuple[object, ...]]:
    if isinstance(table, _QuantisedTable):
        if math.prod(table.shape) > _MAX_DECOMPRESSED_NUMBERS:
            return table.for_core()
        floats = aligned_zeros(*table.shape)
        floats[:] = table.as_floats()
        table = floats
    # The core takes runs of rows as (rows, bits, bytes, scales, mean row). Plain floats are a
    # single run, and need neither of the last two.
    return [(len(table), _FLOAT_BITS, table.view(np.uint8), (), ())]


def _huffman_tree(label_counts: list[int]) -> Ids:
    """Return the tree of fastText's hierarchical softmax, as the two children of each inner node.

    The leaves are the labels, whose counts are in falling order. The inner nodes are numbered after
    them, and each joins the two rarest nodes that have no parent yet. The inner nodes' counts rise,
    so the rarest node is either the last such leaf or the first such inner node. On a tie, fastText
    takes the inner node.
    """
    num_labels = len(label_counts)
    node_counts = list(label_counts)
    next_leaf = num_labels - 1
    next_inner = num_labels
    children = []
    for _ in range(num_labels - 1):
        for _ in range(2):
            has_leaf = next_leaf >= 0
            has_inner = next_inner < len(node_counts)
            if has_leaf and (not has_inner or node_counts[next_leaf] < node_counts[next_inner]):
                children.append(next_leaf)
                next_leaf -= 1
            else:
                children.append(next_inner)
                next_inner += 1
        left, right = children[-2:]
        node_counts.append(node_counts[left] + node_counts[right])
    return np.array(children, np.int32)


@dataclass(frozen=True)
class _QuantisedTable:
    """A table under product quantisation. `core/tables/product_table.h` explains its arrays."""

    dim: int
    part_width: int
    codes: Array
    centroids: Floats
    norm_codes: Array  # This and `norms` are empty unless the rows' norms are quantised apart.
    norms: Floats

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.dim

    def __getitem__(self, rows: Array) -> Self:
        norm_codes = self.norm_codes[rows] if len(self.norms) else self.norm_codes
        return replace(self, codes=self.codes[rows], norm_codes=norm_codes)

    def for_core(self) -> core.ProductTable:
        return core.ProductTable(
            self.dim, self.part_width, self.codes, self.centroids, self.norm_codes, self.norms
        )

    def as_floats(self) -> Floats:
        return self.for_core().decompress().reshape(self.shape)


class _Codebook(NamedTuple):
    """The centroids of a product quantiser, which cuts a row into parts of equal width."""

    dim: int
    part_width: int
    centroids: Floats


class _TableReader:
    """Reads a file's tables in order, without copying the large arrays."""

    def __init__(self, data: Any, offset: int) -> None:
        self._data = data
        self._offset = offset

    def read_both_tables(self) -> tuple[Floats | _QuantisedTable, Floats]:
        """Return the input table as it is stored, and the output table as floats."""
        (is_quantised,) = self._read_fields("<?")
        input_table = self._read_quantised() if is_quantised else self._read_plain()
        (is_output_quantised,) = self._read_fields("<?")
        if is_quantised and is_output_quantised:
            return input_table, self._read_quantised().as_floats()
        return input_table, self._read_plain().copy()

    def _read_plain(self) -> Floats:
        num_rows, dim = self._read_fields("<2q")
        return self._read_array("<f4", num_rows, dim)

    def _read_quantised(self) -> _QuantisedTable:
        has_norms, num_rows, _dim, num_codes = self._read_fields("<?2qi")
        codes = self._read_array("u1", num_rows, num_codes // max(num_rows, 1))
        dim, part_width, centroids = self._read_codebook()
        norm_codes = np.zeros(0, np.uint8)
        norms = np.zeros(0, np.float32)
        if has_norms:
            norm_codes = self._read_array("u1", num_rows)
            norms = self._read_codebook().centroids
        return _QuantisedTable(dim, part_width, codes, centroids, norm_codes, norms)

    def _read_codebook(self) -> _Codebook:
        dim, _num_parts, part_width, _last_part_width = self._read_fields("<4i")
        # The centroids may lie at any address in the file, and their copy is aligned.
        centroids = self._read_array("<f4", _NUM_CENTROIDS * dim).copy()
        return _Codebook(dim, part_width, centroids)

    def _read_fields(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self._read_array("u1", struct.calcsize(layout)).tobytes())

    def _read_array(self, dtype: str, *shape: int) -> Array:
        num_bytes = np.dtype(dtype).itemsize * math.prod(shape)
        if min(shape) < 0 or self._offset + num_bytes > len(self._data):
            raise ValueError("it is cut short")
        array = np.frombuffer(self._data, np.uint8, num_bytes, self._offset)
        self._offset += num_bytes
        return array.view(dtype).reshape(shape)
