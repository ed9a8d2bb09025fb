"""Run folders from every released format still open, and give the figures that they gave."""

import json
from pathlib import Path

import pytest
from helpers import run_cli

from nce_lm.config import loading


@pytest.mark.parametrize(
    "run", sorted((Path(__file__).parent / "stored").iterdir()), ids=lambda p: p.name
)
def test_a_stored_run_gives_its_reported_figures(run):
    report = json.loads((run / "report.json").read_text())
    evaluation = run_cli("eval", "-m", run, "--json").json()
    assert evaluation == pytest.approx(report["valid"], rel=1e-4)
    assert loading.load(str(run / "config.yaml")).model.dim == report["config"]["model"]["dim"]
