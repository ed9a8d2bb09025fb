"""A classifier in pipelines and as one file, and fastText's models."""

import csv
import gzip
import io
import json
from pathlib import Path

import numpy as np
import pytest
from datatrove.data import Document
from helpers import ROOT, labelled, run_cli, run_process, write, write_labelled

import nce_lm
from nce_lm.datatrove import NceLmFilter

FASTTEXT = ROOT / "tests/stored/fasttext"
TEXTS = ["k0w1 k0w2", "m1w1 m1w2", "", "k0w1 m1w1 k0w3", "filler3"]


def rows(outcome):
    return [line.split("\t") for line in outcome.succeeded().out.split("\n")[:-1]]


def test_predict_gives_a_line_for_each_line(classifier_run):
    text = "\n".join(TEXTS).encode() + b"\n\xff\n__label__c2 k0w1 k0w2"
    options = "classifier", "predict", "-m", classifier_run, "--errors", "skip"
    *found, skipped, labelled_line = rows(run_process(*options, "--top", 2, stdin=text))
    expected = nce_lm.load_classifier(classifier_run).predict(TEXTS, 2)
    assert [x[::2] for x in found] == [[label for label, _ in x] for x in expected]
    np.testing.assert_allclose(
        np.array(found)[:, 1::2].astype(float), np.array(expected)[..., 1].astype(float), 1e-5
    )
    assert (found[0][0], found[1][0], skipped, labelled_line) == (
        "c0",
        "c1",
        ["", "nan"] * 2,
        found[0],
    )
    objects = [*map(json.loads, run_cli(*options, write(text), "--json").out.splitlines())]
    assert (objects[0]["labels"], objects[5]) == (["c0"], None)


def test_score_and_filter_take_a_labels_probability(classifier_run):
    text, model = write("\n".join(TEXTS) + "\n"), ("-m", classifier_run, "--label", "c0")
    chances = nce_lm.load_classifier(classifier_run).probabilities(TEXTS, "__label__c0")
    assert np.array(run_cli("score", *model, text).out.split(), float) == pytest.approx(
        chances, 1e-5
    )
    outcome = run_cli("filter", *model, text, "--keep", "40%")
    assert outcome.out == f"{TEXTS[0]}\n{TEXTS[3]}\n"
    cut_off = outcome.err.split("cut-off ")[1].split()
    assert cut_off[0] == "--min" and run_cli("filter", *model, text, *cut_off).out == outcome.out
    assert run_cli("filter", *model, text, "--max", 0.05).out == f"{TEXTS[1]}\n"
    shown = run_cli("filter", *model, text, "--min", 0.6, "--preview").succeeded().out
    assert TEXTS[0] in shown.split("Best")[1].split("\n\n")[0] and "-0." not in shown
    step = NceLmFilter(classifier_run, label="c0", min=float(cut_off[1]))
    documents = [Document(x, str(n)) for n, x in enumerate(TEXTS)]
    assert [x is True for x in step.filter_batch(documents)] == [True, False, False, True, False]
    assert documents[1].metadata["nce_lm"] == {"label": "c0", "probability": chances[1]}


def test_shards_are_resumed_and_records_keep_their_form(classifier_run):
    Path("in").mkdir()
    page = json.dumps({"text": "k0w1 k0w2\nm1w1 m1w2", "id": 1}) + "\n"
    write(page, "in/a.jsonl"), write('text,id\n"k0w1 k0w2",1\nm1w1 m1w2,2\n', "in/b.csv")
    options = "-m", classifier_run, "--field", "text", "in"
    filtering = "filter", *options, "--lines", "--min", 0.5, "--out", "out", "--label"
    run_cli(*filtering, "c0").succeeded()
    assert json.loads(Path("out/a.jsonl").read_text()) == {"text": "k0w1 k0w2", "id": 1}
    assert Path("out/b.csv").read_text() == 'text,id\n"k0w1 k0w2",1\n'
    assert "2 had been finished" in run_cli(*filtering, "c0").err
    run_cli(*filtering, "c1").refused(1, "--label changed")
    run_cli("score", *options, "--label", "c1", "--out", "scored").succeeded()
    assert json.loads(Path("scored/a.jsonl").read_text())["nce_lm"].keys() == {
        "label",
        "probability",
    }
    first, second = csv.DictReader(io.StringIO(Path("scored/b.csv").read_text()))
    assert float(first["nce_lm_probability"]) < 0.1 < 0.9 < float(second["nce_lm_probability"])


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
    secret = [("Zqxv Jyyzb hhg", ["c1"])] * 2
    model = nce_lm.train_classifier(write_labelled(labelled(300) + secret))
    for name, keep_rare in (("safe.ncelm", False), ("all.ncelm", True)):
        model.export(name, keep_rare=keep_rare)
        seen, unseen = nce_lm.load_classifier(name).probabilities(
            [secret[0][0], "Xyvb Jjqjq bvc"], "c1"
        )
        assert (seen != unseen) == keep_rare
    assert b"Zqxv" not in Path("all.ncelm").read_bytes()


