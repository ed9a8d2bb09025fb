"""The core's tokenizers against the `tokenizers` library, and its learning against torch."""

import json
import random

import numpy as np
import pytest
import torch
from helpers import SAMPLE
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from nce_lm import core
from nce_lm.api.strings import pack_clean_texts
from nce_lm.embedding.bags import Bags
from nce_lm.embedding.encoders import SubwordEncoder
from nce_lm.embedding.table import TextEmbeddings

ODD_WORDS = [
    *[
        "Café",
        "naïve",
        "İstanbul",
        "ΟΔΟΣ",
        "Straße",
        "ﬁne",
        "ＡＢＣ",
        "ｶﾞｷﾞ",
        "①½",
        "東京都は、晴れ。",
        "한국어",
        "हिन्दी",
        "ภาษาไทย",
    ],
    *[
        "it's",
        "(a)",
        "e.g.,",
        "[CLS]",
        "<s>",
        "##",
        "##ing",
        "▁x",
        "a▁b",
        "😀👍🏽",
        "´",
        "…",
        "$5.00",
        "a-b_c",
        "\x01",
        "a\xadb",
        "a\u200db",
    ],
    "x" * 100,
    "x" * 101,
    "e" * 30,
]


def random_texts(seed):
    rng = random.Random(seed)
    words = SAMPLE.read_text().split()
    texts = [" ".join(ODD_WORDS), "", "one\ntwo\n\nthree", " ".join(words * 2)]
    for _ in range(300):
        parts = rng.choices(words, k=rng.randint(0, 8)) + rng.choices(ODD_WORDS, k=2)
        rng.shuffle(parts)
        texts.append("".join(part + rng.choice(["", " ", " ", " ", ", "]) for part in parts))
    return [*texts, "", ""]


def train_tokenizer(kind):
    text = [*SAMPLE.read_text().splitlines(), " ".join(ODD_WORDS[::2])]
    options = {"vocab_size": 400, "special_tokens": ["[UNK]"], "show_progress": False}
    if kind in ("word-piece", "cased"):
        tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=kind != "cased")
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(**options)
    elif kind == "unigram":
        tokenizer = Tokenizer(models.Unigram())
        tokenizer.normalizer = normalizers.NFKC()
        steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        trainer = trainers.UnigramTrainer(unk_token="[UNK]", **options)
    else:
        tokenizer = Tokenizer(models.BPE(unk_token="[UNK]"))
        is_by_words = kind == "bpe-of-words"
        pre_tokenizer = pre_tokenizers.Whitespace() if is_by_words else pre_tokenizers.ByteLevel()
        tokenizer.pre_tokenizer = pre_tokenizer
        trainer = trainers.BpeTrainer(**options)
    tokenizer.train_from_iterator(text, trainer)
    return Tokenizer.from_str(tokenizer.to_str())


@pytest.mark.parametrize(
    ("kind", "is_in_core"),
    [
        ("word-piece", True),
        ("cased", True),
        ("unigram", True),
        ("bpe-of-words", False),
        ("byte-level", False),
    ],
)
def test_the_ids_are_those_of_the_tokenizers_library(kind, is_in_core):
    tokenizer = train_tokenizer(kind)
    encoder = SubwordEncoder(tokenizer.to_str())
    assert (encoder._core_model is not None) == is_in_core
    for seed in (0, 1):  # The second time, most words are in the cache.
        texts = pack_clean_texts(random_texts(seed))
        bags = encoder.encode(texts)
        for text, ids in zip(texts, np.split(bags.rows, bags.starts[1:-1]), strict=True):
            line = " ".join(text.decode().split())
            assert ids.tolist() == tokenizer.encode(line, add_special_tokens=False).ids, line


def test_a_tokenizer_neither_cuts_nor_pads_a_text():
    tokenizer = train_tokenizer("byte-level")
    expected = tokenizer.encode("the lamp and the sea").ids
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=50)
    bags = SubwordEncoder(tokenizer.to_str()).encode(pack_clean_texts(["the lamp and the sea"]))
    assert bags.rows.tolist() == expected


