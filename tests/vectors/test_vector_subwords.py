"""The vocabulary of character n-grams."""

from nce_lm.vectors import subwords
from nce_lm.vectors.subwords import NgramVocabulary


def ngrams_of(word, lengths):
    text = f"<{word}>"
    ngrams = []
    for length in lengths:
        ngrams += [text[start : start + length] for start in range(len(text) - length + 1)]
    return ngrams


def test_each_ngram_has_a_row_to_itself_and_unknown_ngrams_have_none():
    words = ["where", "here", "né😀", "a", "aaaaa"]
    vocabulary = NgramVocabulary.from_words(words, range(3, 5))
    starts, rows = vocabulary.bags([*words, "there", "zz"])

    row_by_ngram = {}
    for index, word in enumerate(words):
        bag = rows[starts[index] : starts[index + 1]]
        for ngram, row in zip(ngrams_of(word, (3, 4)), bag, strict=True):
            assert row_by_ngram.setdefault(ngram, row) == row
    assert sorted(row_by_ngram.values()) == list(range(len(vocabulary.keys)))

    rows_of_unseen_words = list(rows[starts[len(words)] :])
    known_ngrams = ("her", "ere", "re>", "here", "ere>")
    assert rows_of_unseen_words == [row_by_ngram[ngram] for ngram in known_ngrams]


def test_a_key_is_the_fnv_1a_hash():
    hash_of_a = 0xAF63DC4C8601EC8C
    assert hash_of_a in NgramVocabulary.from_words(["a"], range(1, 2)).keys.tolist()


def test_of_too_many_ngrams_the_commonest_are_kept(monkeypatch):
    monkeypatch.setattr(subwords, "MAX_NGRAMS", 2)
    vocabulary = NgramVocabulary.from_words(["sing", "ring", "king"], range(3, 4))
    assert vocabulary.bags(["ping", "sin"]).sizes.tolist() == [2, 0]
