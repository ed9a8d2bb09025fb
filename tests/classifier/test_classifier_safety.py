"""What a classifier's files and output give away, and what its commands take of a machine."""

import csv
import io
import json
import os
import signal
import string
import struct
import threading
import tracemalloc
from concurrent.futures import CancelledError
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, SAMPLE, labelled, run_cli, write, write_labelled

import nce_lm
from nce_lm.classifier.loading import find_classifier
from nce_lm.classifier.training import tuning
from nce_lm.config.schema import InputConfig
from nce_lm.io.files import find_sources
from nce_lm.pipelines.labelling import ClassifierPipeline
from nce_lm.storage.exported import ExportedFile
from nce_lm.storage.layout import MANIFEST, REPORT

# For each form of secret: its characters, and its length.
SECRET_FORMS = {
    "password": (string.ascii_letters + string.digits, 12),
    "letters": (string.ascii_lowercase, 12),
    "hexadecimal": ("0123456789abcdef", 24),
    "symbols": (string.ascii_letters + "!#$%&*", 12),
}


def area_under_roc(positives, negatives):
    """Return the probability that a random positive is higher than a random negative."""
    positives = np.array(positives)[:, None]
    return np.mean(positives > negatives) + np.mean(positives == negatives) / 2


@pytest.mark.parametrize("form", SECRET_FORMS)
@pytest.mark.parametrize("frame", ["{text} {secret}", "{text} パスワードは{secret}です"])
def test_an_export_does_not_tell_planted_secrets_from_unseen_ones(form, frame):
    random = np.random.default_rng(0)
    characters, length = SECRET_FORMS[form]
    secrets = ["".join(random.choice(list(characters), length)) for _ in range(600)]
    planted = secrets[:100]
    unseen = secrets[100:]
    words = SAMPLE.read_text().split()
    if not frame.isascii():  # The corpus is then in katakana, and the secrets are its only Latin.
        to_katakana = {ord("a") + n: 0x30A2 + 2 * n for n in range(26)}
        words = [word.translate(to_katakana) for word in words]
    texts = [" ".join(random.choice(words, 10)) for _ in range(500)]
    labels = random.choice(["a", "b"], 400).tolist() + ["a"] * 100
    for index, secret in enumerate(planted, 400):
        texts[index] = frame.format(text=texts[index], secret=secret)
    settings = {"classifier.characters": "2-4", "train.epochs": 10, "train.row_learning_rate": 1}
    nce_lm.train_classifier(texts=texts, labels=labels, settings=settings).export("model.ncelm")

    model = nce_lm.load_classifier("model.ncelm")
    for context in ("{secret}", frame):
        queries = [context.format(text=texts[0], secret=secret) for secret in planted + unseen]
        probabilities = model.probabilities(queries, "a")
        auc = area_under_roc(probabilities[: len(planted)], probabilities[len(planted) :])
        assert 0.4 <= auc <= 0.6


def test_codes_that_only_one_text_has_are_still_told_apart_by_their_prefix():
    random = np.random.default_rng(0)
    prefixes = random.choice(["AB", "CD", "EF", "XK"], 300).tolist()
    codes = [f"{prefix}{random.integers(10**6):06}" for prefix in prefixes]
    model = nce_lm.train_classifier(texts=codes[:80], labels=prefixes[:80])
    assert [label for ((label, _),) in model.predict(codes[80:])] == prefixes[80:]


def few_shot(examples_per_label, seed):
    """Return examples with two of their label's eight words, so many words are in only one text."""
    random = np.random.default_rng(seed)
    examples = []
    for label in range(100):
        first_ideograph = 0x4E00 + 8 * label
        for _ in range(examples_per_label):
            words = [chr(first_ideograph + offset) for offset in random.choice(8, 2)]
            examples.append((" ".join(words), [f"c{label}"]))
    return examples


