"""The core's subwords and its test for clean text, against `tokenizers` and plain Python."""

import json
import random
import unicodedata
from collections import Counter
from itertools import pairwise

import pytest
import tokenizers
from helpers import ROOT, SAMPLE
from tokenizers import models, pre_tokenizers, trainers

from nce_lm.config.schema import TextConfig
from nce_lm.io.cleaning import clean_line, clean_string, is_clean
from nce_lm.text.bpe import BYTE_TOKENS, learn_bpe
from nce_lm.text.file_encoder import tokenise_segments
from nce_lm.text.subwords import SubwordTokenizer

ALL_CHARACTERS = [chr(code) for code in range(1, 0x110000) if not 0xD800 <= code < 0xE000]
FRAGMENTS = [*"aab e  sé'1202.,!京都のж\u200d\u0301🙂²", "'ll", "'re", "the", "a" * 33, "!" * 34]


def random_text(rng, num_lines, fragments=FRAGMENTS):
    lines = ("".join(rng.choices(fragments, k=rng.randint(1, 60))) for _ in range(num_lines))
    return clean_string("\n".join(lines), "")


def learn_byte_level(text, add_prefix_space):
    """Return a definition like GPT-2's, which the library learns from the text."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(text.decode().splitlines(), trainer)
    tokenizer.add_tokens(["<|0.00|>"])
    definition = json.loads(tokenizer.to_str())
    if add_prefix_space:  # as Whisper's has
        definition["model"]["vocab"][""] = 5000
    return json.dumps(definition)


@pytest.fixture(scope="module", params=["ours", "stored", "bytes", "bytes after a space"])
def subwords(request):
    text = random_text(random.Random(0), 400)
    if request.param == "ours":
        definition = learn_bpe(text, 900, 2)
    elif request.param == "stored":
        definition = (ROOT / "tests/stored/v1-bpe-stream/tokenizer.json").read_text()
    else:
        definition = learn_byte_level(text, "space" in request.param)
    return SubwordTokenizer(TextConfig("file", normalise=False), definition)


def split_with_library(subwords, text):
    tokenizer = tokenizers.Tokenizer.from_str(subwords.definition)
    lines = text.decode().split("\n")[:-1]
    return [token for line in tokenizer.encode_batch(lines) for token in (*line.tokens, "\n")]


def split_in_core(subwords, text):
    return [subwords.core_tokens[index] for index in subwords.encode_in_core(text).tolist()]


@pytest.mark.parametrize("seed", range(3))
def test_the_core_splits_as_the_library_does_and_alike_from_its_cache(subwords, seed):
    text = random_text(random.Random(seed + 1), 300) + SAMPLE.read_bytes()
    assert (
        split_in_core(subwords, text)
        == split_with_library(subwords, text)
        == split_in_core(subwords, text)
    )


@pytest.mark.parametrize("is_byte_level", [False, True])
def test_every_character_is_of_the_librarys_class(is_byte_level):
    """A merge with each first byte shows whether the character is in the unit before it."""
    definition = json.loads(
        learn_byte_level(b"a", False) if is_byte_level else learn_bpe(b"a1a1\n", 300, 1)
    )
    model = definition["model"]
    byte_tokens = pre_tokenizers.ByteLevel.alphabet() if is_byte_level else BYTE_TOKENS
    model["merges"] = [[before, byte] for before in "a1" for byte in sorted(byte_tokens)]
    tokens = dict.fromkeys([*model["vocab"], *map("".join, model["merges"])])
    model["vocab"] = {token: index for index, token in enumerate(tokens)}
    definition["added_tokens"] = []
    subwords = SubwordTokenizer(TextConfig("file", normalise=False), json.dumps(definition))
    # The unused planes are only sampled.
    characters = [char for char in ALL_CHARACTERS if char < "\U00034000" or ord(char) % 61 == 0]
    words = [f"a{char}1{char}" for char in characters if not char.isspace() and char != "▁"]
    lines = [" ".join(words[start : start + 50]) + "\n" for start in range(0, len(words), 50)]
    text = "".join(lines).encode()
    assert split_in_core(subwords, text) == split_with_library(subwords, text)


def test_text_that_the_core_cannot_split_goes_to_the_library(subwords):
    text = "a▁b ▁ <|0.00|>the\n".encode()
    assert subwords.encode_in_core(text) is None
    assert subwords.split(text.decode()) == split_with_library(subwords, text)


def test_a_long_word_is_cut_whole_and_the_cache_is_bounded(subwords):
    text = b"the" * 9000 + b"\n"
    assert split_in_core(subwords, text) == split_with_library(subwords, text)
    assert sum(map(len, tokenise_segments(b"the" * 100_000 + b"\n", subwords))) > 1000
    subwords.encode_in_core(" ".join(map(str, range(600_000))).encode())
    assert 0 < len(subwords._core_bpe._idle_encoders[-1]) < 1 << 19
    assert split_in_core(subwords, b"1 the 599999\n") == split_with_library(
        subwords, b"1 the 599999\n"
    )


@pytest.mark.parametrize("seed", range(5))
def test_each_merge_that_is_learnt_is_of_a_commonest_pair(seed):
    text = random_text(random.Random(seed), 40, "aaabbcé  ").replace(b"\n", b" \n")
    words = [["▁", *word] for word in text.decode().split() if len(word) <= 32]
    text = "\n".join("".join(word[1:]) for word in words).encode()
    merges = json.loads(learn_bpe(text, 10_000, 3))["model"]["merges"]
    for merge in [*merges, None]:
        counts = Counter(pair for word in words for pair in pairwise(word))
        # Each word is a line, and a pair that only one line has counts once.
        line_counts = Counter(pair for word in words for pair in set(pairwise(word)))
        for pair, num_lines in line_counts.items():
            if num_lines == 1:
                counts[pair] = 1
        if merge is None:  # after the last merge, no pair may be common enough
            assert max(counts.values()) < 3 < len(merges)
            break
        pair = tuple(merge.split())
        assert counts[pair] == max(counts.values()) >= 3
        for word in words:
            for start in range(len(word)):
                if tuple(word[start : start + 2]) == pair:
                    word[start : start + 2] = ["".join(pair)]


def test_a_line_that_passes_for_clean_is_clean():
    rng = random.Random(0)
    marks = [
        char
        for char in ALL_CHARACTERS[:0x20000]
        if unicodedata.combining(char) or unicodedata.decomposition(char)
    ]
    lines = [f"{before}{char}" for char in ALL_CHARACTERS[:0x12000] for before in "eᄀ가"]
    lines += ["".join(rng.choices([*marks[:400], *"a <s>/"], k=3)) for _ in range(20_000)]
    lines += ["".join(rng.choices("a  <s>/\t", k=6)) for _ in range(20_000)]
    passing = [line for line in lines if "\n" not in line and is_clean(f"{line}\n".encode())]
    assert list(map(clean_line, passing)) == passing
    assert len(passing) > len(lines) / 2


@pytest.mark.parametrize(
    "data",
    [
        b"\xc0\xaf",
        b"\xed\xa0\x80",
        b"\xf4\x90\x80\x80",
        b"\xe4\xba",
        b"\x80",
        b"\xff",
        b"\xe4a\xba",
        b"\0",
    ],
)
def test_what_is_not_utf_8_is_not_clean(data):
    assert not is_clean(b"a" + data + b"\n")
    assert not is_clean(data)
