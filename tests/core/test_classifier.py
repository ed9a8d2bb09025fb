"""The classifier's features, probabilities and steps, against plain references."""

import unicodedata
from collections import Counter

import numpy as np
import pytest
import regex
import torch
from torch.nn import functional

from nce_lm import core
from nce_lm.classifier.calibration import Calibration
from nce_lm.classifier.features import alphabet, dictionary_of
from nce_lm.classifier.model import core_of, packed, rows_of, texts_of
from nce_lm.config.schema import ClassifierConfig
from nce_lm.lm.training.core_learner import OBJECTIVES
from nce_lm.nce.objectives import nce_loss

TEXTS = [
    "The cat, the CAT!",
    "",
    "naïve Ωmega 東京へ l’été ｆｕｌｌ ﬁt …",
    "a b a b a c a d e f a g h a b",
    "x" * 300 + " 3.14 ไทยๆ",
]
FEATURES = ClassifierConfig(None, True, "2-4")
REFERENCE_LENGTH = 6
MARK = b" \xff "


def hashed(*codes, start=0):
    for code in codes:
        start = ((start << 29 | start >> 35) % 2**64 ^ code) * 0x9E3779B97F4A7C15 % 2**64
    return start


def hash_of(word):
    return hashed(*map(ord, word))


def words_of(text):
    pattern = r"[[\w]--[\p{Han}\p{Hiragana}_]]+|\S"
    return regex.findall(pattern, text.replace("’", "'"), regex.V1)


def ngram_buckets(word):
    if not regex.match(r"(?![\p{Han}\p{Hiragana}])\w", word):
        return []
    spelling = f"<{word}>"
    ngrams = [spelling[at : at + n] for n in (2, 3, 4) for at in range(len(spelling) - n + 1)]
    return [2**23 + (hash_of(ngram) >> 41) for ngram in ngrams]


def pair_bucket(first_hash, second_hash):
    return 2**22 + (hashed(second_hash, start=first_hash) >> 42)


def weights_of_terms(counts, num_words):
    return {term: min(1, count * REFERENCE_LENGTH / num_words) for term, count in counts.items()}


def features_of(text):
    """Return the factor on each bucket's row in the text's vector."""
    words = words_of(unicodedata.normalize("NFKC", text))
    if not words:
        return {}
    hashes = [hash_of(word.lower()) for word in words]
    counts = Counter(hash_of(word) >> 42 for word in words if word != word.lower())
    counts.update(map(pair_bucket, hashes, [*hashes[1:], hashes[0]]))
    counts[pair_bucket(1, hashes[0])] = len(words)
    factors = Counter(weights_of_terms(counts, len(words)))
    length = factors.total()
    for word, weight in weights_of_terms(Counter(map(str.lower, words)), len(words)).items():
        ngrams = ngram_buckets(word)
        for bucket in [hash_of(word) >> 42, *ngrams]:
            factors[bucket] += weight
        length += weight * (1 + len(ngrams) / 8)
    return {bucket: factor / (1 + length) ** 0.5 for bucket, factor in factors.items()}


def features_of_format_6(text):
    """The same for a stored model, which reads a text as a set and has a feature for its length."""
    words = words_of(text)
    hashes = [hash_of(word.lower()) for word in words]
    terms = [each >> 42 for each in {*hashes, *map(hash_of, words)}]
    terms += set(map(pair_bucket, [1, *hashes], hashes))
    ngrams = [bucket for word in set(map(str.lower, words)) for bucket in ngram_buckets(word)]
    length_bucket = hashed((len(words) ** 2).bit_length(), start=1) >> 42
    scale = (1 + len(terms) + len(ngrams) / 8) ** -0.5
    return {bucket: n * scale for bucket, n in Counter([*terms, *ngrams, length_bucket]).items()}


def coverages_of(text, known_buckets):
    """Return the text's coverage by words with letters, and by all words."""
    words = [word.lower() for word in words_of(unicodedata.normalize("NFKC", text))]
    with_letters = known = total = 0
    for word, weight in weights_of_terms(Counter(words), len(words)).items():
        has_rows = np.isin([hash_of(word) >> 42, *ngram_buckets(word)], known_buckets)
        share = 1 if has_rows[0] else has_rows.mean() ** 2
        size = 1 if regex.search("[0-9]", word) else len(word)
        total += weight * size
        known += weight * size * share
        with_letters += weight * size * share * any(map(str.isalpha, word))
    return [with_letters / max(total, 1e-9), known / max(total, 1e-9)]


