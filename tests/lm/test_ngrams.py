"""The counts against plain dictionaries."""

import math
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from helpers import ROOT, without_tokens, zipf

import nce_lm
from nce_lm.lm.ngrams import counting, migrations, trie
from nce_lm.lm.ngrams.counting import Counted, count_ngrams, merged
from nce_lm.lm.ngrams.counts import NONE, Ngrams, without_records
from nce_lm.lm.ngrams.pruning import Ranking, with_floors
from nce_lm.lm.ngrams.trie import build_trie
from nce_lm.lm.nn.gate import count_evidence
from nce_lm.storage.run import Run

END = 1
SHAPES = [(2, 3), (3, 8), (8, 2), (15, 4), (16, 5), (3000, 7)]
each_shape = pytest.mark.parametrize(("size", "order"), SHAPES)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that a short text crosses every kind of boundary."""
    for name, value in {"_MAX_BLOCK_TOKENS": 64, "_CHUNK_TOKENS": 90, "_BUCKET_TOKENS": 8}.items():
        monkeypatch.setattr(counting, name, value)
    monkeypatch.setattr(trie, "_NGRAMS_PER_CHUNK", 37)
    monkeypatch.setattr(migrations, "_TOKENS_PER_CHUNK", 37)


def random_ids(size, seed, tokens=400):
    ids = np.random.default_rng(seed).choice(size, tokens, p=zipf(size))
    return np.append(ids[1:], END).astype(np.int32)


def context_at(ids, place, length, end=END):
    line = [end, *ids[:place].tolist()][::-1]
    return tuple(line[: line.index(end) + 1][:length][::-1])


def plain_counts(ids, order, is_counted=lambda place, second: True, end=END):
    """`second` is the place of the n-gram's second word."""
    return Counter(
        (*context, ids[place])
        for place in range(len(ids))
        for context in {context_at(ids, place, length, end) for length in range(1, order)}
        if is_counted(place, place + 1 - len(context))
    )


def as_dictionary(counts):
    rows = [(*row,) for part in counts.listed() for row in part.words.T.tolist()]
    assert rows == sorted(set(rows))
    numbers = [count for part in counts.listed() for count in part.counts.tolist()]
    ngrams = ((tuple(x for x in row if x != NONE), n) for row, n in zip(rows, numbers, strict=True))
    return Counter({ngram: count for ngram, count in ngrams if len(ngram) > 1})


def plain_evidence(counts, ids, places, order, is_kept=lambda ngram, count: True):
    followers, pruned = defaultdict(Counter), Counter()
    for ngram, count in counts.items():
        if is_kept(ngram, count):
            followers[ngram[:-1]][ngram[-1]] = count
        elif len(ngram) == 2 or is_kept(ngram[:-1], counts[ngram[:-1]]):
            pruned[ngram[:-1]] += count
    rows = []
    for place in places:
        contexts = [context_at(ids, place, length) for length in range(1, order)]
        found = [followers[context] for context in contexts]
        parts = [x - Counter(x.keys()) for x in found] + [Counter(x.keys()) for x in found]
        rows.append([x.total() for x in parts] + [x[ids[place]] / max(x.total(), 1) for x in parts])
        rows[-1] += [pruned[context] for context in contexts]
    return np.reshape(rows, (len(rows), 5, order - 1))


def evidence_table(matches):
    return torch.stack(count_evidence(matches, torch.device("cpu")), 1).numpy()


def assert_evidence(found, expected):
    np.testing.assert_allclose(evidence_table(found), expected, rtol=1e-6)