def test_an_export_fits_its_size_and_still_knows_the_labels(classifier_run):
    test, options = (
        write_labelled(labelled(100, 1)),
        ("export", "-m", classifier_run, "--out", "c.ncelm"),
    )
    facts = run_cli(*options, "--max-size", "6kB", "--valid", test, "--json").json()
    assert (
        5000 < Path("c.ncelm").stat().st_size <= 6000
        and facts["features"] < facts["features_before"]
    )
    assert facts["after"]["precision_at_1"] == 1 and facts["after"]["calibration_error"] < 0.05
    run_cli(*options, "--max-size", "1kB").refused(2, "at least")
    run_cli("info", "-m", "c.ncelm").succeeded()


@pytest.mark.parametrize("name", ["classifier-v6", "classifier-v6.ncelm"])
def test_a_stored_classifier_says_what_it_said(name):
    expected = json.loads((ROOT / "tests/stored/classifier-v6.json").read_text())
    model = nce_lm.load_classifier(ROOT / "tests/stored" / name)
    assert model.probabilities(expected["texts"], "b") == pytest.approx(expected[name], 1e-4)


@pytest.mark.parametrize("name", ["classifier-v6-tags", "classifier-v7-tags"])
def test_a_stored_classifier_with_several_labels_says_what_it_said_and_so_does_its_export(name):
    """The last text is the whole of the corpus."""
    run = ROOT / "tests/stored" / name
    texts = ["the gulls and a boat", "ｔｈｅ sea 42", "", (run.parent / "corpus.txt").read_text()]
    model = nce_lm.load_classifier(run)
    model.export("model.ncelm", keep_rare=True)
    for each in (model, nce_lm.load_classifier("model.ncelm")):
        found = [each.probabilities(texts, label) for label in each.labels]
        np.testing.assert_allclose(found, np.loadtxt(run / "expected.txt"), 1e-4)


@pytest.mark.parametrize("name", json.loads((FASTTEXT / "answers.json").read_text()))
def test_fasttexts_models_give_its_answers(name):
    """Those of fastText 0.9.3, for text with odd spaces and accents that are not composed."""
    expected = json.loads((FASTTEXT / "answers.json").read_text())[name]
    texts = (FASTTEXT / "texts.txt").read_text("utf-8").split("\n")[:-1]
    packed = write(gzip.compress((FASTTEXT / name).read_bytes()), "model.gz")
    records = write(
        "".join(json.dumps({"text": x.replace(" ", "\n", 1)}) + "\n" for x in texts), "a.jsonl"
    )
    predict = "classifier", "predict", "--top", 2, "-m"
    for found in (
        [
            [y for pair in x for y in pair]
            for x in nce_lm.load_classifier(FASTTEXT / name).predict(texts, 2)
        ],
        rows(run_cli(*predict, packed, write("\r\n".join(texts).encode("utf-8-sig")))),
        rows(run_cli(*predict, FASTTEXT / name, records, "--field", "text")),
    ):
        assert [x[::2] for x in found] == [x[::2] for x in expected]
        chances = (np.array(x)[:, 1::2].astype(float) for x in (found, expected))
        np.testing.assert_allclose(*chances, atol=1e-4)


@pytest.mark.parametrize("name", ["hs.ftz", "softmax.bin"])
def test_a_damaged_fasttext_model_gets_an_answer_or_a_message(name):
    data, random, refused = (FASTTEXT / name).read_bytes(), np.random.default_rng(0), 0
    for case in range(300):
        damaged = bytearray(data[: random.integers(len(data))] if case % 5 == 0 else data)
        for at in random.integers(len(damaged) if case % 2 else min(len(damaged), 100), size=2):
            damaged[at] = random.choice([0, 1, 127, 255])
        try:
            nce_lm.load_classifier(write(bytes(damaged), f"{case}.bin")).predict(
                ["the lamp", ""], 2
            )
        except nce_lm.NceLmError:
            refused += 1
    assert 60 < refused < 300
