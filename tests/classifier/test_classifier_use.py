"""A classifier in pipelines, as an exported file, and as an earlier release stored it."""

import csv
import io
import json
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import pytest
from classifier_commands import table_rows
from datatrove.data import Document
from helpers import ROOT, labelled, run_cli, run_process, write, write_labelled

import nce_lm
from nce_lm.datatrove import NceLmFilter

STORED = ROOT / "tests/stored"
# The first has the words of the label c0, and the second those of c1. The fourth is mostly c0.
TEXTS = ["k0w1 k0w2", "m1w1 m1w2", "", "k0w1 m1w1 k0w3", "filler3"]


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("count", [0, 1, 256, 257, 600])
def test_a_text_gets_the_same_answers_alone_and_among_others(classifier_run, threads, count):
    model = nce_lm.load_classifier(classifier_run, threads=threads)
    texts = list(islice(cycle([*TEXTS, "k0w1\nm1w1", " k0w1  k0w2\r\n"]), count))
    for text, answers in zip(texts, model.predict(iter(texts), 2), strict=True):
        (answers_alone,) = model.predict([text], 2)
        assert dict(answers) == pytest.approx(dict(answers_alone))
    alone = [model.probabilities([text], "c0")[0] for text in texts]
    assert model.probabilities(iter(texts), "c0") == pytest.approx(alone)


def test_predict_gives_a_line_for_each_line(classifier_run):
    lines = "\n".join(TEXTS).encode() + b"\n\xff\n__label__c2 k0w1 k0w2"
    predict = ("classifier", "predict", "-m", classifier_run, "--errors", "skip")
    *rows, skipped_row, labelled_row = table_rows(run_process(*predict, "--top", 2, stdin=lines))
    expected = nce_lm.load_classifier(classifier_run).predict(TEXTS, 2)
    for row, answers in zip(rows, expected, strict=True):
        labels, probabilities = zip(*answers, strict=True)
        assert row[::2] == list(labels)
        np.testing.assert_allclose(np.array(row[1::2], float), probabilities, 1e-5)
    assert rows[0][0] == "c0"
    assert rows[1][0] == "c1"
    assert skipped_row == ["", "nan"] * 2
    assert labelled_row == rows[0]

    json_lines = run_cli(*predict, write(lines), "--json").out.splitlines()
    objects = [json.loads(line) for line in json_lines]
    assert objects[0]["labels"] == ["c0"]
    assert objects[5] is None


def test_score_prints_a_labels_probability(classifier_run):
    text = write("\n".join(TEXTS) + "\n")
    printed = run_cli("score", "-m", classifier_run, "--label", "c0", text).out.split()
    expected = nce_lm.load_classifier(classifier_run).probabilities(TEXTS, "__label__c0")
    assert np.array(printed, float) == pytest.approx(expected, 1e-5)


def test_filter_and_its_datatrove_step_go_by_a_labels_probability(classifier_run):
    filtering = ("filter", "-m", classifier_run, "--label", "c0", write("\n".join(TEXTS) + "\n"))
    outcome = run_cli(*filtering, "--keep", "40%")
    assert outcome.out == f"{TEXTS[0]}\n{TEXTS[3]}\n"
    cut_off = outcome.err.split("cut-off ")[1].split()
    assert cut_off[0] == "--min"
    assert run_cli(*filtering, *cut_off).out == outcome.out
    assert run_cli(*filtering, "--max", 0.05).out == f"{TEXTS[1]}\n"

    preview = run_cli(*filtering, "--min", 0.6, "--preview").succeeded().out
    best_section = preview.split("Best")[1].split("\n\n")[0]
    assert TEXTS[0] in best_section
    assert "-0." not in preview

    step = NceLmFilter(classifier_run, label="c0", min=float(cut_off[1]))
    documents = [Document(text, str(index)) for index, text in enumerate(TEXTS)]
    is_kept = [verdict is True for verdict in step.filter_batch(documents)]
    assert is_kept == [True, False, False, True, False]
    probabilities = nce_lm.load_classifier(classifier_run).probabilities(TEXTS, "__label__c0")
    assert documents[1].metadata["nce_lm"] == {"label": "c0", "probability": probabilities[1]}


@pytest.fixture
def shards():
    """A folder with a file of JSON Lines and one of CSV."""
    Path("in").mkdir()
    write(json.dumps({"text": "k0w1 k0w2\nm1w1 m1w2", "id": 1}) + "\n", "in/a.jsonl")
    write('text,id\n"k0w1 k0w2",1\nm1w1 m1w2,2\n', "in/b.csv")
    return "in"


