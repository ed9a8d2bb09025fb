"""Selecting the lowest values from files, a block at a time, agrees with sorting them."""

import math

import numpy as np
import pytest
from helpers import write

from nce_lm.pipelines.filter import ranking


@pytest.mark.parametrize("seed", range(8))
def test_selection_in_blocks_equals_a_stable_sort(seed, monkeypatch):
    monkeypatch.setattr(ranking, "_BLOCK_VALUES", 16)
    random = np.random.default_rng(seed)
    adjacent_floats = 1 + np.arange(5) * 2.0**-52
    special = [0.0, -0.0, 1e-300, math.inf, math.nan]
    pool = [*random.normal(0, 100, 10), *adjacent_floats, *-adjacent_floats, *special]
    values = random.choice(pool, 60)
    parts = np.split(values, 3)
    files = [write(part.tobytes(), str(index)) for index, part in enumerate(parts)]
    num_ranked = np.count_nonzero(~np.isnan(values))

    for count in {0, 1, num_ranked, *random.integers(num_ranked, size=4).tolist()}:
        cut = ranking.Ranking(files).cut(count)
        is_taken = np.concatenate(
            [cut.for_shard(20 * index, 20).takes(part, 0) for index, part in enumerate(parts)]
        )
        assert np.flatnonzero(is_taken).tolist() == sorted(values.argsort(kind="stable")[:count])
        highest_taken = values[is_taken].max(initial=-math.inf)
        assert ((values <= cut.cutoff) == (values <= highest_taken)).all()
