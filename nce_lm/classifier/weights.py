"""The weights of a classifier that nce-lm has trained, and how they are stored."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Array, Booleans, Floats, Ids
from nce_lm.classifier.calibration import Calibration
from nce_lm.classifier.embedding_head import EmbeddingHead, embed_texts
from nce_lm.classifier.features import build_dictionary
from nce_lm.classifier.migrations import upgrade_classifier
from nce_lm.classifier.model import OutputKind
from nce_lm.classifier.score_scale import ScoreScale
from nce_lm.config.schema import ClassifierConfig
from nce_lm.embedding.table import TextEmbeddings
from nce_lm.storage.layout import FEATURES
from nce_lm.storage.quantisation import dequantise, quantise
from nce_lm.storage.stored_model import StoredModel
from nce_lm.storage.tensors import Arrays

_QUANTISED_AT_ONCE = 1 << 17  # This many numbers keep the temporary arrays small.


@dataclass(frozen=True)
class Table:
    """The features' rows. They are float32 in training, and are stored at 8 or 4 bits."""

    dim: int
    codes: Array  # [rows, dim] floats, or [rows, dim * bits / 8] bytes if it is quantised
    scales: Floats | None = None  # [rows], if it is quantised

    @classmethod
    def quantised(cls, rows: Floats, bits: int) -> Self:
        """Return a table that holds those [rows, dim] numbers at so many bits each."""
        blocks = np.array_split(rows, 1 + rows.size // _QUANTISED_AT_ONCE)
        quantised = [quantise(block, bits, is_centred=False) for block in blocks]
        codes = np.concatenate([block["codes"] for block in quantised])
        scales = np.concatenate([block["scales"] for block in quantised])
        return cls(rows.shape[1], codes, scales)

    @property
    def bits(self) -> int:
        """The number of bits that each number takes: 32, 8 or 4."""
        return int(8 * self.codes.itemsize * self.codes.shape[1] // self.dim)

    def select(self, rows: Array | slice) -> Self:
        """Return a table of only those rows."""
        scales = None if self.scales is None else self.scales[rows]
        return replace(self, codes=self.codes[rows], scales=scales)

    def scaled(self, factor: float) -> Self:
        """Return a quantised table with every number multiplied by that factor."""
        assert self.scales is not None
        return replace(self, scales=self.scales * np.float32(factor))

    def as_floats(self) -> Floats:
        """Return the [rows, dim] numbers that the table stands for."""
        if self.scales is None:
            return self.codes
        mean = np.zeros(self.dim, np.float32)
        return dequantise({"codes": self.codes, "scales": self.scales, "mean": mean}, self.bits)


@dataclass(frozen=True)
class Weights:
    """All that a classifier has learnt. `docs/reference.md` lists the stored names."""

    # How a text becomes features. `build_dictionary` explains the reference length.
    features: ClassifierConfig
    reference_length: int

    # Each of these has an entry for each row of the table.
    buckets: Ids  # The bucket of the row's feature. They are in rising order.
    counts: Array  # How many training texts have the feature. An export knows only a lower bound.
    table: Table

    label_vectors: Floats  # [labels, dim]
    biases: Floats  # [labels]
    is_one_vs_all: bool  # Whether it was trained with a sigmoid for each label.
    calibration: Calibration

    # `coverage.py` explains these. If the arrays are empty, every text is trusted in full.
    full_coverage: Floats  # [labels]
    symbols_are_evidence: Booleans  # [labels]
    copies_per_text: int  # How many near copies a training text usually had, counting itself.

    head: EmbeddingHead | None = None
    scale: ScoreScale | None = None  # If it is a scorer.

    @property
    def embeddings(self) -> TextEmbeddings | None:
        return self.head.embeddings if self.head else None

    @property
    def dim(self) -> int:
        """The width of a row, and of a label's vector."""
        return self.table.dim

    @property
    def output_kind(self) -> OutputKind:
        return OutputKind.SOFTMAX if self.calibration.are_exclusive else OutputKind.SIGMOIDS

    @property
    def num_rows(self) -> int:
        """How many features the model knows."""
        return len(self.buckets)

    def as_arrays(self) -> Arrays:
        """Return the arrays of the stored file. `read_weights` does the opposite."""
        arrays = self.calibration.as_arrays() | {
            "buckets": self.buckets,
            "counts": self.counts,
            "codes": self.table.codes,
            "vectors": self.label_vectors,
            "biases": self.biases,
            "is_one_vs_all": np.array(self.is_one_vs_all, np.uint8),
            "reference_length": np.array(self.reference_length),
            "copies_per_text": np.array(self.copies_per_text),
            "full_coverage": self.full_coverage,
            "counts_symbols": self.symbols_are_evidence.astype(np.uint8),
        }
        if self.table.scales is not None:
            arrays["scales"] = self.table.scales
        for part in (self.head, self.scale):
            if part:
                arrays |= part.as_arrays()
        return arrays

    def build_core_model(self) -> core.Classifier:
        """Return the core's form of the model, which shares the table's memory."""
        table = self.table
        row_scales = () if table.scales is None else table.scales
        mean_row = np.zeros(self.dim, np.float32)
        # The core's table is a list of *tiers*, which are runs of rows with the same precision.
        tier = (len(table.codes), table.bits, table.codes.view(np.uint8), row_scales, mean_row)

        vectors, biases = self.label_vectors, self.biases
        if self.head:
            own_weight = np.float32(self.head.own_weight)
            vectors = np.hstack([own_weight * vectors, self.head.vectors])
            biases = own_weight * biases + self.head.biases

        # Scaling and shifting the scores is linear, so the labels' weights can absorb it.
        calibration = self.calibration
        scale = np.float32(calibration.scale)
        return core.Classifier(
            dictionary=build_dictionary(self.features, self.reference_length, self.buckets),
            input_table=[tier],
            dim=self.dim,
            embedding_dim=self.embeddings.dim if self.embeddings else 0,
            vectors=scale * vectors,
            biases=scale * biases + np.float32(calibration.shift),
            output_kind=self.output_kind,
            children=(),
            competition=calibration.competition,
            knots=np.array(calibration.knots, np.float32),
            knot_logits=np.array(calibration.knot_logits, np.float32),
            full_coverage=self.full_coverage,
            counts_symbols=self.symbols_are_evidence.astype(np.uint8),
        )

    def uncalibrated_scores(self, texts: core.Texts) -> tuple[Floats, Floats]:
        """Return the [texts, labels] scores, and each text's trust (see `coverage.py`)."""
        uncalibrated = replace(self, calibration=Calibration(self.calibration.are_exclusive))
        predictor = core.Predictor(uncalibrated.build_core_model())
        scores, trusts = predictor.scores(texts, embed_texts(self.embeddings, texts))
        return scores.reshape(-1, len(self.biases)), trusts


def read_weights(stored: StoredModel) -> Weights:
    """Return the weights of a run folder or an exported file."""
    with stored.reading(FEATURES):
        arrays = upgrade_classifier(stored.tensors(FEATURES).arrays)
        return Weights(
            features=stored.config.classifier,
            reference_length=int(arrays["reference_length"]),
            buckets=arrays["buckets"],
            # An export has a single number, which is the lowest of the counts.
            counts=np.broadcast_to(arrays["counts"], len(arrays["buckets"])),
            table=Table(arrays["vectors"].shape[1], arrays["codes"], arrays.get("scales")),
            label_vectors=arrays["vectors"],
            biases=arrays["biases"],
            is_one_vs_all=bool(arrays["is_one_vs_all"]),
            calibration=Calibration.from_arrays(arrays),
            full_coverage=arrays["full_coverage"],
            symbols_are_evidence=arrays["counts_symbols"].astype(bool),
            copies_per_text=int(arrays["copies_per_text"]),
            head=EmbeddingHead.from_arrays(arrays),
            scale=ScoreScale.from_arrays(arrays),
        )
