"""Training and using a model from Python, as the command line does."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

import torch

from nce_lm.config import loading
from nce_lm.config.sampling import Sampling
from nce_lm.config.schema import Config, Context, LogZ
from nce_lm.config.settings import checked, updated
from nce_lm.corpus.reading.cleaning import clean_string
from nce_lm.corpus.reading.records import BATCH_BYTES
from nce_lm.corpus.reading.sources import find_sources
from nce_lm.errors import ConfigError
from nce_lm.runs.locating import find_run
from nce_lm.runtime.device import explaining_lack_of_memory
from nce_lm.runtime.workers import batched_by_size
from nce_lm.scoring.evaluation import Evaluation, perplexity_of
from nce_lm.scoring.generation import generate
from nce_lm.scoring.scorer import LN_10, Scorer
from nce_lm.scoring.stored_run import StoredRun
from nce_lm.training.job import Job
from nce_lm.training.language import trainer

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Score:
    """Of one text, its end mark included."""

    log_prob: float  # the natural logarithm
    tokens: int
    oov: int

    @property
    def log10_prob(self) -> float:
        return self.log_prob / LN_10

    @property
    def perplexity(self) -> float:
        return perplexity_of(-self.log_prob, self.tokens)


@contextmanager
def _in_default_modes() -> Iterator[None]:
    """Whatever autocast and gradient modes the caller is in."""
    with (
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        torch.inference_mode(False),
        torch.enable_grad(),
        explaining_lack_of_memory(),
    ):
        yield


class Model:
    """A trained language model, from `train` or `load`."""

    def __init__(self, stored: StoredRun) -> None:
        self._stored = stored
        self._scorers: dict[tuple[LogZ | None, bool], Scorer] = {}

    def __repr__(self) -> str:
        return f"nce_lm.load({str(self.path)!r})"

    @property
    def path(self) -> Path:
        """The run folder."""
        return self._stored.run.path

    @_in_default_modes()
    def info(self) -> dict[str, Any]:
        """What `nce-lm info --json` prints."""
        return self._stored.describe()

    @overload
    def score(  # type: ignore[overload-overlap]
        self, text: str, *, log_z: LogZ | None = None, oov_penalty: bool = True
    ) -> Score: ...
    @overload
    def score(
        self, text: Iterable[str], *, log_z: LogZ | None = None, oov_penalty: bool = True
    ) -> list[Score]: ...
    @_in_default_modes()
    def score(
        self, text: str | Iterable[str], *, log_z: LogZ | None = None, oov_penalty: bool = True
    ) -> Score | list[Score]:
        """As `nce-lm score`, for one text or, much faster, for many at once.

        A text of several lines gets the sum over them, each from a fresh start.
        """
        if (log_z, oov_penalty) not in self._scorers:
            self._scorers[log_z, oov_penalty] = self._stored.scorer(log_z, oov_penalty)
        scorer, results = self._scorers[log_z, oov_penalty], list[Score]()
        texts = _cleaned([text] if isinstance(text, str) else text)
        for batch in batched_by_size(texts, lambda data: len(data) + 1, BATCH_BYTES):
            scores = scorer(batch)
            columns = scores.log_probs, scores.token_counts, scores.oov_counts
            results += map(Score, *(column.tolist() for column in columns))
        scorer.coverage.warn("the text")
        return results[0] if isinstance(text, str) else results

    @_in_default_modes()
    def evaluate(
        self,
        *files: PathLike,
        context: Context | None = None,
        settings: Mapping[str, object] | None = None,
    ) -> Evaluation:
        """As `nce-lm eval`: exact, on those files or, with none, on the held-out text.

        `settings` may hold the `input.*` and `eval.*` keys.
        """
        for key in settings or {}:
            if not key.startswith(("input.", "eval.")):
                raise ConfigError(f"evaluate takes only input.* and eval.* settings, not {key!r}.")
        config = updated(Config(), {**(settings or {}), "model.context": context or "line"})
        return self._stored.evaluate(find_sources(_names(files)), config, context)

    @_in_default_modes()
    def generate(
        self,
        prompt: str = "",
        count: int = 1,
        *,
        temperature: float = Sampling.temperature,
        top_p: float = Sampling.top_p,
        max_tokens: int = Sampling.max_tokens,
        seed: int | None = None,
        no_unk: bool = False,
    ) -> list[str]:
        """As `nce-lm generate`: `count` lines that begin with the prompt."""
        sampling = Sampling(count, temperature, top_p, max_tokens, seed, no_unk)
        return list(generate(self._stored, prompt, sampling))


def load(
    path: PathLike | None = None,
    *,
    device: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
) -> Model:
    """Opens a run folder; by default, the latest finished run under runs/."""
    chosen = {"device": device, "precision": precision, "threads": threads}
    config = updated(Config(), {f"runtime.{key}": value for key, value in chosen.items()})
    run = find_run(None if path is None else Path(path))
    return Model(StoredRun(run, _with_callers_threads(config).runtime))


@_in_default_modes()
def train(
    corpus: PathLike | Iterable[PathLike],
    *,
    valid: PathLike | None = None,
    test: PathLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    resume: bool = False,
    init_from: PathLike | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, object] | None = None,
) -> Model:
    """As `nce-lm train`. `config` is a preset or a YAML file, and `settings` stands for `--set`:
    `{"train.time": "10m", "model.arch": "gru"}`.
    """
    files = [corpus] if isinstance(corpus, str | os.PathLike) else list(corpus)
    if not files:
        raise ConfigError("the corpus is an empty list. Name at least one file.")
    for name, folder in (("out", out), ("init_from", init_from)):
        if folder == "":
            raise ConfigError(f"{name} is empty. Name a folder, or leave it out.")
    valid, test, config = (None if x is None else os.fspath(x) for x in (valid, test, config))
    target, parent = (Path(folder) if folder else None for folder in (out, init_from))
    choices = loading.choices(config) | checked(settings or {})
    runtime = _with_callers_threads(updated(Config(), choices)).runtime
    choices["runtime.threads"] = runtime.threads
    report = trainer.train(
        Job(_names(files), choices, valid, test, target, overwrite, resume, parent)
    )
    return Model(StoredRun(find_run(target or Path(report["run"])), runtime))


def _names(files: Iterable[PathLike]) -> list[str]:
    return [os.fspath(file) for file in files]


def _with_callers_threads(config: Config) -> Config:
    """A library must not undo its caller's `torch.set_num_threads`."""
    return updated(config, {"runtime.threads": config.runtime.threads or torch.get_num_threads()})


def _cleaned(texts: Iterable[str]) -> Iterator[bytes]:
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(
                f"score takes strings, and text {index} is of type {type(text).__name__}."
            )
        yield clean_string(text, f"text {index}")
