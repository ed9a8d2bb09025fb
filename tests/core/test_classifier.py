"""The classifier's features, probabilities and steps in the core, against plain references."""

import unicodedata
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import regex
import torch
from torch.nn import functional

from nce_lm import core
from nce_lm.classifier.calibration import Calibration
from nce_lm.classifier.features import alphabet, build_dictionary, pack_texts
from nce_lm.classifier.weights import Table, Weights
from nce_lm.config.schema import ClassifierConfig
from nce_lm.nce.objectives import nce_loss
from nce_lm.training.core_objectives import CORE_OBJECTIVES, core_objective

TEXTS = [
    "The cat, the CAT!",
    "",
    "naïve Ωmega 東京へ l’été ｆｕｌｌ ﬁt …",
    "a b a b a c a d e f a g h a b",
    "x" * 300 + " 3.14 ไทยๆ",
]
FEATURES = ClassifierConfig(pairs=True, characters="2-4")
REFERENCE_LENGTH = 6
DIM = 32
MARK = b" \xff "  # It stands on both sides of a possible secret.
START = 1  # The hash that stands for the start of a text, in a pair with its first word.


# The features, as `docs/mathematics.md` describes them. Of the 2²⁴ buckets, words have the first
# quarter, pairs the second, and character n-grams the rest.


def extend_hash(state, *codes):
    for code in codes:
        rotated = (state << 29 | state >> 35) % 2**64
        state = (rotated ^ code) * 0x9E3779B97F4A7C15 % 2**64
    return state


def hash_word(word):
    return extend_hash(0, *map(ord, word))


def split_words(text):
    pattern = r"[[\w]--[\p{Han}\p{Hiragana}_]]+|\S"
    return regex.findall(pattern, text.replace("’", "'"), regex.V1)


def word_bucket(word):
    return hash_word(word) >> 42


def pair_bucket(first_hash, second_hash):
    return 2**22 + (extend_hash(first_hash, second_hash) >> 42)


def ngram_buckets(word):
    if not regex.match(r"(?![\p{Han}\p{Hiragana}])\w", word):
        return []
    spelling = f"<{word}>"
    ngrams = []
    for length in (2, 3, 4):
        ngrams += [spelling[start : start + length] for start in range(len(spelling) - length + 1)]
    return [2**23 + (hash_word(ngram) >> 41) for ngram in ngrams]


def term_weights(counts, num_words):
    return {term: min(1, count * REFERENCE_LENGTH / num_words) for term, count in counts.items()}


def bucket_factors(text):
    """Return the factor on each bucket's row in the text's vector."""
    words = split_words(unicodedata.normalize("NFKC", text))
    if not words:
        return {}
    # First come the terms that have no n-grams: words with capitals, and pairs.
    hashes = [hash_word(word.lower()) for word in words]
    counts = Counter(word_bucket(word) for word in words if word != word.lower())
    counts.update(map(pair_bucket, hashes, [*hashes[1:], hashes[0]]))
    counts[pair_bucket(START, hashes[0])] = len(words)  # So its weight is always 1.
    factors = Counter(term_weights(counts, len(words)))
    length = factors.total()

    lower_case_counts = Counter(word.lower() for word in words)
    for word, weight in term_weights(lower_case_counts, len(words)).items():
        ngrams = ngram_buckets(word)
        for bucket in [word_bucket(word), *ngrams]:
            factors[bucket] += weight
        length += weight * (1 + len(ngrams) / 8)
    return {bucket: factor / (1 + length) ** 0.5 for bucket, factor in factors.items()}


def bucket_factors_of_format_6(text):
    """Return the factors for format 6, which reads a text as a set and has a length feature."""
    words = split_words(text)
    lower_case_words = [word.lower() for word in words]
    hashes = [hash_word(word) for word in lower_case_words]
    terms = [word_bucket(word) for word in {*words, *lower_case_words}]
    terms += set(map(pair_bucket, [START, *hashes], hashes))
    ngrams = []
    for word in set(lower_case_words):
        ngrams += ngram_buckets(word)
    length_bucket = extend_hash(START, (len(words) ** 2).bit_length()) >> 42
    scale = (1 + len(terms) + len(ngrams) / 8) ** -0.5
    counts = Counter([*terms, *ngrams, length_bucket])
    return {bucket: count * scale for bucket, count in counts.items()}


