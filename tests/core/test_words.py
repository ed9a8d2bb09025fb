"""The core's table of words and its searches of text, against plain Python."""

import random
import re

import pytest

from nce_lm import core
from nce_lm.config.schema import TextConfig
from nce_lm.text.tokenizers import WordTokenizer


def similar_words(rng):
    """Return words of many lengths, with others that differ from them in just one byte."""
    words = []
    for length in range(1, 40):
        word = bytes(rng.choices(b"ab\0\xff", k=length))
        words.append(word)
        words += [word[:place] + b"c" + word[place + 1 :] for place in range(length)]
        words.append(word + b"\0")
    return words


@pytest.mark.parametrize("seed", range(3))
def test_a_word_table_numbers_words_as_a_dictionary_does(seed):
    rng = random.Random(seed)
    words = similar_words(rng)
    table = core.WordTable()
    indices = {}
    for num_words in [*range(40), 5000]:
        separators = rng.choices([b" ", b" ", b"\n", b"  ", b" \n\n"], k=num_words)
        text = b"".join(rng.choice(words) + separator for separator in separators)
        text = text[rng.randint(0, 3) : len(text) - rng.randint(0, 3)]
        expected = [
            indices.setdefault(word, len(indices)) for word in re.findall(rb"[^ \n]+|\n", text)
        ]
        assert table.find_or_add_all(text).tolist() == expected
    assert table.spellings_from(0).tobytes() == b"".join(word + b" " for word in indices)


def test_a_text_of_nothing_but_separators_has_only_line_ends():
    for length in range(700):
        assert core.WordTable().find_or_add_all(b"\n" * length).tolist() == [0] * length
        assert core.WordTable().find_or_add_all(b" " * length).tolist() == []


@pytest.mark.parametrize("part", [b"", b"<", b"<s>", b"<unk>", "▁".encode(), b"ab" * 50])
def test_a_part_is_found_wherever_it_is(part):
    near_miss = part[:1] + b"-" * (len(part) - 2) + part[-1:]
    for filler in (b"." * 300, (near_miss + b".") * 300):
        for offset in range(200):
            before = filler[:offset]
            for text in (before, before + part, before + part[:-1], before + part + filler):
                assert core.contains(text, part) == (part in text)


def test_apostrophes_are_straightened_alike_in_bytes_and_in_strings():
    tokenizer = WordTokenizer(TextConfig("words"))
    rng = random.Random(0)
    characters = [chr(code) for code in range(0x20000) if not 0xD800 <= code < 0xE000]
    texts = [" ".join(f"{char}’a’{char}" for char in characters)]
    texts += ["".join(rng.choices("’’a é京_.", k=length)) for length in range(200)]
    for text in texts:
        assert tokenizer.normalise_bytes(text.encode()) == tokenizer.normalise(text).encode()
