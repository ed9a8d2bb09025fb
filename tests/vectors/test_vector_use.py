"""`vectors export`, `eval` and `nearest`, beside gensim."""

import gzip
import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest
from gensim.models import FastText, KeyedVectors
from gensim.models.fasttext import load_facebook_model, save_facebook_model
from helpers import run_cli, write
from safetensors.numpy import load_file

import nce_lm
from nce_lm.io import snapshots
from nce_lm.vectors import sets
from nce_lm.vectors.readers import open_vectors

SUBWORDS = "--subwords", "3-5"


def vectors(*arguments):
    return run_cli("vectors", *arguments)


def nearest(model, *words):
    found = vectors("nearest", *words, "-m", model, "--json").json()["nearest"]
    return {neighbour["word"]: neighbour["cosine"] for neighbour in found}


@pytest.fixture(scope="module")
def foreign():
    """Points near a grid, so that analogies often hold; with words that differ only in case."""
    random = np.random.default_rng(0)
    rows, columns = random.normal(size=(2, 12, 16))
    cells = [(form, row, column) for form in "wW" for row in range(12) for column in range(12)]
    cells = [cells[index] for index in random.permutation(len(cells))[:200]]
    matrix = np.array([rows[row] + columns[column] for _, row, column in cells])
    result = KeyedVectors(16)
    names = ["{}é{}_{}".format(*cell) for cell in cells]
    result.add_vectors(names, matrix + random.normal(0, 0.6, matrix.shape))
    return result


@pytest.mark.parametrize("layout", ["text", "binary", "glove"])
@pytest.mark.parametrize("kind", ["words", "subwords", "language model"])
def test_gensim_loads_an_export_and_finds_the_same_neighbours(kind, layout, vector_run, sample_run):
    if kind == "language model":
        run = sample_run("--tokenizer", "bpe", "--arch", "gru", "--objective", "binary")
    else:
        run = vector_run(*SUBWORDS * (kind == "subwords"))
    vectors("export", "-m", run, "--format", layout, "--out", "v").succeeded()
    assert vectors("export", "-m", run, "--format", layout).data == Path("v").read_bytes()
    theirs = KeyedVectors.load_word2vec_format(
        "v", binary=layout == "binary", no_header=layout == "glove"
    )
    by_frequency = (run / "vocabulary.tsv").read_text().split()[::2]
    assert theirs.index_to_key == [word for word in by_frequency if word not in ("</s>", "<unk>")]
    a, b, c = theirs.index_to_key[10:13]
    for model in (run, "v"):
        for ours, expected in (
            (nearest(model, a), theirs.most_similar(a)),
            (nearest(model, a, "-", b, "+", c), theirs.most_similar([a, c], [b])),
        ):
            assert list(ours) == [word for word, _ in expected]
            assert ours == pytest.approx(dict(expected), abs=1e-5)


def test_a_language_models_vectors_are_its_table(trained):
    words, exported = (trained / "vocabulary.tsv").read_text().split()[::2], open_vectors(trained)
    table = load_file(trained / "best.safetensors")["words.weight"]
    assert (exported.matrix == table[[words.index(word) for word in exported.words]]).all()


def test_the_layouts_byte_for_byte():
    source = write("a 1 -0.5\nb\u00a0c d 1e-3 2\n", "source")
    assert vectors("export", "-m", source).out == "2 2\na 1 -0.5\nb▁c▁d 0.001 2\n"
    vectors("export", "-m", source, "--words", write("a\n"), "--out", "v.bin.gz").succeeded()
    assert gzip.open("v.bin.gz").read() == b"1 2\na \x00\x00\x80\x3f\x00\x00\x00\xbf\n"  # noqa: SIM115
    vectors("export", "-m", source, "--format", "projector", "--out", "new/folder").succeeded()
    assert Path("new/folder/vectors.tsv").read_text() == "1\t-0.5\n0.001\t2\n"
    assert Path("new/folder/metadata.tsv").read_text() == "a\nb▁c▁d\n"


def test_subwords_give_a_word_that_was_never_seen_a_vector(vector_run):
    run = vector_run(*SUBWORDS)
    assert {word[:5] for word in nearest(run, "riverside")} == {"river"}
    words = write("stones\n☃☃\nrivera\nrivera\n")
    outcome = vectors("export", "-m", run, "--words", words, "--format", "glove").succeeded()
    assert [line.split()[0] for line in outcome.out.splitlines()] == ["rivera", "stones"]
    assert "1 of the words, such as '☃☃'" in outcome.err
    vectors("nearest", "東京", "-m", run).refused(1, "None of its character n-grams")


