"""The kernels that read and combine word vectors, against plain Python."""

import numpy as np
import pytest

from nce_lm import core
from nce_lm.embedding.bags import Bags
from nce_lm.vectors.formats.word2vec import rows_as_text
from nce_lm.vectors.subwords import hash_ngrams


def plain_key(ngram):
    key = 0xCBF29CE484222325
    for character in ngram:
        key = (key ^ ord(character)) * 0x100000001B3 % 2**64
    return key


def plain_fasttext_hash(ngram):
    result = 2166136261
    for signed_byte in np.frombuffer(ngram.encode(), np.int8).tolist():
        result = (result ^ signed_byte) * 16777619 % 2**32
    return result


@pytest.mark.parametrize("lengths", [range(0), range(1, 2), range(3, 7), range(9, 21)])
@pytest.mark.parametrize("as_fasttext", [False, True])
def test_ngrams_are_hashed_in_order(lengths, as_fasttext):
    words = ["where", "", "né😀東京", "a", "<>", "x" * 30]
    plain_hash = plain_fasttext_hash if as_fasttext else plain_key
    expected = []
    for index, word in enumerate(words):
        text = f"<{word}>"
        for length in lengths:
            for start in range(len(text) - length + 1):
                expected.append((index, plain_hash(text[start : start + length])))
    word_ids, hashes = hash_ngrams(words, lengths, as_fasttext=as_fasttext)
    assert list(zip(word_ids.tolist(), hashes.tolist(), strict=True)) == expected


def test_a_word_must_lie_within_its_text():
    with pytest.raises(ValueError, match="do not fit"):
        core.hash_ngrams(b"<a>", np.array([4]), 1, 2, False)


@pytest.mark.parametrize("dim", [1, 7, 100])
def test_bags_are_summed_from_a_table_of_any_layout(dim):
    table = np.random.default_rng(0).normal(size=(5, dim)).astype(np.float32)
    unaligned = np.frombuffer(b"x" + table.tobytes(), np.float32, offset=1).reshape(table.shape)
    padded = np.pad(table, ((0, 0), (0, 3)))[:, :dim]
    bags = Bags(np.int32([0, 3, 3, 4]), np.int32([4, 0, 4, 2]))
    expected = [table[4] + table[0] + table[4], np.zeros(dim), table[2]]
    for layout in (table, unaligned, padded):
        np.testing.assert_array_equal(bags.sums(layout), expected)


@pytest.mark.parametrize(("starts", "rows"), [([0, 1], [2]), ([0, 1], [-1]), ([0, 2], [0])])
def test_a_bag_must_lie_within_its_arrays(starts, rows):
    with pytest.raises(ValueError, match="out of range"):
        Bags(np.int32(starts), np.int32(rows)).sums(np.zeros((2, 3), np.float32))


@pytest.mark.parametrize("template", [b"%.4f", b"%.7g", b"%.9g", b"%.5e", b"%d"])
def test_usual_numbers_are_rounded_as_numpy_rounds_them(template):
    random = np.random.default_rng(0)
    numbers = random.normal(size=20_000) * 10 ** random.uniform(-6, 9, 20_000)
    fields = [template % number for number in numbers] + [b"-0", b".5", b"5."]
    parsed = core.parse_usual_numbers(b" \t".join(fields) + b" \r\n")
    assert parsed.tobytes() == np.array(fields, np.float32).tobytes()


@pytest.mark.parametrize(
    "field", b"nan inf - . 1e 1e+ e1 1-2 1.2.3 1,5 1_0 1e99 1e-30 1e0001 1234567890123456".split()
)
def test_one_unusual_number_leaves_the_whole_text_unparsed(field):
    assert len(core.parse_usual_numbers(b"1 %b 2" % field)) == 0


@pytest.mark.parametrize("number", [0, -3e38, 1e-45, np.inf, -np.inf, np.nan])
def test_a_number_that_is_not_finite_is_found_anywhere(number):
    for position in range(20):
        numbers = np.ones(20, np.float32)
        numbers[position] = number
        assert core.are_finite_floats(numbers.tobytes()) == np.isfinite(number)


def test_rows_are_written_as_python_writes_them():
    random = np.random.default_rng(0)
    matrix = np.float32(random.normal(size=(300, 3)) * 10 ** random.uniform(-12, 12, (300, 3)))
    assert rows_as_text(matrix, b"\t") == [b"%.7g\t%.7g\t%.7g" % tuple(row) for row in matrix]
