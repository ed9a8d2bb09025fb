"""Building a vocabulary from a corpus, or from a list of words."""

import numpy as np
import pytest
from helpers import prepared, words_of, write

from nce_lm.base.errors import NceLmError
from nce_lm.text import file_encoder, word_counter

TEXT = "b a c c\nd c a b\né x\n"


def word_counts(corpus):
    return list(zip(corpus.vocabulary.words, corpus.vocabulary.counts.tolist(), strict=True))


def test_order_is_by_falling_count_then_by_word_whatever_the_line_order():
    expected = [
        ("</s>", 3),
        ("c", 3),
        ("a", 2),
        ("b", 2),
        ("d", 1),
        ("x", 1),
        ("é", 1),
        ("<unk>", 0),
    ]
    assert word_counts(prepared(write(TEXT))) == expected
    assert word_counts(prepared(write("\n".join(TEXT.splitlines()[::-1])))) == expected


def test_min_count_and_max_size_fold_words_into_unk():
    corpus = prepared(write(TEXT + "<unk>\n"), "vocabulary.min_count=2")
    assert word_counts(corpus) == [("</s>", 4), ("<unk>", 4), ("c", 3), ("a", 2), ("b", 2)]
    assert corpus.vocabulary.num_folded_words == 3
    corpus = prepared(write(TEXT), "vocabulary.max_size=4")
    assert word_counts(corpus) == [("<unk>", 5), ("</s>", 3), ("c", 3), ("a", 2)]
    corpus = prepared(write(TEXT), "vocabulary.max_size=3")
    assert corpus.vocabulary.num_folded_words == 5
    assert np.bincount(corpus.text.ids).tolist() == corpus.vocabulary.counts.tolist()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_kaldi_word_list_fixes_the_words_but_not_the_counts(encoding):
    listed = "<eps> 0\r\nnew 1\r\ne\u0301 2\r\n\r\na\t3\r\n#0 4\r\n<s> 5\r\n</s> 6\r\na 7"
    write(listed.encode(encoding), "words.txt")
    corpus = prepared(write(TEXT), "vocabulary.file=words.txt", "vocabulary.min_count=2")
    assert word_counts(corpus) == [("<unk>", 7), ("</s>", 3), ("a", 2), ("é", 1), ("new", 0)]


def test_a_runs_vocabulary_is_a_word_list():
    first = prepared(write(TEXT + "#0\n"))
    write(first.vocabulary.table.decode(), "vocabulary.tsv")
    second = prepared(write("other text\n"), "vocabulary.file=vocabulary.tsv")
    assert sorted(second.vocabulary.words) == sorted(first.vocabulary.words)


def test_unseen_entries_get_a_little_probability():
    write("\n".join(["c", *map(str, range(5000))]), "words.txt")
    vocabulary = prepared(write(TEXT), "vocabulary.file=words.txt").vocabulary
    unigram = vocabulary.unigram()
    assert unigram.min() > 0
    assert unigram.sum() == pytest.approx(1)
    assert unigram[vocabulary.counts == 0].sum() < 0.01


@pytest.mark.parametrize("task_bytes", [1, 10**6])
def test_absurdly_long_words_are_unknown(task_bytes, caplog, monkeypatch):
    monkeypatch.setattr(file_encoder, "WORKER_BATCH_BYTES", task_bytes)
    monkeypatch.setattr(file_encoder, "SEGMENT_BYTES", 400)
    corpus = prepared(write(f"{'b' * 101} {'c' * 250}\n{'b' * 101} {'a' * 100}\n" * 2))
    assert words_of(corpus) == ["<unk>", "<unk>", "</s>", "<unk>", "a" * 100, "</s>"] * 2
    assert corpus.vocabulary.num_folded_words == 2
    assert "the corpus has 6 words of over 100 characters" in caplog.text


def test_a_word_longer_than_a_segment_is_one_unknown_word():
    assert words_of(prepared(write(f"a {'b' * 10**6} c\n"))) == ["a", "<unk>", "c", "</s>"]


def test_limits_and_bad_word_lists(monkeypatch):
    for content, message in ((b"\n", "lists no words"), (b"a\n\xe9\n", "line 2 is not UTF-8")):
        with pytest.raises(NceLmError, match=message):
            prepared(write(TEXT), f"vocabulary.file={write(content, 'words.txt')}")
    monkeypatch.setattr(word_counter, "MAX_DISTINCT_WORDS", 5)
    with pytest.raises(NceLmError, match="more than 5 distinct words.*--tokenizer bpe"):
        prepared(write(TEXT))
