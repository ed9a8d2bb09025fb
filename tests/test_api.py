"""The Python API does what the command line does."""

import json
from dataclasses import asdict

import pytest
import torch
from helpers import ROOT, SAMPLE, TINY, run_cli, write

import nce_lm


def test_every_public_name_exists_and_is_documented():
    page = (ROOT / "docs/python.md").read_text()
    for name in nce_lm.__all__:
        assert getattr(nce_lm, name).__doc__
        assert f"`{name}" in page
    assert not hasattr(nce_lm, "Step")


def test_training_gives_the_command_lines_model():
    settings = {"model.dim": 8, "train.epochs": 0.2, "text.lowercase": True}
    model = nce_lm.train(SAMPLE, test=SAMPLE, config="raw-text", settings=settings)
    assert nce_lm.load().path == model.path
    options = *TINY, "--lowercase", "--config", "raw-text", "--threads", torch.get_num_threads()
    report = run_cli("train", SAMPLE, "--test", SAMPLE, *options, "--json").json()
    assert model.info()["test"] == report["test"] == pytest.approx(asdict(model.evaluate(SAMPLE)))
    assert asdict(model.evaluate()) == pytest.approx(report["valid"])
    assert model.info() == run_cli("info", "-m", model.path, "--json").json()
    assert model.info()["sources"] == str(SAMPLE)


def test_scoring_and_generating_give_the_command_lines_answers(trained):
    model, lines = nce_lm.load(str(trained)), ["w1  w2", "", "<s> w3 oops"]
    printed = run_cli("score", "-m", trained, write("\n".join(lines)), "--json").out.splitlines()
    for score, expected in zip(model.score(iter(lines)), map(json.loads, printed), strict=True):
        assert {key: getattr(score, key) for key in expected} == pytest.approx(expected, rel=1e-5)
    first, _, third = model.score(lines, oov_penalty=False)
    both = model.score("w1 w2\n\nw3 <unk>\n")
    assert (both.log_prob, both.tokens) == (pytest.approx(first.log_prob + third.log_prob), 6)
    assert model.score([]) == []
    printed = run_cli("generate", "-m", trained, "w1", "-n", 3, "--seed", 5).out.splitlines()
    assert model.generate("w1", 3, seed=5) == printed


def test_the_callers_threads_are_left_alone(trained):
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    nce_lm.load(trained)
    assert torch.get_num_threads() == 3
    torch.set_num_threads(before)


def test_the_callers_autocast_and_gradient_mode_have_no_say(trained):
    model = nce_lm.load(trained)
    plain = model.score("w1 w2"), model.evaluate()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert (model.score("w1 w2"), model.evaluate()) == plain
        assert nce_lm.train(SAMPLE, settings={"train.epochs": 0.1}).info()["finished"]


def test_mistakes_raise_errors_with_the_reason(trained):
    model = nce_lm.load(trained)
    for call, error, reason in [
        (lambda: nce_lm.load("nowhere"), nce_lm.NceLmError, "does not exist"),
        (lambda: nce_lm.train([]), nce_lm.ConfigError, "empty"),
        (lambda: nce_lm.train(SAMPLE, settings={"dim": 8}), nce_lm.ConfigError, "model.dim"),
        (lambda: model.score("w1", log_z="exakt"), nce_lm.ConfigError, "'exact'"),
        (lambda: model.score([["w1"]]), TypeError, "strings"),
        (lambda: model.evaluate(settings={"model.dim": 8}), nce_lm.ConfigError, "only input"),
    ]:
        with pytest.raises(error, match=reason):
            call()
