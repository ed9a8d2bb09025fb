"""An unknown word pays for its spelling, however it is scored."""

import base64
import itertools
import math
from collections import Counter

import numpy as np
import pytest
import tokenizers
from helpers import ROOT, SAMPLE, run_cli, walked, write
from model_helpers import vocabulary_of
from tokenizers import models, normalizers, pre_tokenizers, trainers

import nce_lm
from nce_lm.config.schema import TextConfig
from nce_lm.text.file_encoder import tokenise_segments
from nce_lm.text.spelling import spelling_log_probs
from nce_lm.text.subwords import SubwordTokenizer

LINES = [line for line in SAMPLE.read_text().splitlines() if line.strip()]
JUNK = [
    "https://www.example.com/a/b/index.php?id=8273",
    "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08",
    "asdfghjkl qwrtyxp zxcvbnm jkqxz vbnmqw fghjkq",
    "中华人民共和国是一个国家。",
    base64.b64encode(np.random.default_rng(0).bytes(3000)).decode(),
]


def spelling_log_prob(vocabulary, *words):
    return spelling_log_probs(vocabulary.encode_for_scoring(words))


def test_spelling_is_witten_bell():
    known = ["</s>", "<unk>", "ab", "abba", "bab", "b"]
    texts = [f"\n\n{word}\n".encode() for word in known]
    counts = Counter(
        text[position - context_length : position + 1]
        for text in texts
        for position in range(2, len(text))
        for context_length in range(3)
    )

    def probability(context, byte):
        lower_order = probability(context[1:], byte) if context else 1 / 256
        successor_counts = [count for ngram, count in counts.items() if ngram[:-1] == context]
        if not successor_counts:
            return lower_order
        return (counts[context + byte] + len(successor_counts) * lower_order) / (
            sum(successor_counts) + len(successor_counts)
        )

    for word in ("ba", "abab", "xé", "a"):
        text = f"\n\n{word}\n".encode()
        expected = 0
        for position in range(2, len(text)):
            smoothed = probability(text[position - 2 : position], text[position : position + 1])
            expected += math.log(0.98 * smoothed + 0.02 / 256)
        assert spelling_log_prob(vocabulary_of(known), word) == pytest.approx(expected, rel=1e-5)
    # The probabilities of distinct spellings must not add up to more than one.
    words = {
        "".join(letters)
        for length in range(1, 11)
        for letters in itertools.product("ab", repeat=length)
    }
    unknown_words = words - set(known)
    assert 0.1 < np.exp(spelling_log_prob(vocabulary_of(known), *unknown_words)).sum() < 1


@pytest.mark.parametrize("options", [(), ("--arch", "gru"), ("--tokenizer", "words")])
@pytest.mark.parametrize("word", ["zyzzyva", "日本語", "x" * 100, "é" * 51, "q" * 101])
def test_every_way_of_scoring_charges_the_same(sample_run, options, word):
    model = nce_lm.load(sample_run(*options))
    line = f"the {word} and <unk> the"
    price = spelling_log_prob(model._backend.model.vocabulary, word).item()
    free = model.score(line, oov_penalty=False).log_prob
    assert free == pytest.approx(model.score(line.replace(word, "<unk>")).log_prob)
    paid = [model.score(line).log_prob for _ in range(3)] + [sum(walked(model, line))]
    assert paid == pytest.approx([free + price] * 4, rel=1e-5)
    exact = model.score(line, log_z="exact")
    assert model.evaluate(write(line)).bits_per_byte == pytest.approx(exact.bits_per_byte, rel=1e-5)


@pytest.mark.parametrize("size", [9000, 40_000, 300_000])
def test_a_very_long_word_is_one_word_and_pays_for_every_byte(sample_run, size):
    model = nce_lm.load(sample_run())
    line = f"{'the ' * 3000}{'x' * size} the"
    free = model.score(line, oov_penalty=False, log_z="exact")
    metrics = model.evaluate(write(line))
    assert (metrics.tokens, metrics.oov) == (free.tokens, 1)
    expected = free.bits_per_byte + 8 * (size + 1) / (len(line) + 1)
    assert metrics.bits_per_byte == pytest.approx(expected, rel=1e-5)
    assert model.score(line, log_z="exact").bits_per_byte == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("by", ["perplexity", "bits-per-byte", "junk"])