@pytest.mark.parametrize("size", [2, 63, 64, 65, 1000])
def test_counts_of_any_width_come_back_from_their_packed_column(size):
    random = np.random.default_rng(size)
    counts = 1 + random.integers(2 ** random.integers(22, size=size // 64 + 1).repeat(64)[:size])
    words = np.array([range(size), [NONE] * size], np.int32)
    built = build_trie([Ngrams(words, counts)], np.ones(3, np.int64), size, END)
    assert Ngrams.joined(built.listed()).counts.tolist() == counts.tolist()


@pytest.mark.parametrize("most", [400, 150])
@each_shape
def test_the_counts_are_those_of_a_dictionary(size, order, most):
    ids, new, places = random_ids(size, 0), random_ids(size, 1), np.arange(400)
    included = Counted(400, most).includes(places)
    assert included.sum() == pytest.approx(most, rel=0.1)
    counts = count_ngrams(ids, order, END, size, most, threads=2)
    plain = plain_counts(ids, order, lambda _, second: included[second])
    assert as_dictionary(counts) == plain
    assert_evidence(found := counts.look_up(new), plain_evidence(plain, new, places, order))
    for at in places[::19]:
        context = context_at(new, at, 2 if order > 2 else 1)
        expected = sorted((x[-1], n) for x, n in plain.items() if x[:-1] == context)
        if number := found.kinds[min(order - 2, 1), at]:
            listed = counts.followers(found.context[min(order - 2, 1), at])
            assert [*zip(*listed, strict=True)] == expected
        assert number == len(expected)

    # Training text, from any places, is judged by counts made without that very token.
    some = np.random.default_rng(0).permutation([*places[::41], 1, 42, 43, 399])
    found = counts.look_up_places(ids, some)
    assert_evidence(
        without_tokens(counts, found, included[some + 1 - found.length]),
        np.concatenate(
            [
                plain_evidence(without, ids, [at], order)
                for at in some
                for without in [
                    plain_counts(ids, order, lambda p, s, at=at: included[s] and p != at)
                ]
            ]
        ),
    )


@pytest.mark.parametrize("ids", [[END], [0, END], [0] * 300 + [END], [0, END] * 200, [0, 0]])
def test_odd_texts_are_counted(ids):
    ids = np.int32(ids)
    assert as_dictionary(count_ngrams(ids, 4, END, 3)) == plain_counts(ids, 4)


def test_a_huge_vocabulary_is_counted():
    ids = random_ids(50, 0)
    ids[ids > 5] += 2_200_000
    counts = count_ngrams(ids, 4, END, 2_200_050)
    assert_evidence(counts.look_up(ids), plain_evidence(plain_counts(ids, 4), ids, range(400), 4))


@each_shape
def test_a_record_is_left_out_as_if_it_had_never_been_counted(size, order):
    ids = random_ids(size, 0)
    counts, line_ends = count_ngrams(ids, order, END, size), np.flatnonzero(ids == END) + 1
    ends = np.unique([*line_ends[::3], 400])
    found, _ = without_records(counts.look_up(ids), line_ends, ends)
    for start, end in [*zip([0, *ends], ends, strict=False)][::4]:
        plain = plain_counts(np.delete(ids, range(start, end)), order)
        expected = plain_evidence(plain, ids, range(start, end), order)
        np.testing.assert_allclose(evidence_table(found)[start:end], expected, rtol=1e-6)


def test_a_line_that_was_not_counted_takes_nothing_away():
    counts = count_ngrams(np.int32([0, 2, 3, END]), 3, END, 5)
    found = counts.look_up(np.int32([0, 2, 4, END]))
    assert_evidence(without_records(found, np.array([4]), np.array([4]))[0], evidence_table(found))


@each_shape
def test_merged_counts_are_the_larger_of_each(size, order):
    texts = random_ids(size, 0), random_ids(size, 1, 150)
    one, other = (count_ngrams(ids, order, END, size) for ids in texts)
    plain = plain_counts(texts[0], order) | plain_counts(texts[1], order)
    same = np.arange(size, dtype=np.int32)
    assert (
        as_dictionary(merged(one, other, same)) == as_dictionary(merged(other, one, same)) == plain
    )
    assert_evidence(
        merged(one, other, same).look_up(texts[1]),
        plain_evidence(plain, texts[1], range(150), order),
    )


def test_counts_up_to_the_limit_are_kept_and_more_are_refused():
    def having(word):
        listed = Ngrams(np.int32([[word], [word]]), np.array([3_900_000_000]))
        return build_trie([listed], np.ones(3, int), 3, END, counts_prefixes=True)

    same = np.arange(3, dtype=np.int32)
    assert as_dictionary(merged(having(0), having(0), same)) == {(0, 0): 3_900_000_000}
    with pytest.raises(nce_lm.ConfigError, match="counted_tokens"):
        merged(having(0), having(2), same)


@pytest.mark.parametrize("share", [0.7, 0.3, 0.05])
def test_floors_prune_the_rarest_and_the_longest_first(share):
    ids, places = random_ids(9, 0), np.arange(400)
    whole, plain = count_ngrams(ids, 4, END, 9), plain_counts(ids, 4)
    counts = with_floors(whole, share * whole.byte_count)
    floors = counts.floors.tolist()
    assert floors == sorted(floors) and floors[4] - 1 <= floors[2] and floors[4] > 1
    assert counts.ngrams <= share * sum(whole.sizes)

    def is_kept(ngram, count):
        return count >= floors[len(ngram)]

    assert as_dictionary(counts) == {x: n for x, n in plain.items() if is_kept(x, n)}
    assert_evidence(counts.look_up(ids), plain_evidence(plain, ids, places, 4, is_kept))
    left = evidence_table(without_tokens(counts, counts.look_up(ids), np.ones(400, bool)))
    for at in places[::23]:
        own = {(*context_at(ids, at, length), ids[at]) for length in (1, 2, 3)}
        (expected,) = plain_evidence(plain - Counter(own), ids, [at], 4, is_kept)
        np.testing.assert_allclose(left[at, :4], expected[:4], rtol=1e-6)


def test_the_best_ngrams_are_those_that_stolckes_criterion_gives():
    ids = random_ids(15, 0)
    plain, ranking = plain_counts(ids, 4), Ranking(count_ngrams(ids, 4, END, 15))
    worth = {}

    def chance(ngram):
        if len(ngram) == 1:
            return (sum(n for x, n in plain.items() if x[:-1] == ngram) + 1) / (400 + 15)
        alike = [n for x, n in plain.items() if len(x) == len(ngram)]
        discount = (alike.count(1) + 1) / (alike.count(1) + 2 * alike.count(2) + 3)
        after = [n for x, n in plain.items() if x[:-1] == ngram[:-1]]
        own, rest = plain[ngram] - discount, discount * len(after) * chance(ngram[1:])
        worth[ngram] = own * math.log1p(own / rest)
        return (own + rest) / sum(after)

    for ngram in plain:
        chance(ngram)
    best = {x: max(worth[y] for y in plain if y[: len(x)] == x) for x in plain}
    for count in (0, 30, 200, len(plain)):
        kept = as_dictionary(ranking.best(count))
        assert count - 15 <= len(kept) <= count and kept.items() <= plain.items()
        lost = [best[x] for x in plain if x not in kept]
        assert max(lost, default=0) < 1.001 * min(map(best.get, kept), default=math.inf)


def test_the_counts_of_format_4_become_those_of_its_corpus():
    run = Run(ROOT / "tests/stored/v4-counts")
    vocabulary, held_out = run.vocabulary, (run.path / "valid.txt").read_text().splitlines()
    lines = (ROOT / "tests/stored/corpus.txt").read_text().splitlines()
    words = [word for x in lines if x not in held_out for word in (*x.split(), "\n")]
    ids, counts = vocabulary.known(vocabulary.ids_of(words)), run.counts
    plain = count_ngrams(ids, counts.order, counts.end_id, counts.size)
    assert as_dictionary(counts) == as_dictionary(plain) != {}
