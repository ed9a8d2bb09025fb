"""A document's memory: its recent words, pairs and triples, mixed with any model's probabilities.

Each part is a distribution over the vocabulary, and the shares depend only on the history. So the
whole still sums to one.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Doubles, Floats, Ids, Integers
from nce_lm.base.workers import batched_by_size

REACH = (
    core.MEMORY_WINDOW + 1024
)  # tokens that can affect a score, since the shares look further back
_STRETCH = core.LONGEST_MEMORY - REACH
# The parts are the words that fade quickly and slowly, the pairs and the triples.
# Each part's log-odds against the model, by `Recall.features`. scripts/fit-memory fits them.
GATE = np.array(
    [
        [0.016, 0.125, 0.125, 1.87, -0.404, -0.017],
        [0.33, -0.055, -0.051, 1.898, -0.372, 0.105],
        [-1.262, 0.282, 0.376, 1.67, 0.1, 0.215],
        [1.46, 2.146, -3.359, 1.306, 5.781, 0.18],
    ],
    np.float32,
)


class Recall(NamedTuple):
    """What the memory has for some tokens. The first two have a row for each part."""

    probabilities: Floats
    totals: Floats  # of the faded counts, which are 0 where the part knows nothing of the history
    helps: Floats  # lately: how much the words have explained, and how many triples were copies
    surprisals: Floats  # of the token before

    def features(self) -> list[Any]:
        totals = np.log(self.totals + 1e-9), np.log1p(self.totals)
        return [
            1,
            *totals,
            np.log(self.helps[0] + 0.01),
            self.helps[1],
            np.minimum(self.surprisals, 15),
        ]


def remembered(
    ids: Ids, log_probs: Doubles, documents: Integers, unk_id: int, spelling: Doubles, lead: int = 0
) -> Doubles:
    """The log-probabilities with the memory. An unknown word is `<unk>` there, and still pays for
    its `spelling`. The `lead` is so many first tokens, which are only remembered.
    """
    mixed, known = np.zeros(len(ids)), np.where(ids < 0, unk_id, ids)
    for places, recall in recalls(known, plain := log_probs - spelling, documents, lead):
        terms = zip(GATE.T[:, :, None], recall.features(), strict=True)
        odds = np.exp(sum(weights * feature for weights, feature in terms)) * (recall.totals > 0)
        # In float64, since the model's probability may be too small for less.
        own = np.exp(plain[places].clip(-700))
        mixed[places] = np.log((own + (odds * recall.probabilities).sum(0)) / (1 + odds.sum(0)))
    mixed += spelling
    return mixed[lead:]


def recalls(
    ids: Ids, log_probs: Doubles, documents: Integers, lead: int = 0
) -> Iterator[tuple[slice, Recall]]:
    """For all the text after its `lead`, a piece at a time. `documents` are where each starts."""
    stretches = (
        (max(start, first - REACH), first, min(first + _STRETCH, end))
        for start, end in pairwise([*documents.tolist(), len(ids)])
        for first in range(max(start, lead), end, _STRETCH)
    )
    ids, chances = np.ascontiguousarray(ids, np.int32), np.exp(log_probs, dtype=np.float32)
    surprisals = np.roll(-log_probs, 1).astype(np.float32)
    for batch in batched_by_size(stretches, lambda x: x[2] - x[1], _STRETCH // 2):
        places, rows = slice(batch[0][1], batch[-1][2]), core.recall(ids, chances, np.array(batch))
        probabilities, totals, helps = np.split(rows.reshape(-1, 10).T.copy(), [4, 8])
        yield places, Recall(probabilities, totals, helps, surprisals[places])
