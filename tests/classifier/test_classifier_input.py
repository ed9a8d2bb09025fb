"""The forms that labelled text may take, and what is said of bad input."""

import csv
import gzip
import json
import pickle
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from classifier_commands import train
from helpers import labelled, run_cli, write, write_labelled

import nce_lm
from nce_lm.classifier.label_names import parse_labels

FIELDS = ("--field", "text", "--label", "y")


def write_in_every_form(examples):
    """Write the examples in many forms, and return the arguments that read each file."""
    plain = write_labelled(examples)
    lines = plain.read_text()
    from_windows = lines.replace("\n", "\r\n\r\n").replace("é", "e\u0301").encode("utf-16")
    with_tabs = lines.replace(" ", "\t")
    labels_last = "".join(
        f"{text} __label__{' __label__'.join(labels)}\n" for text, labels in examples
    )

    records = [{"text": text, "meta": {"tags": labels}} for text, labels in examples]
    json_lines = "".join(json.dumps(record) + "\n" for record in records)
    pq.write_table(pa.Table.from_pylist(records), "a.parquet")
    with Path("a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([("Text", "Meta.Tags"), *examples])
    fields = ("--field", "text", "--label", "meta.tags")
    return [
        [plain],
        [write(from_windows, "b.txt")],
        [write(gzip.compress(with_tabs.encode()), "c.gz")],
        [write(labels_last, "d.txt")],
        [write(json_lines, "a.jsonl"), *fields],
        ["a.parquet", *fields],
        ["a.csv", *fields],
    ]


def test_every_form_of_a_file_gives_the_same_model():
    examples = [(f'{text}, "é"', labels) for text, labels in labelled(60, 0, 3, 2)]
    models = []
    for index, arguments in enumerate(write_in_every_form(examples)):
        report = train(*arguments, out=f"run{index}")
        models.append(nce_lm.load_classifier(report["run"]))
    texts, labels = zip(*examples, strict=True)
    from_python = nce_lm.train_classifier(texts=iter(texts), labels=list(labels))
    models += [from_python, pickle.loads(pickle.dumps(from_python))]

    queries = ["k0w1 é", "filler3"]
    expected = models[0].predict(queries, 3)
    for model in models:
        assert model.predict(queries, 3) == expected


@pytest.mark.parametrize(
    ("value", "names"),
    [
        (" New\tYork ", ["New York"]),
        (0, ["0"]),
        (np.float64(2), ["2"]),
        ("__label__a __label__b", ["a", "b"]),
        ("['a' 'b']", ["a", "b"]),
        ("[other]", ["[other]"]),
        ("['top 10 2020' 'a, b']", ["top 10 2020", "a, b"]),
        ("[1. 2.]", ["1", "2"]),
        ("1.0", ["1"]),
        ("2.10", ["2.10"]),
        (np.float32(0.1), ["0.1"]),
        ([20240101.1, 20240101.2, 0.123456789], ["20240101.1", "20240101.2", "0.123456789"]),
        (date(2020, 1, 2), ["2020-01-02"]),
        (["a", "a", None], ["a"]),
        (float("nan"), None),
        ("[]", []),
        ("[baking, bread]", ["baking", "bread"]),
    ],
)
def test_labels_as_records_spell_them(value, names):
    assert parse_labels(value) == names


@pytest.mark.parametrize(
    ("text", "options", "status", "phrases"),
    [
        ("__label__a x\nno label\n", [], 1, ["line 2 has no label", "--errors skip"]),
        ("__label__a x\n__label__a y\n", [], 1, ["'a'", "at least two"]),
        ("\n\n", [], 1, ["is empty"]),
        ("__label__a\n__label__b\n", [], 1, ["is empty"]),
        ('{"text": "x", "y": 1}\n', ["--field", "text"], 2, ["--label"]),
        ('{"text": "x", "y": 1}\n', ["--field", "text", "--label", "z"], 1, ["'z'", "'y'"]),
        ("text,y\nx,1\n", ["--field", "text", "--label", "z"], 1, ["'z'", "'y'"]),
        ("text,y\nx,é\nz,è\n".encode("latin-1"), FIELDS, 1, ["line 2", "--encoding"]),
        ("text,y\nx,[0 1 0]\nz,[1 0 0]\n", FIELDS, 1, ["rows of flags"]),
        ("__label__a x\n__label__b y\n", ["--valid", "/dev/null"], 1, ["is empty"]),
        ("__label__a x\n__label__b y\n", ["--dim", 10], 2, ["multiple of 16"]),
        ("__label__a x\n__label__b y\n", ["--set", "model.arch=gru"], 2, ["no use"]),
    ],
)
def test_bad_input_gets_its_cause_and_leaves_no_run(text, options, status, phrases):
    run_cli("classifier", "train", write(text), *options, "--out", "run").refused(status, *phrases)
    assert not Path("run").exists()


def test_what_is_left_out_is_counted():
    text = write("__label__a good\nnone\n__label__b bad\n__label__b\n")
    outcome = run_cli("classifier", "train", text, "--errors", "skip", "--json")
    assert outcome.json()["examples"] == 2
    assert "skipped 1" in outcome.err
    assert "left out 1 example with a label and no text" in outcome.err
    predictions = nce_lm.load_classifier().predict(["good", "Bad!"])
    assert [label for ((label, _),) in predictions] == ["a", "b"]


def test_python_explains_its_own_arguments():
    with pytest.raises(nce_lm.ConfigError, match="`labels` ends after 1"):
        nce_lm.train_classifier(texts=["a", "b"], labels=["x"])
    with pytest.raises(nce_lm.NceLmError, match="text 1 has no label"):
        nce_lm.train_classifier(texts=["a", "b"], labels=["x", None])
    with pytest.raises(nce_lm.ConfigError, match=r"`field`.*`label`"):
        nce_lm.train_classifier(write("{}\n"), field="text")
