"""Training and using a model from Python, as the command line does."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any, overload

import torch

from nce_lm.config.kinds import LANGUAGE_MODEL
from nce_lm.config.names import python_names
from nce_lm.config.schema import (
    Config,
    Context,
    LogZ,
    RuntimeConfig,
    Sampling,
    checked,
    size_limit,
    updated,
)
from nce_lm.engine.evaluation import Evaluation, evaluate
from nce_lm.engine.export import export
from nce_lm.engine.sampling import generate
from nce_lm.engine.scoring import Engine, Scorer
from nce_lm.errors import ConfigError, NceLmError
from nce_lm.nn.device import choose_runtime, computing_on
from nce_lm.stored.finding import find_run
from nce_lm.stored.run import Run
from nce_lm.text.lines import BATCH_BYTES, clean_string, encode_string
from nce_lm.text.sources import Source, find_sources
from nce_lm.training import language
from nce_lm.training.job import Job, read_choices
from nce_lm.units import LN_10, perplexity_of
from nce_lm.workers import batched_by_size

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


class Model:
    """A trained language model, from `train` or `load`."""

    def __init__(self, run: Run, config: RuntimeConfig) -> None:
        runtime = choose_runtime(replace(config, threads=config.threads or torch.get_num_threads()))
        self._computing = partial(computing_on, runtime.device, config.threads)
        with self._computing():
            self._engine = Engine.load(run, runtime)
        self._scorers: dict[tuple[LogZ | None, bool, bool], Scorer] = {}

    def __repr__(self) -> str:
        return f"nce_lm.load({str(self.path)!r})"

    @property
    def path(self) -> Path:
        """The run folder, or the exported file."""
        return self._engine.run.path

    def info(self) -> dict[str, Any]:
        """What `nce-lm info --json` prints."""
        with _as_a_guest(), self._computing():
            return self._engine.describe()

    @overload
    def score(  # type: ignore[overload-overlap]
        self,
        text: str,
        *,
        log_z: LogZ | None = None,
        oov_penalty: bool = True,
        leave_out: bool = False,
    ) -> Score: ...
    @overload
    def score(
        self,
        text: Iterable[str],
        *,
        log_z: LogZ | None = None,
        oov_penalty: bool = True,
        leave_out: bool = False,
    ) -> list[Score]: ...
    def score(
        self,
        text: str | Iterable[str],
        *,
        log_z: LogZ | None = None,
        oov_penalty: bool = True,
        leave_out: bool = False,
    ) -> Score | list[Score]:
        """As `nce-lm score`, for one text or, much faster, for many at once.

        A text of several lines gets the sum over them, each from a fresh start.
        """
        with _as_a_guest(), self._computing():
            if (options := (log_z, oov_penalty, leave_out)) not in self._scorers:
                self._scorers[options] = Scorer(self._engine, *options)
            scorer, results = self._scorers[options], list[Score]()
            texts = _cleaned([text] if isinstance(text, str) else text)
            for batch in batched_by_size(texts, lambda data: len(data) + 1, BATCH_BYTES):
                scores = scorer(batch)
                columns = scores.log_probs, scores.token_counts, scores.oov_counts
                results += map(Score, *(column.tolist() for column in columns))
            scorer.coverage.warn("the text")
        return results[0] if isinstance(text, str) else results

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
        with _as_a_guest(context="model.context"), self._computing():
            config = updated(Config(), {**(settings or {}), "model.context": context or "line"})
            sources = find_sources(_file(file, "files") for file in files)
            return evaluate(self._engine, sources, config, context)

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
        with _as_a_guest(), self._computing():
            sampling = Sampling(count, temperature, top_p, max_tokens, seed, no_unk)
            return list(generate(self._engine, prompt, sampling))

    def export(
        self, out: PathLike, *, max_size: str | int | None = None, valid: PathLike | None = None
    ) -> dict[str, Any]:
        """As `nce-lm export`. `max_size` is bytes, or a text such as "100MB"."""
        with _as_a_guest(), self._computing():
            sources = find_sources([] if valid is None else [_file(valid, "valid")])
            return export(self._engine, Path(out), size_limit(max_size), sources)


def load(
    path: PathLike | None = None,
    *,
    device: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
) -> Model:
    """Opens a run folder or an exported file; by default, the latest finished run under runs/.

    It changes nothing process-wide. `threads` holds only while one of the model's methods runs.
    """
    chosen = {"device": device, "precision": precision, "threads": threads}
    with _as_a_guest(**{name: f"runtime.{name}" for name in chosen}):
        config = updated(Config(), {f"runtime.{name}": value for name, value in chosen.items()})
        return Model(find_run(None if path is None else Path(path)), config.runtime)


def train(
    corpus: PathLike | Iterable[PathLike] | None = None,
    *,
    sentences: Iterable[str | Iterable[str]] | None = None,
    valid: PathLike | None = None,
    test: PathLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    resume: bool = False,
    init_from: PathLike | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, object] | None = None,
) -> Model:
    """As `nce-lm train`, on the files in `corpus` or on `sentences`: strings or lists of tokens,
    which are read once. `config` is a preset or a YAML file, and `settings` stands for `--set`:
    `{"train.time": "10m", "model.arch": "gru"}`.
    """
    with _as_a_guest():
        for name, folder in (("out", out), ("init_from", init_from)):
            if folder == "":
                raise ConfigError(f"`{name}` is empty. Name a folder, or leave it out.")
        files = {"valid": valid, "test": test, "config": config}
        valid, test, config = (None if x is None else _file(x, name) for name, x in files.items())
        target, parent = (Path(folder) if folder else None for folder in (out, init_from))
        choices = read_choices(config) | checked(settings or {})
        runtime = updated(Config(), choices).runtime
        choices["runtime.threads"] = runtime.threads or torch.get_num_threads()
        sources = _sources(corpus, sentences)
        job = Job(LANGUAGE_MODEL, sources, choices, target, overwrite, resume, parent, valid, test)
        try:
            report = language.train(job)
            return Model(find_run(target or Path(report["run"])), runtime)
        except _CallersError as carrier:
            failure: Exception = carrier.args[0]
    raise failure  # out here, it keeps its own cause


@contextmanager
def _as_a_guest(**arguments: str) -> Iterator[None]:
    """Whatever autocast and gradient modes the caller is in, and with messages in its terms."""
    with (
        python_names(**arguments),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        yield


def _sources(
    corpus: PathLike | Iterable[PathLike] | None, sentences: Iterable[str | Iterable[str]] | None
) -> list[Source]:
    if sentences is not None and corpus is None:
        if isinstance(sentences, str | bytes | os.PathLike):
            raise ConfigError(
                "`sentences` takes many sentences, not one string. Give a file as `corpus`."
            )
        return [Source("sentences", sentences=_lines_of(sentences))]
    if sentences is not None or corpus is None:
        raise ConfigError("give either `corpus`, which names files, or `sentences`.")
    if not (files := [corpus] if isinstance(corpus, str | os.PathLike) else list(corpus)):
        raise ConfigError("`corpus` is an empty list. Name at least one file.")
    if not all(isinstance(file, str | os.PathLike) for file in files):
        raise ConfigError("`corpus` names files. Give lists of tokens as `sentences`.")
    if all(isinstance(x, str) and " " in x and not os.path.lexists(x) for x in files):
        raise ConfigError(
            f"`corpus` names files, and there is no {files[0]!r:.60}. Give text as `sentences`."
        )
    return find_sources(files)


def _file(value: object, argument: str) -> str:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"`{argument}` takes a file's name, not a {type(value).__name__}.")
    return os.fsdecode(value)


class _CallersError(BaseException):
    """Carries a failure of the caller's own iterable past those who would explain it as theirs."""


def _lines_of(sentences: Iterable[str | Iterable[str]]) -> Iterator[bytes]:
    try:
        yield from starmap(_line_of, enumerate(sentences))
    except Exception as error:
        raise _CallersError(error) from None


def _line_of(index: int, sentence: str | Iterable[str]) -> bytes:
    name = f"sentence {index}"
    if not isinstance(sentence, str):
        is_list = isinstance(sentence, Iterable) and not isinstance(sentence, bytes | Mapping)
        tokens: list[Any] = list(sentence) if is_list else [sentence]
        for token in tokens:
            if not isinstance(token, str):
                raise TypeError(
                    f"`sentences` takes strings or lists of strings, and {name} has {token!r:.60}."
                )
            if len(token.split()) > 1:
                raise NceLmError(
                    f"{name} has the token {token!r:.60}, which its white space would cut in two. "
                    "Join its parts, for example with _, or give the sentence as a string."
                )
        sentence = " ".join(" ".join(tokens).split())  # a token may be a line break
    return encode_string(sentence, name) + b"\n"


def _cleaned(texts: Iterable[str]) -> Iterator[bytes]:
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(
                f"score takes strings, and text {index} is of type {type(text).__name__}."
            )
        yield clean_string(text, f"text {index}")
