"""The plan of a language model: how the open settings follow the corpus and the budget."""

from pathlib import Path

import pytest
from helpers import CPU, SAMPLE, read_config, run_cli, settings, write

from nce_lm.config.keys import KEYS, get_setting, with_settings
from nce_lm.config.loading import dump_settings
from nce_lm.devices.torch_runtime import TorchRuntime
from nce_lm.lm.training import timed_steps
from nce_lm.lm.training.plan import make_plan


def plan_for(*assignments, tokens=10**6, vocabulary_size=10**4):
    return make_plan(settings(*assignments), tokens, vocabulary_size, CPU)


def pretend_speed(monkeypatch, flops):
    monkeypatch.setattr(TorchRuntime, "measure_flops", lambda _: flops)


def test_without_a_time_limit_no_timing_and_no_objective_affects_the_plan(monkeypatch):
    pretend_speed(monkeypatch, 1e9)
    slow = plan_for("objective.name=softmax")
    pretend_speed(monkeypatch, 1e14)
    fast = plan_for("objective.name=binary")
    same_loss = {"objective.name": "ranking", "noise.samples": 9}
    assert with_settings(slow.config, same_loss) == with_settings(fast.config, same_loss)
    assert slow.validations == fast.validations
    assert plan_for("noise.samples=3").config.model == slow.config.model


@pytest.mark.parametrize(
    "choice", ["noise.name=bigram", "model.ngrams=0", "objective.name=softmax"]
)
def test_under_a_time_limit_torchs_plan_rests_on_timed_steps(choice, monkeypatch):
    def plan_with_step_seconds(seconds):
        def run_once(work):
            work()
            return seconds

        monkeypatch.setattr(timed_steps, "best_time", run_once)
        sizes = "model.arch=gru", "model.dim=8", "train.sequences=4", "train.window=25"
        return plan_for("train.time=1000s", choice, *sizes, vocabulary_size=100)

    pretend_speed(monkeypatch, 1e11)
    # A step has 100 tokens, and an epoch a million.
    assert plan_with_step_seconds(0.01).epochs == pytest.approx(10, rel=0.06)
    assert plan_with_step_seconds(0.1).epochs == pytest.approx(1, rel=0.06)


def test_a_larger_corpus_gets_a_wider_network_with_less_dropout_and_fewer_epochs(monkeypatch):
    pretend_speed(monkeypatch, 1e11)
    small = plan_for(tokens=10**5).config
    large = plan_for(tokens=10**9).config
    assert small.model.dim < large.model.dim
    assert small.model.input_dropout > small.model.dropout > large.model.dropout == 0
    assert small.train.epochs > large.train.epochs == 1


@pytest.mark.parametrize(
    ("tokens", "vocabulary_size", "dim"),
    [(10**5, 200_000, 16), (10**9, 64_000, 16), (10**9, 200_000, 32)],
)
def test_a_narrow_model_is_wider_only_for_many_tokens_and_many_words(
    tokens, vocabulary_size, dim, monkeypatch
):
    pretend_speed(monkeypatch, 1e11)
    plan = plan_for("model.narrow=yes", tokens=tokens, vocabulary_size=vocabulary_size)
    assert plan.config.model.dim == dim


def test_the_plan_suits_the_time_limit(monkeypatch):
    pretend_speed(monkeypatch, 1e11)
    short = plan_for("train.time=60s", tokens=10**9)
    long = plan_for("train.time=10h", tokens=10**9)
    assert short.config.model.dim < long.config.model.dim
    assert 30 < short.seconds <= 60


def test_a_large_vocabulary_is_saved_less_often(monkeypatch):
    pretend_speed(monkeypatch, 1e11)
    few_words = plan_for("train.epochs=1", tokens=10**7, vocabulary_size=10**4)
    many_words = plan_for("train.epochs=1", tokens=10**7, vocabulary_size=10**6)
    assert (few_words.validations, many_words.validations) == (20, 5)


def test_the_counts_suit_the_corpus_and_the_budget(monkeypatch):
    pretend_speed(monkeypatch, 1e11)
    monkeypatch.setattr(TorchRuntime, "memory", lambda _: 16 << 30)

    def order_and_counted(tokens, *assignments):
        config = plan_for(*assignments, tokens=tokens).config
        return config.model.ngrams, config.train.counted_tokens

    assert order_and_counted(10**5) == order_and_counted(10**9) == (5, 4 * 10**9)
    assert order_and_counted(10**11) == (0, None)
    assert order_and_counted(10**11, "model.ngrams=4") == (4, 4 * 10**9)
    assert order_and_counted(10**8, "train.time=12s") == (4, 4 * 10**9)
    assert order_and_counted(10**9, "train.time=60s") == (4, pytest.approx(0.85 * 60 / 9e-8))


@pytest.mark.parametrize("tokens", [2, 500, 10**5, 10**8, 10**12])
@pytest.mark.parametrize("budget", ["train.seed=0", "train.epochs=1e-6", "train.time=30d"])
def test_any_plan_is_complete_and_valid(tokens, budget):
    config = plan_for(budget, tokens=tokens).config
    unused = {"train.time", "train.prepared_bytes", "model.span"}
    if not config.model.ngrams:
        unused.add("train.counted_tokens")
    planned = [key for key in KEYS if key.startswith(("model", "noise", "train"))]
    assert {key for key in planned if get_setting(config, key) is None} <= unused
    assert read_config(write(dump_settings(config))) == config


@pytest.mark.parametrize(
    ("options", "setting"),
    [
        ("--dim 65536 --set model.layers=64", "--dim"),
        ("-k 1000000 --set train.sequences=60000 --dim 2", "-k"),
    ],
)
def test_a_model_that_cannot_fit_is_refused_before_training(options, setting):
    run_cli("train", SAMPLE, *options.split()).refused(1, "of memory", f"Lower {setting}")
    assert not Path("runs").exists()
