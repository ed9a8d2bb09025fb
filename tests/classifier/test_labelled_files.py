"""Labelled files as people make them give the labels that were meant, or a message."""

import csv
import io
import json
import os
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from classifier_commands import kept_examples, train
from helpers import STORED, labelled, run_cli, write

import nce_lm
from nce_lm.api import pickling
from nce_lm.classifier.label_sets import settle_labels

BY_FIELDS = "--field", "text", "--label", "label"
SINGLE = labelled(12)
SEVERAL = labelled(18, several=2)


def write_csv(rows, name="data.csv", **format):
    file = io.StringIO()
    csv.writer(file, **format).writerows(rows)
    return write(file.getvalue().encode(), name)


def write_records(pairs, name="data.jsonl"):
    lines = [json.dumps({"text": text, "label": label}) + "\n" for text, label in pairs]
    return write("".join(lines), name)


def assert_read_as(expected, tmp_path, *arguments):
    """Check the examples that training has read, and that `eval` reads the same labels."""
    train(*arguments)
    read = {text: sorted(labels) for text, labels in kept_examples(tmp_path / "run")}
    assert read == {text: sorted(labels) for text, labels in expected}
    evaluation = "classifier", "eval", "-m", "run", *arguments, "--no-leave-out", "--json"
    figures = run_cli(*evaluation).json()
    assert (figures["examples"], figures["unknown_labels"]) == (len(expected), [])


@pytest.mark.parametrize(
    ("between", "after"),
    [(", ", " "), (",", ","), (" ", ", "), (";", ";"), ("|", "\t"), (" ", ": "), (" ", "|  ")],
)
def test_punctuation_is_no_part_of_a_label(between, after, tmp_path):
    lines = [
        between.join(f"__label__{label}" for label in labels) + after + text + "\n"
        for text, labels in SEVERAL
    ]
    assert_read_as(SEVERAL, tmp_path, write("".join(lines)))


def test_a_colon_inside_a_label_stays(tmp_path):
    examples = [(text, [f"DESC:{label}"]) for text, (label,) in SINGLE]
    lines = [f"__label__{label} {text}\n" for text, (label,) in examples]
    assert_read_as(examples, tmp_path, write("".join(lines)))


@pytest.mark.parametrize(
    "spell",
    [
        "#".join,
        ", ".join,
        ";".join,
        "|".join,
        lambda labels: f"[{', '.join(labels)}]",
        lambda labels: "{" + ",".join(labels) + "}",
        lambda labels: str(tuple(labels)),
    ],
)
def test_several_labels_in_one_cell(spell, tmp_path):
    rows = [("text", "label"), *((text, spell(labels)) for text, labels in SEVERAL)]
    assert_read_as(SEVERAL, tmp_path, write_csv(rows), *BY_FIELDS)


@pytest.mark.parametrize(
    "names",
    [
        ["C#", "F#", "Java"],
        ["FOOD#PRICE", "FOOD#QUALITY", "DRINKS#PRICE", "DRINKS#QUALITY"],
        ["Paris, France", "Lyon, France", "France"],
        ["Arts, Crafts", "Toys"],
    ],
)
def test_a_name_that_only_looks_like_a_list_stays_whole(names):
    settled = settle_labels(dict.fromkeys(names, 5), has_lists=False, parent_labels=[])
    assert settled == {name: [name] for name in names}


@pytest.mark.parametrize("name", ["C#", "C##java"])
def test_a_cell_that_could_be_one_name_or_two_is_refused(name):
    cells = ["java", "python", "java#python", "python#java", name]
    file = write_csv([("text", "label"), *((f"about {cell}", cell) for cell in cells)])
    run_cli("classifier", "train", file, *BY_FIELDS).refused(1, repr(name), "ambiguous")


def test_letter_case_makes_no_second_label(tmp_path):
    examples = labelled(18)
    rows = [
        (text, label.upper() if index < 3 else label)
        for index, (text, (label,)) in enumerate(examples)
    ]
    assert_read_as(examples, tmp_path, write_records(rows), *BY_FIELDS)


