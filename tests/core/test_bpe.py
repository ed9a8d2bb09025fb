"""The core's subwords and its test for clean text, against `tokenizers` and plain Python."""

import json
import random
import unicodedata
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import tokenizers
from helpers import SAMPLE, STORED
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
    """Each kind of subword tokenizer that the core can run."""
    text = random_text(random.Random(0), 400)
    if request.param == "ours":
        definition = learn_bpe(text, 900, 2)
    elif request.param == "stored":
        definition = (STORED / "v1-bpe-stream/tokenizer.json").read_text()
    else:
        definition = learn_byte_level(text, add_prefix_space="space" in request.param)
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
    expected = split_with_library(subwords, text)
    assert split_in_core(subwords, text) == expected
    assert split_in_core(subwords, text) == expected  # now from the cache


@pytest.mark.parametrize("is_byte_level", [False, True])
def test_every_character_is_of_the_librarys_class(is_byte_level):
    """Before merging, text is cut into units by character class, and no merge crosses a cut.

    Here "a" and "1" merge with any byte. So a character merges with the "a" before it only if it
    is classed as a letter, and with the "1" only if it is classed as a digit.
    """
    if is_byte_level:
        definition = json.loads(learn_byte_level(b"a", add_prefix_space=False))
        byte_tokens = pre_tokenizers.ByteLevel.alphabet()
    else:
        definition = json.loads(learn_bpe(b"a1a1\n", 300, 1))
        byte_tokens = BYTE_TOKENS
    model = definition["model"]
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


def test_a_very_long_word_is_cut_into_subwords(subwords):
    text = b"the" * 9000 + b"\n"
    assert split_in_core(subwords, text) == split_with_library(subwords, text)
    segments = tokenise_segments(b"the" * 100_000 + b"\n", subwords)
    assert sum(len(tokens) for tokens in segments) > 1000


def test_words_of_every_length_are_split_alike_when_they_come_again(subwords):
    """The lengths cross the limits of a cache entry, of a scan for the next merge, and of a key."""
    rng = random.Random(0)
    words = ["".join(rng.choices("aabethsé", k=length)) for length in range(1, 300)]
    text = f"{' '.join(words)}\n{chr(10).join(words)}\n".encode()
    expected = split_with_library(subwords, text)
    assert split_in_core(subwords, text) == expected
    assert split_in_core(subwords, text) == expected


@pytest.mark.parametrize("seed", range(3))
def test_merges_may_be_in_any_order_and_may_be_listed_twice(subwords, seed):
    rng = random.Random(seed)
    definition = json.loads(subwords.definition)
    merges = definition["model"]["merges"]
    merges += rng.sample(merges, len(merges) // 4)
    rng.shuffle(merges)
    shuffled = SubwordTokenizer(subwords.config, json.dumps(definition, indent=seed or None))
    text = random_text(rng, 200) + b"ab" * 400 + b"the" * 400 + b"\n"
    assert split_in_core(shuffled, text) == split_with_library(shuffled, text)


def test_the_core_maps_the_indices_to_ids(subwords):
    text = random_text(random.Random(0), 20)
    id_map = np.arange(len(subwords.core_tokens), dtype=np.int32) * 3 - 100
    expected = id_map[subwords.encode_in_core(text)]
    assert subwords.encode_in_core(text, id_map).tolist() == expected.tolist()
    with pytest.raises(ValueError, match="do not fit"):
        subwords.encode_in_core(text, id_map[1:])


@pytest.mark.parametrize(
    ("vocabulary", "merges"),
    [
        ({"a b": 900}, []),
        ({"a\nb": 900}, []),
        ({"\ud800": 900}, []),
        ({}, ["a"]),
        ({}, ["a unknown"]),
        ({}, ["a <0x00>"]),
        ({}, [7]),
    ],
)
def test_a_definition_with_odd_tokens_is_left_to_the_library(vocabulary, merges):
    definition = json.loads(learn_bpe(b"ab ab\nab\n", 300, 1))
    definition["model"]["vocab"].update(vocabulary)
    definition["model"]["merges"] += merges
    subwords = SubwordTokenizer(TextConfig("file"), json.dumps(definition))
    assert subwords.encode_in_core(b"ab\n") is None


def test_the_cache_of_words_is_bounded(subwords):
    subwords.encode_in_core(" ".join(map(str, range(600_000))).encode())
    num_cached = len(subwords._core_bpe._idle_encoders[-1])
    assert 0 < num_cached <= 1 << 18
    text = b"1 the 599999\n"
    assert split_in_core(subwords, text) == split_with_library(subwords, text)


def count_pairs(words):
    """Count adjacent symbols. Each word is a line. A pair that only one line has counts once."""
    counts = Counter()
    line_counts = Counter()
    for symbols in words:
        counts.update(pairwise(symbols))
        line_counts.update(set(pairwise(symbols)))
    for pair, num_lines in line_counts.items():
        if num_lines == 1:
            counts[pair] = 1
    return counts


def merge_in_place(symbols, pair):
    for start in range(len(symbols)):
        if tuple(symbols[start : start + 2]) == pair:
            symbols[start : start + 2] = ["".join(pair)]


@pytest.mark.parametrize("seed", range(5))
def test_each_merge_that_is_learnt_is_of_a_commonest_pair(seed):
    min_count = 3
    drawn_words = random_text(random.Random(seed), 40, "aaabbcé  ").decode().split()
    short_words = [word for word in drawn_words if len(word) <= 32]
    definition = learn_bpe("\n".join(short_words).encode(), 10_000, min_count)
    merges = json.loads(definition)["model"]["merges"]
    assert len(merges) > 3

    words = [["▁", *word] for word in short_words]
    for merge in merges:
        pair = tuple(merge.split())
        counts = count_pairs(words)
        assert counts[pair] == max(counts.values()) >= min_count
        for symbols in words:
            merge_in_place(symbols, pair)
    assert max(count_pairs(words).values()) < min_count


def test_a_line_that_passes_for_clean_is_clean():
    """`is_clean` is the core's quick test. It may fail a clean line, but must pass no other."""
    rng = random.Random(0)
    marks = [
        char
        for char in ALL_CHARACTERS[:0x20000]
        if unicodedata.combining(char) or unicodedata.decomposition(char)
    ]
    # A character can compose with a Latin letter, a Hangul consonant or a Hangul syllable.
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
