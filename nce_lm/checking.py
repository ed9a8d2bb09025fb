"""The work of `nce-lm check`, which tests that this machine's devices compute correctly.

Each device trains a small model on made-up text, and scores with it. These results are compared
with a reference:

    updates       how a few more training steps change the weights, against plain torch on the CPU
    bf16 updates  the same for steps in bf16, if that is the precision that the device trains in
    scores        the lines' log-probabilities, against plain torch on the CPU
    perplexity    that of a GPU's model, against that of the model that the CPU trained
"""

import logging
import os
import platform
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from numpy.linalg import norm

from nce_lm import __version__
from nce_lm.api.training import train
from nce_lm.base import units
from nce_lm.base.arrays import Array
from nce_lm.base.errors import log
from nce_lm.base.names import option
from nce_lm.base.progress import progress_task, showing_progress
from nce_lm.config.keys import with_settings
from nce_lm.config.schema import RuntimeConfig
from nce_lm.core import INSTRUCTION_SET
from nce_lm.devices.cuda import recurrent_dtype
from nce_lm.devices.limits import allowed_cores, allowed_memory
from nce_lm.devices.runtime import CoreRuntime, Runtime
from nce_lm.devices.torch_runtime import TorchRuntime
from nce_lm.devices.torch_setup import choose_runtime, describe_cpu, start_torch_runtime
from nce_lm.io.files import find_sources
from nce_lm.lm.backends.base import Compute
from nce_lm.lm.backends.choosing import make_backend
from nce_lm.lm.backends.pytorch import TorchBackend
from nce_lm.lm.loading import load_language_model
from nce_lm.lm.scoring.scorer import Scorer
from nce_lm.lm.training.core_learner import CoreLearner
from nce_lm.lm.training.counts import count_corpus
from nce_lm.lm.training.torch_learner import TorchLearner
from nce_lm.lm.training.trainer import make_learner
from nce_lm.storage.layout import BEST
from nce_lm.storage.run_folder import RunFolder
from nce_lm.text.preparation import prepare_corpus

LINES = 50_000  # Of the made-up text.
# The model's width on each type of device.
WIDTHS = {"cpu": 128, "cuda": 512}
# cuDNN chooses its kernels by the width. So a GPU's updates are also compared at these widths,
# which a plan chooses for a small corpus and for a billion words.
OTHER_GPU_WIDTHS = (128, 1024)
# How far each result may be from the reference's, as ‖result - reference‖ / ‖reference‖.
# The optimizers give a tiny gradient as large a step as any, so bf16 moves the updates by about 8%.
TOLERANCES = {"updates": 0.02, "bf16 updates": 0.3, "perplexity": 0.05, "scores": 1e-3}

_VOCABULARY_SIZE = 10_000
_WORD_CLASSES = 50
_WORDS_PER_LINE = 20
_HELD_OUT_FRACTION = 0.01

_COMPARED_STEPS = 5
_BUDGET_SPENT = 0.9  # The compared steps take the learning rate of this point in a run.
_PLAIN_CPU = TorchRuntime(torch.device("cpu"))


@dataclass
class DeviceResult:
    """What was found out about one device. It is filled in as far as the check gets."""

    device: str
    name: str = ""
    training: str = ""  # The precision and the threads that it trained with.
    trained_per_second: float | None = None  # In tokens.
    scored_per_second: float | None = None
    perplexity: float | None = None
    differences: dict[str, float] = field(default_factory=dict)  # By the keys of TOLERANCES.
    problem: str | None = None  # Why it failed, if it did.


class _Texts(NamedTuple):
    train: Path
    valid: Path


def describe_machine() -> dict[str, str]:
    """Return the versions and the limits that a bug report needs."""
    cuda = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    if torch.cuda.is_available():
        cuda += f", with cuDNN {torch.backends.cudnn.version()}"
    return {
        "nce-lm": __version__,
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "torch": f"{torch.__version__}, {cuda}",
        "libraries": f"numpy {version('numpy')}, the core for {INSTRUCTION_SET}",
        "allowed": f"{allowed_cores()} cores and {units.format_size(allowed_memory())}",
    }


