"""`filter` is fooled neither by a model's training lines nor by repetition."""

import json
import math
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from helpers import PLAIN_CPU, SAMPLE, run_cli, topic_text, write

import nce_lm
from nce_lm.lm.scoring import leave_one_out
from nce_lm.lm.scoring.filter_measures import MEASURES, Measure

REPETITIVE = [
    "I do not know. " * 30,
    "* " * 60,
    "a" * 200,
    "ха" * 40,
    "the lamp " * 4,
    "I do not know. " * 3,
    "of the " * 3,
]
VERSE = "Row, row, row your boat, gently down the stream. " + "Merrily, " * 4 + "life is a dream."
TABLE = " ".join(f"| lamp {n} | lit | {n * 37 % 101} hours | keeper on duty |" for n in range(40))


class Overfitted(NamedTuple):
    """A model that has seen its lines very often."""

    run: Path
    training_lines: list[str]
    new_lines: list[str]  # These are as many, and of the same kind.


@pytest.fixture(scope="module")
def overfitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("overfitted")
    lines = topic_text(1100).splitlines()
    corpus = write("\n".join(lines[:500]), folder / "train.txt")
    valid = write("\n".join(lines[800:]), folder / "valid.txt")
    options = ["--dim", 64, "--epochs", 30, "--set", "model.dropout=0", *PLAIN_CPU]
    run_cli("train", corpus, "--valid", valid, *options, "--out", folder / "run").succeeded()
    return Overfitted(folder / "run", lines[:300], lines[500:800])


def fraction_from_training(overfitted, *options, model=None):
    """Keep the best half of training and new lines, and return the first kind's fraction of it."""
    pairs = zip(overfitted.training_lines, overfitted.new_lines, strict=True)
    path = write("\n".join(chain.from_iterable(pairs)))
    outcome = run_cli("filter", "-m", model or overfitted.run, path, "--keep", "50%", *options)
    return np.isin(outcome.succeeded().out.splitlines(), overfitted.training_lines).mean()


def test_training_lines_gain_nothing(overfitted):
    half = pytest.approx(0.5, abs=0.08)
    assert fraction_from_training(overfitted, "--no-leave-out") > 0.75
    assert fraction_from_training(overfitted) == half
    assert fraction_from_training(overfitted, "--by", "bits-per-byte") == half


def test_training_lines_gain_nothing_in_a_mixture(overfitted, sample_run):
    members = [overfitted.run, sample_run()]
    run_cli("interpolate", *members, "--weights", "9,1", "--out", "mixed").succeeded()
    assert fraction_from_training(overfitted, model="mixed") == pytest.approx(0.5, abs=0.08)


def test_python_judges_as_leaving_out_does_and_new_lines_as_usual(overfitted):
    model = nce_lm.load(overfitted.run)
    all_lines = overfitted.training_lines + overfitted.new_lines
    left_out = [score.perplexity for score in model.score(all_lines, leave_out=True, memory=False)]
    assert model.judge(all_lines) == pytest.approx(left_out, rel=1e-12)
    usual = [score.perplexity for score in model.score(overfitted.new_lines, memory=False)]
    assert model.judge(overfitted.new_lines) == pytest.approx(usual)


def test_a_word_that_only_one_line_has_is_unknown_when_that_line_is_left_out(sample_run):
    corpus = write(f"{SAMPLE.read_text()}\nthe xqzjvk wvbnmq zzkrtp\n")
    settings = {
        "vocabulary.min_count": 1,
        "train.epochs": 1,
        "train.secrets": "keep",
        "model.dim": 16,
    }
    model = nce_lm.train(corpus, valid=write("the lamp", "valid.txt"), settings=settings)
    vocabulary = model._backend.model.vocabulary
    # The bits of an unknown word's id are its spelling's log-probability, as a float32.
    ids = vocabulary.spelling_model.encode([b"xqzjvk", b"wvbnmq", b"zzkrtp"], [6] * 3)
    expected = np.log(vocabulary.unigram()[vocabulary.unk_id]) + ids.view(np.float32)
    score = model.score("the xqzjvk wvbnmq zzkrtp", leave_out=True)
    assert score.token_log_probs[1:4] == pytest.approx(expected)


