"""Follows a search of `transformers` from the only things that a logits processor is shown: the
tokens and the scores of each row.

Tokens alone do not say which recording a row belongs to, since two recordings may start with the
same words. Nor does the row's number say which hypothesis it holds, since beams are reordered. So
a hypothesis is found by its tokens, among the rows of its own segment.
"""

from collections.abc import Callable, Sequence, Set
from typing import Any, Generic, NamedTuple, TypeVar

History = TypeVar("History")
Findings = TypeVar("Findings")

# The beams of one input start with the same scores, but for rounding.
_ROUNDING = 1e-3


class Step(NamedTuple, Generic[History, Findings]):
    """The rows of one call to the processor.

    A segment is one input of the batch: for Whisper, up to 30 seconds of one recording.
    """

    keys: list[int]  # for each row, a hash of its tokens
    histories: list[History]  # for each row
    segments: list[int]  # for each row, the number of its segment
    findings: dict[int, Findings]  # for each segment. The caller may replace them.

    def leading_rows(self) -> dict[int, int]:
        """Return the first row of each segment, which holds its best beam."""
        rows: dict[int, int] = {}
        for row, segment in enumerate(self.segments):
            rows.setdefault(segment, row)
        return rows


class Search(Generic[History, Findings]):
    """Carries a history for each hypothesis, and findings for each segment, from step to step.

    Every step of the current search is kept, because a search with an assistant model goes back
    to an earlier one: to check the assistant's draft, and again after it rejects a token. The step
    is then taken afresh, so that what lasts comes from the main decoder's scores.

    Args:
        read: returns the history that follows a history and some more tokens.
        start: the history of an empty text.
        no_findings: the findings of a new segment.
        openings: the special tokens, with one of which a prompt may end.
    """

    def __init__(
        self,
        read: Callable[[History, Sequence[int]], History],
        start: History,
        no_findings: Findings,
        openings: Set[int],
    ) -> None:
        self._read = read
        self._start = start
        self._no_findings = no_findings
        self._openings = openings
        self._steps: list[Step[History, Findings]] = []
        self._prompt_length = 0

    def follow(self, rows: list[list[int]], scores: Any) -> Step[History, Findings]:
        """Return the step for these rows of tokens, which may continue a search or begin one."""
        keys = [hash(tuple(row)) for row in rows]
        depth = len(rows[0]) - self._prompt_length
        is_prompt = all(not row or row[-1] in self._openings for row in rows)
        step = None
        if 0 < depth <= len(self._steps) and not is_prompt:
            step = self._continued(self._steps[depth - 1], rows, keys)
        if step is None:
            histories = [self._read(self._start, row) for row in rows]
            segments = _segments_of(keys, scores)
            step = Step(keys, histories, segments, dict.fromkeys(segments, self._no_findings))
            self._prompt_length = len(rows[0])
            depth = 0
        self._steps[depth:] = [step]
        return step

    def _continued(
        self, earlier: Step[History, Findings], rows: list[list[int]], keys: list[int]
    ) -> Step[History, Findings] | None:
        """Return the step after `earlier`, or None unless every row extends one of its rows."""
        histories = []
        segments = []
        for number, row in enumerate(rows):
            key = hash(tuple(row[:-1]))
            parents = [at for at, other in enumerate(earlier.keys) if other == key]
            if not parents:
                return None
            if len(rows) == len(earlier.keys):
                segment = earlier.segments[number]
                parents = [at for at in parents if earlier.segments[at] == segment] or parents
            histories.append(self._read(earlier.histories[parents[0]], row[-1:]))
            segments.append(earlier.segments[parents[0]])
        return Step(keys, histories, segments, dict(earlier.findings))


def _segments_of(keys: list[int], scores: Any) -> list[int]:
    """Number the inputs at the first step, when the beams of each are adjacent copies."""
    segments = [0]
    for row in range(1, len(keys)):
        is_copy = keys[row] == keys[row - 1] and scores[row].allclose(
            scores[row - 1], rtol=0, atol=_ROUNDING
        )
        segments.append(segments[-1] if is_copy else row)
    return segments
