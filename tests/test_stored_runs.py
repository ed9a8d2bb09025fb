"""Run folders from every released format still open, and give the figures that they gave."""

import json

import pytest
from helpers import ROOT, SAMPLE, TINY, run_cli

import nce_lm

pytestmark = pytest.mark.parametrize(
    "run", sorted((ROOT / "tests" / "stored").iterdir()), ids=lambda path: path.name
)


def test_a_stored_run_gives_its_reported_figures(run):
    report = json.loads((run / "report.json").read_text())
    evaluation = run_cli("eval", "-m", run, "--json").json()
    assert evaluation == pytest.approx(report["valid"], rel=1e-4)
    measured = run_cli("info", "-m", run, "--json").json()["calibration"]
    assert measured["log_z_sd"] == pytest.approx(report["valid"]["log_z_sd"], rel=1e-3)
    assert "the default" in run_cli("info", "-m", run).succeeded().out


def test_a_stored_run_scores_and_generates(run):
    model = nce_lm.load(run)
    score = model.score((run / "valid.txt").read_text())
    assert score.perplexity == pytest.approx(model.evaluate(context="line").perplexity)
    assert len(model.generate(count=2, max_tokens=5)) == 2


def test_a_stored_configuration_still_trains(run):
    stored = json.loads((run / "report.json").read_text())["config"]
    report = run_cli("train", SAMPLE, "--config", run / "config.yaml", *TINY, "--json").json()
    assert stored["noise"].items() <= report["config"]["noise"].items()