def random_weights(num_labels=5, dim=32, read=features_of):
    """Return a model with rows for most of the texts' features, and each text's factors on them."""
    random = np.random.default_rng(0)
    buckets = np.unique([bucket for text in TEXTS for bucket in read(text)]).astype(np.int32)
    buckets = buckets[random.random(len(buckets)) < 0.7]
    bags = [[factors.get(bucket, 0) for bucket in buckets] for factors in map(read, TEXTS)]
    shapes = {"codes": (len(buckets), dim), "vectors": (num_labels, dim), "biases": num_labels}
    weights = {name: random.normal(0, 0.2, x).astype(np.float32) for name, x in shapes.items()}
    weights |= {
        "buckets": buckets,
        "reference_length": REFERENCE_LENGTH if read is features_of else 0,
        "full_coverage": np.zeros(0, np.float32),
        "counts_symbols": np.zeros(0, np.uint8),
    }
    return weights | Calibration(are_exclusive=True).as_weights(), np.array(bags, np.float32)


def encoded(texts):
    return texts_of([text.encode() for text in texts])


def all_probabilities(weights, texts):
    predictor = core.Predictor(core_of(weights, FEATURES))
    labels = range(len(weights["biases"]))
    return np.transpose([predictor.probabilities(encoded(texts), label) for label in labels])


@pytest.mark.parametrize("bits", [32, 8, 4])
@pytest.mark.parametrize("read", [features_of, features_of_format_6])
def test_scores_are_those_of_the_plain_formula(bits, read):
    weights, bags = random_weights(37, read=read)
    table = weights["codes"]
    if bits < 32:
        weights |= packed(table, bits)
        table = rows_of(weights, slice(None))
    predictor = core.Predictor(core_of(weights, FEATURES))
    scores, _ = predictor.scores(encoded(TEXTS))
    expected = bags @ table @ weights["vectors"].T + weights["biases"]
    np.testing.assert_allclose(scores.reshape(expected.shape), expected, 1e-3, 1e-4)


@pytest.mark.parametrize(
    "calibration",
    [
        Calibration(True, 1.5),
        Calibration(False, 1.5),
        Calibration(False, 3.0, 0.5, (-3.0, -2.0, -1.0), (-4.0, -1.0, -0.5)),
    ],
)
def test_the_core_calibrates_as_training_does_and_ranks_the_labels(calibration):
    weights, bags = random_weights(37)
    scores = bags @ weights["codes"] @ weights["vectors"].T + weights["biases"]
    expected = calibration.probabilities(scores)
    weights |= calibration.as_weights()
    np.testing.assert_allclose(all_probabilities(weights, TEXTS), expected, 1e-3, 1e-9)

    predictor = core.Predictor(core_of(weights, FEATURES))
    labels, probabilities = (x.reshape(len(TEXTS), 3) for x in predictor.predict(encoded(TEXTS), 3))
    assert labels.tolist() == np.argsort(-scores)[:, :3].tolist()
    np.testing.assert_allclose(probabilities, np.take_along_axis(expected, labels, 1), 1e-3)
    # By now it has the words in its cache.
    _, again = predictor.predict(encoded(TEXTS[::-1] * 30), 3)
    assert again.tobytes() == np.tile(probabilities[::-1], (30, 1)).tobytes()


def test_without_a_fitted_map_the_probabilities_are_the_usual_ones():
    scores = torch.randn(4, 6)
    softmax = scores.softmax(1)
    for calibration, expected in [
        (Calibration(True), softmax),
        (Calibration(False), scores.sigmoid()),
        (Calibration(False, competition=1.0), softmax),
    ]:
        np.testing.assert_allclose(calibration.probabilities(scores.numpy()), expected, 1e-4)


@pytest.mark.parametrize("counts_symbols", [False, True])
def test_a_low_coverage_moves_the_probabilities_towards_even(counts_symbols):
    weights, _ = random_weights()
    coverages = np.array([coverages_of(text, weights["buckets"]) for text in TEXTS])
    dictionary = dictionary_of(FEATURES, REFERENCE_LENGTH, weights["buckets"])
    np.testing.assert_allclose(dictionary.coverage(encoded(TEXTS)), coverages.ravel(), 1e-5)

    trusted = all_probabilities(weights, TEXTS)
    weights["full_coverage"] = np.linspace(0.8, 1, 5, dtype=np.float32)
    weights["counts_symbols"] = np.full(5, counts_symbols, np.uint8)
    shares = coverages[:, int(counts_symbols)] / weights["full_coverage"][trusted.argmax(1)]
    trusts = ((3 * shares - 1) / 2).clip(0, 1)[:, None]
    assert ((trusts > 0) & (trusts < 1)).any()
    expected = trusts * trusted + (1 - trusts) / 5
    np.testing.assert_allclose(all_probabilities(weights, TEXTS), expected, 1e-4)


