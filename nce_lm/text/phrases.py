"""Finds collocations, such as "new york", in one pass over a text.

A pair of neighbouring words is a phrase if it is common enough, and its normalised pointwise mutual
information (NPMI, as Bouma defines it) is high:

    npmi(a, b) = ln(p(a b) / (p(a) p(b))) / -ln p(a b)

That is 0 for words that meet by chance, and 1 for words that are never apart.
"""

import json
import tempfile
from dataclasses import replace

import numpy as np
import regex

from nce_lm.base.arrays import Booleans, Ids, Integers
from nce_lm.base.errors import log
from nce_lm.base.progress import progress_task
from nce_lm.base.strings import format_count
from nce_lm.config.schema import TextConfig
from nce_lm.io.documents import CleanText
from nce_lm.io.symbols import END, START
from nce_lm.text.factory import make_tokenizer
from nce_lm.text.file_encoder import encode_to_file
from nce_lm.text.word_counter import WordCounter

# Halfway between chance and never apart. It was chosen by judgement.
_MIN_NPMI = 0.5
# With fewer occurrences, a pair of rare words would pass by chance.
_MIN_PAIR_COUNT = 10
# When more distinct pairs than this are being counted, the rarest so far are forgotten.
_MAX_PAIRS = 30_000_000
_BLOCK_IDS = 1 << 23


def find_phrases(config: TextConfig, min_count: int, text: CleanText, workers: int) -> str:
    """Return the definition of a `PhraseTokenizer`: the text's phrases, commonest first."""
    tokenizer = make_tokenizer(replace(config, phrases=False), None)
    counter = WordCounter(workers)
    with tempfile.TemporaryFile() as file:
        ids = encode_to_file(text, tokenizer, counter.assign_ids, file, workers).ids
        count_by_word = counter.count_tokens(file)
    words = list(count_by_word)
    word_counts = np.array(list(count_by_word.values()))

    min_count = max(_MIN_PAIR_COUNT, min_count)
    special_tokens = (tokenizer.unk, START, END)
    may_join = np.array(
        [
            count >= min_count and word not in special_tokens and _has_letter(word)
            for word, count in count_by_word.items()
        ]
    )
    with progress_task("Finding phrases"):
        pairs, pair_counts = _count_pairs(ids, may_join)
    is_common = pair_counts >= min_count
    pair_counts = pair_counts[is_common]
    first_ids, second_ids = np.divmod(pairs[is_common], len(words))

    num_tokens = len(ids)
    pmi = np.log(pair_counts / word_counts[first_ids] * num_tokens / word_counts[second_ids])
    npmi = pmi / np.log(num_tokens / pair_counts)
    commonest_first = sorted(
        (-pair_counts[index], words[first_ids[index]], words[second_ids[index]])
        for index in np.flatnonzero(npmi >= _MIN_NPMI)
    )
    phrases = [(first, second) for _, first, second in commonest_first]

    example = f", such as {'_'.join(phrases[0])}" if phrases else ""
    log.info(f"Found {format_count(len(phrases), 'phrase')}{example}")
    return json.dumps({"phrases": phrases}, ensure_ascii=False)


def _has_letter(word: str) -> bool:
    return bool(regex.fullmatch(r"\S*\p{L}\S*", word))


def _count_pairs(ids: Ids, may_join: Booleans) -> tuple[Integers, Integers]:
    """Count the pairs of neighbouring words of which both may be in a phrase.

    `may_join` has an entry for each word id. Return the distinct pairs in rising order, each packed
    as `first * len(may_join) + second`, and their counts.
    """
    pairs = np.zeros(0, np.int64)
    counts = np.zeros(0, np.int64)
    for start in range(0, len(ids), _BLOCK_IDS):
        # Blocks overlap by one word, so that the pair between two of them is counted.
        block = ids[start : start + _BLOCK_IDS + 1].astype(np.int64)
        is_eligible = may_join[block]
        occurrences = (block[:-1] * len(may_join) + block[1:])[is_eligible[:-1] & is_eligible[1:]]
        block_pairs, block_counts = np.unique(occurrences, return_counts=True)

        # Merge them into the sorted totals. The -1 is for positions past the end, and matches none.
        positions = pairs.searchsorted(block_pairs)
        is_new = np.append(pairs, -1)[positions] != block_pairs
        counts[positions[~is_new]] += block_counts[~is_new]
        pairs = np.insert(pairs, positions[is_new], block_pairs[is_new])
        counts = np.insert(counts, positions[is_new], block_counts[is_new])

        if len(pairs) > _MAX_PAIRS:
            is_kept = counts > np.median(counts)
            pairs = pairs[is_kept]
            counts = counts[is_kept]
    return pairs, counts
