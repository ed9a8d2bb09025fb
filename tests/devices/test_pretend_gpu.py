"""Runs each command on the pretend GPU of tests/pretend_cuda.py, and imitates a GPU's failures."""

import multiprocessing
import pickle
import re
from unittest import mock

import pytest
import torch
from helpers import ROOT, SAMPLE, TINY, labelled, run_cli, stopping_after, write, write_labelled
from model_helpers import NETWORK_CHOICES, SAMPLERS
from pretend_cuda import GPU, PretendCuda

import nce_lm
from nce_lm import checking, core
from nce_lm.config.schema import RuntimeConfig
from nce_lm.devices.distributed import DistributedRanks
from nce_lm.devices.ranks import RankInfo
from nce_lm.devices.torch_runtime import TorchRuntime
from nce_lm.devices.torch_setup import computing_on, start_torch_runtime
from nce_lm.lm.training.torch_learner import TorchLearner

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu.py uses the real one")
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nMore."


@pytest.fixture
def gpu(trained, monkeypatch):
    """A pretend GPU. This asks for `trained` so that that run is made first, on the CPU."""
    # The matrix product that times a GPU would take seconds on a CPU.
    monkeypatch.setattr(TorchRuntime, "measure_flops", lambda _: 1e11)
    with PretendCuda(monkeypatch) as mode:
        yield mode


def test_the_pretence_keeps_cudas_rules(gpu):
    on_cpu = torch.ones(2)
    on_gpu = torch.ones(2).to(GPU) * 2
    assert on_gpu[:1].device == GPU
    assert on_gpu.cpu().numpy().tolist() == [2, 2]
    mistakes = [
        on_gpu.numpy,
        on_gpu.pin_memory,
        lambda: on_cpu + on_gpu,
        lambda: on_cpu[on_gpu.long()],
    ]
    for mistake in mistakes:
        with pytest.raises((RuntimeError, TypeError, AssertionError)):
            mistake()


@pytest.mark.parametrize(
    "choices",
    [*NETWORK_CHOICES, *SAMPLERS[:3], ("objective.name=softmax",), ("objective.name=binary",)],
    ids=" ".join,
)
def test_training_takes_the_gpu(choices, gpu):
    settings = [f"--set={choice}" for choice in choices]
    assert run_cli("train", SAMPLE, *TINY, *settings, "--json").json()["device"] == "cuda:0"


def test_its_speed_is_measured_on_the_gpu(monkeypatch):
    with (
        PretendCuda(monkeypatch) as gpu,
        start_torch_runtime(RuntimeConfig(device="cuda")) as runtime,
    ):
        before = gpu.calls
        assert runtime.measure_flops() > 0
        assert gpu.calls > before


def test_a_run_resumes_and_is_trained_further(gpu):
    command = "train", SAMPLE, "--dim", 8, "--epochs", 1, "--out", "run", "--resume"
    with stopping_after(2):
        run_cli(*command).refused(143)
    assert "Resuming" in run_cli(*command).succeeded().err
    assert run_cli("train", SAMPLE, "--init-from", "run", "--json").json()["device"] == "cuda:0"


@pytest.mark.parametrize(
    "command",
    [
        "eval text",
        "eval text --context stream",
        "score text",
        "score text --log-z shortlist --leave-out --format surprisal",
        "filter text --keep 50% --by junk",
        "rescore list --format kaldi",
        "generate --temperature 0 --max-tokens 3",
        "export --out m.ncelm --overwrite",
        "export --out m.arpa --overwrite",
    ],
)
def test_a_command_gives_on_the_gpu_what_it_gives_on_the_cpu(command, gpu, trained):
    write("w1 w2 w3\nw2 oops\n", "text")
    write("a-1 w1 w2\n", "list")
    if "export" not in command:
        command += " --precision fp32"

    def words_and_numbers(device):
        output = run_cli(*command.split(), "-m", trained, "--device", device).succeeded().out
        pieces = re.split(r"(\d[\d,]*\.?\d*)", output)
        return pieces[::2], [float(number.replace(",", "")) for number in pieces[1::2]]

    gpu_words, gpu_numbers = words_and_numbers("cuda")
    cpu_words, cpu_numbers = words_and_numbers("cpu")
    assert gpu.calls > 10
    assert gpu_words == cpu_words
    assert gpu_numbers == pytest.approx(cpu_numbers, rel=0.01)


def test_interpolate_runs(gpu, trained):
    members = trained, ROOT / "tests/stored/v2-transformer"
    run_cli("interpolate", *members, "--valid", write("w1 the\n"), "--out=m").succeeded()


@pytest.mark.parametrize("options", [(), ("--arch", "cbow", "--subwords", "3-4")])
def test_word_vectors_are_trained_on_the_gpu(options, gpu, topics):
    command = "vectors", "train", topics, *TINY, "--device", "cuda", *options, "--json"
    assert run_cli(*command).json()["device"] == "cuda:0"