def check_devices(config: RuntimeConfig) -> list[DeviceResult]:
    """Check the CPU, and then the device that `config` names or, with `auto`, every GPU."""
    results = [DeviceResult(device) for device in _list_devices(config)]
    cpu_result = results[0]
    with tempfile.TemporaryDirectory() as folder:
        texts = _write_texts(Path(folder))
        for result in results:
            on_device = replace(config, device=result.device)
            try:
                with progress_task(f"Checking {result.device}"), _quiet_with_private_cache(folder):
                    _check_device(result, on_device, texts, cpu_result.perplexity)
            except Exception as error:  # Whatever a driver raises belongs in the report.
                result.problem = f"{type(error).__name__}: {error}".partition("\n")[0]
    return results


def _list_devices(config: RuntimeConfig) -> list[str]:
    chosen = choose_runtime(config)
    if chosen.is_cpu:
        return ["cpu"]
    if config.device == "auto":
        return ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    return ["cpu", str(chosen.device)]


def _check_device(
    result: DeviceResult, config: RuntimeConfig, texts: _Texts, cpu_perplexity: float | None
) -> None:
    """Fill in the result. `cpu_perplexity` is None unless the CPU has already trained its model."""
    result.name = _device_name(result.device)
    device = torch.device(config.device)
    run = _train(config, texts, WIDTHS[device.type])
    report = run.report
    result.trained_per_second = report["tokens_per_second"]
    result.training = f"{report['precision']}, with {option('--threads', report['threads'])}"
    result.perplexity = report["valid"]["perplexity"]

    runs = [run]
    if device.type == "cuda":
        runs += [_train(config, texts, width) for width in OTHER_GPU_WIDTHS]
    if report["precision"] == "bf16":
        with start_torch_runtime(replace(config, precision="bf16")) as runtime:
            result.differences["bf16 updates"] = _compare_all_updates(runs, texts.train, runtime)
        if recurrent_dtype(device, torch.bfloat16) != torch.bfloat16:
            result.training += "; the LSTM is in tf32, since bf16 needs cuDNN 9.13"

    model = load_language_model(run)
    with start_torch_runtime(replace(config, precision="fp32")) as runtime:
        result.differences["updates"] = _compare_all_updates(runs, texts.train, runtime)
        scorer = Scorer(make_backend(model, Compute(runtime.threads, runtime, allows_int8=False)))
        scores = scorer.score_lines(texts.valid.read_bytes()).log_probs
        result.scored_per_second = _tokens_per_second(scorer, texts.train.read_bytes())
        reference = Scorer(TorchBackend(model, Compute(_PLAIN_CPU.threads, _PLAIN_CPU)))
        reference_scores = reference.score_lines(texts.valid.read_bytes()).log_probs

    result.differences["scores"] = _largest_difference([(scores, reference_scores)])
    if cpu_perplexity:
        difference = abs(report["valid"]["perplexity"] - cpu_perplexity) / cpu_perplexity
        result.differences["perplexity"] = difference
    # The test is negated so that a difference of NaN fails too.
    failed = [name for name, size in result.differences.items() if not size <= TOLERANCES[name]]
    if failed:
        result.problem = f"it differs too much from the reference in its {' and '.join(failed)}"


def _train(config: RuntimeConfig, texts: _Texts, width: int) -> RunFolder:
    settings = {f"runtime.{name}": value for name, value in vars(config).items()}
    settings |= {"model.dim": width, "train.epochs": 1, "train.sequences": 32, "noise.samples": 512}
    out = texts.train.parent / f"{config.device}-{width}"
    return RunFolder(train(texts.train, valid=texts.valid, out=out, settings=settings).path)


def _tokens_per_second(scorer: Scorer, text: bytes) -> float:
    began = time.perf_counter()
    tokens = scorer.score_lines(text).token_counts.sum()
    return float(tokens / (time.perf_counter() - began))


