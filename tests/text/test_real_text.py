"""A model that is trained on real prose, against a plain Kneser-Ney model."""

import math
import random
from collections import Counter, defaultdict
from pydoc_data.topics import topics

import pytest
import regex
from helpers import write

import nce_lm


class KneserNey:
    """Interpolated, modified Kneser-Ney smoothing, as Chen and Goodman define it."""

    def __init__(self, lines, order=5):
        self.order = order
        counts = [Counter() for _ in range(order + 1)]
        for line in lines:
            for ngram in self.ngrams(line):
                counts[len(ngram)][ngram] += 1
        for length in range(order, 1, -1):  # a shorter n-gram counts the words that precede it
            counts[length - 1].update(ngram[1:] for ngram in counts[length])
        self.words = [word for (word,) in counts[1]]
        self.successors = defaultdict(dict)
        self.discounts = {}
        for length in range(1, order + 1):
            # In the paper's notation, n[c] is the number of n-grams whose count is c.
            n = Counter(counts[length].values())
            y = n[1] / (n[1] + 2 * n[2])
            self.discounts[length] = [0] + [c - (c + 1) * y * n[c + 1] / n[c] for c in (1, 2, 3)]
            for ngram, count in counts[length].items():
                self.successors[ngram[:-1]][ngram[-1]] = count
        self.totals = {}
        self.discounted_mass = {}
        for context, words in self.successors.items():
            discounts = self.discounts[len(context) + 1]
            self.totals[context] = sum(words.values())
            self.discounted_mass[context] = sum(
                discounts[min(count, 3)] for count in words.values()
            )

    def ngrams(self, line):
        words = ("<s>", *line, "</s>")
        return [words[max(end - self.order, 0) : end] for end in range(2, len(words) + 1)]

    def probability(self, ngram):
        lower_order = self.probability(ngram[1:]) if len(ngram) > 1 else 1 / len(self.words)
        context = ngram[:-1]
        if context not in self.totals:
            return lower_order
        count = self.successors[context].get(ngram[-1], 0)
        kept = count - self.discounts[len(ngram)][min(count, 3)]
        return (kept + self.discounted_mass[context] * lower_order) / self.totals[context]

    def perplexity(self, lines):
        costs = [
            -math.log(self.probability(ngram)) for line in lines for ngram in self.ngrams(line)
        ]
        return math.exp(sum(costs) / len(costs))


@pytest.fixture(scope="module")
def splits():
    """Return the training, validation and test lines of Python's reference manual.

    No paragraph comes twice, and rare words are <unk>.
    """
    paragraphs = "\n\n".join(topics.values()).lower().split("\n\n")
    lines = sorted({tuple(regex.findall(r"\p{L}+|[.,]", text)) for text in paragraphs} - {()})
    random.Random(0).shuffle(lines)
    size = len(lines) // 10
    parts = lines[2 * size :], lines[:size], lines[size : 2 * size]
    counts = Counter(word for line in parts[0] for word in line)
    return [
        [[word if counts[word] > 1 else "<unk>" for word in line] for line in part]
        for part in parts
    ]


def test_the_reference_sums_to_one(splits):
    reference = KneserNey(splits[0])
    for *context, _ in reference.ngrams(splits[2][0])[:6]:
        total = sum(reference.probability((*context, word)) for word in reference.words)
        assert total == pytest.approx(1)


@pytest.mark.parametrize(("settings", "bound"), [({}, 0.85), ({"model.ngrams": 0}, 1.3)], ids=str)
def test_a_short_run_beats_a_5_gram_and_the_network_alone_comes_near(settings, bound, splits):
    """The ln Z head must also be accurate, on real lines, shuffled ones and repeated words."""
    train, valid, test = splits
    valid_file = write("\n".join(map(" ".join, valid)), "valid.txt")
    test_file = write("\n".join(map(" ".join, test)), "test.txt")
    settings = settings | {"train.epochs": 6, "model.dim": 48, "noise.samples": 256}
    model = nce_lm.train(sentences=train, valid=valid_file, test=test_file, settings=settings)
    assert model.info()["test"]["perplexity"] < bound * KneserNey(train).perplexity(test)
    rng = random.Random(0)
    lines = [line for line in test if len(line) > 10]
    for text, max_error in (
        (lines, 0.01),
        ([rng.sample(line, len(line)) for line in lines], 0.05),
        ([[rng.choice(line)] * 20 for line in lines], 0.05),
    ):
        exact = model.score(map(" ".join, text), log_z="exact")
        learnt = model.score(map(" ".join, text), log_z="learnt")
        pairs = zip(exact, learnt, strict=True)
        errors = [true.log_prob - estimate.log_prob for true, estimate in pairs]
        assert abs(sum(errors)) < max_error * sum(score.tokens for score in exact)
