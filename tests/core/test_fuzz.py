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
    command = [sys.executable, ROOT / "tests/fuzzing.py", kind, 0, cases, *files]
    result = subprocess.run([*map(str, command)], capture_output=True, text=True)
    assert result.returncode == 0, f"{Path('latest').read_text()}\n{result.stderr[-3000:]}"
    statuses = json.loads(result.stdout)
    assert {0, 1} <= set(statuses) <= {0, 1, 2}, result.stderr


def test_hand_made_models(sample_run):
    run_cli("export", "-m", sample_run(), "--out", "whole.ncelm").succeeded()
    other = sample_run("--arch", "log-bilinear")
    run_cli("export", "-m", other, "--max-size", "25kB", "--out", "pruned.ncelm").succeeded()
    fuzz("models", "whole.ncelm", "pruned.ncelm")
    fuzz("arrays", "whole.ncelm", "pruned.ncelm", cases=20 * CASES)


def test_n_best_lists(sample_run):
    fuzz("lists", sample_run())


def test_vector_files(vector_run):
    run = vector_run("--subwords", "3-5")
    for layout in LAYOUTS:
        run_cli("vectors", "export", "-m", run, "--format", layout, "--out", layout).succeeded()
    fuzz("vectors", *LAYOUTS)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_vectors_come_back_as_they_were_written(layout):
    random, letters = np.random.default_rng(0), [*"ab1.-e|#é東🙂"]
    for _ in range(40):
        words = {"".join(random.choice(letters, random.integers(1, 5))) for _ in range(6)}
        shape = len(words), random.integers(2, 40)
        matrix = (random.normal(size=shape) * 10.0 ** random.integers(-6, 6)).astype(np.float32)
        data = b"".join(export.encode_vectors(WordVectors(sorted(words), matrix), layout))
        read = open_vectors(write(data, f"{random.integers(10**9)}"))
        assert read.words == sorted(words)
        np.testing.assert_allclose(read.matrix, matrix, 1e-6)


@pytest.mark.parametrize("layout", ["kaldi", "moses"])
def test_any_hypothesis_gets_the_score_of_its_words_as_a_line(layout, sample_run):
    random, words = np.random.default_rng(0), ["the", "lamp", "a|b", "a|||b", "u-1", "-2", "LM0="]
    words.remove("a|||b" if layout == "kaldi" else "a|b")
    lines = [" ".join(random.choice(words, random.integers(6))) for _ in range(200)]
    spelling = "u-{} {}\n" if layout == "kaldi" else "{} ||| {} ||| LM0= -1 ||| -2\n"
    listed = write("".join(spelling.format(*x) for x in enumerate(lines)), "list")
    rows = run_cli("rescore", "-m", sample_run(), "--format", layout, listed).out.splitlines()
    ours = [-float(x.split()[1]) if layout == "kaldi" else float(x.split()[-3]) for x in rows]
    expected = run_cli(
        "score", "-m", sample_run(), write("\n".join(lines).lower() + "\n")
    ).out.split()
    np.testing.assert_allclose(ours, np.array(expected, float) * np.log(10), atol=1e-4)
