"""Finds collocations, such as "new york", in one pass over a text."""

import json
import tempfile
from dataclasses import replace

import numpy as np
import regex

from nce_lm.base.arrays import Booleans, Ids, Integers
from nce_lm.base.errors import log
from nce_lm.base.progress import task
from nce_lm.config.schema import TextConfig
from nce_lm.io.clean import END, START, CleanText
from nce_lm.text.definitions import make_tokenizer
from nce_lm.text.encoding import WordCounter, encode

# Bouma's normalised mutual information is 0 for words that meet by chance, and 1 for words that are
# never apart.
_LEAST_NPMI = 0.5
_FEWEST = 10  # times, or a pair of rare words would pass by chance
_MOST_PAIRS = 30_000_000  # that are being counted. Beyond it, the rarest so far are forgotten
_BLOCK_IDS = 1 << 23


def find_phrases(config: TextConfig, min_count: int, text: CleanText, workers: int) -> str:
    """The definition of a `Phrased` tokenizer."""
    tokenizer, counter = make_tokenizer(replace(config, phrases=False), None), WordCounter()
    with tempfile.TemporaryFile() as file:
        ids = encode(text, tokenizer, counter.number, file, workers).ids
        counted = counter.counts(file)
    words, counts, fewest = list(counted), np.array([*counted.values()]), max(_FEWEST, min_count)
    may_join = np.array(
        [
            count >= fewest
            and word not in (tokenizer.unk, START, END)
            and bool(regex.fullmatch(r"\S*\p{L}\S*", word))
            for word, count in counted.items()
        ]
    )
    with task("Finding phrases"):
        pairs, together = _count_pairs(ids, may_join)
    pairs, together = pairs[together >= fewest], together[together >= fewest]
    firsts, seconds = np.divmod(pairs, len(words))
    npmi = np.log(together / counts[firsts] * len(ids) / counts[seconds]) / np.log(
        len(ids) / together
    )
    chosen = np.flatnonzero(npmi >= _LEAST_NPMI)
    ranked = sorted((-together[at], words[firsts[at]], words[seconds[at]]) for at in chosen)
    log.info(
        f"Found {len(ranked):,} phrases" + "".join(f", such as {a}_{b}" for _, a, b in ranked[:1])
    )
    return json.dumps({"phrases": [pair[1:] for pair in ranked]}, ensure_ascii=False)


def _count_pairs(ids: Ids, may_join: Booleans) -> tuple[Integers, Integers]:
    """Each distinct pair as first · V + second, and its count."""
    pairs = counts = np.zeros(0, np.int64)
    for start in range(0, len(ids), _BLOCK_IDS):
        block = ids[start : start + _BLOCK_IDS + 1].astype(np.int64)
        fits = may_join[block]
        keys = (block[:-1] * len(may_join) + block[1:])[fits[:-1] & fits[1:]]
        new, times = np.unique(keys, return_counts=True)
        places = pairs.searchsorted(new)
        is_old = np.append(pairs, -1)[places] == new
        counts[places[is_old]] += times[is_old]
        pairs = np.insert(pairs, places[~is_old], new[~is_old])
        counts = np.insert(counts, places[~is_old], times[~is_old])
        if len(pairs) > _MOST_PAIRS:
            kept = counts > np.median(counts)
            pairs, counts = pairs[kept], counts[kept]
    return pairs, counts