@pytest.mark.parametrize("context", ["line", "stream"])
def test_leaving_out_in_stretches_changes_nothing(overfitted, context, monkeypatch):
    run, training_lines, new_lines = overfitted
    texts = [
        "\n".join(training_lines[:3]),
        new_lines[0],
        "\n".join([new_lines[1], training_lines[4]]),
        *training_lines[10:20],
    ]
    expected = nce_lm.load(run).judge(texts, context=context)
    monkeypatch.setattr(leave_one_out, "_BATCH_TOKENS", 40)
    assert nce_lm.load(run).judge(texts, context=context) == pytest.approx(expected, rel=1e-5)


def test_a_new_line_that_is_longer_than_a_batch_is_judged_as_it_is_scored(overfitted, monkeypatch):
    monkeypatch.setattr(leave_one_out, "_BATCH_TOKENS", 40)
    monkeypatch.setattr(leave_one_out, "_WARM_UP_TOKENS", 1)
    model = nce_lm.load(overfitted.run)
    line = " ".join(overfitted.new_lines[:30])
    expected = model.score(line, memory=False).perplexity
    assert model.judge([line]) == pytest.approx([expected], rel=1e-6)


@pytest.mark.parametrize("context", ["line", "stream"])
@pytest.mark.parametrize("by", ["perplexity", "bits-per-byte", "junk"])
def test_text_that_only_repeats_itself_comes_last(sample_run, by, context):
    others = [VERSE, TABLE, "qwx zzyk vvb", "no, no, no"]
    texts = [*REPETITIVE, "the lamp is lit\n" * 9, *others]
    path = write("".join(json.dumps({"text": text}) + "\n" for text in texts))
    command = ["filter", "-m", sample_run(), path, "--field", "text", "--by", by]
    for criterion in (["--keep", "34%"], ["--min", 0], ["--max", 1e300]):
        kept = run_cli(*command, "--context", context, "--no-memory", *criterion).succeeded().out
        assert [json.loads(line)["text"] for line in kept.splitlines()] == others


def test_python_and_datatrove_are_not_fooled_either(overfitted):
    from datatrove.data import Document

    from nce_lm.datatrove import NceLmFilter

    run, training_lines, new_lines = overfitted
    model = nce_lm.load(run)
    assert model.judge(REPETITIVE) == [math.inf] * len(REPETITIVE)
    step = NceLmFilter(model, min=1, max=np.median(model.judge(new_lines)))
    verdicts = step.filter_batch([Document(text, "id") for text in REPETITIVE + training_lines])
    assert verdicts[: len(REPETITIVE)] == [(False, "repetitive")] * len(REPETITIVE)
    assert verdicts.count(True) / len(training_lines) == pytest.approx(0.5, abs=0.15)


def test_a_measure_need_not_give_floats_or_handle_skipped_lines(trained, monkeypatch):
    monkeypatch.setitem(MEASURES, "bits-per-byte", Measure(lambda scores: scores.token_counts))
    path = write(b"w1 w2 w3\n\xff\nw1\n")
    options = ["--by", "bits-per-byte", "--keep", "50%", "--errors", "skip"]
    assert run_cli("filter", "-m", trained, path, *options).succeeded().out == "w1\n"


def test_junk_does_not_squeeze_a_previews_other_lines_into_one_bin(sample_run):
    prose = [line for line in SAMPLE.read_text().splitlines()[:200] if line]
    junk = [np.random.default_rng(seed).bytes(20).hex() for seed in range(20)]
    path = write("\n".join(prose + junk))
    preview = run_cli("filter", "-m", sample_run(), path, "--preview").succeeded().out
    histogram = preview.split("\n\n")[0]
    counts = [int(row.split()[1]) for row in histogram.splitlines()[1:]]
    assert max(counts) < sum(counts) / 2
