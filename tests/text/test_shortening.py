"""A corpus that is too large to prepare within `--time` is cut down."""

import json
from itertools import pairwise
from pathlib import Path

import pytest
from helpers import (
    PLAIN_CPU,
    prepared,
    read_config,
    run_cli,
    same_weights,
    settings,
    stopping_after,
    words_of,
    write,
)

from nce_lm.io.files import find_sources
from nce_lm.text import shortening
from nce_lm.text.preparation import prepare_corpus

NUM_LINES = 5000
SMALL = "--dim", 8, "--epochs", 1, "--tokenizer", "whitespace", "--min-count", 1, *PLAIN_CPU


@pytest.fixture
def corpus(monkeypatch):
    """Return a file of 55 kB, which counts as large."""
    monkeypatch.setattr(shortening, "_MIN_BYTES", 5000)
    monkeypatch.setattr(shortening, "_STRETCH_BYTES", 500)
    return write("".join(f"line w{number:04}\n" for number in range(NUM_LINES)))


def pretend_preparing_takes(monkeypatch, seconds):
    monkeypatch.setattr(shortening, "_estimate_seconds_per_byte", lambda *_: seconds / 55_000)


def test_whole_lines_are_taken_from_all_over_the_corpus(corpus):
    words = words_of(prepared([corpus], "train.prepared_bytes=11000", "vocabulary.min_count=1"))
    numbers = [int(word[1:]) for word in words[1::3]]
    assert set(words[::3]) == {"line"}
    assert len(numbers) == pytest.approx(1000, abs=20)
    assert all(0 < later - earlier < 250 for earlier, later in pairwise([0, *numbers, NUM_LINES]))
    assert len(words_of(prepared([corpus]))) == 3 * NUM_LINES


def test_no_history_runs_from_one_record_into_the_next(corpus):
    records = [json.dumps({"text": f"first w{number}\nsecond"}) for number in range(NUM_LINES)]
    sources = find_sources([write("\n".join(records), "corpus.jsonl")])
    config = settings("input.field=text", "train.prepared_bytes=11000", "text.tokenizer=whitespace")
    result = prepare_corpus(sources, config, hold_out=False, context="stream")
    firsts = {position for position, word in enumerate(words_of(result)) if word == "first"}
    assert len(firsts) > 500
    assert firsts <= set(result.text.document_starts.tolist())


def test_a_corpus_is_cut_only_if_time_is_short(corpus, monkeypatch):
    pretend_preparing_takes(monkeypatch, seconds=900)
    hurried = run_cli("train", corpus, *SMALL, "--time", "1000s", "--out", "part").succeeded()
    assert "stretches from all over it" in hurried.err
    assert read_config(Path("part/config.yaml")).train.prepared_bytes == pytest.approx(
        27_500, rel=0.02
    )

    run_cli("train", corpus, *SMALL, "--time", "2000s", "--out", "whole").succeeded()
    assert read_config(Path("whole/config.yaml")).train.prepared_bytes is None


def test_a_resumed_run_gets_the_same_part(corpus, monkeypatch):
    pretend_preparing_takes(monkeypatch, seconds=900)
    command = "train", corpus, *SMALL, "--time", "1000s", "--out", "run", "--resume"
    with stopping_after(2):
        run_cli(*command).refused(143, "--resume")
    first_size = read_config(Path("run/config.yaml")).train.prepared_bytes
    pretend_preparing_takes(monkeypatch, seconds=1)
    run_cli(*command).succeeded()

    same_part = "--set", f"train.prepared_bytes={first_size}"
    run_cli("train", corpus, *SMALL, "--time", "1000s", *same_part, "--out", "unbroken").succeeded()
    assert same_weights("run", "unbroken")