def test_filtered_shards_keep_their_form_and_are_resumed(classifier_run, shards):
    options = ("--field", "text", "--lines", "--min", 0.5, "--out", "out")
    filtering = ("filter", "-m", classifier_run, shards, *options)
    run_cli(*filtering, "--label", "c0").succeeded()
    assert json.loads(Path("out/a.jsonl").read_text()) == {"text": "k0w1 k0w2", "id": 1}
    assert Path("out/b.csv").read_text() == 'text,id\n"k0w1 k0w2",1\n'
    assert "2 had been finished" in run_cli(*filtering, "--label", "c0").err
    run_cli(*filtering, "--label", "c1").refused(1, "--label changed")


def test_scored_shards_keep_their_form(classifier_run, shards):
    options = ("--field", "text", "--label", "c1", "--out", "scored")
    run_cli("score", "-m", classifier_run, shards, *options).succeeded()
    record = json.loads(Path("scored/a.jsonl").read_text())
    assert record["nce_lm"].keys() == {"label", "probability"}
    first, second = csv.DictReader(io.StringIO(Path("scored/b.csv").read_text()))
    assert float(first["nce_lm_probability"]) < 0.1
    assert float(second["nce_lm_probability"]) > 0.9


@pytest.mark.parametrize(
    ("options", "status", "phrase"),
    [
        ("score", 2, "--label: c"),
        ("score --label c9", 2, "no label 'c9'"),
        ("score --label c0 --format perplexity", 2, "language models"),
        ("filter --label c0 --by junk --keep 5%", 2, "language models"),
        ("filter --label c0 --min 80", 2, "from 0 to 1"),
        ("filter --label c0", 2, "--min X"),
        ("eval", 1, "holds a classifier"),
        ("vectors nearest", 1, "is a classifier"),
    ],
)
def test_what_does_not_suit_a_classifier_is_refused(options, status, phrase, classifier_run):
    run_cli(*options.split(), write("a\n"), "-m", classifier_run).refused(status, phrase)


def test_a_language_model_has_no_labels(trained):
    run_cli("score", "-m", trained, "--label", "a", write("a\n")).refused(1, "not a classifier")


def test_an_export_holds_nothing_of_a_single_text():
    secret = "Zqxv Jyyzb hhg"
    model = nce_lm.train_classifier(write_labelled(labelled(300) + [(secret, ["c1"])] * 2))

    def tells_secret_from_unseen_text(path):
        seen, unseen = nce_lm.load_classifier(path).probabilities([secret, "Xyvb Jjqjq bvc"], "c1")
        return seen != unseen

    model.export("safe.ncelm", keep_rare=False)
    assert not tells_secret_from_unseen_text("safe.ncelm")
    model.export("all.ncelm", keep_rare=True)
    assert tells_secret_from_unseen_text("all.ncelm")
    assert b"Zqxv" not in Path("all.ncelm").read_bytes()


def test_an_export_fits_its_size_and_still_knows_the_labels(classifier_run):
    export = ("export", "-m", classifier_run, "--out", "c.ncelm")
    valid = write_labelled(labelled(100, 1))
    facts = run_cli(*export, "--max-size", "6kB", "--valid", valid, "--json").json()
    assert 5000 < Path("c.ncelm").stat().st_size <= 6000
    assert facts["features"] < facts["features_before"]
    assert facts["after"]["precision_at_1"] == 1
    assert facts["after"]["calibration_error"] < 0.05
    run_cli(*export, "--max-size", "1kB").refused(2, "at least")
    run_cli("info", "-m", "c.ncelm").succeeded()


@pytest.mark.parametrize("name", ["classifier-v6", "classifier-v6.ncelm"])
def test_a_stored_classifier_says_what_it_said(name):
    expected = json.loads((STORED / "classifier-v6.json").read_text())
    model = nce_lm.load_classifier(STORED / name)
    assert model.probabilities(expected["texts"], "b") == pytest.approx(expected[name], 1e-4)


@pytest.mark.parametrize("name", ["classifier-v6-tags", "classifier-v7-tags"])
def test_a_stored_classifier_with_several_labels_says_what_it_said_and_so_does_its_export(name):
    whole_corpus = (STORED / "corpus.txt").read_text()
    texts = ["the gulls and a boat", "ｔｈｅ sea 42", "", whole_corpus]
    expected = np.loadtxt(STORED / name / "expected.txt")
    original = nce_lm.load_classifier(STORED / name)
    original.export("model.ncelm", keep_rare=True)
    for model in (original, nce_lm.load_classifier("model.ncelm")):
        probabilities = [model.probabilities(texts, label) for label in model.labels]
        np.testing.assert_allclose(probabilities, expected, 1e-4)