@pytest.mark.parametrize("options", [(), ("--tokenizer", "bpe")])
def test_junk_ranks_last(sample_run, options, by):
    run = sample_run(*options)
    good = [*(run / "valid.txt").read_text().splitlines(), *LINES[:45]]
    good = [line for line in good if len(line) > 45]
    mixed = [line for index, junk in enumerate(JUNK) for line in (*good[index::5], junk)]
    keep = f"{100 * len(good) / len(mixed):.2f}%"
    # `junk` also marks down the neighbours of junk, by its length. The last line is as long as
    # all the others together, so it has a file of its own.
    files = write("\n".join(mixed[:-1]) + "\n"), write(mixed[-1], "long.txt")
    kept = run_cli("filter", "-m", run, "--by", by, "--keep", keep, *files)
    assert sorted(kept.succeeded().out.splitlines()) == sorted(good)


@pytest.mark.parametrize(
    ("model", "normalizer", "splitter"),
    [
        (models.BPE(), None, pre_tokenizers.Whitespace()),
        (models.BPE(), None, pre_tokenizers.ByteLevel()),
        (models.BPE(unk_token="[UNK]", fuse_unk=True), None, pre_tokenizers.Metaspace()),
        (
            models.BPE(),
            normalizers.Replace(tokenizers.Regex("[а-я]"), ""),
            pre_tokenizers.Metaspace(),
        ),
        (models.BPE(), None, pre_tokenizers.Split(tokenizers.Regex("[а-я ]+"), "removed")),
    ],
    ids=range(5),
)
def test_what_a_tokenizer_drops_is_paid_for(sample_run, model, normalizer, splitter):
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["[UNK]"], show_progress=False)
    tokenizer.train_from_iterator(LINES, trainer)
    path = write(tokenizer.to_str(), "tokenizer.json").resolve()
    loaded = nce_lm.load(sample_run("--tokenizer", path))
    russian, english = loaded.score(["the привет большой мир", "the keeper and the lamp"])
    assert (russian.oov, english.oov) == (3, 0)
    assert [word for word in russian.words if word[0] in "пбм"] == ["привет", "большой", "мир"]
    assert russian.bits_per_byte > 6 > english.bits_per_byte


@pytest.mark.parametrize("name", ["v1-words", "exported-v5.ncelm", "mixture-v5"])
def test_stored_models_charge_too(name):
    assert nce_lm.load(ROOT / "tests/stored" / name).score(JUNK[-1]).bits_per_byte > 7.9


def test_a_perplexity_stays_a_number(sample_run):
    options = "-m", sample_run(), write(JUNK[-1])
    for command, as_json in (("score", "--format=jsonl"), ("eval", "--json")):
        assert run_cli(command, *options, as_json).json()["perplexity"] == pytest.approx(1e300)


def test_marks_that_a_normaliser_merges_are_not_lost_text():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"デ": 0, "タ": 1}, []))
    tokenizer.normalizer = tokenizers.normalizers.NFKC()
    subwords = SubwordTokenizer(TextConfig(tokenizer="tokenizer.json"), tokenizer.to_str())
    tokens = np.concatenate(list(tokenise_segments("ﾃﾞﾀﾃﾞ\n".encode(), subwords)))
    assert tokens.tolist() == ["デ", "タ", "デ", "\n"]


def test_a_subword_runs_vocabulary_as_vocab_gets_advice_that_works(sample_run):
    parent = sample_run("--tokenizer=bpe")
    train = "train", SAMPLE, "--dim", 16, "--epochs", 0.1
    warned = run_cli(*train, "--vocab", parent / "vocabulary.tsv", "--out", "words").succeeded()
    assert f"Give --tokenizer {parent / 'tokenizer.json'} in place of --vocab." in warned.err
    assert "--tokenizer bpe" not in warned.err

    advised = run_cli(*train, "--tokenizer", parent / "tokenizer.json", "--out", "subwords")
    assert "out of vocabulary" not in advised.succeeded().err


@pytest.mark.parametrize(
    ("flag", "advice"), [("--vocab", "Add words to the list"), ("--init-from", "With --add-words")]
)
def test_a_fixed_vocabulary_gets_no_advice_that_would_be_refused(flag, advice, sample_run):
    source = sample_run() if flag == "--init-from" else write("the\nof\n", "words.txt")
    valid = write("qzx wvk jjq\n", "valid.txt")
    outcome = run_cli("train", SAMPLE, flag, source, "--valid", valid, "--epochs", 0.1).succeeded()
    assert advice in outcome.err
    assert "--min-count" not in outcome.err
    assert "--tokenizer bpe" not in outcome.err