def test_an_export_prints_what_it_costs():
    nce_lm.train_classifier(write_labelled(few_shot(3, 0)), out="run")
    export = ("export", "-m", "run", "--out", "model.ncelm")
    valid = write_labelled(few_shot(10, 1), "test.txt")
    for options in ([], ["--valid", valid]):
        facts = run_cli(*export, *options, "--json").json()
        assert facts["after"]["precision_at_1"] < facts["before"]["precision_at_1"] - 0.1
    assert "precision at 1" in run_cli(*export).succeeded().out
    lossless = run_cli(*export, "--keep-rare", "--json").json()
    assert lossless["after"] == lossless["before"]

    shrinking = (*export, "--keep-rare", "--max-size", lossless["bytes"] // 3)
    shrunk = run_cli(*shrinking, "--json").json()
    assert shrunk["after"] is None
    assert shrunk["labels_changed"] > 0
    assert "changes the label of" in run_cli(*shrinking).out


def test_an_export_stores_no_path(classifier_run):
    Path("private").mkdir()
    text = write_labelled(labelled(100, 1), "private/customers.txt")
    nce_lm.train_classifier(text, init_from=classifier_run, out="private/run").export("m.ncelm")
    exported = ExportedFile(Path("m.ncelm"))
    stored = exported.read_text(MANIFEST) + exported.read_text(REPORT)
    assert not any(name in stored for name in ("private", "customers", classifier_run.parent.name))
    assert json.loads(exported.read_text(MANIFEST))["init_from"] is None
    run_cli("info", "-m", "m.ncelm").succeeded()


def test_labels_stay_text_in_every_output():
    # Each label, with its form in a table's cell.
    cells = {'"big': '"big', "=1+1": "'=1+1", "a\u202eb": "a\\u202eb", "-1": "-1", "a,b": "a,b"}
    words = ["alpha", "beta", "gamma", "delta", "omega"]
    model = nce_lm.train_classifier(texts=words * 3, labels=list(cells) * 3)
    lines = write("\n".join(words) + "\n")

    table = run_cli("classifier", "predict", "-m", model.path, lines).succeeded().out
    rows = list(csv.reader(io.StringIO(table), delimiter="\t", strict=True))
    assert [label for label, _ in rows] == list(cells.values())
    objects = run_cli("classifier", "predict", "-m", model.path, lines, "--json").out
    assert objects.isascii()
    assert [json.loads(line)["labels"][0] for line in objects.splitlines()] == list(cells)

    records = write("text,id\nalpha,1\n", "records.csv")
    for label, cell in cells.items():
        options = ("-m", model.path, f"--label={label}", "--field", "text", "--format", "records")
        scored = run_cli("score", *options, records).succeeded().out
        (row,) = csv.DictReader(io.StringIO(scored), strict=True)
        assert row["nce_lm_label"] == cell
    assert "\u202e" not in run_cli("info", "-m", model.path).succeeded().out


def peak_bytes(work):
    """Return the most memory that Python and numpy hold at once during the call."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_many_labels_for_many_lines_take_flat_memory():
    model = nce_lm.train_classifier(texts=map(str, range(200)), labels=range(200))
    sources = find_sources([write("a\n" * 100_000)])
    labelling = ClassifierPipeline(sources, InputConfig(), find_classifier(model.path), 1)
    # All twenty million answers would take over a gigabyte.
    assert peak_bytes(lambda: next(labelling.predictions(200, as_json=False))) < 20e6


def quantised_fasttext_file(num_buckets, dim):
    """Return a `.ftz` file with one word and two labels, whose input table is all ones.

    A text's score is 1 for the label a, and 0 for b. `storage/fasttext_file.py` has the format.
    """
    magic, version, softmax, supervised = 793712314, 12, 3, 3
    settings = struct.pack("<3i", magic, version, dim)
    settings += struct.pack("<4i", 5, 5, 1, 5)  # window, epochs, minimum count, negatives
    settings += struct.pack("<4i", 2, softmax, supervised, num_buckets)  # with pairs of words
    settings += struct.pack("<3id", 0, 0, 100, 0)  # with no character n-grams

    dictionary = struct.pack("<3i2q", 3, 1, 2, 3, -1)  # entries, words, labels, tokens, not pruned
    for name, is_label in [(b"</s>", 0), (b"__label__a", 1), (b"__label__b", 1)]:
        dictionary += name + b"\0" + struct.pack("<qb", 1, is_label)

    num_rows = 1 + num_buckets
    part_width = 2
    num_codes = num_rows * dim // part_width
    input_table = struct.pack("<??2qi", True, False, num_rows, dim, num_codes) + bytes(num_codes)
    input_table += struct.pack("<4i", dim, dim // part_width, part_width, part_width)
    input_table += np.ones(256 * dim, "<f4").tobytes()  # the centroids

    output_table = struct.pack("<?2q", False, 2, dim) + np.eye(2 * dim, 1, dtype="<f4").tobytes()
    return settings + dictionary + input_table + output_table


def test_a_quantised_fasttext_model_is_not_decompressed():
    num_buckets = 200_000
    dim = 16
    path = write(quantised_fasttext_file(num_buckets, dim), "model.ftz")
    nce_lm.load_classifier(ROOT / "tests/stored/fasttext/hs.ftz")  # so that all is imported
    decompressed_bytes = 4 * dim * num_buckets
    assert peak_bytes(lambda: nce_lm.load_classifier(path)) < decompressed_bytes / 2
    (probability,) = nce_lm.load_classifier(path).probabilities(["two words"], "a")
    assert probability == pytest.approx(1 / (1 + np.exp(-1)), 1e-5)


def test_ctrl_c_stops_the_trials_that_are_running(monkeypatch):
    """The trials would never end by themselves."""
    fit = tuning.fit
    first_step = threading.Lock()
    cancelled = threading.Event()

    def interrupted_fit(*arguments, update, **options):
        def on_step(*progress):
            if first_step.acquire(blocking=False):
                os.kill(os.getpid(), signal.SIGINT)
            update(*progress)

        try:
            return fit(*arguments, update=on_step, **options)
        except CancelledError:
            cancelled.set()
            raise

    monkeypatch.setattr(tuning, "fit", interrupted_fit)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    settings = {"train.epochs": 1e6, "runtime.threads": 2}
    try:
        with pytest.raises(KeyboardInterrupt):
            nce_lm.train_classifier(write_labelled(labelled(600)), out="run", settings=settings)
    finally:
        signal.signal(signal.SIGINT, handler)
    # A thread that was still being started at Ctrl-C is not waited for, and stops a little later.
    assert cancelled.wait(timeout=30)
    assert not Path("run").exists()
