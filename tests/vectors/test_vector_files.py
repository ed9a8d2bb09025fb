"""Reading and exporting files of word vectors, checked against gensim and fastText."""

import gzip
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from gensim.models import FastText, KeyedVectors
from gensim.models.fasttext import load_facebook_model, save_facebook_model
from helpers import write
from safetensors.numpy import load_file
from vector_helpers import SUBWORDS, grid_vectors, nearest, run_vectors, vocabulary_words

import nce_lm
from nce_lm.vectors.loading import open_vectors


def assert_same_neighbours(ours, from_gensim):
    assert list(ours) == [word for word, _ in from_gensim]
    assert ours == pytest.approx(dict(from_gensim), abs=1e-5)


@pytest.mark.parametrize("format", ["text", "binary", "glove"])
@pytest.mark.parametrize("kind", ["words", "subwords", "language model"])
def test_gensim_loads_an_export_and_finds_the_same_neighbours(kind, format, vector_run, sample_run):
    if kind == "language model":
        run = sample_run("--tokenizer", "bpe", "--arch", "gru", "--objective", "binary")
    elif kind == "subwords":
        run = vector_run(*SUBWORDS)
    else:
        run = vector_run()
    run_vectors("export", "-m", run, "--format", format, "--out", "v").succeeded()
    assert run_vectors("export", "-m", run, "--format", format).data == Path("v").read_bytes()

    theirs = KeyedVectors.load_word2vec_format(
        "v", binary=format == "binary", no_header=format == "glove"
    )
    real_words = [word for word in vocabulary_words(run) if word not in ("</s>", "<unk>")]
    assert theirs.index_to_key == real_words
    a, b, c = real_words[10:13]
    for model in (run, "v"):
        assert_same_neighbours(nearest(model, a), theirs.most_similar(a))
        assert_same_neighbours(nearest(model, a, "-", b, "+", c), theirs.most_similar([a, c], [b]))


def test_a_language_models_vectors_are_its_table(trained):
    vectors = open_vectors(trained)
    table = load_file(trained / "best.safetensors")["words.weight"]
    words = vocabulary_words(trained)
    assert (vectors.matrix == table[[words.index(word) for word in vectors.words]]).all()


def test_vectors_need_no_report(vector_run):
    run = shutil.copytree(vector_run(), Path("run"))
    (run / "report.json").write_text("{")
    assert "river" in run_vectors("nearest", "-m", run, "rivera").succeeded().out


def test_the_identity_of_vectors_tells_runs_and_files_apart(vector_run):
    paths = [vector_run(), vector_run(*SUBWORDS), write("a 1 0\n", "a"), write("bc 1 0\n", "b")]
    identities = [open_vectors(Path(path)).identity for path in paths]
    assert len(set(identities)) == len(paths)
    assert [open_vectors(Path(path)).identity for path in paths] == identities


def test_the_formats_byte_for_byte():
    source = write("a 1 -0.5\nb\u00a0c d 1e-3 2\n", "source")
    assert run_vectors("export", "-m", source).out == "2 2\na 1 -0.5\nb▁c▁d 0.001 2\n"

    run_vectors("export", "-m", source, "--words", write("a\n"), "--out", "v.bin.gz").succeeded()
    binary = gzip.decompress(Path("v.bin.gz").read_bytes())
    assert binary == b"1 2\na \x00\x00\x80\x3f\x00\x00\x00\xbf\n"

    run_vectors("export", "-m", source, "--format", "projector", "--out", "new/folder").succeeded()
    assert Path("new/folder/vectors.tsv").read_text() == "1\t-0.5\n0.001\t2\n"
    assert Path("new/folder/metadata.tsv").read_text() == "a\nb▁c▁d\n"


def test_with_subwords_a_word_list_may_have_unseen_words(vector_run):
    run = vector_run(*SUBWORDS)
    word_list = write("stones\n☃☃\nrivera\nrivera\n")
    outcome = run_vectors("export", "-m", run, "--words", word_list, "--format", "glove")
    outcome.succeeded()
    assert [line.split()[0] for line in outcome.out.splitlines()] == ["rivera", "stones"]
    assert "1 of the words, such as '☃☃'" in outcome.err


def test_export_never_replaces_its_inputs(vector_run):
    shutil.copytree(vector_run(), "run")
    run_vectors("export", "-m", "run", "--out", "run/vocabulary.tsv").refused(2, "a run's files")
    word_list = write("rivera")
    run_vectors("export", "-m", "run", "--out", word_list, "--words", "corpus.txt").refused(2)
    run_vectors("export", "-m", "run", "--out", "run/vectors.txt").succeeded()


def test_export_refuses_an_unfit_output(vector_run):
    shutil.copytree(vector_run(), "run")
    run_vectors("export", "-m", "run", "--format", "projector").refused(2, "--out")
    run_vectors("export", "-m", "run", "--out", "v.npy").refused(2, "as .npy", "--format")
    run_vectors("export", "-m", "run", "--out", "v.zip").refused(2, "Use .gz")
    run_vectors("export", "-m", "run", "--out", "run").refused(1, "cannot write to run")
    run_vectors("export", "-m", "run", "--out", "/dev/full").refused(1, "No space")


