"""The core's table of words and its searches of text, against plain Python."""

import random
import re
from collections import Counter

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


def test_a_word_table_takes_strings_with_any_characters():
    rng = random.Random(0)
    words = ["".join(rng.choices("ab \n\0京", k=rng.randint(0, 15))) for _ in range(3000)]
    table = core.WordTable()
    indices = {}
    expected = [indices.setdefault(word, len(indices)) for word in words[:2000]]
    assert table.look_up_each(words[:2000], True).tolist() == expected
    assert table.look_up_each(words, False).tolist() == [indices.get(word, -1) for word in words]
    assert table.words() == list(indices)


def test_lines_have_equal_hashes_only_if_they_are_equal():
    rng = random.Random(0)
    lines = [word + b"\n" for word in similar_words(rng) * 2]
    lines += [b"line %d of many\n" % number for number in range(200_000)]
    text = b"".join(lines)
    hashes = core.hash_lines(text, core.find_line_ends(text))
    kept_bits = (hashes << 12).tolist()  # The search for copies drops the highest ones.
    assert len(set(kept_bits)) == len(set(lines)) == len(set(zip(lines, kept_bits, strict=True)))


def find_odd_words_plainly(sample, text):
    """Return what `core.WordScreen` should, if no two 4-grams have the same hash."""
    grams = Counter(sample[start : start + 4] for start in range(len(sample) - 3))

    def is_unfamiliar(start):
        gram = text[start : start + 4]
        return grams[gram] < 2 or re.search(rb"\d", gram)

    odd_offsets = set()
    for start in range(0, len(text) - 5, 2):
        if is_unfamiliar(start) and is_unfamiliar(start + 2):
            odd_offsets.update(range(start + 1, start + 5))
    runs = []
    for word in re.finditer(rb"[^ \n]*[ \n]", text):
        if odd_offsets.isdisjoint(range(*word.span())):
            continue
        if runs and runs[-1][1] + 1 == word.start():
            runs[-1][1] = word.end() - 1
        else:
            runs.append([word.start(), word.end() - 1])
    return runs


@pytest.mark.parametrize("seed", range(3))
def test_the_screen_picks_the_words_with_unfamiliar_spellings(seed):
    rng = random.Random(seed)
    usual = [b"a ", b"cat ", b"sat\n", b"quietly ", b"1999 "]
    sample = b"".join(rng.choices(usual, k=300))
    screen = core.WordScreen(sample)
    for length in range(60):
        words = rng.choices([*usual * 3, b"xq ", b"catzzkv\n", b"z "], k=length)
        text = b"".join(words) + b"cat\n"
        expected = find_odd_words_plainly(sample, text)
        assert screen.find_odd_words(text).reshape(-1, 2).tolist() == expected
