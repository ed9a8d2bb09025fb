"""How the device and the precision are chosen, and the warning about busy cores."""

import time

import pytest
import torch
from helpers import SAMPLE, run_cli

from nce_lm.config.schema import RuntimeConfig
from nce_lm.devices.torch_runtime import TorchRuntime
from nce_lm.devices.torch_setup import choose_runtime
from nce_lm.training.contention import ContentionAlarm


def test_a_missing_device_is_an_error(trained):
    run_cli("train", SAMPLE, "--device", "cuda:99").refused(1, "--device cuda:99")
    run_cli("eval", "-m", trained, "--device", "cuda:99").refused(1, "--device cuda:99")


def test_auto_warns_of_a_gpu_that_torch_cannot_use(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("nce_lm.devices.cuda.has_nvidia_gpu", lambda: True)
    assert choose_runtime(RuntimeConfig(), training=True).is_cpu
    assert "this machine has a GPU, but torch" in caplog.text


@pytest.mark.parametrize(
    ("fast", "training", "precision"),
    [(True, True, "bf16"), (False, True, "fp32"), (True, False, "fp32")],
)
def test_auto_takes_bf16_only_for_training_where_it_is_fast(fast, training, precision, monkeypatch):
    monkeypatch.setattr("nce_lm.devices.torch_setup._is_fast_at_bf16", lambda _: fast)
    assert choose_runtime(RuntimeConfig("cpu"), training=training).precision == precision


@pytest.mark.parametrize(("fraction_waiting", "warnings"), [(0.01, 0), (0.4, 1)])
def test_busy_cores_get_one_warning(fraction_waiting, warnings, monkeypatch, caplog):
    now = 0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    monkeypatch.setattr(
        "nce_lm.training.contention.seconds_kept_waiting", lambda: fraction_waiting * now
    )
    alarm = ContentionAlarm(TorchRuntime(torch.device("cpu"), threads=2))
    while now < 60:
        now += 1
        alarm.check()
    assert caplog.text.count("Fewer --threads") == warnings