def counted(texts, groups):
    """Return the buckets' counts outside possible secrets, and inside them."""
    tables = np.zeros((2, core.BUCKETS), np.uint32)
    dictionary = dictionary_of(FEATURES, REFERENCE_LENGTH)
    dictionary.count(texts_of(texts), np.arange(len(texts)), np.uint32(groups), *tables)
    counts = tables >> core.COUNT_SHIFT
    return [{int(bucket): int(row[bucket]) for bucket in row.nonzero()[0]} for row in counts]


def test_a_long_text_has_all_its_features_and_a_group_counts_once():
    text = " ".join(f"w{n}" for n in range(400))
    counts, _ = counted([text.encode(), text.encode(), b"w7"], [1, 1, 2])
    assert counts == Counter([*features_of(text), *features_of("w7")])


def test_a_text_with_over_a_million_terms_is_read_in_parts():
    text = " ".join(map(str, range(600_000)))
    buckets = np.int32(sorted(hash_of(word) >> 42 for word in ("0", "599999")))
    weights, _ = random_weights(2)
    weights |= {"buckets": buckets, "codes": np.ones((2, 32), np.float32)}
    words_alone = ClassifierConfig(None, True, "0")
    dictionary = dictionary_of(words_alone, REFERENCE_LENGTH, buckets)
    assert dictionary.coverage(encoded([text]))[1] > 0
    cells = np.zeros(core.BUCKETS, np.uint32)
    dictionary = dictionary_of(words_alone, REFERENCE_LENGTH)
    dictionary.count(encoded([text]), np.arange(1), np.uint32([0]), cells, cells)
    assert cells[buckets].all()


def test_what_only_a_possible_secret_has_is_counted_apart():
    public, secret = counted([b"my key" + MARK + b"key=x9" + MARK + b"is new"], [0])
    everything = features_of("my key key=x9 is new").keys()
    assert public.keys() | secret.keys() == everything
    for word, is_public in {"my": True, "key": True, "=": False, "x9": False}.items():
        assert (hash_of(word) >> 42 in public) == is_public
    assert pair_bucket(hash_of("x9"), hash_of("is")) not in public
    assert pair_bucket(hash_of("is"), hash_of("new")) in public


def test_the_strings_of_one_text_that_look_like_secrets_are_marked():
    ordinary = "the thinking walker talked walking thinker talking walked thinks"
    texts = [
        ordinary,
        f"{ordinary} talker: qzxwvjkq, (pin 4821 77) key=a$b and Ａ１ｂ２!",
        "version v2.1 東京でpm0x7です",
        "version v2.1 again 9f3e",
        "a copy with 9f3e",
    ]
    finder = core.SecretFinder(alphabet())
    finder.count(encoded(texts), 0, np.uint32([1, 2, 3, 4, 4]))
    marked, ends = finder.mark(encoded(texts), 1, 5)
    secrets = [bytes(text).split(MARK)[1::2] for text in np.split(marked, ends[:-1])]
    assert secrets == [
        [b"qzxwvjkq", b"4821 77", b"key=a$b", b"A1b2"],
        [b"pm0x7"],
        [b"9f3e"],
        [b"9f3e"],
    ]


