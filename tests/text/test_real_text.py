"""On real prose, against a plain Kneser-Ney model."""

import math
import random
from collections import Counter, defaultdict
from pydoc_data.topics import topics

import pytest
import regex
from helpers import write

import nce_lm


class KneserNey:
    """Interpolated and modified, as Chen and Goodman define it."""

    def __init__(self, lines, order=5):
        self.order = order
        counts = [Counter() for _ in range(order + 1)]
        for line in lines:
            for ngram in self.ngrams(line):
                counts[len(ngram)][ngram] += 1
        for length in range(order, 1, -1):  # a shorter one counts the words that precede it
            counts[length - 1].update(ngram[1:] for ngram in counts[length])
        self.words = [word for (word,) in counts[1]]
        self.followers, self.discounts = defaultdict(dict), {}
        for length in range(1, order + 1):
            n = Counter(counts[length].values())
            y = n[1] / (n[1] + 2 * n[2])
            self.discounts[length] = [0] + [c - (c + 1) * y * n[c + 1] / n[c] for c in (1, 2, 3)]
            for ngram, count in counts[length].items():
                self.followers[ngram[:-1]][ngram[-1]] = count
        self.totals, self.spare = {}, {}
        for context, words in self.followers.items():
            discounts = self.discounts[len(context) + 1]
            self.totals[context] = sum(words.values())
            self.spare[context] = sum(discounts[min(count, 3)] for count in words.values())

    def ngrams(self, line):
        words = ("<s>", *line, "</s>")
        return [words[max(end - self.order, 0) : end] for end in range(2, len(words) + 1)]

    def probability(self, ngram):
        shorter = self.probability(ngram[1:]) if len(ngram) > 1 else 1 / len(self.words)
        if (context := ngram[:-1]) not in self.totals:
            return shorter
        count = self.followers[context].get(ngram[-1], 0)
        kept = count - self.discounts[len(ngram)][min(count, 3)]
        return (kept + self.spare[context] * shorter) / self.totals[context]

    def perplexity(self, lines):
        costs = [-math.log(self.probability(x)) for line in lines for x in self.ngrams(line)]
        return math.exp(sum(costs) / len(costs))


@pytest.fixture(scope="module")
def splits():
    """Python's reference manual, with no paragraph twice, and with rare words as <unk>."""
    paragraphs = "\n\n".join(topics.values()).lower().split("\n\n")
    lines = sorted({tuple(regex.findall(r"\p{L}+|[.,]", text)) for text in paragraphs} - {()})
    random.Random(0).shuffle(lines)
    size = len(lines) // 10
    parts = lines[2 * size :], lines[:size], lines[size : 2 * size]
    counts = Counter(word for line in parts[0] for word in line)
    return [[[w if counts[w] > 1 else "<unk>" for w in line] for line in part] for part in parts]


def test_the_reference_sums_to_one(splits):
    reference = KneserNey(splits[0])
    for *context, _ in reference.ngrams(splits[2][0])[:6]:
        total = sum(reference.probability((*context, word)) for word in reference.words)
        assert total == pytest.approx(1)


@pytest.mark.parametrize(("settings", "bound"), [({}, 0.85), ({"model.ngrams": 0}, 1.3)], ids=str)
def test_a_short_run_beats_a_5_gram_and_the_network_alone_comes_near(settings, bound, splits):
    """And its learnt ln Z holds, on junk too."""
    train, valid, test = splits
    files = [write("\n".join(map(" ".join, x)), name) for x, name in ((valid, "v"), (test, "t"))]
    settings = settings | {"train.epochs": 6, "model.dim": 48, "noise.samples": 256}
    model = nce_lm.train(sentences=train, valid=files[0], test=files[1], settings=settings)
    assert model.info()["test"]["perplexity"] < bound * KneserNey(train).perplexity(test)
    rng, lines = random.Random(0), [line for line in test if len(line) > 10]
    for text, most in (
        (lines, 0.01),
        ([rng.sample(line, len(line)) for line in lines], 0.05),
        ([[rng.choice(line)] * 20 for line in lines], 0.05),
    ):
        exact, learnt = (model.score(map(" ".join, text), log_z=x) for x in ("exact", "learnt"))
        errors = [a.log_prob - b.log_prob for a, b in zip(exact, learnt, strict=True)]
        assert abs(sum(errors)) < most * sum(score.tokens for score in exact)
