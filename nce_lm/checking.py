"""`nce-lm check`: trains and scores on made-up text, and holds each device to plain torch."""

import logging
import os
import platform
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from numpy.linalg import norm

from nce_lm import __version__, api
from nce_lm.base import units
from nce_lm.base.errors import log
from nce_lm.base.progress import showing, task
from nce_lm.base.system import allowed_cores, allowed_memory
from nce_lm.config.schema import RuntimeConfig, updated
from nce_lm.core import INSTRUCTION_SET
from nce_lm.devices.processor import Cores
from nce_lm.devices.runtime import Runtime, choose_runtime, processor_name, running
from nce_lm.io.files import find_sources
from nce_lm.lm.scoring.scorer import Engine, Scorer
from nce_lm.lm.training.core_learner import FusedLearner
from nce_lm.lm.training.torch_learner import PlainLearner
from nce_lm.lm.training.trainer import count_corpus, learner_for
from nce_lm.storage.layout import BEST
from nce_lm.storage.run_folder import RunFolder
from nce_lm.text.preparation import prepare

LINES, WIDTH = 50_000, 128
_WORDS, _LINE_WORDS, _CLASSES = 10_000, 20, 50
_STEPS = 5
_HELD_OUT = 0.01
# How far each figure may be from the reference's, as a share of it.
TOLERANCES = {"updates": 0.02, "perplexity": 0.05, "scores": 1e-3}
_PLAIN = Runtime(torch.device("cpu"))


@dataclass
class Result:
    device: str
    name: str = ""
    training: str = ""  # the threads and the precision
    trained_per_second: float | None = None
    scored_per_second: float | None = None
    perplexity: float | None = None
    differences: dict[str, float] = field(default_factory=dict)
    problem: str | None = None


def machine() -> dict[str, str]:
    cuda = torch.version.cuda
    return {
        "nce-lm": __version__,
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "torch": f"{torch.__version__}, " + (f"for CUDA {cuda}" if cuda else "without CUDA"),
        "libraries": f"numpy {version('numpy')}, the core for {INSTRUCTION_SET}",
        "allowed": f"{allowed_cores()} cores and {units.size(allowed_memory())}",
    }


def check(config: RuntimeConfig) -> list[Result]:
    """The CPU comes first, and then the device that is named, or every GPU."""
    chosen = choose_runtime(config)
    gpus = torch.cuda.device_count() if config.device == "auto" and not chosen.is_cpu else 0
    devices = dict.fromkeys(["cpu", *(f"cuda:{n}" for n in range(gpus)), str(chosen.device)])
    results = [Result(device) for device in devices]
    with tempfile.TemporaryDirectory() as folder:
        texts = _write_texts(Path(folder))
        for result in results:
            try:
                with task(f"Checking {result.device}"), _aside(folder):
                    _measure(result, results[0], replace(config, device=result.device), *texts)
            except Exception as error:  # whatever a driver raises belongs in the report
                result.problem = f"{type(error).__name__}: {error}".partition("\n")[0]
    return results


def _measure(result: Result, cpu: Result, config: RuntimeConfig, train: Path, valid: Path) -> None:
    result.name = _name_of(result.device)
    settings = {f"runtime.{key}": value for key, value in vars(config).items()}
    settings |= {"model.dim": WIDTH, "train.epochs": 1, "train.sequences": 32}
    settings |= {"noise.samples": 512}
    model = api.train(train, valid=valid, out=train.parent / result.device, settings=settings)
    report = (run := RunFolder(model.path)).report or {}
    result.trained_per_second = report["tokens_per_second"]
    result.training = f"{report['precision']}, with --threads {report['threads']}"
    result.perplexity = perplexity = report["valid"]["perplexity"]
    with running(replace(config, precision="fp32")) as runtime:
        updates = _updates(run, train, runtime)
        scorer, text = Scorer(replace(Engine.load(run, runtime), in_fp32=True)), train.read_bytes()
        scores = scorer.lines(valid.read_bytes()).log_probs
        began, tokens = time.perf_counter(), scorer.lines(text).token_counts.sum()
        result.scored_per_second = float(tokens / (time.perf_counter() - began))
        plain = Scorer(replace(Engine.load(run, _PLAIN), may_use_core=False))
        expected = plain.lines(valid.read_bytes()).log_probs
    pairs = {"updates": updates, "scores": [(scores, expected)]}
    if cpu is not result and cpu.perplexity:
        pairs["perplexity"] = [(np.array(perplexity), np.array(cpu.perplexity))]
    for name, each in pairs.items():
        shares = [norm(x - y) / norm(y) for x, y in each if y.any()]
        result.differences[name] = float(np.max(shares))
    if wrong := [name for name, x in result.differences.items() if not x <= TOLERANCES[name]]:
        result.problem = f"it differs too much from the reference in its {' and '.join(wrong)}"


def _updates(run: RunFolder, train: Path, runtime: Runtime) -> list[tuple[np.ndarray, np.ndarray]]:
    """To the run's weights in a few more steps there, and in as many plain ones on the CPU. A GPU
    draws other random numbers, and batch noise needs none.
    """
    noise = {} if runtime.is_cpu else {"noise.name": "batch"}
    plan, before = updated(run.config, {"model.dropout": 0, **noise}), run.tensors(BEST).arrays
    corpus = prepare(find_sources([train]), plan, hold_out=False, thins="near")
    counts, updates = count_corpus(corpus, plan, runtime.threads), []
    plain, own = (
        PlainLearner(corpus, plan, _PLAIN),
        learner_for(corpus, plan, Cores(runtime.threads) if runtime.is_cpu else runtime, counts),
    )
    if isinstance(own, FusedLearner):  # both must have the same noise
        noises = (torch.from_numpy(own.draws(step)[0]) for step in count(1))
        vars(plain.plain.noise)["draw"] = lambda *_: next(noises)
    for learner in (own, plain):
        learner.counts = counts
        learner.load_weights(before)
        for _ in range(_STEPS):
            learner.learn(0.9)
        updates.append([learner.weights()[name] - x for name, x in before.items()])
    return [*zip(*updates, strict=True)]


def _write_texts(folder: Path) -> tuple[Path, Path]:
    """Each word's class leans on that of the word before, and words follow Zipf's law in it."""
    random, shape = np.random.default_rng(0), (LINES, _LINE_WORDS)
    classes = random.geometric(0.3, shape).cumsum(1) % _CLASSES
    ranks = ((_WORDS // _CLASSES) ** random.random(shape)).astype(int)
    paths = folder / "train.txt", folder / "valid.txt"
    parts = np.split(ranks * _CLASSES + classes, [int((1 - _HELD_OUT) * LINES)])
    for path, lines in zip(paths, parts, strict=True):
        np.savetxt(path, lines, "%d")
    return paths


def _name_of(device: str) -> str:
    if device == "cpu":
        return processor_name()
    facts = torch.cuda.get_device_properties(device)
    return f"{facts.name}, {units.size(facts.total_memory)}"


@contextmanager
def _aside(folder: str) -> Iterator[None]:
    """The made-up text is kept out of the user's cache, and what a run says of it out of sight."""
    with ExitStack() as stack:
        stack.enter_context(showing(None))
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.ERROR)
        stack.enter_context(mock.patch.dict(os.environ, NCE_LM_CACHE=folder))
        yield