def expected_coverages(text, known_buckets):
    """Return the text's coverage by words with letters, and by all words."""
    words = [word.lower() for word in split_words(unicodedata.normalize("NFKC", text))]
    total = 0
    known = 0
    known_with_letters = 0
    for word, weight in term_weights(Counter(words), len(words)).items():
        has_rows = np.isin([word_bucket(word), *ngram_buckets(word)], known_buckets)
        known_fraction = 1 if has_rows[0] else has_rows.mean() ** 2
        size = 1 if regex.search("[0-9]", word) else len(word)
        total += weight * size
        known += weight * size * known_fraction
        if any(character.isalpha() for character in word):
            known_with_letters += weight * size * known_fraction
    return [known_with_letters / max(total, 1e-9), known / max(total, 1e-9)]


def random_model(num_labels=5, read_text=bucket_factors):
    """Return weights with rows for most features of TEXTS, and the [texts, rows] factors."""
    random = np.random.default_rng(0)
    texts_factors = [read_text(text) for text in TEXTS]
    buckets = np.array(sorted(set().union(*texts_factors)), np.int32)
    buckets = buckets[random.random(len(buckets)) < 0.7]
    bags = [[factors.get(bucket, 0) for bucket in buckets] for factors in texts_factors]

    def normal(*shape):
        return random.normal(0, 0.2, shape).astype(np.float32)

    weights = Weights(
        features=FEATURES,
        reference_length=REFERENCE_LENGTH if read_text is bucket_factors else 0,
        buckets=buckets,
        counts=np.ones(len(buckets), np.uint32),
        table=Table(DIM, normal(len(buckets), DIM)),
        label_vectors=normal(num_labels, DIM),
        biases=normal(num_labels),
        is_one_vs_all=False,
        calibration=Calibration(are_exclusive=True),
        full_coverage=np.zeros(0, np.float32),
        symbols_are_evidence=np.zeros(0, bool),
        copies_per_text=1,
    )
    return weights, np.array(bags, np.float32)


def expected_scores(weights, bags):
    return bags @ weights.table.as_floats() @ weights.label_vectors.T + weights.biases


def encoded(texts):
    return pack_texts([text.encode() for text in texts])


def all_probabilities(weights):
    """Return the core's [texts, labels] probabilities for TEXTS."""
    predictor = core.Predictor(weights.build_core_model())
    labels = range(len(weights.biases))
    return np.transpose([predictor.probabilities(encoded(TEXTS), (), label) for label in labels])


@pytest.mark.parametrize("bits", [32, 8, 4])
@pytest.mark.parametrize("read_text", [bucket_factors, bucket_factors_of_format_6])
def test_scores_are_those_of_the_plain_formula(bits, read_text):
    weights, bags = random_model(37, read_text)
    if bits < 32:
        weights = replace(weights, table=Table.quantised(weights.table.as_floats(), bits))
    scores, _ = weights.uncalibrated_scores(encoded(TEXTS))
    np.testing.assert_allclose(scores, expected_scores(weights, bags), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "calibration",
    [
        Calibration(are_exclusive=True, scale=1.5),
        Calibration(are_exclusive=False, scale=1.5),
        Calibration(
            are_exclusive=False,
            scale=3.0,
            competition=0.5,
            knots=(-3.0, -2.0, -1.0),
            knot_logits=(-4.0, -1.0, -0.5),
        ),
    ],
)
def test_the_core_calibrates_as_training_does_and_ranks_the_labels(calibration):
    weights, bags = random_model(37)
    weights = replace(weights, calibration=calibration)
    scores = expected_scores(weights, bags)
    expected = calibration.probabilities(scores)
    np.testing.assert_allclose(all_probabilities(weights), expected, rtol=1e-3, atol=1e-9)

    predictor = core.Predictor(weights.build_core_model())
    labels, probabilities = predictor.predict(encoded(TEXTS), (), 3)
    labels = labels.reshape(len(TEXTS), 3)
    probabilities = probabilities.reshape(len(TEXTS), 3)
    assert labels.tolist() == np.argsort(-scores)[:, :3].tolist()
    np.testing.assert_allclose(probabilities, np.take_along_axis(expected, labels, 1), rtol=1e-3)
    # By now it has the words in its cache, which must not change a bit of any result.
    _, again = predictor.predict(encoded(TEXTS[::-1] * 30), (), 3)
    assert again.tobytes() == np.tile(probabilities[::-1], (30, 1)).tobytes()


