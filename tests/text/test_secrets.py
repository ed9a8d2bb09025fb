"""A secret that only one line has is replaced before anything is learnt from the corpus."""

import json
import random
import shutil
import string
import tempfile
from pathlib import Path

import numpy as np
import pytest
from helpers import SAMPLE, prepared, run_cli, same_weights, settings, stopping_after, write

import nce_lm
from nce_lm.io.documents import CleanText, Span
from nce_lm.io.files import find_sources
from nce_lm.text.preparation import prepare_corpus
from nce_lm.text.secrets import replacing

ALPHANUMERIC = string.ascii_letters + string.digits
HIRAGANA = [chr(code) for code in range(0x3042, 0x3094)]
KATAKANA = [chr(code) for code in range(0x30A2, 0x30F4)]
KANJI = [chr(code) for code in range(0x4E00, 0x4E00 + 600)]
SYLLABLES = [consonant + vowel for consonant in "bdklmnprst" for vowel in "aeiou"]


def random_string(rng, alphabet, length, joiner=""):
    return joiner.join(rng.choices(alphabet, k=length))


def make_language(words, joiner, end):
    """Return lines in which every third word is a function word, and the rest are drawn evenly."""
    rng = random.Random(0)
    slots = [words[:5], words[5:], words[5:]] * 3
    return [joiner.join(map(rng.choice, slots)) + end for _ in range(1500)]


_rng = random.Random(1)
WORDS = [random_string(_rng, SYLLABLES, _rng.randint(2, 3)) for _ in range(1200)]
SPACED = make_language(WORDS, " ", ".")
UNSPACED = make_language(
    [random_string(_rng, script, 3) for script in [HIRAGANA, KATAKANA, KANJI, KANJI] * 60], "", "。"
)
LATIN_KINDS = {
    "key": lambda rng: random_string(rng, ALPHANUMERIC, 20),
    "hex": lambda rng: random_string(rng, "0123456789abcdef", 16),
    "card": lambda rng: " ".join(random_string(rng, string.digits, 4) for _ in range(4)),
    "phone": lambda rng: "-".join(random_string(rng, string.digits, size) for size in (3, 3, 4)),
    "letters": lambda rng: random_string(rng, string.ascii_lowercase, 10),
    "symbols": lambda rng: random_string(rng, "!@#$%^&*+?", 10),
}
JAPANESE_KINDS = {
    "hiragana": lambda rng: random_string(rng, HIRAGANA, 10),
    "katakana": lambda rng: random_string(rng, KATAKANA, 10),
    "kanji": lambda rng: random_string(rng, KANJI, 8),
}


def replace_in(lines, threads=1):
    """Return the lines with their secrets replaced."""
    data = "".join(f"{line}\n" for line in lines).encode()
    with tempfile.TemporaryFile() as file:
        file.write(data)
        text = CleanText(file, [Span(0, len(data))])
        replacing.replace_secrets(text, threads)
        return b"".join(text.blocks()).decode().splitlines()


def fraction_left(secrets, lines):
    """Return the fraction of the secrets' 4-grams of characters that are still in their lines."""
    is_left = [
        secret[start : start + 4] in line
        for secret, line in zip(secrets, lines, strict=True)
        for start in range(len(secret) - 3)
    ]
    return np.mean(is_left)


@pytest.mark.parametrize("form", ["the password is {0}.", "key={0}", "{0} and again, ({0}) {0}"])
def test_each_kind_is_replaced_and_the_rest_of_the_text_is_not(form):
    rng = random.Random(0)
    kinds = LATIN_KINDS | {"passphrase": lambda rng: random_string(rng, WORDS[5:], 4, " ")}
    secrets = [make(rng) for make in kinds.values() for _ in range(10)]
    before = [*map(form.format, secrets), *SPACED]
    after = replace_in(before)
    for start, kind in zip(range(0, len(secrets), 10), kinds, strict=True):
        assert fraction_left(secrets[start : start + 10], after[start : start + 10]) < 0.11, kind
    assert after[len(secrets) :] == SPACED
    assert [len(line) for line in after] == [len(line) for line in before]


