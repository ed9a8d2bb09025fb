"""What the sections share: the setting, the timers and the layout of results."""

import argparse
import atexit
import io
import json
import os
import platform
import statistics
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import time
import venv
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray

import nce_lm
from nce_lm import core
from nce_lm.base import units
from nce_lm.base.system import allowed_memory
from nce_lm.base.workers import cached_property
from nce_lm.cli.train import assigned
from nce_lm.config.schema import Config, RuntimeConfig, updated
from nce_lm.devices.processor import Cores
from nce_lm.devices.runtime import Runtime, choose_runtime, processor_name, running
from nce_lm.io.files import find_sources
from nce_lm.lm.scoring.scorer import Engine
from nce_lm.lm.training.core_learner import can_fuse
from nce_lm.lm.training.plan import make_plan
from nce_lm.lm.training.trainer import count_corpus, learner_for
from nce_lm.storage.run import Run
from nce_lm.text.preparation import Corpus, prepare

NCE_LM = [sys.executable, "-m", "nce_lm"]


@dataclass(frozen=True)
class Trained:
    report: dict[str, Any]
    memory: int  # without mapped files


def check_corpus(parser: argparse.ArgumentParser, corpus: Path) -> None:
    for name in ("train.txt", "valid.txt", "test.txt"):
        if not (corpus / name).is_file():
            parser.error(f"{corpus} has no {name}")


@dataclass(eq=False)
class Bench:
    corpus: Path
    scratch: Path
    epochs: float | None  # None leaves them to the plan
    seconds: float = 0  # for each timing
    repeats: int = 1
    times: Sequence[str] = ()  # limits to train under
    unseen: Path | None = None  # a long text to score
    earlier: str | None = None  # a commit to compare with
    speech: Path | None = None  # n-best lists
    audio: Path | None = None  # recordings
    other: Path | None = None  # a second corpus
    labelled: Path | None = None  # web lines
    blimp: Path | None = None  # minimal pairs
    peers: Sequence[str] = ()  # more sizes and orders for sentencepiece and KenLM
    sets: Sequence[Path] = ()  # of labelled text
    lid: Path | None = None  # fastText's model of languages
    tuning: int = 300  # seconds, for fastText

    def __post_init__(self) -> None:
        self.train, self.valid, self.test = (
            self.corpus / f"{split}.txt" for split in ("train", "valid", "test")
        )
        self.seeds, self.time = range(self.repeats), (*self.times, "15")[0]
        atexit.register((stack := ExitStack()).close)
        self.runtime = stack.enter_context(running(RuntimeConfig(), training=True))
        # Every word is kept, as the peers keep it.
        self.config = updated(Config(), {"vocabulary.min_count": 1, "train.epochs": self.epochs})

    def empty_the_cache(self) -> Path:
        os.environ["NCE_LM_CACHE"] = folder = tempfile.mkdtemp(dir=self.scratch)
        return Path(folder)

    @cached_property
    def earlier_command(self) -> list[object]:
        git = "git", "-C", Path(__file__).parents[2], "archive", self.earlier
        with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(git))) as tar:
            tar.extractall(code := self.scratch / "earlier", filter="data")
        # In an environment of its own, which borrows those of our packages that suit it.
        venv.create(own := self.scratch / "environment", symlinks=True)
        site = next(own.glob("lib/*/site-packages"))
        (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        subprocess.run([own / "bin/python", "-m", "pip", "install", "--quiet", code], check=True)
        return [own / "bin/python", "-P", "-m", "nce_lm"]

    def train_model(
        self, *options: object, corpus: Path | None = None, command: Sequence[object] = NCE_LM
    ) -> Trained:
        """By the command line, from raw text, for the bench's epochs unless given a budget.
        Another corpus holds out a part of itself.
        """
        self.empty_the_cache()
        texts = [corpus] if corpus else [self.train, "--valid", self.valid]
        out = tempfile.mkdtemp(dir=self.scratch)
        has_budget = "--time" in options or "--epochs" in options
        epochs = ["--epochs", self.epochs] if self.epochs and not has_budget else []
        settings = ["--test", self.test, "--min-count", 1, *epochs, "--out", out, *options]
        finished = execute([*command, "train", *texts, *settings, "--json"])
        return Trained(json.loads(finished.output), finished.own_memory)

    def write(self, name: str, lines: list[str]) -> Path:
        (path := self.scratch / f"{name}.txt").write_text("\n".join(lines) + "\n", "utf-8")
        return path

    def prepare(self, path: Path, *assignments: str) -> Corpus:
        self.empty_the_cache()
        config = updated(self.config, assigned(assignments))
        return prepare(find_sources([path]), config, hold_out=False, workers=self.runtime.threads)

    def plan(self, corpus: Corpus, *assignments: str) -> Config:
        """The default settings for this corpus and the budget, but for those."""
        config = updated(self.config, assigned(assignments))
        shape = len(corpus.text.ids), len(corpus.vocabulary)
        return make_plan(config, *shape, self.runtime).config

    def stepper(self, corpus: Corpus, plan: Config, threads: int = 0) -> Callable[[], object]:
        """A function that fetches a batch and trains on it, as the trainer does."""
        runtime = replace(self.runtime, threads=threads or self.runtime.threads)
        counts = count_corpus(corpus, plan, runtime.threads) if plan.model.ngrams else None
        if can_fuse(plan, runtime):
            runtime = Cores(runtime.threads, core.HAS_FAST_BF16)
        (learner := learner_for(corpus, plan, runtime, counts)).counts = counts
        return partial(learner.learn, 0.7)

    def load(self, trained: Trained) -> Engine:
        return Engine.load(Run(Path(trained.report["run"])), choose_runtime(RuntimeConfig()))

    def autocast(self) -> torch.autocast:
        """For a peer, so that it has the precision that nce-lm trains in."""
        return torch.autocast(
            self.runtime.device.type, torch.bfloat16, self.runtime.precision == "bf16"
        )

    def seconds_per_call(self, call: Callable[[], object]) -> float:
        """The median over about `seconds`, after a call to warm up."""
        times: list[float] = []
        while sum(times[1:]) < self.seconds or len(times) < 2:
            start = time.perf_counter()
            call()
            self.runtime.synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])

    def seconds_in_turns(self, *calls: Callable[[], object]) -> list[float]:
        """For each call. They take turns, so that a machine's slow spells fall on all alike."""
        rounds = [[self.seconds_per_call(call) for call in calls] for _ in range(3)]
        return [statistics.median(column) for column in zip(*rounds, strict=True)]