def test_signatures_agree_as_often_as_the_texts_terms_do():
    def terms_of(words):
        return {*words, *zip(words, [*words[1:], words[0]], strict=True), ("start", words[0])}

    originals = [[f"{chr(0x1400 + text)}x{word}" for word in range(40)] for text in range(200)]
    nothing_ignored = np.zeros(core.BUCKETS // 8, np.uint8)

    def signatures_of(texts):
        joined = encoded(" ".join(words) for words in texts)
        return alphabet().signatures(joined, np.arange(200), nothing_ignored, 8).reshape(200, -1)

    signatures = signatures_of(originals)
    index = core.SignatureIndex(signatures, np.zeros(200 * core.SLOTS_PER_SIGNATURE, np.uint32))
    assert index.add(0, 200, 7).tolist() == list(range(200))
    for num_kept in (40, 36, 20, 0):
        changed = [x[:num_kept] + [f"new{word}" for word in x[num_kept:]] for x in originals]
        before, after = terms_of(originals[0]), terms_of(changed[0])
        agreements = (signatures == signatures_of(changed)).sum(1)
        jaccard = len(before & after) / len(before | after)
        assert agreements.mean() / core.SIGNATURE_SIZE == pytest.approx(jaccard, abs=0.03)
        is_similar = agreements > core.SIGNATURE_SIZE // 2  # so that they share a band
        found = index.best_agreements(signatures_of(changed))
        assert (found[is_similar] == agreements[is_similar]).all()


@pytest.mark.parametrize(("dim", "part_width"), [(6, 2), (7, 2), (8, 3)])
def test_a_product_quantised_table_has_its_centroids_in_its_rows(dim, part_width):
    random = np.random.default_rng(0)
    widths = np.diff([*range(0, dim, part_width), dim])
    books = [random.random((256, width), np.float32) for width in widths]
    codes = random.integers(256, size=(9, len(books)), dtype=np.uint8)
    norm_codes = random.integers(256, size=9, dtype=np.uint8)
    norms = random.random(256, np.float32)
    centroids = np.concatenate([book.ravel() for book in books])
    table = core.ProductTable(dim, part_width, codes, centroids, norm_codes, norms)
    rows = np.hstack([book[column] for book, column in zip(books, codes.T, strict=True)])
    np.testing.assert_allclose(table.decompress(), (rows * norms[norm_codes, None]).ravel(), 1e-6)


def take_step(weights, texts, labels, objective, noise, log_q, rates, may_learn_secrets):
    """Change the weights by one step of the core, whose label vectors move at a known rate."""
    core_objective = {"softmax": "sampled-softmax", "separate": "binary"}.get(objective, objective)
    model = core.LabelModel(
        dictionary=dictionary_of(FEATURES, REFERENCE_LENGTH, weights["buckets"]),
        texts=texts,
        labels=np.concatenate(labels).astype(np.int32),
        label_edges=np.cumsum([0, *map(len, labels)]),
        dim=32,
        batch=5,
        objective=OBJECTIVES.index(core_objective),
        are_exclusive=objective != "separate",
        dropout=0.0,
        output_rate=10.0,
        table=weights["codes"],
        vectors=weights["vectors"],
        biases=weights["biases"],
        squares=np.full(10, 1e8, np.float32),
        rates=rates,
        log_q=log_q,
        may_learn_secrets=np.uint8(may_learn_secrets),
    )
    model.learn(np.arange(len(labels)), np.int32(noise), 0.5, 0)


@pytest.mark.parametrize("objective", [*OBJECTIVES, "softmax", "separate"])
def test_a_step_follows_the_gradient(objective):
    weights, bags = random_weights()
    labels = [[0], [1], [4, 3] if objective == "separate" else [4], [4], [2]]
    noise = [0, 0, 2, 3] if objective in OBJECTIVES else []
    log_q = np.log(np.float32([0.4, 0.2, 0.2, 0.1, 0.1]))
    rates = np.linspace(1, 2, len(weights["buckets"]), dtype=np.float32)
    table, vectors, biases = (
        torch.tensor(weights[name], requires_grad=True) for name in ("codes", "vectors", "biases")
    )
    scores = torch.tensor(bags) @ table @ vectors.T + biases
    first = torch.tensor([each[0] for each in labels])
    if objective == "separate":
        truths = torch.tensor([[float(n in each) for n in range(5)] for each in labels])
        loss = functional.binary_cross_entropy_with_logits(scores, truths, reduction="sum")
    elif objective == "softmax":
        loss = functional.cross_entropy(scores, first, reduction="sum")
    else:
        drawn = torch.tensor(noise)
        q = torch.tensor(log_q)
        sides = scores[range(5), first], scores[:, drawn], q[first], q[drawn]
        loss = nce_loss(*sides, objective, hits=drawn == first[:, None]).sum()
    loss.backward()

    take_step(weights, encoded(TEXTS), labels, objective, noise, log_q, rates, 0 * rates)
    expected = -0.5 * rates[:, None] * table.grad.numpy()
    np.testing.assert_allclose(weights["codes"] - table.detach().numpy(), expected, 2e-3, 1e-3)
    for name, weight, rate in (("biases", biases, 1e-5), ("vectors", vectors, 1e-3)):
        change = weights[name] - weight.detach().numpy()
        np.testing.assert_allclose(change, -rate * weight.grad, 0.01, 2e-7)


def test_a_possible_secret_teaches_only_the_rows_that_may_learn_from_it():
    weights, bags = random_weights()
    before = weights["codes"].copy()
    may_learn_secrets = np.arange(len(before)) % 2 == 0
    texts = texts_of([MARK + TEXTS[0].encode() + MARK])
    ones = np.ones(len(before), np.float32)
    take_step(
        weights, texts, [[0]], "softmax", [], np.zeros(5, np.float32), ones, may_learn_secrets
    )
    has_changed = (weights["codes"] != before).any(1)
    assert has_changed.tolist() == (may_learn_secrets & (bags[0] > 0)).tolist()
