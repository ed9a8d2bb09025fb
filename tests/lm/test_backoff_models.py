"""The parts that an ARPA file is made with, against plain versions in Python."""

import math
from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from model_helpers import zipf_ids

from nce_lm.lm.export.arpa.conversion import text_ngrams
from nce_lm.lm.export.arpa.teacher import _PredecessorSampler
from nce_lm.lm.ngrams import trie as trie_module
from nce_lm.lm.ngrams.arpa import format_arpa
from nce_lm.lm.ngrams.backoff import BackoffModel
from nce_lm.lm.ngrams.blend_fitting import BlendedText
from nce_lm.lm.ngrams.blending import Blend, Blender
from nce_lm.lm.ngrams.counting import count_ngrams
from nce_lm.lm.ngrams.counts import NONE, Ngrams
from nce_lm.lm.ngrams.indexing import NgramIndex
from nce_lm.lm.ngrams.kneser_ney import IndexedCounts
from nce_lm.lm.ngrams.trie import build_trie, unpruned_min_counts

END_ID = 0
START = -1  # The plain model gives <s> an id of its own. In ours it is END_ID too.


class PlainKneserNey:
    """Interpolated modified Kneser-Ney for trigrams, straight from Chen and Goodman's formulas."""

    def __init__(self, ids, vocabulary_size):
        self.vocabulary_size = vocabulary_size
        counts = Counter()
        for line in np.split(ids, np.flatnonzero(ids == END_ID)[:-1] + 1):
            words = (START, *line.tolist())
            for length in (1, 2, 3):
                for start in range(len(words) - length + 1):
                    counts[words[start : start + length]] += 1
        del counts[(START,)]

        num_predecessors = Counter(ngram[1:] for ngram in counts)
        self.adjusted_counts = {}
        for ngram, count in counts.items():
            keeps_count = len(ngram) == 3 or ngram[0] == START
            self.adjusted_counts[ngram] = count if keeps_count else num_predecessors[ngram]

    def discounts(self, length):
        """Return the discounts of the counts 0, 1, 2 and more, for n-grams of that length."""
        n = Counter(count for ngram, count in self.adjusted_counts.items() if len(ngram) == length)
        y = n[1] / (n[1] + 2 * n[2])
        return [0, *(k - (k + 1) * y * n[k + 1] / n[k] for k in (1, 2, 3))]

    def probability(self, ngram):
        """Return the probability of the n-gram's last word after its other words."""
        if not ngram:
            return 1 / self.vocabulary_size
        lower_order = self.probability(ngram[1:])
        successors = {
            other[-1]: count
            for other, count in self.adjusted_counts.items()
            if other[:-1] == ngram[:-1]
        }
        total = sum(successors.values())
        if total == 0:
            return lower_order
        discounts = self.discounts(len(ngram))
        leftover = sum(discounts[min(count, 3)] for count in successors.values())
        count = successors.get(ngram[-1], 0)
        return (count - discounts[min(count, 3)] + leftover * lower_order) / total


def test_kneser_ney_is_chen_and_goodmans(monkeypatch):
    monkeypatch.setattr(trie_module, "_NGRAMS_PER_CHUNK", 50)
    vocabulary_size = 300
    ids = np.append(zipf_ids(vocabulary_size), np.int32(END_ID))
    trie = count_ngrams(ids, 4, END_ID, vocabulary_size)
    model = Blender.from_counts(IndexedCounts.from_trie(trie, 3)).build_model(Blend())

    plain = PlainKneserNey(ids, vocabulary_size)
    seen = [ngram for ngram in plain.adjusted_counts if len(ngram) == 3][:40]
    unseen = [(1, 2, 299), (298, 299, 1), (START, 7, 250)]
    expected = [plain.probability(trigram) for trigram in seen + unseen]
    trigrams = np.array(seen + unseen).T
    trigrams[trigrams == START] = END_ID
    np.testing.assert_allclose(model.predict(trigrams), expected)


def test_the_text_is_what_python_would_print():
    def log10(probability):
        return f"{math.log10(probability):.6f}"

    words = ["</s>", "é", "<unk>"]
    bigrams = np.array([[0, 1], [1, 0], [1, 2]]).T
    index = NgramIndex.build(len(words), END_ID, [[bigrams]])
    unigram_probs = np.array([0.5, 0.5 - 1e-12, 1e-12])
    bigram_probs = np.array([0.9, 0.1, 1e-30])
    text = b"".join(format_arpa(BackoffModel(index, [unigram_probs, bigram_probs]), words))
    assert text.decode().split("\n") == [
        "\\data\\",
        "ngram 1=4",
        "ngram 2=3",
        "",
        "\\1-grams:",
        f"-99.000000\t<s>\t{log10(0.2)}",
        f"{log10(0.5)}\t</s>\t0",
        f"{log10(0.5)}\té\t{log10(1.8)}",
        "-12.000000\t<unk>\t0",
        "",
        "\\2-grams:",
        f"{log10(0.9)}\t<s> é",
        "-1.000000\té </s>",
        "-30.000000\té <unk>",
        "",
        "\\end\\",
        "",
    ]