@pytest.mark.parametrize("name", ["v.txt", "v.bin", "v.glove", "v.bin.gz", "v.txt.bz2"])
def test_gensims_files_are_read(name):
    theirs = grid_vectors()
    theirs.save_word2vec_format(name, binary="bin" in name, write_header="glove" not in name)
    ours = open_vectors(Path(name))
    assert ours.words == theirs.index_to_key
    assert (ours.matrix == theirs.vectors).all()


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf2 2\r\na 1 2 \r\n\r\nb 3 4",
        b"a\t1\t2\nb 3 4\na 5 6\n",
        b"2 2\na " + np.float32([1, 2]).tobytes() + b"\nb " + np.float32([3, 4]).tobytes() + b"\n",
    ],
)
def test_other_tools_habits_make_no_difference(content):
    vectors = open_vectors(write(content))
    assert vectors.words == ["a", "b"]
    assert vectors.matrix.tolist() == [[1, 2], [3, 4]]


def test_binary_vectors_may_hold_bytes_that_look_like_text():
    for seed in range(300):
        dim = 2 + seed % 3
        byte_values = np.random.default_rng(seed).choice(list(b"\n 1.e-a"), (2, 4 * dim))
        first, second = (row.astype(np.uint8).tobytes() for row in byte_values)
        vectors = open_vectors(write(b"2 %d\na %b\nb %b\n" % (dim, first, second)))
        assert vectors.matrix.tobytes() == first + second


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "no vectors"),
        (b"just some prose\n", "Give a run folder"),
        (b"3 2\na 1 2\nb 3 4\n", "first line says 3"),
        (b"2 3\na 1 2 3\nb 3 4\n", "vector 2 of"),
        (b"3 2\ncaf\xe9 1 0\ncaf\xe8 0 1\ntea 1 1\n", "--encoding"),
        (b"PK\3\4\0\0", "Unpack it"),
        (pickle.dumps(KeyedVectors(2)), "save_word2vec_format"),
        (b"a 1 2\nb nan 4\n", "not finite"),
        (b"a 1 2\nb 1e99 4\n", "not finite"),
        (b"2 2\na \0\0\0\0\0\0\0\0\nb \0\0\0", "ends in the middle"),
        (b"\xba\x16\x4f\x2f\x0c\0\0\0", ".vec file"),
        (gzip.compress(b"a 1 2\n" * 99)[:-9], "truncated"),
    ],
)
def test_a_bad_file_of_vectors_gets_a_message(content, reason):
    run_vectors("nearest", "a", "-m", write(content)).refused(1, reason)


@pytest.mark.parametrize("header", ["", "4 2\n"])
def test_a_word_is_all_that_stands_before_its_numbers(header):
    records = "web 2.0 0 1\n  1 2\ncafe\u0301 1 0\nnew_york 1 1\n"
    vectors = nce_lm.load_vectors(write(header + records, "v"))
    assert vectors[["web 2.0", " ", "café"]].tolist() == [[0, 1], [1, 2], [1, 0]]
    assert nearest("v", "café")["new_york"] == pytest.approx(0.5**0.5)

    word_list = write("new york\ncafé\t7\nold york\n")
    outcome = run_vectors("export", "-m", "v", "--words", word_list, "--format", "glove")
    assert outcome.out == "cafe\u0301 1 0\nnew_york 1 1\n"
    assert "'old york'" in outcome.err


def test_a_files_encoding_can_be_named():
    path = write(b"3 2\ncaf\xe9 1 0\ncaf\xe8 0 1\ntea 1 1\n")
    assert nce_lm.load_vectors(path, encoding="cp1252").words == ["café", "cafè", "tea"]
    neighbours = nearest(path, "café", "--encoding", "latin-1")
    assert neighbours == pytest.approx({"tea": 0.5**0.5, "cafè": 0})
    assert nce_lm.load_vectors(path, errors="skip").words == ["tea"]


@pytest.mark.parametrize("options", [(), SUBWORDS])
@pytest.mark.parametrize("peer", ["gensim", "fasttext"])
def test_a_fasttext_export_gives_our_vectors_in_other_tools(peer, options, vector_run):
    ours = nce_lm.load_vectors(vector_run(*options))
    outcome = run_vectors("export", "-m", ours.path, "--format", "fasttext", "--out", "v.bin")
    if peer == "gensim":
        theirs = load_facebook_model("v.bin").wv
        neighbours = dict(theirs.most_similar("rivera"))
    else:
        theirs = pytest.importorskip("fasttext").load_model("v.bin")
        neighbours = {word: cosine for cosine, word in theirs.get_nearest_neighbors("rivera")}

    np.testing.assert_allclose([theirs[word] for word in ours], ours.matrix, atol=1e-5)
    assert neighbours == pytest.approx(dict(ours.nearest("rivera")), abs=1e-5)
    has_subwords = options == SUBWORDS
    assert ("hashed buckets" in outcome.err) == has_subwords
    if has_subwords:
        assert np.corrcoef(theirs["riverab"], ours["riverab"])[0, 1] > 0.95


@pytest.mark.parametrize("min_ngram", [1, 3])
def test_fasttexts_models_are_read_unless_they_are_cut_short(min_ngram):
    known_words = ["naïve", "東京", "😀a", "plain", "x"]
    model = FastText(
        [known_words] * 9, vector_size=7, min_n=min_ngram, max_n=4, bucket=101, workers=1
    )
    save_facebook_model(model, "v.bin")
    data = Path("v.bin").read_bytes()

    words = [*known_words, "naïf", "京都"]
    for path in ("v.bin", write(gzip.compress(data))):
        np.testing.assert_allclose(nce_lm.load_vectors(path)[words], model.wv[words], atol=1e-6)
    for size in (70, 100, len(data) // 2):
        run_vectors("nearest", "x", "-m", write(data[:size])).refused(1, "cannot read the fastText")
