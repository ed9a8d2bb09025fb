"""`nce-lm check`."""

import json

import pytest
import torch
from helpers import run_cli

from nce_lm import checking
from nce_lm.lm.training import core_learner


@pytest.fixture(autouse=True)
def small_check(monkeypatch):
    monkeypatch.setattr(checking, "LINES", 1000)
    monkeypatch.setitem(checking.WIDTHS, "cpu", 16)


def test_a_sound_machine_passes_and_is_described():
    report = run_cli("check", "--device", "cpu", "--json").json()
    (cpu,) = report["devices"]
    assert report["passed"]
    assert torch.__version__ in report["machine"]["torch"]
    assert min(cpu["trained_per_second"], cpu["scored_per_second"]) > 0
    assert 0 < max(cpu["differences"]["updates"], cpu["differences"]["scores"]) < 1e-3
    assert ("bf16 updates" in cpu["differences"]) == cpu["training"].startswith("bf16")


def test_a_device_that_computes_wrongly_is_reported(monkeypatch):
    monkeypatch.setattr(core_learner, "min_softmax_weight", lambda config: -1.0)
    outcome = run_cli("check", "--device", "cpu", "--precision", "fp32")
    assert outcome.status == 1
    assert "check failed on cpu" in outcome.err
    assert "FAILED   it differs too much from the reference in its updates" in outcome.out


def test_a_device_that_raises_an_exception_is_reported(monkeypatch):
    monkeypatch.setattr(checking, "train", lambda *_, **__: 1 / 0)
    (cpu,) = json.loads(run_cli("check", "--device", "cpu", "--json").out)["devices"]
    assert cpu["problem"].startswith("ZeroDivisionError")
