"""The lines that `classifier predict` prints: rows of a table, or objects of JSON."""

import json

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Array, Floats
from nce_lm.classifier.model import ClassifierModel
from nce_lm.pipelines.output.escaping import escape_cell


class PredictionFormatter:
    """Makes a line for each text. Threads may share it."""

    def __init__(self, model: ClassifierModel, top: int, as_json: bool, explains: bool) -> None:
        self.top = min(top, len(model.labels))
        self._model = model
        self._as_json = as_json
        self._explains = explains
        if as_json:
            self._names = np.array([json.dumps(name).encode() for name in model.labels], object)
        else:
            self._names = np.array([escape_cell(name, "\t") for name in model.labels], object)

    def lines(self, texts: core.Texts, skipped: list[int]) -> bytes:
        """Return the texts' lines. `skipped` has the indices of those that could not be read."""
        if self._model.is_scorer:
            label_ids = np.zeros((len(texts), 1), np.int32)
            lines = self._score_lines(texts, skipped)
        else:
            label_ids, probabilities = self._model.predict(texts, self.top)
            format_lines = _json_lines if self._as_json else _table_lines
            lines = format_lines(self._names[label_ids], probabilities, skipped)
        if not self._explains:
            return lines
        explained = []
        for index, line in enumerate(lines.split(b"\n")[:-1]):
            text, _ = texts.copy_range(index, index + 1)
            explained.append(self._add_words(line, text, int(label_ids[index, 0])) + b"\n")
        return b"".join(explained)

    def _score_lines(self, texts: core.Texts, skipped: list[int]) -> bytes:
        scores = self._model.scores(texts)
        scores[skipped] = np.nan
        lines = core.format_numbers(scores, "g", 6).tobytes()
        if not self._as_json:
            return lines
        return b"".join(
            b"null\n" if score == b"nan" else b'{"score": %b}\n' % score for score in lines.split()
        )

    def _add_words(self, line: bytes, text: bytes, label_id: int) -> bytes:
        from nce_lm.classifier.explaining import explain

        words = explain(self._model, text.decode(), label_id)
        if not self._as_json:
            cell = " ".join(f"{word} ({weight:+.3g})" for word, weight in words)
            return line + b"\t" + escape_cell(cell, "\t").encode()
        if line == b"null":
            return line
        explanation = [[word, float(f"{weight:.6g}")] for word, weight in words]
        return line[:-1] + b', "explanation": ' + json.dumps(explanation).encode() + b"}"


def _table_lines(labels: Array, probabilities: Floats, skipped: list[int]) -> bytes:
    """Return a row of labels and probabilities for each text. Both arrays are [texts, top]."""
    num_texts, top = labels.shape
    cells = np.stack([labels, probabilities], -1).reshape(num_texts, 2 * top)
    cells[skipped] = ["", np.nan] * top
    row_format = "\t".join(["%s\t%.6g"] * top) + "\n"
    table_format: str = row_format * num_texts  # One `%` is faster than one for each row.
    table = table_format % tuple(cells.ravel().tolist())
    return table.encode()


def _json_lines(labels: Array, probabilities: Floats, skipped: list[int]) -> bytes:
    """Return an object for each text, or null if it was skipped. Both arrays are [texts, top].

    The labels are already written as JSON.
    """
    # It imports msgspec, which is slow, and which no other output of this module needs.
    from nce_lm.pipelines.output.json_values import round_to_digits, values_as_json

    num_texts, top = labels.shape
    rounded = round_to_digits(probabilities.ravel().astype(np.float64), 6)
    numbers = np.array(values_as_json(rounded), object).reshape(num_texts, top)
    cells = np.delete(np.hstack([labels, numbers]), skipped, axis=0)
    places = b", ".join([b"%b"] * top)
    row_formats = [b'{"labels": [%b], "probabilities": [%b]}\n' % (places, places)] * num_texts
    for index in skipped:
        row_formats[index] = b"null\n"
    return b"".join(row_formats) % tuple(cells.ravel().tolist())