def test_without_a_fitted_map_the_probabilities_are_the_usual_ones():
    scores = torch.randn(4, 6)
    softmax = scores.softmax(1)
    for calibration, expected in [
        (Calibration(are_exclusive=True), softmax),
        (Calibration(are_exclusive=False), scores.sigmoid()),
        (Calibration(are_exclusive=False, competition=1.0), softmax),
    ]:
        np.testing.assert_allclose(calibration.probabilities(scores.numpy()), expected, rtol=1e-4)


@pytest.mark.parametrize("symbols_are_evidence", [False, True])
def test_a_low_coverage_moves_the_probabilities_towards_even(symbols_are_evidence):
    weights, _ = random_model()
    coverages = np.array([expected_coverages(text, weights.buckets) for text in TEXTS])
    dictionary = build_dictionary(FEATURES, REFERENCE_LENGTH, weights.buckets)
    np.testing.assert_allclose(
        dictionary.measure_coverage(encoded(TEXTS)), coverages.ravel(), rtol=1e-5
    )

    trusted = all_probabilities(weights)
    weights = replace(
        weights,
        full_coverage=np.linspace(0.8, 1, 5, dtype=np.float32),
        symbols_are_evidence=np.full(5, symbols_are_evidence),
    )
    without_symbols, with_symbols = coverages.T
    coverage = with_symbols if symbols_are_evidence else without_symbols
    fractions_of_full = coverage / weights.full_coverage[trusted.argmax(1)]
    trusts = ((3 * fractions_of_full - 1) / 2).clip(0, 1)[:, None]
    assert ((trusts > 0) & (trusts < 1)).any()
    expected = trusts * trusted + (1 - trusts) / 5
    np.testing.assert_allclose(all_probabilities(weights), expected, rtol=1e-4)


def count_buckets(texts):
    """Return the buckets' counts outside possible secrets, and inside them."""
    counts = np.zeros(core.NUM_BUCKETS, np.uint32)
    secret_counts = np.zeros(core.NUM_BUCKETS, np.uint32)
    dictionary = build_dictionary(FEATURES, REFERENCE_LENGTH)
    dictionary.count_buckets(pack_texts(texts), np.arange(len(texts)), counts, secret_counts)
    return nonzero_counts(counts), nonzero_counts(secret_counts)


def nonzero_counts(counts):
    return {int(bucket): int(counts[bucket]) for bucket in np.flatnonzero(counts)}


def test_a_long_text_has_all_its_features_and_counts_once_for_each():
    long_text = " ".join(f"w{number}" for number in range(30_000))
    texts = ["w7", long_text, "w7 w7 w8", long_text]
    counts, _ = count_buckets([text.encode() for text in texts])
    assert counts == Counter(bucket for text in texts for bucket in bucket_factors(text))


def test_counts_go_beyond_sixteen_bits():
    counts, _ = count_buckets([b"w7"] * 140_000)
    assert counts == dict.fromkeys(bucket_factors("w7"), 140_000)


def test_a_text_with_over_a_million_terms_is_read_in_parts():
    text = " ".join(map(str, range(600_000)))
    first_and_last = np.int32(sorted([word_bucket("0"), word_bucket("599999")]))
    without_ngrams = ClassifierConfig(pairs=True, characters="0")
    dictionary = build_dictionary(without_ngrams, REFERENCE_LENGTH, first_and_last)
    _, coverage_with_symbols = dictionary.measure_coverage(encoded([text]))
    assert coverage_with_symbols > 0

    cells = np.zeros(core.NUM_BUCKETS, np.uint32)
    dictionary = build_dictionary(without_ngrams, REFERENCE_LENGTH)
    dictionary.count_buckets(encoded([text]), np.arange(1), cells, cells)
    assert cells[first_and_last].all()


def test_what_only_a_possible_secret_has_is_counted_apart():
    marked_text = b"my key" + MARK + b"key=x9" + MARK + b"is new"
    public, secret = count_buckets([marked_text])
    assert public.keys() | secret.keys() == bucket_factors("my key key=x9 is new").keys()
    for word, is_public in {"my": True, "key": True, "=": False, "x9": False}.items():
        assert (word_bucket(word) in public) == is_public
    assert pair_bucket(hash_word("x9"), hash_word("is")) not in public
    assert pair_bucket(hash_word("is"), hash_word("new")) in public