def test_export_never_replaces_its_inputs(vector_run):
    shutil.copytree(vector_run(), "run")
    vectors("export", "-m", "run", "--out", "run/vocabulary.tsv").refused(2, "a run's files")
    vectors("export", "-m", "run", "--out", write("rivera"), "--words", "corpus.txt").refused(2)
    vectors("export", "-m", "run", "--format", "projector").refused(2, "--out")
    vectors("export", "-m", "run", "--out", "v.npy").refused(2, "as .npy", "--format")
    vectors("export", "-m", "run", "--out", "v.zip").refused(2, "Use .gz")
    vectors("export", "-m", "run", "--out", "run").refused(1, "cannot write to run")
    vectors("export", "-m", "run", "--out", "/dev/full").refused(1, "No space")
    vectors("export", "-m", "run", "--out", "run/vectors.txt").succeeded()


@pytest.mark.parametrize("name", ["v.txt", "v.bin", "v.glove", "v.bin.gz", "v.txt.bz2"])
def test_gensims_files_are_read(name, foreign):
    foreign.save_word2vec_format(name, binary="bin" in name, write_header="glove" not in name)
    ours = open_vectors(Path(name))
    assert ours.words == foreign.index_to_key
    assert (ours.matrix == foreign.vectors).all()


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf2 2\r\na 1 2 \r\n\r\nb 3 4",
        b"a\t1\t2\nb 3 4\na 5 6\n",
        b"2 2\na " + np.float32([1, 2]).tobytes() + b"\nb " + np.float32([3, 4]).tobytes() + b"\n",
    ],
)
def test_other_tools_habits_make_no_difference(content):
    ours = open_vectors(write(content))
    assert (ours.words, ours.matrix.tolist()) == (["a", "b"], [[1, 2], [3, 4]])


