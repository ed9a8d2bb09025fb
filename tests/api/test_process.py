"""A Python call neither changes the caller's process nor depends on its state."""

import logging
import os
import random
import signal
import sys

import pytest
import torch
from helpers import SAMPLE

import nce_lm


def process_state():
    loggers = logging.getLogger(), logging.getLogger("nce_lm")
    signals = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    return {
        "threads": torch.get_num_threads(),
        "flushes denormals": sys.float_info.min / 2 == 0,
        "random": (torch.get_rng_state().tolist(), random.getstate()),
        "environment": dict(os.environ),
        "signals": [signal.getsignal(number) for number in signals],
        "logging": [(logger.level, list(logger.handlers)) for logger in loggers],
    }


@pytest.mark.parametrize("threads", [None, 3])
def test_the_process_is_left_as_it_was(threads, trained, monkeypatch):
    monkeypatch.delenv("RAYON_NUM_THREADS", raising=False)
    before = process_state()
    threads_while_scoring = []

    def lines():
        threads_while_scoring.append(torch.get_num_threads())
        yield "w1"

    with monkeypatch.context() as patch:
        patch.setattr("nce_lm.devices.torch_setup.tuned_for", pytest.fail)
        model = nce_lm.load(trained, threads=threads)
        assert process_state() == before
        model.score(["w1"])
        model.evaluate()
        model.generate()
        model.info()
        model_in_torch = nce_lm.load(trained, threads=threads, precision="bf16")
        model_in_torch.score(lines())
    assert threads_while_scoring == [threads or before["threads"]]
    nce_lm.train(SAMPLE, settings={"model.dim": 8, "train.epochs": 0.2, "runtime.threads": threads})
    assert process_state() == before


def test_the_callers_autocast_and_gradient_mode_have_no_say(sample_run):
    model = nce_lm.load(sample_run("--arch=gru"))
    plain = model.score("w1 w2"), model.evaluate()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert (model.score("w1 w2"), model.evaluate()) == plain
        assert nce_lm.train(SAMPLE, settings={"train.epochs": 0.1}).info()["finished"]