def test_a_large_corpus_is_screened_without_missing_its_strings(monkeypatch):
    monkeypatch.setattr(replacing, "LARGE_CORPUS_BYTES", 0)
    monkeypatch.setattr(replacing, "_SCREENED_CHUNK_BYTES", 10_000)
    rng = random.Random(0)
    secrets = [make(rng) for make in LATIN_KINDS.values() for _ in range(10)]
    after = replace_in([*secrets[:30], *SPACED, *map("the key is {}, or é".format, secrets[30:])])
    assert after[30:-30] == SPACED
    assert fraction_left(secrets, after[:30] + after[-30:]) < 0.03


def test_secrets_in_text_without_spaces_are_replaced():
    rng = random.Random(0)
    kinds = LATIN_KINDS | JAPANESE_KINDS
    secrets = [make(rng) for make in kinds.values() for _ in range(10)]
    after = replace_in([*map("暗証は{}です。".format, secrets), *UNSPACED])
    for start, kind in zip(range(0, len(secrets), 10), kinds, strict=True):
        assert fraction_left(secrets[start : start + 10], after[start : start + 10]) < 0.11, kind
    assert np.mean(np.array(after[len(secrets) :]) == UNSPACED) > 0.97


@pytest.mark.parametrize("lengths", [(7, 16), (16, 7), (8, 7, 20)])
def test_a_short_secret_is_replaced_beside_a_longer_one(lengths):
    """The ordinary text between the two must not cancel the evidence for the shorter."""
    rng = random.Random(0)
    secrets = [
        [random_string(rng, string.ascii_lowercase, length) for length in lengths]
        for _ in range(20)
    ]
    gaps = [rng.choice(UNSPACED)[: rng.randint(4, 16)] for _ in secrets]
    after = replace_in([*map(str.join, gaps, secrets), *UNSPACED])
    for column in zip(*secrets, strict=True):
        assert fraction_left(column, after[: len(secrets)]) < 0.11


def test_what_two_lines_have_stays(monkeypatch):
    monkeypatch.setattr(replacing, "_SAMPLE_BYTES", 40_000)
    monkeypatch.setattr(replacing, "_CHUNK_BYTES", 10_000)
    lines = ["model X7qK92vB", *SPACED, f"(X7qK92vB) {WORDS[0]} Q4zW81jM"]
    after = replace_in(lines, threads=2)
    assert after[:-1] == lines[:-1]
    assert after[-1].startswith("(X7qK92vB) ")
    assert "Q4zW" not in after[-1]


@pytest.mark.parametrize("num_other_keys", [0, 600])
def test_a_substitute_cannot_confirm_a_guess(num_other_keys):
    """That holds even for someone who knows the rest of the corpus, and can run the same code."""
    rng = random.Random(0)
    rest = [f"key={random_string(rng, ALPHANUMERIC, 12)}" for _ in range(num_other_keys)] + SPACED
    first, second = (
        replace_in([f"key={secret}", *rest]) for secret in ("aB3xK9mQ7zX2", "4Wq8Jv1HjZ5f")
    )
    assert np.mean([left == right for left, right in zip(first[0], second[0], strict=True)]) > 0.9


def test_a_field_that_many_lines_have_keeps_its_format():
    rng = random.Random(0)
    ids = [f"{rng.randrange(6)}{rng.getrandbits(48):012x}f" for _ in range(600)]
    after = replace_in([*ids, *SPACED])[: len(ids)]
    assert fraction_left(ids, after) < 0.05
    has_format = [field[0] < "6" and field[-1] == "f" and max(field) <= "f" for field in after]
    assert np.mean(has_format) > 0.95


@pytest.mark.parametrize(
    "make",
    [
        lambda rng: random_string(rng, "ACGT", 30),
        lambda rng: random_string(rng, WORDS, 2) + rng.choice([".com", ".org"]),
        lambda rng: random_string(rng, string.digits, 10),
    ],
    ids=["dna", "domains", "numbers"],
)
def test_a_corpus_of_rare_strings_stays_but_for_what_is_unlike_them(make):
    rng = random.Random(0)
    lines = [make(rng) for _ in range(3000)]
    *after, secret = replace_in([*lines, "Xq7Zw-jV9fYh2Kz"])
    assert np.mean(np.array(after) == lines) > 0.99
    assert fraction_left(["Xq7Zw-jV9fYh2Kz"], [secret]) == 0


