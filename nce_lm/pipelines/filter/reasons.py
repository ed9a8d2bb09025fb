"""Notes on each rejected record which of a filter's conditions it failed.

A record with fields gets one more, as it would from `score`. A plain line gets a tab and then the
condition.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nce_lm.base.arrays import Booleans, Integers
from nce_lm.io.batches import Batch, LineBatch
from nce_lm.io.packed import PackedTexts
from nce_lm.pipelines.filter.rules import KEPT
from nce_lm.pipelines.inner_lines import InnerLines
from nce_lm.pipelines.output.escaping import escape_cell
from nce_lm.pipelines.score.annotating import annotate_batch
from nce_lm.pipelines.score.columns import split_line_end
from nce_lm.pipelines.score.figures import BatchFigures

DEFAULT_KEY = "nce_lm_rejected"


@dataclass(frozen=True)
class Reasons:
    """How the rejected records are to be marked."""

    conditions: Sequence[str]
    key: str | None  # The key that is added to a record, or None for plain lines.

    def mark(self, batch: Batch, failed: Integers) -> tuple[Batch, Booleans]:
        """Return the batch with its marks, and which of its records are rejected.

        `failed` has the index of the condition that each record failed, or KEPT.
        """
        is_rejected = failed != KEPT
        if isinstance(batch, InnerLines):
            # A record goes with all the lines that it lost, and so may have several reasons.
            texts = [self._join(indices) for indices in batch.split_by_record(failed)]
            reasons = np.array(texts, str)
            batch, is_rejected = batch.rebuild_records(is_rejected)
        else:
            reasons = np.array(self.conditions, str)[failed]
        if self.key is None:
            assert isinstance(batch, LineBatch)
            return _append_to_lines(batch, reasons.tolist()), is_rejected
        figures = BatchFigures(batch, {"by": reasons}, is_skipped=np.zeros(len(reasons), bool))
        return annotate_batch(figures, self.key), is_rejected

    def _join(self, failed: Integers) -> str:
        return ", ".join(self.conditions[index] for index in np.unique(failed[failed != KEPT]))


def _append_to_lines(batch: LineBatch, reasons: list[str]) -> LineBatch:
    encoding = batch.text_format.encoding
    additions = {
        reason: ("\t" + escape_cell(reason, "\t")).encode(encoding, "backslashreplace")
        for reason in set(reasons)
    }
    lines = []
    for line, reason in zip(batch.raw_records, reasons, strict=False):
        text, line_end = split_line_end(line, encoding)
        lines.append(text + additions[reason] + line_end)
    packed = PackedTexts.from_texts(lines)
    return replace(batch, data=packed.data, ends=packed.ends)