def test_words_of_any_length_are_spelt_in_full():
    words = ["</s>", *("x" * length for length in range(40, 0, -1))]
    model = BackoffModel(NgramIndex.of_words(len(words), END_ID), [np.full(len(words), 0.1)])
    lines = b"".join(format_arpa(model, words)).decode().splitlines()
    assert lines[5:-2] == [f"-1.000000\t{word}" for word in words]


def test_ngrams_are_found_as_in_a_dictionary():
    vocabulary_size = 40
    bigrams = np.random.default_rng(0).geometric(0.15, (2, 2000)).clip(max=vocabulary_size) - 1
    index = NgramIndex.build(vocabulary_size, END_ID, [[bigrams]])
    listed = sorted(set(zip(*bigrams.tolist(), strict=True)))
    indices = {bigram: position for position, bigram in enumerate(listed)}
    wanted = list(product(range(NONE, vocabulary_size), repeat=2))
    expected = [indices.get(bigram, NONE) for bigram in wanted]
    assert index.find(np.array(wanted).T).tolist() == expected
    with pytest.raises(ValueError, match="out of range"):
        index.find(np.array([[vocabulary_size], [0]]))


def test_a_missing_suffix_is_added():
    ngrams = [[1, 2], [1, 2, 3], [1, 2, 3, 4]]
    index = NgramIndex.build(9, END_ID, [[np.array([ngram]).T] for ngram in ngrams])
    assert index.ngram_words(1).T.tolist() == [[1, 2], [2, 3], [3, 4]]
    assert index.ngram_words(2).T.tolist() == [[1, 2, 3], [2, 3, 4]]
    assert index.ngram_words(3).T.tolist() == [[1, 2, 3, 4]]


def test_a_suffix_that_was_pruned_has_a_count_of_zero():
    ngrams = [[0, NONE, NONE], [1, NONE, NONE], [1, 2, NONE], [1, 2, 0], [2, NONE, NONE]]
    chunk = Ngrams(np.array(ngrams, np.int32).T, np.array([9, 8, 7, 6, 5]))
    counts = IndexedCounts.from_trie(build_trie([chunk], unpruned_min_counts(3), 3, END_ID), 3)
    assert counts.index.ngram_words(1).T.tolist() == [[1, 2], [2, 0]]
    assert [level.tolist() for level in counts.counts] == [[9, 8, 5], [7, 0], [6]]


def zipf_blender(order, vocabulary_size=300):
    """Return a blender of the first half of a text, and the n-grams of the second half."""
    corpus, held_out = np.array_split(zipf_ids(vocabulary_size), 2)
    trie = count_ngrams(np.append(corpus, np.int32(END_ID)), order, END_ID, vocabulary_size)
    blender = Blender.from_counts(IndexedCounts.from_trie(trie, order))
    return blender, text_ngrams(held_out, order, END_ID)


@pytest.mark.parametrize("order", [2, 3, 4])
def test_bigrams_without_counts_are_listed_and_change_no_probability(order):
    blender, held_out = zipf_blender(order)
    larger = blender.with_bigrams(held_out[-2:])
    assert larger.index.num_ngrams > blender.index.num_ngrams
    assert NONE not in larger.index.find(held_out[-2:])
    expected = blender.build_model(Blend()).predict(held_out)
    np.testing.assert_allclose(larger.build_model(Blend()).predict(held_out), expected)


@pytest.mark.parametrize("order", [2, 3, 4])
def test_a_blend_is_judged_as_if_its_model_had_been_built(order):
    blender, held_out = zipf_blender(order)
    random = np.random.default_rng(0)
    plain_probs = blender.build_model(Blend()).probabilities
    network_probs = [probs * random.random(len(probs)) for probs in plain_probs]
    blender = replace(blender, network_probs=network_probs)
    blend = Blend(0.7, 0.3, 0.9, 0.6)
    expected = blender.build_model(blend).perplexity(held_out)
    assert BlendedText(blender, held_out).perplexity(blend) == pytest.approx(expected)


def test_lead_ins_are_drawn_as_often_as_the_corpus_has_them():
    vocabulary_size = 300
    ids = np.append(zipf_ids(vocabulary_size), np.int32(END_ID))
    counts = IndexedCounts.from_trie(count_ngrams(ids, 2, END_ID, vocabulary_size), 2)
    words = ids[ids != END_ID].repeat(20)
    drawn = _PredecessorSampler(counts).draw(words)
    assert NONE not in counts.index.find(np.array([drawn, words]))
    true_predecessors = np.roll(ids, 1)[ids != END_ID]
    frequencies = np.bincount(drawn, minlength=vocabulary_size) / len(drawn)
    expected = np.bincount(true_predecessors, minlength=vocabulary_size) / len(true_predecessors)
    np.testing.assert_allclose(frequencies, expected, atol=0.01)