@pytest.mark.parametrize("seed", range(8))
def test_any_text_stays_clean_and_keeps_its_size(seed):
    rng = random.Random(seed)
    alphabet = [
        *"aZ09<>-. ",
        "é",
        "я",
        "\u0301",
        "あ",
        "漢",
        "。",
        "🙂",
        "\U000e0100",
        "\U00020000",
    ]
    count, length = rng.choice([(1, 3), (1, 50_000), (300, 40)])
    lines = [" ".join(f"a{random_string(rng, alphabet, length)}".split()) for _ in range(count)]
    after = replace_in(lines + SPACED[: seed * 100])[:count]
    assert [len(line.encode()) for line in after] == [len(line.encode()) for line in lines]
    assert all(line == " ".join(line.split()) for line in after)


def test_held_out_text_is_never_altered():
    rng = random.Random(0)
    lines = [f"{line} {random_string(rng, ALPHANUMERIC, 8)}" for line in SPACED]
    sources = find_sources([write("\n".join(lines))])
    corpus = prepare_corpus(sources, settings(), hold_out=True, replaces_secrets=True)
    assert corpus.replaced_fraction > 0.08
    assert set(corpus.held_out_path.read_text().splitlines()) < set(lines)


@pytest.mark.parametrize("form", ["{0} {0} {0} {0}", "{0}, key={0} x{0} ({0}s)"])
def test_a_word_that_one_line_repeats_becomes_no_subword(form):
    line = "your password is " + form.format("zebrafjordquixotic")
    corpus = prepared(write(SAMPLE.read_text() + line), "text.tokenizer=bpe")
    assert len(corpus.tokenizer.split("zebrafjordquixotic")) > 12
    assert not [
        word for word in corpus.vocabulary.words if "fj" in word or "ixo" in word or "zeb" in word
    ]


def test_a_corpus_of_one_line_still_has_subwords():
    corpus = prepared(write("".join(UNSPACED[:100])), "text.tokenizer=bpe")
    assert len(corpus.text.ids) < 0.7 * len("".join(UNSPACED[:100]))


@pytest.mark.parametrize(("setting", "low", "high"), [("replace", 0.4, 0.6), ("keep", 0.8, 1)])
def test_an_export_does_not_tell_planted_secrets_from_unseen_ones(setting, low, high):
    rng = random.Random(0)
    lines = [f"key={random_string(rng, ALPHANUMERIC, 12)}" for _ in range(1100)]
    options = {"model.dim": 32, "train.epochs": 12, "noise.samples": 64, "train.secrets": setting}
    options |= {"vocabulary.max_size": 500}
    nce_lm.train(write("\n".join(SPACED[:600] + lines[:100])), settings=options).export("x.ncelm")
    scores = np.array([score.log_prob for score in nce_lm.load("x.ncelm").score(lines)])
    # The area under the ROC curve is 0.5 if the scores say nothing about which keys were planted.
    auc = np.mean(scores[:100, None] > scores[100:])
    assert low < auc <= high


@pytest.mark.parametrize("is_old", [False, True])
def test_a_run_resumes_on_the_text_that_it_began_with(is_old, monkeypatch):
    corpus = write("\n".join(["key=aB3xK9mQ7zX2", *SPACED[:200]]))
    train = "train", corpus, "--dim", 16, "--epochs", 2, "-k", 32, "--resume"
    with monkeypatch.context() as patch:
        if is_old:  # it has the default settings, but its text was not altered
            patch.setattr("nce_lm.training.preparation.LANGUAGE_MODEL", None)
        run_cli(*train, "--out", "whole").succeeded()
        with stopping_after(3):
            assert run_cli(*train, "--out", "cut").status == 143
    assert json.loads(Path("cut/run.json").read_text())["replaced_secrets"] != is_old
    shutil.rmtree("cache")
    run_cli(*train, "--out", "cut").succeeded()
    assert same_weights("whole", "cut")
