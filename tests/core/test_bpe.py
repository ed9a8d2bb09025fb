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
from nce_lm.text.encoding import split_tokens
from nce_lm.text.subwords import Pieces

EVERY = [chr(code) for code in range(1, 0x110000) if not 0xD800 <= code < 0xE000]
USUAL = [*"aab e  sé'1202.,!京都のж\u200d\u0301🙂²", "'ll", "'re", "the", "a" * 33, "!" * 34]


def random_text(rng, lines, letters=USUAL):
    some = ("".join(rng.choices(letters, k=rng.randint(1, 60))) for _ in range(lines))
    return clean_string("\n".join(some), "")


def byte_level(text, add_prefix_space):
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(text.decode().splitlines(), trainer)
    backend.add_tokens(["<|0.00|>"])
    definition = json.loads(backend.to_str())
    if add_prefix_space:  # as Whisper's has
        definition["model"]["vocab"][""] = 5000
    return json.dumps(definition)


@pytest.fixture(scope="module", params=["ours", "stored", "bytes", "bytes after a space"])
def pieces(request):
    text = random_text(random.Random(0), 400)
    if request.param == "ours":
        definition = learn_bpe(text, 900, 2)
    elif request.param == "stored":
        definition = (ROOT / "tests/stored/v1-bpe-stream/tokenizer.json").read_text()
    else:
        definition = byte_level(text, "space" in request.param)
    return Pieces(TextConfig("file", normalise=False), definition)


def by_the_library(pieces, text):
    backend, lines = tokenizers.Tokenizer.from_str(pieces.definition), text.decode().split("\n")
    return [x for line in backend.encode_batch(lines[:-1]) for x in (*line.tokens, "\n")]


def by_the_core(pieces, text):
    return [pieces.quick_tokens[index] for index in pieces.quick_ids(text).tolist()]


@pytest.mark.parametrize("seed", range(3))
def test_it_cuts_as_the_library_does_and_alike_from_its_cache(pieces, seed):
    text = random_text(random.Random(seed + 1), 300) + SAMPLE.read_bytes()
    assert by_the_core(pieces, text) == by_the_library(pieces, text) == by_the_core(pieces, text)


@pytest.mark.parametrize("by_bytes", [False, True])
def test_every_character_is_of_the_librarys_class(by_bytes):
    """A merge with each first byte shows whether the character is in the unit before it."""
    definition = json.loads(byte_level(b"a", False) if by_bytes else learn_bpe(b"a1a1\n", 300, 1))
    model = definition["model"]
    firsts = pre_tokenizers.ByteLevel.alphabet() if by_bytes else BYTE_TOKENS
    model["merges"] = [[before, byte] for before in "a1" for byte in sorted(firsts)]
    tokens = dict.fromkeys([*model["vocab"], *map("".join, model["merges"])])
    model["vocab"], definition["added_tokens"] = {x: at for at, x in enumerate(tokens)}, []
    pieces = Pieces(TextConfig("file", normalise=False), json.dumps(definition))
    # Of the unused planes, a sample.
    some = [x for x in EVERY if x < "\U00034000" or ord(x) % 61 == 0]
    some = [x for x in some if not x.isspace() and x != "▁"]
    words = [f"a{x}1{x}" for x in some]
    text = "".join(" ".join(words[at : at + 50]) + "\n" for at in range(0, len(words), 50)).encode()
    assert by_the_core(pieces, text) == by_the_library(pieces, text)


def test_what_it_leaves_to_the_library_is_cut_alike(pieces):
    text = "a▁b ▁ <|0.00|>the\n".encode()
    assert pieces.quick_ids(text) is None
    assert pieces.split(text.decode()) == by_the_library(pieces, text)


def test_a_long_word_is_cut_whole_and_the_cache_is_bounded(pieces):
    text = b"the" * 9000 + b"\n"
    assert by_the_core(pieces, text) == by_the_library(pieces, text)
    assert sum(map(len, split_tokens(b"the" * 100_000 + b"\n", pieces))) > 1000
    pieces.quick_ids(" ".join(map(str, range(600_000))).encode())
    assert 0 < len(pieces._bpe._idle[-1]) < 1 << 19
    assert by_the_core(pieces, b"1 the 599999\n") == by_the_library(pieces, b"1 the 599999\n")


@pytest.mark.parametrize("seed", range(5))
def test_each_merge_that_is_learnt_is_of_a_commonest_pair(seed):
    text = random_text(random.Random(seed), 40, "aaabbcé  ").replace(b"\n", b" \n")
    words = [["▁", *word] for word in text.decode().split() if len(word) <= 32]
    text = "\n".join("".join(word[1:]) for word in words).encode()
    merges = json.loads(learn_bpe(text, 10_000, 3))["model"]["merges"]
    for merge in [*merges, None]:
        counts = Counter(pair for word in words for pair in pairwise(word))
        lines = Counter(pair for word in words for pair in set(pairwise(word)))
        counts.update({pair: 1 - counts[pair] for pair in lines if lines[pair] == 1})
        if not merge:
            assert max(counts.values()) < 3 < len(merges)
            break
        pair = tuple(merge.split())
        assert counts[pair] == max(counts.values()) >= 3
        for word in words:
            for at in range(len(word)):
                if tuple(word[at : at + 2]) == pair:
                    word[at : at + 2] = ["".join(pair)]


def test_a_line_that_passes_for_clean_is_clean():
    rng = random.Random(0)
    marks = [x for x in EVERY[:0x20000] if unicodedata.combining(x) or unicodedata.decomposition(x)]
    lines = [f"{before}{x}" for x in EVERY[:0x12000] for before in "eᄀ가"]
    lines += ["".join(rng.choices([*marks[:400], *"a <s>/"], k=3)) for _ in range(20_000)]
    lines += ["".join(rng.choices("a  <s>/\t", k=6)) for _ in range(20_000)]
    passing = [x for x in lines if "\n" not in x and is_clean(f"{x}\n".encode())]
    assert [*map(clean_line, passing)] == passing and len(passing) > len(lines) / 2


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
    assert not is_clean(b"a" + data + b"\n") and not is_clean(data)