def test_an_empty_list_means_none_of_the_labels():
    def off_topic(count, seed):
        random = np.random.default_rng(seed)
        return [" ".join(f"filler{n}" for n in random.integers(30, size=7)) for _ in range(count)]

    examples = labelled(600, several=2) + [(text, []) for text in off_topic(200, seed=0)]
    train(write_records(examples), *BY_FIELDS)
    model = nce_lm.load_classifier("run")
    assert max(answers[0][1] for answers in model.predict(off_topic(100, seed=1))) < 0.5
    for text, labels in labelled(50, seed=1):
        assert model.predict([text])[0][0] == (labels[0], pytest.approx(1, abs=0.3))


def test_one_tag_and_its_absence_are_enough():
    examples = [(text, labels if labels == ["c0"] else []) for text, labels in labelled(200)]
    texts, labels = zip(*examples, strict=True)
    model = nce_lm.train_classifier(texts=texts, labels=labels)
    tagged, untagged, unknown = model.probabilities(["k0w1 k0w2", "m1w1 m1w2", "Ω"], "c0")
    assert untagged < 0.2 < unknown <= 0.5 < 0.8 < tagged


@pytest.mark.parametrize("are_lists", [False, True])
def test_the_class_names_of_hugging_face(are_lists, tmp_path):
    examples = SEVERAL if are_lists else SINGLE
    feature = {"_type": "ClassLabel", "names": ["c0", "c1", "c2"]}
    numbers = [[int(label[1]) for label in labels] for _, labels in examples]
    texts = [text for text, _ in examples]
    if are_lists:
        feature = {"_type": "List", "feature": feature}
    else:
        numbers = [number for (number,) in numbers] + [-1]
        texts.append("nobody has labelled this")
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": feature}}})}
    pq.write_table(pa.table({"text": texts, "label": numbers}, metadata=metadata), "data.parquet")
    assert_read_as(examples, tmp_path, "data.parquet", *BY_FIELDS)


@pytest.mark.parametrize("mark", [".", ","])
def test_ratings_are_not_taken_for_classes(mark):
    rows = [(text, f"{index % 5}{mark}{index}1") for index, (text, _) in enumerate(labelled(50))]
    file = write_csv([("text", "label"), *rows])
    run_cli("classifier", "train", file, *BY_FIELDS).refused(1, "--score")


def test_missing_values_among_numbers_are_no_classes(tmp_path):
    examples = [(text, [label[1]]) for text, (label,) in SINGLE]
    missing = [(f"text {mark}", mark) for mark in ("NaN", "n/a", "#DIV/0!", "NULL")]
    rows = [("text", "label"), *missing, *((text, label) for text, (label,) in examples)]
    assert_read_as(examples, tmp_path, write_csv(rows), *BY_FIELDS)


def test_na_among_names_is_a_name(tmp_path):
    examples = [(text, [{"c0": "NA", "c1": "EU", "c2": "7"}[label]]) for text, (label,) in SINGLE]
    rows = [("text", "label"), *((text, label) for text, (label,) in examples)]
    assert_read_as(examples, tmp_path, write_csv(rows), *BY_FIELDS)


def test_a_whole_number_is_one_label_however_it_is_written():
    examples = [(text, float(label[1])) for text, (label,) in labelled(60)]
    train(write("".join(f"__label__{label} {text}\n" for text, label in examples)))
    model = nce_lm.load_classifier("run")
    figures = model.evaluate(write_records(examples), field="text", label="label", leave_out=False)
    assert figures["precision_at_1"] == 1
    assert model.probabilities(["k0w1"], "0") == model.probabilities(["k0w1"], "0.0")


@pytest.mark.parametrize("delimiter", [",", "\t", ";"])
def test_a_table_with_no_header(delimiter, tmp_path):
    examples = [(f"{text}, so to say", [label[1]]) for text, (label,) in SINGLE]
    file = write_csv([(label, text) for text, (label,) in examples], delimiter=delimiter)
    assert_read_as(examples, tmp_path, file, "--field", 2, "--label", 1)
    judged = "-m", "run", "--label", 0, "--field", 2, file
    assert run_cli("filter", *judged, "--min", 0).succeeded().out.encode() == file.read_bytes()
    assert len(run_cli("score", *judged, "--format", "records").out.splitlines()) == len(examples)


