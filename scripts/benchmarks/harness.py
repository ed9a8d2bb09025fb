"""`Bench`, which every section is given: the corpus, the options and a scratch folder."""

import argparse
import atexit
import io
import json
import os
import statistics
import subprocess
import sysconfig
import tarfile
import tempfile
import time
import venv
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.commands import NCE_LM, REPOSITORY, Command, run_command
from benchmarks.timing import measure_in_turns
from nce_lm.base.properties import cached_property
from nce_lm.config.schema import RuntimeConfig
from nce_lm.devices.torch_setup import start_torch_runtime

EARLIER_PREFIX = "earlier:"  # One of --times that starts with it is for --earlier's commit.

_DEFAULT_TRAINING_SECONDS = "15"
_MAX_BRIEF_ROUNDS = 3


@dataclass(frozen=True)
class TrainedModel:
    """A language model that `Bench.train_model` has left in the scratch folder."""

    report: dict[str, Any]  # what `nce-lm train --json` printed
    peak_private_memory: int  # the bytes that training took, without mapped files

    @property
    def folder(self) -> Path:
        return Path(self.report["run"])

    @property
    def valid_perplexity(self) -> float:
        return self.report["valid"]["perplexity"]

    @property
    def test_perplexity(self) -> float:
        return self.report["test"]["perplexity"]

    @property
    def seconds(self) -> float:
        """The time from raw text to the saved model."""
        return self.report["seconds"]


@dataclass(eq=False)  # It hashes by identity, so that models can be cached for each bench.
class Bench:
    """The setting of one run of the benchmark. Each field's comment starts with its option."""

    corpus: Path  # a folder with train.txt, valid.txt and test.txt
    scratch: Path  # a temporary folder, for whatever a section writes
    _: KW_ONLY
    epochs: float | None  # --epochs; None leaves them to the plan
    seconds_per_timing: float = 0  # --seconds
    num_seeds: int = 1  # --seeds
    time_limits: Sequence[str] = ()  # --times; see `parse_time_limit`
    unseen_text: Path | None = None  # --unseen: a long text to score
    earlier_commit: str | None = None  # --earlier
    nbest_folder: Path | None = None  # --speech
    audio_folder: Path | None = None  # --audio
    other_corpus: Path | None = None  # --other: a second folder like `corpus`
    web_lines_folder: Path | None = None  # --labelled
    blimp_folder: Path | None = None  # --blimp
    ccnet_variants: Sequence[str] = ()  # --peers: each is "vocabulary size,n-gram order"
    classifier_sets: Sequence[Path] = ()  # --sets: folders of labelled text, or of other tasks
    teacher: str = ""  # --teacher
    lid_model: Path | None = None  # --lid: fastText's model for language identification
    turbo_folder: Path | None = None  # --turbo: where fasttext-turbo is installed
    autotune_seconds: int = 300  # --tuning
    is_brief: bool = False  # --brief: fewer rounds, and none of a section's slowest rows

    def __post_init__(self) -> None:
        self.train = self.corpus / "train.txt"
        self.valid = self.corpus / "valid.txt"
        self.test = self.corpus / "test.txt"
        self.seeds = range(self.num_seeds)
        # Sections that train under only one time limit take the first.
        self.time_limit = self.time_limits[0] if self.time_limits else _DEFAULT_TRAINING_SECONDS
        # This process is tuned as `nce-lm train` tunes its own, until it exits.
        cleanup = ExitStack()
        atexit.register(cleanup.close)
        self.runtime = cleanup.enter_context(start_torch_runtime(RuntimeConfig(), training=True))

    def write_lines(self, name: str, lines: Sequence[str]) -> Path:
        """Write `name`.txt in the scratch folder, replacing any such file, and return its path."""
        path = self.scratch / f"{name}.txt"
        path.write_text("\n".join(lines) + "\n", "utf-8")
        return path

    def make_folder(self) -> Path:
        """Return a new, empty folder inside the scratch folder."""
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def use_empty_cache(self) -> Path:
        """Point nce-lm at a new corpus cache, so that it starts from raw text, and return it."""
        folder = self.make_folder()
        os.environ["NCE_LM_CACHE"] = str(folder)
        return folder

    def train_model(
        self, *options: object, text: Path | None = None, program: Command = NCE_LM
    ) -> TrainedModel:
        """Train a language model by the command line, from raw text, and test it on `self.test`.

        It trains for the bench's epochs unless the options give a budget. It keeps every word, as
        the peers do. If `text` stands in for the corpus, a part of it is held out for validation.
        """
        self.use_empty_cache()
        command = [*program, "train"]
        command += [text] if text else [self.train, "--valid", self.valid]
        command += ["--test", self.test, "--min-count", 1]
        has_budget = "--time" in options or "--epochs" in options
        if self.epochs and not has_budget:
            command += ["--epochs", self.epochs]
        result = run_command([*command, "--out", self.make_folder(), *options, "--json"])
        return TrainedModel(json.loads(result.output), result.peak_private_memory)

    @cached_property
    def earlier_nce_lm(self) -> Command:
        """The counterpart of `NCE_LM` for --earlier's commit, which the first use installs.

        Use that commit only through its command line, since its modules may be anywhere.
        """
        assert self.earlier_commit
        archive = subprocess.check_output(["git", "-C", REPOSITORY, "archive", self.earlier_commit])
        source = self.scratch / "earlier"
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extractall(source, filter="data")

        # It gets an environment of its own, which borrows those of our packages that suit it.
        environment = self.scratch / "environment"
        venv.create(environment, symlinks=True)
        site_packages = next(environment.glob("lib/*/site-packages"))
        (site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        python = environment / "bin/python"
        subprocess.run([python, "-m", "pip", "install", "--quiet", source], check=True)
        # Without -P, Python would import the package in the current folder instead.
        return [python, "-P", "-m", "nce_lm"]

    def limit_rounds(self, num_rounds: int) -> int:
        """Return how many rounds to time: that many, or fewer under --brief."""
        return min(num_rounds, _MAX_BRIEF_ROUNDS) if self.is_brief else num_rounds

    def seconds_per_call(self, call: Callable[[], object]) -> float:
        """Return the median time of a call, which is repeated for about `seconds_per_timing`."""

        def time_once() -> float:
            start = time.perf_counter()
            call()
            self.runtime.synchronize()
            return time.perf_counter() - start

        time_once()  # to warm up
        times = [time_once()]
        while sum(times) < self.seconds_per_timing:
            times.append(time_once())
        return statistics.median(times)

    def seconds_per_call_in_turns(self, *calls: Callable[[], object]) -> list[float]:
        """Return `seconds_per_call` for each call, as the median of three turns."""
        timings = [partial(self.seconds_per_call, call) for call in calls]
        return measure_in_turns(timings, num_rounds=3)


def check_corpus(parser: argparse.ArgumentParser, corpus: Path) -> None:
    """Exit with a usage error unless the folder has the three files of a corpus."""
    for name in ("train.txt", "valid.txt", "test.txt"):
        if not (corpus / name).is_file():
            parser.error(f"{corpus} has no {name}")


def parse_time_limit(limit: str, peer_seconds: float) -> float:
    """Return the seconds that one of --times stands for: "15" is 15, and "0.5x" half the peer's."""
    limit = limit.removeprefix(EARLIER_PREFIX)
    if limit.endswith("x"):
        return round(float(limit.removesuffix("x")) * peer_seconds, 1)
    return round(float(limit), 1)