def _compare_all_updates(runs: list[RunFolder], train_file: Path, runtime: TorchRuntime) -> float:
    """Return the largest of the runs' differences, or NaN if any of them is."""
    return float(np.max([_compare_updates(run, train_file, runtime) for run in runs]))


def _compare_updates(run: RunFolder, train_file: Path, runtime: TorchRuntime) -> float:
    """Train the run's weights a little further, both on the device and in plain torch on the CPU.

    Return the largest relative difference between the two updates to any array of weights.
    """
    # Both must take the same steps. So there is no dropout and, since a GPU draws other random
    # numbers than the CPU does, it gets batch noise, which needs none.
    plan = with_settings(run.config, {"model.dropout": 0})
    if not runtime.is_cpu:
        plan = with_settings(plan, {"noise.name": "batch"})
    # Training drops near copies of lines too, so this is the corpus that the run had.
    corpus = prepare_corpus(find_sources([train_file]), plan, hold_out=False, thinning="near")
    counts = count_corpus(corpus, plan, runtime.threads)
    reference = TorchLearner(corpus, plan, _PLAIN_CPU)
    checked_runtime: Runtime = runtime
    if runtime.is_cpu:
        checked_runtime = CoreRuntime(runtime.threads, uses_bf16=runtime.precision == "bf16")
    checked = make_learner(corpus, plan, checked_runtime, counts)
    if isinstance(checked, CoreLearner):
        # The core has its own random numbers, so the reference's `draw` is replaced by one that
        # gives the core's noise words for step 1, 2 and so on.
        no_inputs = np.zeros(0, np.int32)  # Shared noise does not depend on them.
        noises = (torch.from_numpy(checked.draw_noise(step, no_inputs)).long() for step in count(1))
        vars(reference.torch_step.noise)["draw"] = lambda *_: next(noises)

    before = run.tensors(BEST).arrays
    updates = []
    for learner in (checked, reference):
        learner.counts = counts
        learner.load_weights(before)
        for _ in range(_COMPARED_STEPS):
            learner.learn(_BUDGET_SPENT)
        after = learner.weights()
        updates.append([after[name] - before[name] for name in before])
    checked_updates, reference_updates = updates
    return _largest_difference(zip(checked_updates, reference_updates, strict=True))


def _largest_difference(pairs: Iterable[tuple[Array, Array]]) -> float:
    """Return the largest ‖result - reference‖ / ‖reference‖, passing over a reference of zeros."""
    differences = [
        norm(result - reference) / norm(reference) for result, reference in pairs if reference.any()
    ]
    return float(np.max(differences))


def _write_texts(folder: Path) -> _Texts:
    """Make up a text that a model can learn something from, and split it in two.

    A word is a number. Its class is most likely one of the few after that of the word before, and
    within a class the words follow Zipf's law.
    """
    random = np.random.default_rng(0)
    shape = (LINES, _WORDS_PER_LINE)
    classes = random.geometric(0.3, shape).cumsum(axis=1) % _WORD_CLASSES
    words_per_class = _VOCABULARY_SIZE // _WORD_CLASSES
    frequency_ranks = (words_per_class ** random.random(shape)).astype(int)
    words = frequency_ranks * _WORD_CLASSES + classes
    train_lines = int((1 - _HELD_OUT_FRACTION) * LINES)
    texts = _Texts(folder / "train.txt", folder / "valid.txt")
    np.savetxt(texts.train, words[:train_lines], "%d")
    np.savetxt(texts.valid, words[train_lines:], "%d")
    return texts


def _device_name(device: str) -> str:
    if device == "cpu":
        return describe_cpu()
    properties = torch.cuda.get_device_properties(device)
    return f"{properties.name}, {units.format_size(properties.total_memory)}"


@contextmanager
def _quiet_with_private_cache(cache_folder: str) -> Iterator[None]:
    """Hide a run's progress and messages, and keep the made-up text out of the user's cache."""
    with ExitStack() as stack:
        stack.enter_context(showing_progress(None))
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.ERROR)
        stack.enter_context(mock.patch.dict(os.environ, NCE_LM_CACHE=cache_folder))
        yield
