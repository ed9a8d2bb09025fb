"""The classifier's features, sums and steps against plain references."""

import numpy as np
import pytest
import regex
import torch
from torch.nn import functional

from nce_lm import core
from nce_lm.classifier.features import dictionary_of
from nce_lm.classifier.model import core_of, packed, rows_of, texts_of
from nce_lm.config.schema import ClassifierConfig
from nce_lm.nn.objectives import nce_loss
from nce_lm.training.fused import OBJECTIVES

TEXTS = ["The cat, the CAT!", "", "naïve Ωmega 東京へ l’été", "a b a b a", "x" * 300 + " 3.14 ไทยๆ"]
FEATURES = ClassifierConfig(None, True, "2-4")


def hashed(*codes, start=0):
    for code in codes:
        start = ((start << 29 | start >> 35) % 2**64 ^ code) * 0x9E3779B97F4A7C15 % 2**64
    return start


def features_of(text):
    """Its buckets, and the factor on their sum."""
    words = regex.findall(r"[[\w]--[\p{Han}\p{Hiragana}_]]+|\S", text.replace("’", "'"), regex.V1)
    lower, cased = ([hashed(*map(ord, fold(x))) for x in words] for fold in (str.lower, str))
    pairs = {hashed(b, start=a) for a, b in zip([1, *lower], lower, strict=False)}
    terms = [x >> 42 for x in {*lower, *cased}] + [2**22 + (x >> 42) for x in pairs]
    spelt = {f"<{x.lower()}>" for x in words if regex.match(r"(?![\p{Han}\p{Hiragana}])\w", x)}
    ngrams = [x[at : at + n] for x in spelt for n in (2, 3, 4) for at in range(len(x) - n + 1)]
    buckets = terms + [2**23 + (hashed(*map(ord, x)) >> 41) for x in ngrams]
    length = hashed((len(words) ** 2).bit_length(), start=1) >> 42
    return [*buckets, length], (1 + len(terms) + len(ngrams) / 8) ** -0.5


def random_weights(labels=5, dim=32):
    """With rows for most of the texts' features, and each text as a sum of those."""
    random = np.random.default_rng(0)
    buckets = np.unique([x for text in TEXTS for x in features_of(text)[0]]).astype(np.int32)
    buckets = buckets[random.random(len(buckets)) < 0.8]
    bags = [(buckets[:, None] == own).sum(1) * scale for own, scale in map(features_of, TEXTS)]
    shapes = {"codes": (len(buckets), dim), "vectors": (labels, dim), "biases": labels}
    weights = {name: random.normal(0, 0.2, x).astype(np.float32) for name, x in shapes.items()}
    more = {"buckets": buckets, "calibration": np.float32([1.5, -1]), "are_exclusive": True}
    return weights | more, np.array(bags, np.float32)


@pytest.mark.parametrize("bits", [32, 8, 4])
@pytest.mark.parametrize("are_exclusive", [True, False])
def test_probabilities_are_those_of_the_plain_formula(bits, are_exclusive):
    weights, bags = random_weights(37)
    weights |= {"are_exclusive": are_exclusive} | (
        packed(weights["codes"], bits) if bits < 32 else {}
    )
    table = rows_of(weights, slice(None)) if bits < 32 else weights["codes"]
    scores = torch.tensor(1.5 * (bags @ table @ weights["vectors"].T + weights["biases"]) - 1)
    expected = (scores.softmax(1) if are_exclusive else scores.sigmoid()).numpy()
    predictor, texts = core.Predictor(core_of(weights, FEATURES)), [x.encode() for x in TEXTS]
    labels, chances = (x.reshape(len(TEXTS), 3) for x in predictor.predict(texts_of(texts), 3, 0))
    np.testing.assert_allclose(chances, -np.sort(-expected)[:, :3], 1e-4)
    np.testing.assert_allclose(chances, np.take_along_axis(expected, labels, 1), 1e-4)
    np.testing.assert_allclose(predictor.predict(texts_of(texts), 0, 36)[1], expected[:, 36], 1e-3)
    again = predictor.predict(texts_of(texts[::-1] * 30), 3, 0)[1]  # now it remembers the words
    assert again.tobytes() == np.tile(chances[::-1], (30, 1)).tobytes()


def test_a_text_of_many_pieces_has_all_its_features_and_copies_count_once():
    text = " ".join(f"w{n}" for n in range(400))
    cells, texts = np.zeros(core.BUCKETS, np.uint32), texts_of([text.encode()] * 2 + [b"w7"])
    dictionary_of(FEATURES).count(texts, np.arange(3), cells)
    buckets, shared = features_of(text)[0], features_of("w7")[0]
    assert {*np.flatnonzero(cells).tolist()} == {*buckets, *shared}
    assert {*np.flatnonzero(cells >> 12 > 1).tolist()} == {*buckets} & {*shared}


@pytest.mark.parametrize("objective", [*OBJECTIVES, "softmax", "separate"])
def test_a_step_follows_the_gradient(objective):
    (weights, bags), labels = random_weights(), [[0], [1], [4], [4], [2]]
    labels[2] += [3] * (objective == "separate")
    noise = np.int32([0, 0, 2, 3] if objective in OBJECTIVES else [])
    log_q, rates = (
        np.log(np.float32([0.4, 0.2, 0.2, 0.1, 0.1])),
        np.linspace(1, 2, len(bags.T), dtype="f"),
    )
    table, vectors, biases = (
        torch.tensor(weights[x], requires_grad=True) for x in ("codes", "vectors", "biases")
    )
    scores, first = (
        torch.tensor(bags) @ table @ vectors.T + biases,
        torch.tensor([x[0] for x in labels]),
    )
    if objective == "separate":
        truths = torch.tensor([[float(n in x) for n in range(5)] for x in labels])
        loss = functional.binary_cross_entropy_with_logits(scores, truths, reduction="sum")
    elif objective == "softmax":
        loss = functional.cross_entropy(scores, first, reduction="sum")
    else:
        drawn, q = torch.tensor(noise).long(), torch.tensor(log_q)
        sides = scores[range(5), first], scores[:, drawn], q[first], q[drawn]
        loss = nce_loss(*sides, objective, hits=drawn == first[:, None]).sum()
    loss.backward()
    core.LabelModel(
        dictionary=dictionary_of(FEATURES, weights["buckets"]),
        texts=texts_of([x.encode() for x in TEXTS]),
        labels=np.concatenate(labels).astype(np.int32),
        label_edges=np.cumsum([0, *map(len, labels)]),
        dim=32,
        batch=5,
        objective=OBJECTIVES.index(
            {"softmax": "sampled-softmax", "separate": "binary"}.get(objective, objective)
        ),
        are_exclusive=objective != "separate",
        dropout=0.0,
        output_rate=10.0,
        table=weights["codes"],
        vectors=weights["vectors"],
        biases=weights["biases"],
        squares=np.full(10, 1e8, np.float32),
        rates=rates,
        log_q=log_q,
    ).learn(np.arange(5), noise, 0.5, 0)
    expected = -0.5 * rates[:, None] * table.grad.numpy()
    np.testing.assert_allclose(weights["codes"] - table.detach().numpy(), expected, 2e-3, 1e-3)
    for name, weight, rate in (("biases", biases, 1e-5), ("vectors", vectors, 1e-3)):
        change = weights[name] - weight.detach().numpy()
        np.testing.assert_allclose(change, -rate * weight.grad, 0.01, 2e-7)
