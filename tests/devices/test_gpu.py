"""CUDA against the CPU."""

import subprocess

import pytest
import torch
from helpers import (
    CPU,
    NETWORK_CHOICES,
    PAIRS,
    ROOT,
    SAMPLE,
    make_step,
    metrics_of,
    random_batch,
    run_cli,
    stopping_after,
    torchrun,
)

import nce_lm
from nce_lm.config.schema import RuntimeConfig
from nce_lm.devices.runtime import choose_runtime, computing_on
from nce_lm.lm.training.graphs import GraphedStep
from nce_lm.nce.noise import Draws

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def cuda(precision):
    return choose_runtime(RuntimeConfig("cuda", precision), training=True)


@pytest.fixture(autouse=True)
def without_tf32():
    with computing_on(torch.device("cuda", 0), None):
        yield


class Copied:
    """Another device's noise: the two generators draw different numbers."""

    def __init__(self, step):
        self.noise, self.generator = step.noise, CPU.generator(1)
        self.size, self.merges = step.noise.size, False

    def __call__(self, targets, previous, _):
        draws = self.noise(targets.cpu(), previous.cpu(), self.generator)
        return Draws._make(x if x is None else x.to(targets.device) for x in draws)


@pytest.mark.parametrize("choices", PAIRS + NETWORK_CHOICES, ids=" ".join)
def test_the_step_equals_the_cpus(choices):
    cpu, gpu = (make_step(120, *choices, runtime=runtime) for runtime in (CPU, cuda("fp32")))
    cpu.noise, gpu.noise = Copied(cpu), Copied(cpu)
    for seed in range(3):
        losses = [step(random_batch(120, seed), 1.0).item() for step in (cpu, gpu)]
        assert losses[1] == pytest.approx(losses[0], rel=1e-3)
    ours, theirs = gpu.model.state_dict(), cpu.model.state_dict()
    torch.testing.assert_close(ours, theirs, rtol=1e-2, atol=2e-3, check_device=False)


@pytest.mark.parametrize("choices", PAIRS + NETWORK_CHOICES, ids=" ".join)
def test_the_step_never_waits_for_the_device(choices):
    step = make_step(120, *choices, "model.dropout=0.1", runtime=cuda("bf16"))
    first = step(random_batch(120, 0), 1.0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [step(random_batch(120, 0), 1.0) for _ in range(20)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses[-1] < first


@pytest.mark.parametrize("choices", PAIRS + NETWORK_CHOICES, ids=" ".join)
def test_a_cuda_graph_of_the_step_equals_the_step(choices):
    steps = [make_step(120, *choices, "model.ngrams=3", runtime=cuda("fp32")) for _ in range(2)]
    plain, replayed = (
        torch.stack([step(random_batch(120, seed), 1 / (1 + seed)) for seed in range(8)])
        for step in (steps[0], GraphedStep(steps[1]))
    )
    torch.testing.assert_close(replayed, plain, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("arch", ["lstm", "gru", "transformer", "log-bilinear"])
def test_a_run_from_either_device_scores_alike_on_both(arch, chain_files):
    lines, perplexities = (chain_files / "small.txt").read_text().splitlines()[:50], []
    for made_on in ("cpu", "cuda"):
        settings = {"model.arch": arch, "model.dim": 32, "train.epochs": 2}
        settings |= {"train.sequences": 8, "runtime.device": made_on}
        run = nce_lm.train(chain_files / "train.txt", settings=settings).path
        cpu, gpu = (nce_lm.load(run, device=device) for device in ("cpu", "cuda"))
        perplexities.append(cpu.evaluate().perplexity)
        assert gpu.evaluate().perplexity == pytest.approx(perplexities[-1], rel=1e-4)
        for log_z in ("exact", "shortlist", "mean"):
            ours, theirs = ([x.log_prob for x in m.score(lines, log_z=log_z)] for m in (gpu, cpu))
            assert ours == pytest.approx(theirs, rel=1e-3)
        assert len(gpu.generate(count=2, max_tokens=5)) == 2
    assert perplexities[1] == pytest.approx(perplexities[0], rel=0.05)


def test_a_run_resumes_on_the_gpu_and_moves_between_devices():
    command = "train", SAMPLE, "--dim", 16, "--epochs", 8, "--out", "run", "--resume", "--json"
    for device in ("cuda", "cuda", "cpu"):
        with stopping_after(3):
            run_cli(*command, "--device", device).refused(143)
    assert run_cli(*command, "--device", "cuda").json()["device"] == "cuda:0"


def test_running_out_of_memory_names_the_setting():
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(200e6 / cuda("fp32").memory())
    try:
        options = "--dim", 16, "-k", 20_000, "--set", "train.sequences=128", "--epochs", 1
        run_cli("train", SAMPLE, *options).refused(1, "of memory", "-k or train.sequences")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_ranks_step_together_over_nccl():
    outcome = subprocess.run(torchrun(ROOT / "tests" / "ranked.py", "cuda"), capture_output=True)
    assert outcome.returncode == 0, outcome.stderr.decode()


@pytest.mark.parametrize("options", [(), ("--arch", "cbow", "--subwords", "3-5")])
def test_word_vectors_learn_as_on_the_cpu(options, vector_run):
    runs = (vector_run(*options, "--device", device) for device in ("cpu", "cuda"))
    cpu, gpu = (sum(row["loss"] for row in metrics_of(run)[-30:]) for run in runs)
    assert gpu == pytest.approx(cpu, rel=0.03)
