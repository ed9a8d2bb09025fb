"""Compares a real GPU with the CPU. Without one, these tests are skipped."""

import multiprocessing
import subprocess

import pytest
import torch
from helpers import CPU, ROOT, SAMPLE, metrics_of, run_cli, stopping_after, torchrun
from model_helpers import NETWORK_CHOICES, PAIRS, make_step, random_batch

import nce_lm
from nce_lm.config.schema import RuntimeConfig
from nce_lm.devices.torch_setup import choose_runtime, computing_on
from nce_lm.lm.training.graphs import GraphedStep
from nce_lm.nce.noise import Draws

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def cuda_runtime(precision):
    return choose_runtime(RuntimeConfig("cuda", precision), training=True)


@pytest.fixture(autouse=True)
def without_tf32():
    with computing_on(torch.device("cuda", 0), None):
        yield


class NoiseFromCpu:
    """Draws a step's noise on the CPU, because a GPU's generator would give other numbers."""

    def __init__(self, cpu_noise):
        self.noise = cpu_noise
        self.generator = CPU.generator(1)
        self.vocabulary_size = cpu_noise.vocabulary_size
        self.merges_repeats = False

    def __call__(self, targets, previous, _generator):
        draws = self.noise(targets.cpu(), previous.cpu(), self.generator)
        return Draws._make(None if field is None else field.to(targets.device) for field in draws)


@pytest.mark.parametrize("choices", PAIRS + NETWORK_CHOICES, ids=" ".join)
def test_the_step_equals_the_cpus(choices):
    cpu_step = make_step(120, *choices, runtime=CPU)
    gpu_step = make_step(120, *choices, runtime=cuda_runtime("fp32"))
    gpu_step.noise = NoiseFromCpu(cpu_step.noise)
    cpu_step.noise = NoiseFromCpu(cpu_step.noise)
    for seed in range(3):
        cpu_loss = cpu_step(random_batch(120, seed), 1.0).item()
        gpu_loss = gpu_step(random_batch(120, seed), 1.0).item()
        assert gpu_loss == pytest.approx(cpu_loss, rel=1e-3)
    gpu_weights = gpu_step.model.state_dict()
    cpu_weights = cpu_step.model.state_dict()
    torch.testing.assert_close(gpu_weights, cpu_weights, rtol=1e-2, atol=2e-3, check_device=False)


@pytest.mark.parametrize("choices", PAIRS + NETWORK_CHOICES, ids=" ".join)
def test_the_step_never_waits_for_the_device(choices):
    step = make_step(120, *choices, "model.dropout=0.1", runtime=cuda_runtime("bf16"))
    first = step(random_batch(120, 0), 1.0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [step(random_batch(120, 0), 1.0) for _ in range(20)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses[-1] < first


@pytest.mark.parametrize("choices", PAIRS + NETWORK_CHOICES, ids=" ".join)
def test_a_cuda_graph_of_the_step_equals_the_step(choices):
    def new_step():
        settings = *choices, "model.ngrams=3", "model.dropout=0.1"
        return make_step(120, *settings, runtime=cuda_runtime("fp32"))

    def losses(step):
        return torch.stack([step(random_batch(120, seed), 1 / (1 + seed)) for seed in range(8)])

    plain_step = new_step()
    graphed_step = new_step()
    callers_random_state = torch.cuda.get_rng_state()
    replayed = losses(GraphedStep(graphed_step))
    torch.testing.assert_close(replayed, losses(plain_step), rtol=1e-3, atol=1e-3)
    # A checkpoint saves the step's random state, so the replays must have advanced it.
    assert graphed_step.generator.get_state().equal(plain_step.generator.get_state())
    assert torch.cuda.get_rng_state().equal(callers_random_state)


@pytest.mark.parametrize("arch", ["lstm", "gru", "transformer", "log-bilinear"])
def test_a_run_from_either_device_scores_alike_on_both(arch, chain_files):
    lines = (chain_files / "small.txt").read_text().splitlines()[:50]
    perplexities = {}
    for trained_on in ("cpu", "cuda"):
        settings = {"model.arch": arch, "model.dim": 32, "train.epochs": 2}
        settings |= {"train.sequences": 8, "runtime.device": trained_on}
        run = nce_lm.train(chain_files / "train.txt", settings=settings).path
        on_cpu = nce_lm.load(run, device="cpu")
        on_gpu = nce_lm.load(run, device="cuda")
        perplexities[trained_on] = on_cpu.evaluate().perplexity
        assert on_gpu.evaluate().perplexity == pytest.approx(perplexities[trained_on], rel=1e-4)
        for log_z in ("exact", "shortlist", "mean"):
            gpu_log_probs = [score.log_prob for score in on_gpu.score(lines, log_z=log_z)]
            cpu_log_probs = [score.log_prob for score in on_cpu.score(lines, log_z=log_z)]
            assert gpu_log_probs == pytest.approx(cpu_log_probs, rel=1e-3)
        assert len(on_gpu.generate(count=2, max_tokens=5)) == 2
    assert perplexities["cuda"] == pytest.approx(perplexities["cpu"], rel=0.05)


def test_a_run_resumes_on_the_gpu_and_moves_between_devices():
    command = "train", SAMPLE, "--dim", 16, "--epochs", 8, "--out", "run", "--resume", "--json"
    for device in ("cuda", "cuda", "cpu"):
        with stopping_after(3):
            run_cli(*command, "--device", device).refused(143)
    assert run_cli(*command, "--device", "cuda").json()["device"] == "cuda:0"


def test_a_forked_worker_scores_on_the_cpu(trained):
    model = nce_lm.load(trained, device="cuda", precision="fp32")
    expected = model.score("w1 w2")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        (score,) = pool.map(model.score, ["w1 w2"])
    assert score.log_prob == pytest.approx(expected.log_prob, rel=1e-4)


def test_running_out_of_memory_names_the_setting():
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(200e6 / cuda_runtime("fp32").memory())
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
    def final_loss(device):
        rows = metrics_of(vector_run(*options, "--device", device))
        return sum(row["loss"] for row in rows[-30:])

    assert final_loss("cuda") == pytest.approx(final_loss("cpu"), rel=0.03)
