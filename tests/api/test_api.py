"""The Python API gives the same models and answers as the command line."""

import json
from dataclasses import asdict

import pytest
import torch
from helpers import ROOT, SAMPLE, TINY, run_cli, write

import nce_lm

LINES = ["w1  w2", "", "<s> w3 oops"]


def test_every_public_name_exists_and_is_documented():
    page = (ROOT / "docs/python.md").read_text()
    for name in nce_lm.__all__:
        assert getattr(nce_lm, name).__doc__
        assert f"`{name}" in page
    assert not hasattr(nce_lm, "Step")


def test_training_gives_the_command_lines_model():
    config = write("text:\n  tokenizer: bpe\n", "subwords.yaml")
    settings = {"model.dim": 8, "train.epochs": 0.2, "text.lowercase": True}
    model = nce_lm.train(SAMPLE, test=SAMPLE, config=config, settings=settings)
    assert nce_lm.load().path == model.path

    options = *TINY, "--lowercase", "--config", config, "--threads", torch.get_num_threads()
    report = run_cli("train", SAMPLE, "--test", SAMPLE, *options, "--json").json()
    assert model.info()["test"] == report["test"]
    assert report["test"] == pytest.approx(asdict(model.evaluate(SAMPLE)))
    assert asdict(model.evaluate()) == pytest.approx(report["valid"])
    assert model.info() == run_cli("info", "-m", model.path, "--json").json()
    assert model.info()["sources"] == str(SAMPLE)


def test_scoring_gives_the_command_lines_figures(trained):
    model = nce_lm.load(str(trained))
    printed = run_cli("score", "-m", trained, write("\n".join(LINES)), "--format", "jsonl").out
    for score, line in zip(model.score(iter(LINES)), printed.splitlines(), strict=True):
        expected = json.loads(line)
        figures = {key: getattr(score, key) for key in expected}
        assert figures == pytest.approx(expected, rel=1e-5)
    assert model.score([]) == []


def test_a_text_of_several_lines_gets_their_sum(trained):
    model = nce_lm.load(trained)
    first, _, third = model.score(LINES, oov_penalty=False)
    both = model.score("w1 w2\n\nw3 <unk>\n")
    assert both.log_prob == pytest.approx(first.log_prob + third.log_prob)
    assert both.tokens == 6


def test_generating_gives_the_command_lines_text(trained):
    printed = run_cli("generate", "-m", trained, "w1", "-n", 3, "--seed", 5).out
    assert nce_lm.load(trained).generate("w1", 3, seed=5) == printed.splitlines()
