"""`nce_lm.Vectors`, the class that a Python program uses."""

import os
import pickle
from dataclasses import replace

import numpy as np
import psutil
import pytest
from helpers import write

import nce_lm
from nce_lm.io import snapshots
from nce_lm.vectors.loading import open_vectors


@pytest.fixture
def vectors(vector_run):
    return nce_lm.load_vectors(vector_run())


def test_queries_agree_with_gensims(vectors):
    theirs = vectors.to_gensim()
    assert len(vectors) == len(theirs)
    expected = theirs.most_similar(["rivera", "stonea"], ["riverb"], topn=4)
    neighbours = vectors.nearest(["rivera", "stonea"], minus=["riverb"], count=4)
    assert dict(neighbours) == pytest.approx(dict(expected), abs=1e-5)
    expected_cosine = theirs.similarity("rivera", "stonea")
    assert vectors.similarity("rivera", "stonea") == pytest.approx(expected_cosine, abs=1e-6)


def test_a_vector_may_stand_for_a_word(vectors):
    by_vector = vectors.nearest([vectors["rivera"]], count=3)
    assert by_vector[1:] == vectors.nearest("rivera", count=2)
    zeros = vectors.embed("nile")
    assert vectors.nearest(zeros) == []


def test_an_unknown_word_is_a_missing_key(vectors):
    assert "rivera" in vectors
    assert "nile" not in vectors
    with pytest.raises(KeyError, match="Did you mean 'rivera'"):
        vectors["RIVERA"]


def test_changing_the_list_of_words_harms_no_query(vectors):
    expected = vectors.nearest(["rivera", "stonea"], minus=["riverb"], count=4)
    vectors.words.sort()
    assert vectors.nearest(["rivera", "stonea"], minus="riverb", count=4) == expected


def test_a_finished_runs_matrix_is_mapped(vector_run, monkeypatch):
    run = vector_run()
    monkeypatch.setattr(snapshots, "MIN_SHARED_BYTES", 1)
    matrix = nce_lm.load_vectors(run).matrix
    assert not matrix.flags.owndata
    assert any("nce-lm-snapshots" in mapping.path for mapping in psutil.Process().memory_maps())


def test_vectors_are_pickled_as_their_path(vectors):
    pickled = pickle.dumps(vectors)
    assert len(pickled) < 1000
    assert pickle.loads(pickled).words == vectors.words


def test_unpickling_refuses_a_file_that_has_been_replaced():
    pickled = pickle.dumps(nce_lm.load_vectors(write("a 1 0\n")))
    os.utime(write("a 0 1\n"), (1, 1))
    with pytest.raises(nce_lm.NceLmError, match="has been replaced"):
        pickle.loads(pickled)


def test_a_language_model_has_vectors(trained):
    assert (nce_lm.load(trained).vectors.matrix == open_vectors(trained).matrix).all()


def test_vectors_with_no_matrix_for_texts_embed_by_smooth_inverse_frequency(vectors):
    vectors = replace(vectors, _vectors=replace(vectors._vectors, text_matrix=None))
    fields = (vectors.path / "vocabulary.tsv").read_text().split()
    count_by_word = dict(zip(fields[::2], map(int, fields[1::2]), strict=True))
    counts = np.array([count_by_word[word] for word in vectors])
    frequencies = counts / counts.sum()
    weighted = vectors.matrix * (1e-3 / (1e-3 + frequencies))[:, None]
    common_direction = frequencies @ weighted / np.linalg.norm(frequencies @ weighted)
    mean = weighted[[vectors.words.index(word) for word in ("the12", "rivera", "rivera")]].mean(0)
    expected = mean - (mean @ common_direction) * common_direction

    embedded = vectors.embed(["the12 rivera,\nnile rivera", "nile", ""])

    np.testing.assert_allclose(embedded[0], expected / np.linalg.norm(expected), atol=1e-5)
    assert not embedded[1:].any()


def test_embedding_nothing_gives_the_right_shape(vectors):
    assert vectors.embed([]).shape == (0, 20)
    assert vectors.embed([""]).shape == (1, 20)
