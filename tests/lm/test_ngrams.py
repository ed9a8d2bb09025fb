"""The trie's counts, held against the same counts in plain dictionaries."""

import math
from collections import Counter, defaultdict
from itertools import pairwise

import numpy as np
import pytest
import torch
from helpers import STORED
from model_helpers import without_tokens, zipf

import nce_lm
from nce_lm.lm.loading import load_counts
from nce_lm.lm.ngrams import counting, migrations, trie
from nce_lm.lm.ngrams.counting import CountedPositions, count_ngrams
from nce_lm.lm.ngrams.counts import NONE, Ngrams, TokenCounts
from nce_lm.lm.ngrams.leave_out import leave_out_records
from nce_lm.lm.ngrams.merging import merge_tries
from nce_lm.lm.ngrams.pruning import NgramRanking, prune_by_count
from nce_lm.lm.ngrams.trie import build_trie, unpruned_min_counts
from nce_lm.lm.nn.gate import count_evidence
from nce_lm.storage.run_folder import RunFolder

END = 1
TOKENS = 400  # in a random text
POSITIONS = np.arange(TOKENS)
for_each_size_and_order = pytest.mark.parametrize(
    ("size", "order"), [(2, 3), (3, 8), (8, 2), (15, 4), (16, 5), (3000, 7)]
)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Shrink every block, chunk and bucket, so that a short text crosses their boundaries."""
    monkeypatch.setattr(counting, "_MAX_BLOCK_TOKENS", 64)
    monkeypatch.setattr(counting, "_CHUNK_TOKENS", 90)
    monkeypatch.setattr(counting, "_BUCKET_TOKENS", 8)
    monkeypatch.setattr(trie, "_NGRAMS_PER_CHUNK", 37)
    monkeypatch.setattr(migrations, "_TOKENS_PER_CHUNK", 37)


def random_text(size, seed, tokens=TOKENS):
    ids = np.random.default_rng(seed).choice(size, tokens, p=zipf(size))
    return np.append(ids[1:], END).astype(np.int32)


def context_at(ids, position, length):
    """Return up to `length` words before the position, going no further back than <s>."""
    latest_first = [END, *ids[:position].tolist()][::-1]
    in_line = latest_first[: latest_first.index(END) + 1]
    return tuple(reversed(in_line[:length]))


def plain_counts(ids, order, is_included=None, skipped_position=None):
    """Count the n-grams of two words or more.

    `is_included` is a mask over the positions of their second words. The n-grams that end at
    `skipped_position` are left out.
    """
    counts = Counter()
    for position, word in enumerate(ids):
        if position == skipped_position:
            continue
        for context in {context_at(ids, position, length) for length in range(1, order)}:
            if is_included is None or is_included[position + 1 - len(context)]:
                counts[(*context, word)] += 1
    return counts


def as_dictionary(counts):
    """Return a trie's n-grams as `plain_counts` does, and check that they are listed in order."""
    listed = Ngrams.concatenate(counts.iterate())
    rows = [tuple(row) for row in listed.words.T.tolist()]
    assert rows == sorted(set(rows))
    dictionary = Counter()
    for row, count in zip(rows, listed.counts.tolist(), strict=True):
        ngram = tuple(word for word in row if word != NONE)
        if len(ngram) > 1:
            dictionary[ngram] = count
    return dictionary


def evidence_table(matches):
    """Return the fields of `CountEvidence` as [tokens, 5, contexts]."""
    counts = matches if isinstance(matches, TokenCounts) else matches.token_counts()
    return torch.stack(count_evidence(counts, torch.device("cpu")), 1).numpy()


def plain_evidence(counts, ids, positions, order, is_kept=lambda ngram, count: True):
    """Compute `evidence_table` from a dictionary, pruned to the n-grams that `is_kept` accepts."""
    successors = defaultdict(Counter)
    pruned_totals = Counter()
    for ngram, count in counts.items():
        context, word = ngram[:-1], ngram[-1]
        if is_kept(ngram, count):
            successors[context][word] = count
        elif len(context) == 1 or is_kept(context, counts[context]):
            pruned_totals[context] += count

    table = np.zeros((len(positions), 5, order - 1))
    for token, position in enumerate(positions):
        for length in range(1, order):
            context = context_at(ids, position, length)
            uniform = Counter(successors[context].keys())
            discounted = successors[context] - uniform
            table[token, :, length - 1] = (
                discounted.total(),
                uniform.total(),
                discounted[ids[position]] / max(discounted.total(), 1),
                uniform[ids[position]] / max(uniform.total(), 1),
                pruned_totals[context],
            )
    return table


def assert_evidence(matches, expected):
    np.testing.assert_allclose(evidence_table(matches), expected, rtol=1e-6)