@pytest.mark.parametrize("texts_per_list", [1, 5])
def test_the_strings_of_one_text_that_look_like_secrets_are_marked(texts_per_list):
    ordinary = "the thinking walker talked walking thinker talking walked thinks"
    texts = [
        ordinary,
        f"{ordinary} talker: qzxwvjkq, (pin 4821 77) key=a$b and Ａ１ｂ２!",
        "version v2.1 東京でpm0x7です",
        "version v2.1 again 9f3e",
        "a copy with 9f3e",
    ]
    finder = core.SecretFinder(alphabet())
    groups = np.uint32([1, 2, 3, 4, 4])  # The last two texts count as copies of each other.
    for first in range(0, len(texts), texts_per_list):
        listed_groups = groups[first : first + texts_per_list]
        finder.count(finder.list_strings(encoded(texts), first, listed_groups))
    marked, ends = finder.mark(encoded(texts), 1, 5)
    secrets = [bytes(text).split(MARK)[1::2] for text in np.split(marked, ends[:-1])]
    assert secrets == [
        [b"qzxwvjkq", b"4821 77", b"key=a$b", b"A1b2"],
        [b"pm0x7"],
        [b"9f3e"],
        [b"9f3e"],
    ]


def test_signatures_agree_as_often_as_the_texts_terms_do():
    def terms(words):
        return {*words, *zip(words, [*words[1:], words[0]], strict=True), ("start", words[0])}

    def change_words(words, num_kept):
        return words[:num_kept] + [f"new{word}" for word in words[num_kept:]]

    # Each text's words begin with a letter that no other text has.
    originals = [[f"{chr(0x1400 + text)}x{word}" for word in range(40)] for text in range(200)]
    nothing_ignored = np.zeros(core.NUM_BUCKETS // 8, np.uint8)

    def compute_signatures(texts):
        joined = encoded(" ".join(words) for words in texts)
        return (
            alphabet()
            .compute_signatures(joined, np.arange(200), nothing_ignored, 8)
            .reshape(200, -1)
        )

    signatures = compute_signatures(originals)
    index = core.SignatureIndex(signatures, np.zeros(200 * core.SLOTS_PER_SIGNATURE, np.uint32))
    assert index.add(0, 200, 7).tolist() == list(range(200))
    for num_kept in (40, 36, 20, 0):
        changed = [change_words(words, num_kept) for words in originals]
        before = terms(originals[0])
        after = terms(changed[0])
        agreements = (signatures == compute_signatures(changed)).sum(1)
        jaccard = len(before & after) / len(before | after)
        assert agreements.mean() / core.SIGNATURE_SIZE == pytest.approx(jaccard, abs=0.03)
        is_similar = agreements > core.SIGNATURE_SIZE // 2  # so that they share a band
        best_agreements = index.best_agreements(compute_signatures(changed))
        assert (best_agreements[is_similar] == agreements[is_similar]).all()


@pytest.mark.parametrize(("dim", "part_width"), [(6, 2), (7, 2), (8, 3)])
def test_a_product_quantised_table_has_its_centroids_in_its_rows(dim, part_width):
    random = np.random.default_rng(0)
    widths = np.diff([*range(0, dim, part_width), dim])
    codebooks = [random.random((256, width), np.float32) for width in widths]
    codes = random.integers(256, size=(9, len(codebooks)), dtype=np.uint8)
    norm_codes = random.integers(256, size=9, dtype=np.uint8)
    norms = random.random(256, np.float32)
    centroids = np.concatenate([codebook.ravel() for codebook in codebooks])
    table = core.ProductTable(dim, part_width, codes, centroids, norm_codes, norms)
    rows = np.hstack([codebook[codes[:, part]] for part, codebook in enumerate(codebooks)])
    np.testing.assert_allclose(table.decompress(), (rows * norms[norm_codes, None]).ravel(), 1e-6)


SAMPLED_OBJECTIVES = [name for name in CORE_OBJECTIVES if name != "negative"]
# Beside the core's sampled objectives there are two that score every label. The core computes each
# as a sampled one that is given no noise.
FULL_OBJECTIVES = {"softmax": "sampled-softmax", "one-vs-all": "binary"}
NOISE_LABELS = [0, 0, 2, 3]
LOG_NOISE_PROBABILITIES = np.log(np.float32([0.4, 0.2, 0.2, 0.1, 0.1]))
LEARNING_RATE = 0.5


def take_step(weights, texts, labels, objective, rate_factors, may_learn_secrets):
    """Change the weights by one step of the core.

    Adagrad's sums start so high that the labels' vectors and biases move at known rates.
    """
    model = core.LabelModel(
        dictionary=build_dictionary(FEATURES, REFERENCE_LENGTH, weights.buckets),
        texts=texts,
        labels=np.concatenate(labels).astype(np.int32),
        label_offsets=np.cumsum([0, *map(len, labels)]),
        dim=DIM,
        batch_size=5,
        objective=core_objective(FULL_OBJECTIVES.get(objective, objective)),
        are_exclusive=objective != "one-vs-all",
        dropout=0.0,
        output_rate=10.0,
        feature_table=weights.table.codes,
        label_vectors=weights.label_vectors,
        label_biases=weights.biases,
        gradient_squares=np.full(10, 1e8, np.float32),
        row_rates=rate_factors,
        log_noise_probs=LOG_NOISE_PROBABILITIES,
        may_learn_secrets=np.uint8(may_learn_secrets),
    )
    noise = [] if objective in FULL_OBJECTIVES else NOISE_LABELS
    model.learn(np.arange(len(labels)), np.int32(noise), LEARNING_RATE, 0)


def reference_loss(scores, labels, objective):
    """Return torch's summed loss for [texts, labels] scores."""
    if objective == "one-vs-all":
        truths = torch.zeros_like(scores)
        for row, text_labels in zip(truths, labels, strict=True):
            row[text_labels] = 1
        return functional.binary_cross_entropy_with_logits(scores, truths, reduction="sum")
    targets = torch.tensor([label for (label,) in labels])
    if objective == "softmax":
        return functional.cross_entropy(scores, targets, reduction="sum")
    noise = torch.tensor(NOISE_LABELS)
    log_q = torch.tensor(LOG_NOISE_PROBABILITIES)
    target_scores = scores[range(len(scores)), targets]
    hits = noise == targets[:, None]
    losses = nce_loss(
        target_scores, scores[:, noise], log_q[targets], log_q[noise], objective, hits=hits
    )
    return losses.sum()


@pytest.mark.parametrize("objective", [*SAMPLED_OBJECTIVES, *FULL_OBJECTIVES])
def test_a_step_follows_the_gradient(objective):
    weights, bags = random_model()
    labels = [[0], [1], [4], [4], [2]]
    if objective == "one-vs-all":
        labels[2] = [4, 3]
    table = torch.tensor(weights.table.codes, requires_grad=True)
    vectors = torch.tensor(weights.label_vectors, requires_grad=True)
    biases = torch.tensor(weights.biases, requires_grad=True)
    scores = torch.tensor(bags) @ table @ vectors.T + biases
    reference_loss(scores, labels, objective).backward()

    rate_factors = np.linspace(1, 2, weights.num_rows, dtype=np.float32)
    may_learn_secrets = np.zeros(weights.num_rows, bool)
    take_step(weights, encoded(TEXTS), labels, objective, rate_factors, may_learn_secrets)
    table_change = weights.table.codes - table.detach().numpy()
    expected = -LEARNING_RATE * rate_factors[:, None] * table.grad.numpy()
    np.testing.assert_allclose(table_change, expected, rtol=2e-3, atol=1e-3)
    for after, before, rate in [
        (weights.biases, biases, 1e-5),
        (weights.label_vectors, vectors, 1e-3),
    ]:
        change = after - before.detach().numpy()
        np.testing.assert_allclose(change, -rate * before.grad, rtol=0.01, atol=2e-7)


def test_a_possible_secret_teaches_only_the_rows_that_may_learn_from_it():
    weights, bags = random_model()
    before = weights.table.codes.copy()
    may_learn_secrets = np.arange(weights.num_rows) % 2 == 0
    texts = pack_texts([MARK + TEXTS[0].encode() + MARK])
    rate_factors = np.ones(weights.num_rows, np.float32)
    take_step(weights, texts, [[0]], "softmax", rate_factors, may_learn_secrets)
    has_changed = (weights.table.codes != before).any(1)
    is_in_text = bags[0] > 0
    assert has_changed.tolist() == (may_learn_secrets & is_in_text).tolist()
