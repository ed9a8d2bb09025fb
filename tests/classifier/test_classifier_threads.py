"""Training reads and counts the same, and says the same, on one thread and on several."""

import csv
import io
import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import labelled, run_cli, write

from nce_lm.classifier import counting
from nce_lm.classifier.copies import SIGNATURES
from nce_lm.classifier.training import examples as examples_module
from nce_lm.classifier.training import final_model, samples
from nce_lm.config.schema import InputConfig
from nce_lm.io import batch_workers, records
from nce_lm.io.files import Source
from nce_lm.storage.layout import EXAMPLES, FEATURES, LABELS
from nce_lm.storage.tensors import read_tensors

BY_FIELDS = "--field", "text", "--label", "label"
ROWS = [(f"{text} id{number}x", labels[0]) for number, (text, labels) in enumerate(labelled(300))]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Cut a small text into enough pieces for several processes and threads."""
    monkeypatch.setattr(records, "BATCH_BYTES", 512)
    monkeypatch.setattr(batch_workers, "BATCH_BYTES", 512)
    monkeypatch.setattr(batch_workers, "_GROUPS_BEFORE_WORKERS", 1)
    monkeypatch.setattr(counting, "_PART_BYTES", 512)
    monkeypatch.setattr(examples_module, "_BLOCK_BYTES", 512)
    monkeypatch.setattr(samples, "BLOCK_EXAMPLES", 128)


def as_lines(rows):
    return "".join(f"__label__{label} {text}\n" for text, label in rows)


def write_rows(rows, suffix):
    """Write a file of that format, and return the arguments that read it."""
    name = f"data.{suffix}"
    if suffix == "txt":
        return [write(as_lines(rows), name)]
    if suffix == "jsonl":
        write("".join(json.dumps({"text": row[0], "label": row[1]}) + "\n" for row in rows), name)
    elif suffix == "csv":
        file = io.StringIO()
        csv.writer(file).writerows([("text", "label"), *rows])
        write(file.getvalue().encode(), name)
    else:
        texts, labels = zip(*rows, strict=True)
        pq.write_table(pa.table({"text": texts, "label": labels}), name)
    return [name, *BY_FIELDS]


def train_on(threads, *arguments):
    options = "--threads", threads, "--out", f"run{threads}", "--quiet", "--epochs", 1
    return run_cli("classifier", "train", *arguments, *options)


def assert_same_runs(tmp_path, *arguments):
    """Train on one thread and on three, compare all the results, and return the messages."""
    messages = train_on(1, *arguments).succeeded().err
    assert train_on(3, *arguments).succeeded().err == messages
    one, several = tmp_path / "run1", tmp_path / "run3"
    for name in (LABELS, EXAMPLES):
        assert (several / name).read_bytes() == (one / name).read_bytes()
    for name in (SIGNATURES, FEATURES):
        arrays = read_tensors(several / name).arrays
        np.testing.assert_equal(arrays, read_tensors(one / name).arrays)
    return messages


def assert_same_error(*arguments):
    """Check that training fails alike on one thread and on eight, and return the message."""
    one = train_on(1, *arguments)
    several = train_on(8, *arguments)
    assert (one.status, several.status) == (1, 1)
    assert several.err == one.err
    return one.err


@pytest.mark.parametrize("suffix", ["txt", "jsonl", "csv", "parquet"])
def test_the_run_is_the_same(tmp_path, suffix):
    assert_same_runs(tmp_path, *write_rows(ROWS + ROWS[:50], suffix))


def test_other_processes_get_the_batches():
    source = Source("lines", write(as_lines(ROWS), "data.txt"))
    batches = records.read_batches([source], InputConfig(), "Reading")
    process_ids = list(batch_workers.map_batches_in_processes(lambda _: os.getpid(), batches, 3))
    assert process_ids[0] == os.getpid()
    assert os.getpid() not in process_ids[1:]
    assert len(process_ids) > 10


def test_what_is_left_out_is_added_up_over_the_workers(tmp_path):
    faults = b"no label\n__label__1 bad \xff byte\n__label__2\n__label__n/a missing\n"
    rows = [(text, number % 3) for number, (text, _) in enumerate(ROWS)]
    parts = [as_lines(rows[start : start + 60]).encode() for start in range(0, 300, 60)]
    path = write(faults.join(parts), "data.txt")
    messages = assert_same_runs(tmp_path, path, "--errors", "skip")
    assert messages.count("skipped 4 unreadable lines") == 2
    assert "left out 4 examples with a label and no text" in messages
    assert "left out 4 of the texts, which have a label such as 'n/a'" in messages


def test_the_first_bad_line_is_the_one_that_is_reported():
    data = as_lines(ROWS[:200]).encode() + b"no label\n" + as_lines(ROWS[:20]).encode() + b"\xff\n"
    assert "line 201 has no label" in assert_same_error(write(data, "data.txt"))


def test_a_bad_line_is_reported_before_a_later_file_that_cannot_be_read():
    first = write(as_lines(ROWS[:30]) + "no label\n", "first.txt")
    second = write(b"\x1f\x8b\x08 is no gzip", "second.txt.gz")
    assert "line 31 has no label" in assert_same_error(first, second)
    write(as_lines(ROWS), "first.txt")
    assert "second.txt.gz" in assert_same_error(first, second)


def test_scores_are_found_ambiguous_across_workers():
    rows = [(text, str(number % 5)) for number, (text, _) in enumerate(ROWS)]
    rows[100] = "with a decimal comma", "1,5"
    rows[150] = "with thousands or decimals", "1,250"
    rows[250] = "with a decimal point", "1.5"
    name = write_rows(rows, "jsonl")[0]
    assert "1,250, whose comma" in assert_same_error(name, "--field", "text", "--score", "label")


def test_copies_count_once_however_far_apart_they_are(monkeypatch):
    censuses = []
    take_census = final_model.take_census

    def record_census(*arguments):
        censuses.append(take_census(*arguments))
        return censuses[-1]

    monkeypatch.setattr(final_model, "take_census", record_census)
    options = "--set", "classifier.characters=2-4", "--set", "classifier.pairs=true"
    # How many secrets must share a feature goes by the number of texts, with their copies.
    options += "--set", "train.secrets=keep"
    train_on(1, write(as_lines(ROWS), "once.txt"), *options).succeeded()
    train_on(3, write(as_lines(ROWS * 3), "thrice.txt"), *options).succeeded()
    once, thrice = censuses
    assert thrice.sample.size == 3 * once.sample.size
    assert once.counts.max() == len(ROWS)
    np.testing.assert_array_equal(thrice.buckets, once.buckets)
    np.testing.assert_array_equal(thrice.counts, once.counts)
