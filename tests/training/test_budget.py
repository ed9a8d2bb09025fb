"""Time limits."""

import time

from helpers import run_cli, settings

from nce_lm.training.budget import Budget


def test_a_time_limit_counts_from_the_start_and_keeps_time_for_the_last_checkpoint(monkeypatch):
    now = 104.0  # Starting up has taken 4 of the 24 seconds.
    monkeypatch.setattr(time, "monotonic", lambda: now)
    plan = settings("train.time=24s", "train.epochs=1", "train.window=10", "train.sequences=1")
    budget = Budget(plan, epoch_steps=100, started=100)

    now = 109.0  # A quarter of the other 20 has gone.
    assert (budget.fraction_spent(1), budget.fraction_spent(50), budget.fraction_spent(100)) == (
        0.25,
        0.5,
        1,
    )
    assert budget.affords_validation()
    budget.record_checkpoint(seconds=2)

    now = 122.0  # What is left is no more than a checkpoint takes.
    assert not budget.affords_validation()
    assert budget.fraction_spent(1) == 1


def test_a_time_limit_that_is_already_spent_still_leaves_a_model(chain_files):
    outcome = run_cli("train", chain_files / "train.txt", "--time", "0.0001s", "--json")
    assert outcome.json()["steps"] == 1
    assert "Allow more time" in outcome.err