@pytest.mark.parametrize("size", [2, 63, 64, 65, 1000])
def test_counts_of_any_width_come_back_from_their_packed_column(size):
    rng = np.random.default_rng(size)
    bits_by_block = rng.integers(22, size=size // 64 + 1)  # a block has 64 numbers
    counts = 1 + rng.integers(2 ** bits_by_block.repeat(64)[:size])
    words = np.array([range(size), [NONE] * size], np.int32)
    built = build_trie([Ngrams(words, counts)], unpruned_min_counts(2), size, END)
    assert Ngrams.concatenate(built.iterate()).counts.tolist() == counts.tolist()


@pytest.mark.parametrize("max_tokens", [TOKENS, 150])
@for_each_size_and_order
def test_the_counts_are_those_of_a_dictionary(size, order, max_tokens):
    ids = random_text(size, 0)
    is_included = CountedPositions(TOKENS, max_tokens).includes(POSITIONS)
    assert is_included.sum() == pytest.approx(max_tokens, rel=0.1)
    counts = count_ngrams(ids, order, END, size, max_tokens, threads=2)
    plain = plain_counts(ids, order, is_included)
    assert as_dictionary(counts) == plain

    # New text gets the dictionary's evidence, and its contexts list the dictionary's successors.
    new_ids = random_text(size, 1)
    matches = counts.look_up(new_ids)
    assert_evidence(matches, plain_evidence(plain, new_ids, POSITIONS, order))
    length = min(2, order - 1)
    for position in POSITIONS[::19]:
        context = context_at(new_ids, position, length)
        expected = sorted(
            (ngram[-1], count) for ngram, count in plain.items() if ngram[:-1] == context
        )
        assert matches.num_successors[length - 1, position] == len(expected)
        if expected:
            words, word_counts = counts.list_successors(matches.context_id[length - 1, position])
            assert list(zip(words, word_counts, strict=True)) == expected

    # Training text, from any positions, is judged by counts made without that very token.
    positions = np.random.default_rng(0).permutation([*POSITIONS[::41], 1, 42, 43, 399])
    matches = counts.look_up_at(ids, positions)
    was_counted = is_included[positions + 1 - matches.context_length]
    tables = []
    for position in positions:
        without_token = plain_counts(ids, order, is_included, skipped_position=position)
        tables.append(plain_evidence(without_token, ids, [position], order))
    assert_evidence(without_tokens(counts, matches, was_counted), np.concatenate(tables))


@pytest.mark.parametrize("ids", [[END], [0, END], [0] * 300 + [END], [0, END] * 200, [0, 0]])
def test_odd_texts_are_counted(ids):
    ids = np.int32(ids)
    assert as_dictionary(count_ngrams(ids, 4, END, 3)) == plain_counts(ids, 4)


def test_a_huge_vocabulary_is_counted():
    ids = random_text(50, 0)
    ids[ids > 5] += 2_200_000
    counts = count_ngrams(ids, 4, END, 2_200_050)
    assert_evidence(counts.look_up(ids), plain_evidence(plain_counts(ids, 4), ids, POSITIONS, 4))


@for_each_size_and_order
def test_a_record_is_left_out_as_if_it_had_never_been_counted(size, order):
    ids = random_text(size, 0)
    counts = count_ngrams(ids, order, END, size)
    line_ends = np.flatnonzero(ids == END) + 1
    record_ends = np.unique([*line_ends[::3], TOKENS])
    matches, _ = leave_out_records(counts, ids, record_ends)
    for start, end in list(pairwise([0, *record_ends]))[::4]:
        plain = plain_counts(np.delete(ids, range(start, end)), order)
        expected = plain_evidence(plain, ids, range(start, end), order)
        np.testing.assert_allclose(evidence_table(matches)[start:end], expected, rtol=1e-6)


def test_a_line_that_was_not_counted_takes_nothing_away():
    counts = count_ngrams(np.int32([0, 2, 3, END]), 3, END, 5)
    ids = np.int32([0, 2, 4, END])
    left_out, _ = leave_out_records(counts, ids, record_ends=np.array([4]))
    assert_evidence(left_out, evidence_table(counts.look_up(ids)))


@for_each_size_and_order
def test_merged_counts_are_the_larger_of_each(size, order):
    long_text = random_text(size, 0)
    short_text = random_text(size, 1, tokens=150)
    first = count_ngrams(long_text, order, END, size)
    second = count_ngrams(short_text, order, END, size)
    same_ids = np.arange(size, dtype=np.int32)
    plain = plain_counts(long_text, order) | plain_counts(short_text, order)

    both = merge_tries(first, second, same_ids)
    assert as_dictionary(both) == plain
    assert as_dictionary(merge_tries(second, first, same_ids)) == plain
    assert_evidence(both.look_up(short_text), plain_evidence(plain, short_text, range(150), order))


def test_counts_up_to_the_limit_are_kept_and_more_are_refused():
    def huge_trie(word):
        bigram = Ngrams(np.int32([[word], [word]]), np.array([3_900_000_000]))
        return build_trie([bigram], unpruned_min_counts(2), 3, END, adds_to_prefixes=True)

    same_ids = np.arange(3, dtype=np.int32)
    assert as_dictionary(merge_tries(huge_trie(0), huge_trie(0), same_ids)) == {
        (0, 0): 3_900_000_000
    }
    with pytest.raises(nce_lm.ConfigError, match="counted_tokens"):
        merge_tries(huge_trie(0), huge_trie(2), same_ids)


@pytest.mark.parametrize("fraction", [0.7, 0.3, 0.05])
def test_pruning_by_count_drops_the_rarest_and_the_longest_first(fraction):
    ids = random_text(9, 0)
    whole = count_ngrams(ids, 4, END, 9)
    counts = prune_by_count(whole, fraction * whole.num_bytes)
    min_counts = counts.min_counts.tolist()
    assert min_counts == sorted(min_counts)
    assert 1 < min_counts[4] <= min_counts[2] + 1
    assert counts.num_ngrams <= fraction * sum(whole.level_sizes)

    def is_kept(ngram, count):
        return count >= min_counts[len(ngram)]

    plain = plain_counts(ids, 4)
    kept = {ngram: count for ngram, count in plain.items() if is_kept(ngram, count)}
    assert as_dictionary(counts) == kept
    assert_evidence(counts.look_up(ids), plain_evidence(plain, ids, POSITIONS, 4, is_kept))

    # Leaving a token out may take its n-gram below the minimum. The pruned totals may differ.
    left_out = evidence_table(without_tokens(counts, counts.look_up(ids), np.ones(TOKENS, bool)))
    for position in POSITIONS[::23]:
        token_ngrams = {(*context_at(ids, position, length), ids[position]) for length in (1, 2, 3)}
        (expected,) = plain_evidence(plain - Counter(token_ngrams), ids, [position], 4, is_kept)
        np.testing.assert_allclose(left_out[position, :4], expected[:4], rtol=1e-6)


def plain_pruning_costs(counts, size):
    """Return what dropping each n-gram costs, by Stolcke's criterion under absolute discounting."""
    costs = {}

    def successor_counts(context):
        return [count for ngram, count in counts.items() if ngram[:-1] == context]

    def probability(ngram):
        """Return p(last word | the others), and record the n-gram's cost on the way."""
        if len(ngram) == 1:
            return (sum(successor_counts(ngram)) + 1) / (TOKENS + size)
        level = [count for other, count in counts.items() if len(other) == len(ngram)]
        discount = (level.count(1) + 1) / (level.count(1) + 2 * level.count(2) + 3)
        siblings = successor_counts(ngram[:-1])
        discounted = counts[ngram] - discount
        backed_off = discount * len(siblings) * probability(ngram[1:])
        costs[ngram] = discounted * math.log1p(discounted / backed_off)
        return (discounted + backed_off) / sum(siblings)

    for ngram in counts:
        probability(ngram)
    # A context is worth as much as the best n-gram that starts with it.
    return {
        prefix: max(costs[ngram] for ngram in counts if ngram[: len(prefix)] == prefix)
        for prefix in counts
    }


def test_the_best_ngrams_are_those_that_stolckes_criterion_gives():
    ids = random_text(15, 0)
    plain = plain_counts(ids, 4)
    costs = plain_pruning_costs(plain, 15)
    ranking = NgramRanking(count_ngrams(ids, 4, END, 15))
    for max_ngrams in (0, 30, 200, len(plain)):
        kept = as_dictionary(ranking.keep_best(max_ngrams))
        assert max_ngrams - 15 <= len(kept) <= max_ngrams
        assert kept.items() <= plain.items()
        best_dropped = max((costs[ngram] for ngram in plain if ngram not in kept), default=0)
        worst_kept = min((costs[ngram] for ngram in kept), default=math.inf)
        assert best_dropped < 1.001 * worst_kept


def test_the_counts_of_format_4_become_those_of_its_corpus():
    run = RunFolder(STORED / "v4-counts")
    held_out = (run.path / "valid.txt").read_text().splitlines()
    lines = (STORED / "corpus.txt").read_text().splitlines()
    words = []
    for line in lines:
        if line not in held_out:
            words += [*line.split(), "\n"]
    ids = run.vocabulary.replace_oov(run.vocabulary.encode(words))
    converted = load_counts(run)
    recounted = count_ngrams(ids, converted.order, converted.end_id, converted.vocabulary_size)
    assert as_dictionary(converted) == as_dictionary(recounted) != {}