@pytest.mark.parametrize("texts", [[], [""], ["a", "", "é😀", "\0"], ["x" * 1000] * 3])
def test_strings_are_joined_as_lines(texts):
    data, ends = core.join_lines(texts)
    assert data == "".join(f"{text}\n" for text in texts).encode()
    assert ends.tolist() == core.find_line_ends(data).tolist()


@pytest.mark.parametrize("odd", ["a\nb", "\ud800", b"bytes", None])
def test_only_valid_single_lines_are_joined(odd):
    assert core.join_lines(["fine", odd]) is None


def random_bags(rng, num_bags, num_rows):
    sizes = rng.integers(0, 40, num_bags)
    return Bags.from_sizes(sizes, rng.integers(num_rows, size=sizes.sum(), dtype=np.int32))


def as_lists(bags):
    return [rows.tolist() for rows in np.split(bags.rows, bags.starts[1:-1])]


def test_bags_are_rearranged_as_lists_would_be():
    rng = np.random.default_rng(0)
    bags, others = random_bags(rng, 30, 9), random_bags(rng, 30, 9)
    lists = as_lists(bags)
    assert as_lists(bags.select(np.array([7, 0, 7, 29]))) == [lists[i] for i in (7, 0, 7, 29)]
    assert as_lists(Bags.concatenate([bags, others])) == lists + as_lists(others)
    assert as_lists(bags.joined(others)) == list(map(list.__add__, lists, as_lists(others)))
    assert as_lists(bags.keeping(bags.positions_in_bags() < 3)) == [rows[:3] for rows in lists]


@pytest.mark.parametrize("dim", [5, 16, 100, 256, 272])
def test_an_embedding_is_the_sum_of_its_rows_at_length_one(dim):
    encoder = SubwordEncoder(train_tokenizer("word-piece").to_str())
    rows = np.random.default_rng(0).normal(size=(len(encoder.tokens), dim))
    exact = TextEmbeddings.from_floats(encoder, rows)
    texts = pack_clean_texts(random_texts(0)[:40])
    for embeddings in (exact, exact.quantised()):
        table = embeddings.rows()
        sums = np.array([table[ids].sum(0) for ids in as_lists(encoder.encode(texts))])
        expected = sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1e-30)
        np.testing.assert_allclose(embeddings.embed(texts), expected, atol=1e-4)
    np.testing.assert_allclose(exact.quantised().embed(texts), exact.embed(texts), atol=0.03)


def test_a_table_must_have_a_row_for_each_token():
    definition = json.loads(train_tokenizer("word-piece").to_str())
    with pytest.raises(ValueError, match="a row for each token"):
        TextEmbeddings.from_floats(SubwordEncoder(json.dumps(definition)), np.ones((3, 4)))


@pytest.mark.parametrize("size", [2, 17, 64])
def test_ranking_within_a_batch_is_the_cross_entropy_of_the_diagonal(size):
    scores = torch.randn(size, size).mul(4).requires_grad_()
    loss = torch.nn.functional.cross_entropy(scores, torch.arange(size), reduction="sum")
    loss.backward()
    gradients = scores.detach().numpy().copy()
    assert core.rank_within_batch(gradients, size) == pytest.approx(loss.item() / size, rel=1e-4)
    np.testing.assert_allclose(gradients, scores.grad, atol=1e-4)


@pytest.mark.parametrize("dim", [3, 32])
def test_rows_take_a_step_of_adagrad(dim):
    rng = np.random.default_rng(0)
    table = rng.normal(size=(50, dim)).astype(np.float32)
    squares = rng.random(50, np.float32)
    squares[::5] = np.inf
    bags = random_bags(rng, 4, 50)
    gradients = rng.normal(size=(4, dim)).astype(np.float32)

    row_gradients = np.zeros_like(table)
    np.add.at(row_gradients, bags.rows, gradients[bags.bag_ids()])
    expected_squares = squares + np.square(row_gradients).sum(1)
    expected = table - 0.3 * row_gradients / np.sqrt(expected_squares)[:, None]

    core.update_rows(table, squares, *bags, gradients, 0.3)
    np.testing.assert_allclose(table, expected, atol=1e-5)
    np.testing.assert_allclose(squares, expected_squares, rtol=1e-5)