def test_a_classifier_is_trained_on_a_machine_with_a_gpu(gpu):
    run_cli("classifier", "train", write_labelled(labelled(50))).succeeded()


def test_check_tries_the_cpu_and_the_gpu(gpu, monkeypatch):
    monkeypatch.setattr(checking, "LINES", 600)
    monkeypatch.setitem(checking.WIDTHS, "cuda", checking.WIDTHS["cpu"])
    monkeypatch.setattr(checking, "OTHER_GPU_WIDTHS", (64,))
    monkeypatch.setitem(checking.TOLERANCES, "perplexity", 0.3)  # after so few steps
    results = run_cli("check", "--json").json()["devices"]
    assert [result["device"] for result in results] == ["cpu", "cuda:0"]


def test_auto_scores_in_the_core_unless_there_is_much_arithmetic(gpu, trained):
    text = write("w1 w2\n")
    run_cli("score", "-m", trained, text).succeeded()
    model = nce_lm.load(trained)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.map(model.score, ["w1"]) == [model.score("w1")]
    assert not gpu.calls
    run_cli("score", "-m", trained, text, "--log-z", "exact").succeeded()
    assert gpu.calls


def test_a_worker_that_cannot_start_cuda_scores_on_the_cpu(gpu, trained, monkeypatch):
    model = nce_lm.load(trained, device="cuda", precision="fp32")
    expected = model.score("w1 w2")
    gpu.fault = "Cannot re-initialize CUDA in forked subprocess"
    monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=RuntimeError(gpu.fault)))
    score = pickle.loads(pickle.dumps(model)).score("w1 w2")
    assert score.log_prob == pytest.approx(expected.log_prob, rel=1e-4)


def test_a_gpu_that_torch_has_no_kernels_for_is_passed_over(gpu):
    gpu.fault = NO_KERNEL
    outcome = run_cli("train", SAMPLE, *TINY, "--json")
    assert outcome.json()["device"] == "cpu"
    assert "CUDA 12.6" in outcome.err
    run_cli("train", SAMPLE, "--device", "cuda").refused(1, "no kernel image", "CUDA 12.6")


def test_only_recurrent_layers_change_their_precision(gpu):
    cudnn = torch.backends.cudnn
    with torch.backends.flags(fp32_precision="tf32"), computing_on(GPU, None):
        assert (cudnn.rnn.fp32_precision, cudnn.conv.fp32_precision) == ("ieee", "tf32")
    assert cudnn.rnn.fp32_precision == "tf32"


@pytest.mark.parametrize(
    ("cudnn", "hip", "capability", "expected"),
    [
        (91300, None, (8, 0), torch.bfloat16),
        (91002, None, (9, 0), torch.float32),
        (91300, None, (7, 0), torch.float32),
        (3004000, "6.4", (9, 4), torch.float32),  # ROCm gives MIOpen's version as cuDNN's.
    ],
)
def test_an_lstm_gets_a_precision_that_the_fused_kernel_has(
    cudnn, hip, capability, expected, gpu, monkeypatch
):
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: cudnn)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    # The pretend device's autocast casts nothing, so the step cannot go on beyond the kernel.
    kernel = mock.Mock(side_effect=NotImplementedError)
    monkeypatch.setattr(torch, "lstm", kernel)
    with pytest.raises(NotImplementedError):
        run_cli("train", SAMPLE, *TINY, "--device", "cuda", "--precision", "bf16")
    inputs, state, weights = kernel.call_args.args
    assert {tensor.dtype for tensor in (inputs, *state, *weights)} == {expected}


def test_nccl_fails_at_the_start_and_with_its_whole_error(gpu, monkeypatch):
    def all_reduce(*_, **__):
        raise RuntimeError("NCCL error.\nLast error:\nError while creating /dev/shm/nccl-a")

    for name in ("init_process_group", "new_group"):
        monkeypatch.setattr(torch.distributed, name, lambda *_, **__: None)
    monkeypatch.setattr(torch.distributed, "all_reduce", all_reduce)
    with (
        pytest.raises(nce_lm.NceLmError, match="(?s)--shm-size.*/dev/shm/nccl-a"),
        DistributedRanks(RankInfo(0, 2, 0, 2)).connected(GPU),
    ):
        pass


def test_a_wide_model_is_trained_by_the_core_in_its_fastest_precision(monkeypatch):
    monkeypatch.setattr(TorchLearner, "__init__", None)  # so that training by torch would fail
    report = run_cli("train", SAMPLE, "--dim", 512, "--epochs", 0.05, "--json").json()
    assert report["precision"] == ("bf16" if core.HAS_FAST_BF16 else "fp32")
