"""What nce-lm parses itself gets an answer or a message, and never a crash or a traceback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, run_cli, write

from nce_lm.vectors import export
from nce_lm.vectors.loading import open_vectors
from nce_lm.vectors.word_vectors import WordVectors

CASES = int(os.environ.get("NCE_LM_FUZZ_CASES", "150"))
LAYOUTS = "text", "binary", "glove", "fasttext"


def fuzz(kind, *files, cases=CASES):
    """Run tests/fuzzing.py. Some cases must succeed and some be refused, and none may crash."""
    first_seed = 0
    command = [sys.executable, ROOT / "tests/fuzzing.py", kind, str(first_seed), str(cases), *files]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, f"{Path('latest').read_text()}\n{result.stderr[-3000:]}"
    statuses = json.loads(result.stdout)
    assert {0, 1} <= set(statuses) <= {0, 1, 2}, result.stderr


def test_damaged_models(sample_run, monkeypatch):
    # The sample is too small to get an index of its n-grams otherwise.
    monkeypatch.setattr("nce_lm.lm.export.ncelm.packer.MIN_INDEXED_NGRAMS", 0)
    run_cli("export", "-m", sample_run(), "--out", "whole.ncelm").succeeded()
    other = sample_run("--arch", "log-bilinear")
    run_cli("export", "-m", other, "--max-size", "25kB", "--out", "pruned.ncelm").succeeded()
    fuzz("models", "whole.ncelm", "pruned.ncelm")
    fuzz("arrays", "whole.ncelm", "pruned.ncelm", cases=20 * CASES)


def test_damaged_classifiers(classifier_run, scorer_run):
    run_cli("export", "-m", classifier_run, "--out", "classifier.ncelm").succeeded()
    run_cli("export", "-m", scorer_run, "--out", "scorer.ncelm").succeeded()
    fuzz("classifiers", "classifier.ncelm", "scorer.ncelm")


def test_damaged_n_best_lists(sample_run):
    fuzz("lists", sample_run())


def test_damaged_vector_files(vector_run):
    run = vector_run("--subwords", "3-5")
    for layout in LAYOUTS:
        run_cli("vectors", "export", "-m", run, "--format", layout, "--out", layout).succeeded()
    fuzz("vectors", *LAYOUTS)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_vectors_come_back_as_they_were_written(layout):
    rng = np.random.default_rng(0)
    letters = list("ab1.-e|#é東🙂")  # Some of the words will look like numbers.
    for _ in range(40):
        words = sorted({"".join(rng.choice(letters, rng.integers(1, 5))) for _ in range(6)})
        dim = rng.integers(2, 40)
        matrix = rng.normal(size=(len(words), dim)) * 10.0 ** rng.integers(-6, 6)
        matrix = matrix.astype(np.float32)
        data = b"".join(export.encode_vectors(WordVectors(list(words), matrix), layout))
        file_name = str(rng.integers(10**9))
        loaded = open_vectors(write(data, file_name))
        assert loaded.words == words
        np.testing.assert_allclose(loaded.matrix, matrix, rtol=1e-6)


@pytest.mark.parametrize(
    ("layout", "row_template", "word_with_bars"),
    [("kaldi", "u-{} {}\n", "a|b"), ("moses", "{} ||| {} ||| LM0= -1 ||| -2\n", "a|||b")],
    ids=["kaldi", "moses"],
)
def test_any_hypothesis_gets_the_score_of_its_words_as_a_line(
    layout, row_template, word_with_bars, sample_run
):
    """Most of the words look like parts of an n-best list's own syntax."""
    rng = np.random.default_rng(0)
    words = ["the", "lamp", word_with_bars, "u-1", "-2", "LM0="]
    lines = [" ".join(rng.choice(words, rng.integers(6))) for _ in range(200)]
    rows = [row_template.format(number, line) for number, line in enumerate(lines)]
    n_best = write("".join(rows), "list")

    rescored = run_cli("rescore", "-m", sample_run(), "--format", layout, n_best).out.splitlines()
    if layout == "kaldi":  # A row is a key and a cost.
        log_probs = [-float(row.split()[1]) for row in rescored]
    else:  # A row ends with the new feature, "|||" and the total.
        log_probs = [float(row.split()[-3]) for row in rescored]

    plain_text = write("\n".join(lines).lower() + "\n")
    log10_probs = np.array(run_cli("score", "-m", sample_run(), plain_text).out.split(), float)
    np.testing.assert_allclose(log_probs, log10_probs * np.log(10), atol=1e-4)
