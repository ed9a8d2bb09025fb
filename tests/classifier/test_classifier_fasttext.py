"""The classifiers that fastText has trained."""

import gzip
import json
from itertools import chain

import numpy as np
import pytest
from classifier_commands import table_rows
from helpers import ROOT, run_cli, write

import nce_lm

FASTTEXT = ROOT / "tests/stored/fasttext"
# For each model, what fastText 0.9.3 says of each text: a label, its probability, and then a second
# such pair. The texts have odd spaces, and accents that are not composed.
ANSWERS = json.loads((FASTTEXT / "answers.json").read_text())
TEXTS = (FASTTEXT / "texts.txt").read_text("utf-8").split("\n")[:-1]


def assert_same_answers(rows, expected_rows):
    for row, expected in zip(rows, expected_rows, strict=True):
        assert row[::2] == expected[::2]
        probabilities = np.array(row[1::2], float)
        np.testing.assert_allclose(probabilities, np.array(expected[1::2], float), atol=1e-4)


def predict(model, *arguments):
    return table_rows(run_cli("classifier", "predict", "--top", 2, "-m", model, *arguments))


@pytest.mark.parametrize("name", ANSWERS)
def test_python_gives_fasttexts_answers(name):
    predictions = nce_lm.load_classifier(FASTTEXT / name).predict(TEXTS, 2)
    rows = [list(chain.from_iterable(answers)) for answers in predictions]
    assert_same_answers(rows, ANSWERS[name])


@pytest.mark.parametrize("name", ANSWERS)
def test_a_compressed_model_gives_fasttexts_answers_for_lines_from_windows(name):
    model = write(gzip.compress((FASTTEXT / name).read_bytes()), "model.gz")
    lines = write("\r\n".join(TEXTS).encode("utf-8-sig"))
    assert_same_answers(predict(model, lines), ANSWERS[name])


@pytest.mark.parametrize("name", ANSWERS)
def test_a_line_break_in_a_record_counts_as_a_space(name):
    records = [{"text": text.replace(" ", "\n", 1)} for text in TEXTS]
    path = write("".join(json.dumps(record) + "\n" for record in records), "a.jsonl")
    assert_same_answers(predict(FASTTEXT / name, path, "--field", "text"), ANSWERS[name])


@pytest.mark.parametrize("name", ["hs.ftz", "softmax.bin"])
def test_a_damaged_fasttext_model_gets_an_answer_or_a_message(name):
    whole = (FASTTEXT / name).read_bytes()
    random = np.random.default_rng(0)
    num_refused = 0
    for case in range(300):
        damaged = bytearray(whole)
        if case % 5 == 0:
            del damaged[random.integers(len(whole)) :]
        # Every other case has its damage in the header.
        reach = len(damaged) if case % 2 else min(len(damaged), 100)
        for offset in random.integers(reach, size=2):
            damaged[offset] = random.choice([0, 1, 127, 255])
        path = write(bytes(damaged), f"{case}.bin")
        try:
            nce_lm.load_classifier(path).predict(["the lamp", ""], 2)
        except nce_lm.NceLmError:
            num_refused += 1
    assert 60 < num_refused < 300