@dataclass(frozen=True)
class Finished:
    output: str
    seconds: float
    memory: int  # the peak over the process and its workers, with mapped files
    own_memory: int  # the same without mapped files, such as the ids and the libraries


def limit_of(time: str, peer_seconds: float) -> float:
    """The seconds that one of `--times` stands for."""
    time = time.removeprefix("earlier:")
    return round(float(time[:-1]) * peer_seconds if time[-1] == "x" else float(time), 1)


def execute(command: Sequence[object], stdin: Path | None = None) -> Finished:
    with (
        tempfile.TemporaryFile("w+") as output,
        tempfile.TemporaryFile("w+") as errors,
        (stdin or Path(os.devnull)).open("rb") as source,
    ):
        start = time.perf_counter()
        process = psutil.Popen(list(map(str, command)), stdin=source, stdout=output, stderr=errors)
        memory = own_memory = 0
        while process.poll() is None:
            total, own = _memory_of(process)
            memory, own_memory = max(memory, total), max(own_memory, own)
            with suppress(psutil.TimeoutExpired):
                process.wait(0.05)
        seconds = time.perf_counter() - start
        if process.returncode:
            errors.seek(0)
            sys.exit(f"{' '.join(map(str, command))} failed:\n{errors.read()}")
        output.seek(0)
        return Finished(output.read(), seconds, memory, own_memory)


def seconds_of(command: Sequence[object], stdin: Path) -> float:
    """Unlike `execute`, it takes no time from the command to watch its memory."""
    with stdin.open("rb") as source, tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        subprocess.run([*map(str, command)], stdin=source, stdout=output, stderr=output, check=True)
        return time.perf_counter() - start


def auc(values: NDArray[Any], is_junk: NDArray[np.bool_]) -> float:
    """The chance that junk has a higher value than other text. A tie counts as a half."""
    others = np.sort(values[~is_junk])
    below = [others.searchsorted(values[is_junk], side) for side in ("left", "right")]
    return float(np.mean(below) / len(others))


def show(label: str, figures: str) -> None:
    print(f"{label:<33} {figures}", flush=True)


def describe_machine(runtime: Runtime) -> str:
    return (
        f"{processor_name()}, "
        f"{units.size(allowed_memory())}; {runtime.describe()}, "
        f"{runtime.measure_flops() / 1e9:,.0f} GFLOP/s\n"
        f"nce-lm {nce_lm.__version__}, torch {torch.__version__}, "
        f"Python {platform.python_version()}"
    )


def _memory_of(process: psutil.Process) -> tuple[int, int]:
    """Pages that workers share with their parent are counted for each, which errs high."""
    total = own = 0
    with suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            usage = member.memory_info()
            total += usage.rss
            own += usage.rss - getattr(usage, "shared", 0)
    return total, own