@pytest.mark.parametrize("header", [["id", "2019"], ["", "0", "1"]])
def test_a_number_in_a_header_is_a_name(header, classifier_run):
    file = write_csv([header, [*"x" * (len(header) - 1), "k0w1 k0w2"]])
    outcome = run_cli("classifier", "predict", "-m", classifier_run, file, "--field", header[-1])
    assert [line.split()[0] for line in outcome.succeeded().out.splitlines()] == ["c0"]


def test_rows_that_end_in_cr_with_lf_in_their_cells(tmp_path):
    examples = [(text.replace(" ", "\n", 1), labels) for text, labels in SINGLE]
    rows = [("text", "label"), *((text, label) for text, (label,) in examples)]
    file = write_csv(rows, lineterminator="\r", quoting=csv.QUOTE_ALL)
    assert_read_as(examples, tmp_path, file, *BY_FIELDS)


CHATS = [
    [{"role": "user", "content": "k0w1 k0w2\nm1w1 m1w2"}, {"role": "bot", "content": "m1w3 m1w4"}],
    [{"role": "tool", "content": None}, {"role": "user", "content": "k0w3 k0w4"}],
    [],
]


@pytest.mark.parametrize("name", ["chats.jsonl", "chats.parquet"])
def test_each_message_of_a_chat_is_a_line(name, classifier_run, sample_run):
    records = [{"messages": chat} for chat in CHATS]
    write("".join(json.dumps(record) + "\n" for record in records), "chats.jsonl")
    pq.write_table(pa.Table.from_pylist(records), "chats.parquet")
    joined = ["\n".join(filter(None, (turn["content"] for turn in chat))) for chat in CHATS]
    plain = write_records((text, None) for text in joined)
    chats = name, "--field", "messages.content"
    for command in ("score", "eval"):
        expected = run_cli(command, "-m", sample_run(), plain, "--field", "text").succeeded().out
        printed = run_cli(command, "-m", sample_run(), *chats).succeeded().out
        assert printed.split()[-5:] == expected.split()[-5:]

    wanted = "-m", classifier_run, "--where", "c0>=0.6", "--lines"
    run_cli("filter", *wanted, *chats, "--out", "kept").succeeded()
    if name.endswith(".parquet"):
        kept = pq.read_table(f"kept/{name}").to_pylist()
    else:
        with open(f"kept/{name}") as file:  # noqa: PTH123
            kept = list(map(json.loads, file))
    assert kept == [{"messages": [{"role": "user", "content": "k0w1 k0w2"}]}, records[1]]


def test_the_parts_of_a_message_that_are_text_count(classifier_run):
    parts = [{"type": "image", "url": "m1w1 m1w2"}, {"type": "text", "text": "k0w1 k0w2"}]
    file = write(json.dumps({"messages": [{"content": parts}]}), "chat.jsonl")
    predict = "classifier", "predict", "-m", classifier_run
    expected = run_cli(*predict, write("k0w1 k0w2")).succeeded().out
    assert run_cli(*predict, file, "--field", "messages.content").out == expected
    run_cli(*predict, file, "--field", "messages").refused(1, "'messages.content.type'")


def test_a_pickled_fasttext_model_loads_from_an_identical_copy():
    shutil.copy(STORED / "fasttext/hs.ftz", "model.ftz")
    model = nce_lm.load_classifier("model.ftz")
    pickled = pickle.dumps(model)
    os.utime("model.ftz", (0, 0))
    assert pickle.loads(pickled).predict(["the lamp"]) == model.predict(["the lamp"])
    shutil.copy(STORED / "fasttext/qout.ftz", "model.ftz")
    pickling._cached.cache_clear()
    with pytest.raises(nce_lm.NceLmError, match="has been replaced"):
        pickle.loads(pickled)
