"""Follows a search of `transformers` from the only things that a logits processor is shown.

Those are the tokens and the scores of each row. Tokens alone do not say which recording a row
belongs to, since two recordings may start with the same words. Nor does the row's number say which
hypothesis it holds, since beams are reordered. So a hypothesis is found by its tokens, among the
rows of its own segment.
"""

from collections.abc import Set
from typing import Any, NamedTuple

from nce_lm.decoders.fusion.histories import History, HistoryReader
from nce_lm.decoders.fusion.trust import Evidence

# The beams of one segment start with the same scores, but for rounding errors up to this size.
_ROUNDING_TOLERANCE = 1e-3


class Step(NamedTuple):
    """What is known about the rows of one call to the processor."""

    hashes: list[int]  # For each row, a hash of its tokens.
    histories: list[History]  # For each row.
    segments: list[int]  # For each row, the number of its segment.
    # For each segment's number. The processor replaces the values, and the next step inherits them.
    evidence: dict[int, Evidence]

    def best_rows(self) -> dict[int, int]:
        """Return the first row of each segment, which holds its best beam."""
        rows: dict[int, int] = {}
        for row, segment in enumerate(self.segments):
            rows.setdefault(segment, row)
        return rows


class SearchTracker:
    """Carries each hypothesis's history, and each segment's evidence, from one step to the next.

    Every step of the current search is kept, because a search with an assistant model goes back
    to an earlier one: to check the assistant's draft, and again after it rejects a token. The step
    is then taken afresh, so that what lasts comes from the main decoder's scores.

    `control_tokens` are the special tokens, with one of which a prompt may end.
    """

    def __init__(self, reader: HistoryReader, control_tokens: Set[int]) -> None:
        self._reader = reader
        self._control_tokens = control_tokens
        self._steps: list[Step] = []  # _steps[n] is the step at n tokens after the prompt.
        self._prompt_length = 0

    def follow(self, rows: list[list[int]], scores: Any) -> Step:
        """Return the step for these rows of tokens, which may continue a search or begin one."""
        hashes = [hash(tuple(tokens)) for tokens in rows]
        depth = len(rows[0]) - self._prompt_length
        is_prompt = all(not tokens or tokens[-1] in self._control_tokens for tokens in rows)
        step = None
        if 0 < depth <= len(self._steps) and not is_prompt:
            step = self._next_step(self._steps[depth - 1], rows, hashes)
        if step is None:
            step = self._first_step(rows, hashes, scores)
            self._prompt_length = len(rows[0])
            depth = 0
        del self._steps[depth:]  # The search has gone back on any steps from here on.
        self._steps.append(step)
        return step

    def _first_step(self, rows: list[list[int]], hashes: list[int], scores: Any) -> Step:
        histories = [self._reader.read(self._reader.start, tokens) for tokens in rows]
        segments = _number_segments(hashes, scores)
        return Step(hashes, histories, segments, dict.fromkeys(segments, Evidence()))

    def _next_step(self, previous: Step, rows: list[list[int]], hashes: list[int]) -> Step | None:
        """Return the step after `previous`, or None unless every row extends one of its rows."""
        # A row stays in its segment for as long as no segment leaves the batch.
        has_same_segments = len(rows) == len(previous.hashes)
        histories = []
        segments = []
        for row, tokens in enumerate(rows):
            segment = previous.segments[row] if has_same_segments else None
            parent = _find_parent(previous, hash(tuple(tokens[:-1])), segment)
            if parent is None:
                return None
            histories.append(self._reader.read(previous.histories[parent], tokens[-1:]))
            segments.append(previous.segments[parent])
        return Step(hashes, histories, segments, dict(previous.evidence))


def _find_parent(previous: Step, parent_hash: int, segment: int | None) -> int | None:
    """Return the first row of a step that has that hash, in that segment if possible, or None."""
    matches = [row for row, row_hash in enumerate(previous.hashes) if row_hash == parent_hash]
    for row in matches:
        if previous.segments[row] == segment:
            return row
    return matches[0] if matches else None


def _number_segments(hashes: list[int], scores: Any) -> list[int]:
    """Return each row's segment at the first step, when a segment's beams are adjacent copies.

    A segment's number is that of its first row.
    """
    segments = [0]
    for row in range(1, len(hashes)):
        is_copy = hashes[row] == hashes[row - 1] and scores[row].allclose(
            scores[row - 1], rtol=0, atol=_ROUNDING_TOLERANCE
        )
        segments.append(segments[-1] if is_copy else row)
    return segments