def test_binary_vectors_may_hold_any_bytes():
    for seed in range(300):
        values = np.random.default_rng(seed).choice(list(b"\n 1.e-a"), (2, 4 * (2 + seed % 3)))
        rows = [row.astype(np.uint8).tobytes() for row in values]
        ours = open_vectors(write(b"2 %d\na %b\nb %b\n" % (len(rows[0]) // 4, *rows)))
        assert ours.matrix.tobytes() == b"".join(rows)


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
    vectors("nearest", "a", "-m", write(content)).refused(1, reason)


def test_eval_gives_gensims_figures(foreign, monkeypatch):
    monkeypatch.setattr(sets, "ANALOGY_WORDS", 170)
    monkeypatch.setattr(sets, "_BLOCK_QUESTIONS", 64)
    random, questions = np.random.default_rng(1), []
    for section in ("one", "two"):
        questions.append(f": {section}")
        for _ in range(300):
            (a, b), (x, y) = (random.choice(13, 2, replace=False) for _ in range(2))
            questions.append(f"wé{a}_{x} WÉ{a}_{y} wé{b}_{x} Wé{b}_{y}")
    pairs = [
        f"wé{a}_{x}\tWé{b}_{y}\t{2 * (a == b) + (x == y)}"
        for a, b, x, y in random.integers(9, 13, size=(200, 4))
        if (a, x) != (b, y)
    ]
    write("\n".join(questions), "analogies"), write("\n".join(pairs), "pairs")
    foreign.save_word2vec_format("v", binary=True)
    lines = vectors("eval", "analogies", "pairs", "-m", "v", "--json").succeeded().out.splitlines()
    analogies, similarities = map(json.loads, lines)
    accuracy, sections = foreign.evaluate_word_analogies("analogies", restrict_vocab=170)
    assert 0.2 < analogies["accuracy"] == accuracy < 0.95
    for section, ours in zip(sections, analogies["sections"].values(), strict=False):
        right, wrong = len(section["correct"]), len(section["incorrect"])
        assert (ours["accuracy"], ours["coverage"]) == (
            right / (right + wrong),
            (right + wrong) / 300,
        )
    _, spearman, missing = foreign.evaluate_word_pairs("pairs")
    assert similarities["spearman"] == pytest.approx(spearman[0], abs=1e-4)
    assert similarities["coverage"] == pytest.approx(1 - missing / 100)
    assert f"accuracy {accuracy:6.1%}" in vectors("eval", "analogies", "-m", "v").out


@pytest.mark.parametrize("separator", ["\t", ",", " ", ", ", ";"])
@pytest.mark.parametrize(
    "header", ["", "# a comment\n", "Word 1,Word 2,Human (mean)\n", "a b c d\n"]
)
def test_similarities_may_be_written_in_any_of_the_usual_ways(header, separator):
    model = write("a 1 0\nb 1 1\nc 0 1\nd -1 0\n", "v")
    text = header + "a b 9\nA c 5\n\na d 5\na zebra 1\n".replace(" ", separator)
    result = vectors("eval", write(text), "-m", model, "--json").json()
    assert (result["spearman"], result["coverage"]) == (pytest.approx(0.75**0.5), 0.75)


@pytest.mark.parametrize(("text", "figure"), [("x y 1\n", "spearman"), ("w x y z\n", "accuracy")])
def test_a_set_that_is_not_covered_has_no_figure(text, figure):
    outcome = vectors("eval", write(text), "-m", write("a 1 0\n", "v"), "--json")
    assert (outcome.json()[figure], outcome.json()["coverage"]) == (None, 0)
    assert "cover only 0%" in outcome.err


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("# no\n", "empty"),
        ("a b 1\na b\n", "line 2"),
        ("a b 1.5 checked\n", "no other columns"),
        (": s\na b c d\na b c\n", "line 3"),
    ],
)
def test_a_bad_set_gets_a_message(text, reason, vector_run):
    vectors("eval", write(text), "-m", vector_run()).refused(1, reason)


def test_a_sum_may_be_spelt_in_several_ways(vector_run):
    expected = nearest(vector_run(), "rivera", "-", "riverb", "+", "stonea")
    assert {word[:5] for word in expected} == {"stone"}
    for spelling in ("rivera - riverb + stonea", "rivera-riverb+stonea", "rivera -riverb +stonea"):
        assert nearest(vector_run(), spelling) == expected
    model = write("king 1 1\nman 1 0\nnun 0 1\nqueen -1 1\n", "v")
    assert nearest(model, "king", "-man", "-nun") == nearest(model, "king - man - nun")
    assert "queen" in vectors("nearest", "king", "-mv", "-n3").out
    vectors("nearest", "rivera", "+", "-m", vector_run()).refused(2, "needs a word after")


def test_an_unknown_word_gets_close_spellings_and_the_others_their_answers(vector_run):
    outcome = vectors("nearest", "RIVERA", "stonea", "clouda1", "-n", 3, "-m", vector_run())
    assert outcome.status == 1
    assert outcome.out.count("\tstone") == 3
    assert "Did you mean 'rivera'" in outcome.err
    assert "Did you mean 'clouda'" in outcome.err


def test_a_frequent_word_is_suggested_before_a_rare_one_that_is_a_little_closer():
    words = ["king", *(f"w{rank}" for rank in range(999)), "kim"]
    model = write("".join(f"{word} 1 0\n" for word in words), "v")
    vectors("nearest", "kimg", "-m", model).refused(1, "Did you mean 'king' or 'kim'?")


def test_words_stay_text():
    model = write("c++ 1 0\n[red]\x1b[2J 1 1\n- 0 0\n", "v")
    assert vectors("nearest", "c++", "-m", model).out == "0.707\t[red]\x1b[2J\n0.000\t-\n"


def test_vectors_need_no_report(vector_run):
    run = shutil.copytree(vector_run(), Path("run"))
    (run / "report.json").write_text("{")
    assert "river" in run_cli("vectors", "nearest", "-m", run, "rivera").succeeded().out


@pytest.mark.parametrize("header", ["", "4 2\n"])
def test_a_word_is_all_that_stands_before_its_numbers(header):
    rows = "web 2.0 0 1\n  1 2\ncafe\u0301 1 0\nnew_york 1 1\n"
    ours = nce_lm.load_vectors(write(header + rows, "v"))
    assert ours[["web 2.0", " ", "café"]].tolist() == [[0, 1], [1, 2], [1, 0]]
    assert nearest("v", "café")["new_york"] == pytest.approx(0.5**0.5)
    listed = write("new york\ncafé\t7\nold york\n")
    outcome = vectors("export", "-m", "v", "--words", listed, "--format", "glove")
    assert (outcome.out, "'old york'" in outcome.err) == ("cafe\u0301 1 0\nnew_york 1 1\n", True)


def test_a_files_encoding_can_be_named():
    path = write(b"3 2\ncaf\xe9 1 0\ncaf\xe8 0 1\ntea 1 1\n")
    assert nce_lm.load_vectors(path, encoding="cp1252").words == ["café", "cafè", "tea"]
    assert nearest(path, "café", "--encoding", "latin-1") == pytest.approx(
        {"tea": 0.5**0.5, "cafè": 0}
    )
    assert nce_lm.load_vectors(path, errors="skip").words == ["tea"]


@pytest.mark.parametrize("options", [(), SUBWORDS])
@pytest.mark.parametrize("peer", ["gensim", "fasttext"])
def test_a_fasttext_export_gives_our_vectors_in_other_tools(peer, options, vector_run):
    ours = nce_lm.load_vectors(vector_run(*options))
    outcome = vectors("export", "-m", ours.path, "--format", "fasttext", "--out", "v.bin")
    if peer == "gensim":
        theirs = load_facebook_model("v.bin").wv
        found = theirs.most_similar("rivera")
    else:
        theirs = pytest.importorskip("fasttext").load_model("v.bin")
        found = [pair[::-1] for pair in theirs.get_nearest_neighbors("rivera")]
    np.testing.assert_allclose([theirs[word] for word in ours], ours.matrix, atol=1e-5)
    assert dict(found) == pytest.approx(dict(ours.nearest("rivera")), abs=1e-5)
    assert ("hashed buckets" in outcome.err) == bool(options)
    if options:
        assert np.corrcoef(theirs["riverab"], ours["riverab"])[0, 1] > 0.95


@pytest.mark.parametrize("shortest", [1, 3])
def test_fasttexts_models_are_read(shortest):
    words = ["naïve", "東京", "😀a", "plain", "x"]
    model = FastText([words] * 9, vector_size=7, min_n=shortest, max_n=4, bucket=101, workers=1)
    save_facebook_model(model, "v.bin")
    data, words = Path("v.bin").read_bytes(), [*words, "naïf", "京都"]
    for path in ("v.bin", write(gzip.compress(data))):
        np.testing.assert_allclose(nce_lm.load_vectors(path)[words], model.wv[words], atol=1e-6)
    for size in (70, 100, len(data) // 2):
        vectors("nearest", "x", "-m", write(data[:size])).refused(1, "cannot read the fastText")


def test_the_python_object_agrees_with_gensims(vector_run, trained, monkeypatch):
    ours = nce_lm.load_vectors(vector_run())
    theirs = ours.to_gensim()
    expected = theirs.most_similar(["rivera", "stonea"], ["riverb"], topn=4)
    found = ours.nearest(["rivera", "stonea"], minus=["riverb"], count=4)
    assert dict(found) == pytest.approx(dict(expected), abs=1e-5)
    assert ours.nearest([ours["rivera"]], count=3)[1:] == ours.nearest("rivera", count=2)
    assert ours.nearest(ours.embed("nile")) == []
    assert ours.similarity("rivera", "stonea") == pytest.approx(
        theirs.similarity("rivera", "stonea"), abs=1e-6
    )
    assert ("rivera" in ours, "nile" in ours, len(ours)) == (True, False, len(theirs))
    with pytest.raises(KeyError, match="Did you mean 'rivera'"):
        ours["RIVERA"]
    monkeypatch.setattr(snapshots, "SMALLEST_SHARED_BYTES", 1)
    matrix = nce_lm.load_vectors(ours.path).matrix
    assert not matrix.flags.owndata
    assert any("nce-lm-snapshots" in x.path for x in psutil.Process().memory_maps())
    assert len(data := pickle.dumps(ours)) < 1000
    assert pickle.loads(data).words == ours.words
    ours.words.sort()
    assert ours.nearest(["rivera", "stonea"], minus="riverb", count=4) == found
    data = pickle.dumps(nce_lm.load_vectors(write("a 1 0\n")))
    os.utime(write("a 0 1\n"), (1, 1))
    with pytest.raises(nce_lm.NceLmError, match="has been replaced"):
        pickle.loads(data)
    assert (nce_lm.load(trained).vectors.matrix == open_vectors(trained).matrix).all()


def test_sentences_are_embedded_by_smooth_inverse_frequency(vector_run):
    ours = nce_lm.load_vectors(vector_run())
    fields = (ours.path / "vocabulary.tsv").read_text().split()
    counts = dict(zip(fields[::2], map(int, fields[1::2]), strict=True))
    shares = np.array([counts[word] for word in ours]) / sum(counts[word] for word in ours)
    weighted = ours.matrix * (1e-3 / (1e-3 + shares))[:, None]
    common = shares @ weighted / np.linalg.norm(shares @ weighted)
    mean = weighted[[ours.words.index(x) for x in ("the12", "rivera", "rivera")]].mean(0)
    found = ours.embed(["the12 rivera,\nnile rivera", "nile", ""])
    np.testing.assert_allclose(found[0], mean - mean @ common * common, atol=1e-5)
    assert (found[1:].any(), ours.embed([]).shape, ours.embed([""]).shape) == (
        False,
        (0, 20),
        (1, 20),
    )
