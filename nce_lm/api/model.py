"""Loading and using a model or word vectors from Python."""

import operator
import sys
from collections.abc import Hashable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, overload

from nce_lm.api.process import file_name, unpickled, usual_threads, with_torch
from nce_lm.api.scores import Errors, Measure, Score, judged, score_of, scores_of
from nce_lm.base.arrays import Floats
from nce_lm.base.errors import ConfigError, NceLmError
from nce_lm.base.names import python_names
from nce_lm.base.workers import cached_property
from nce_lm.config.schema import (
    Config,
    Context,
    InputConfig,
    LogZ,
    RuntimeConfig,
    Sampling,
    size_limit,
    updated,
)
from nce_lm.io.cleaning import clean_string
from nce_lm.io.file_identity import file_stamp
from nce_lm.io.files import PathLike, find_sources
from nce_lm.io.snapshots import unchanged
from nce_lm.lm.backends.base import Advance
from nce_lm.lm.backends.loading import engine_of, needs_torch
from nce_lm.lm.decoding.completion import Completer
from nce_lm.lm.decoding.sampling import sample_lines
from nce_lm.lm.decoding.states import FRAGMENT, Speller, Stepper
from nce_lm.lm.decoding.words import Words
from nce_lm.lm.export.formats import Format, exporter
from nce_lm.lm.scoring.evaluation import Evaluation, evaluate
from nce_lm.lm.scoring.scorer import Scorer
from nce_lm.storage.exported import is_exported
from nce_lm.storage.finding import find_language_model, find_stored
from nce_lm.storage.stored_model import StoredModel
from nce_lm.vectors.composing import vectors_of
from nce_lm.vectors.public import Vectors
from nce_lm.vectors.readers import open_vectors


class Model:
    """A trained language model, from `train` or `load`. It is mapped, so processes share it."""

    def __init__(self, run: StoredModel, config: RuntimeConfig) -> None:
        if config.device == "auto":  # a process that has started CUDA cannot fork workers
            config = replace(config, device="cpu")
        self._config = config
        self._engine = engine_of(run, config, config.threads or usual_threads())
        if needs_torch(run, config):
            from nce_lm.devices.runtime import choose_runtime

            runtime = choose_runtime(replace(config, threads=self._engine.threads))
            self._engine = replace(self._engine, runtime=runtime)
        with self._as_a_guest():
            _ = self._engine.backend  # now, so that forked workers need not each make it
        self._scorers: dict[tuple[object, ...], Scorer] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        run = self._engine.run
        return unpickled, (_model_again, run.location, run.identity, self._config)

    def __repr__(self) -> str:
        return f"nce_lm.load({str(self.path)!r})"

    def __contains__(self, word: str | bytes) -> bool:
        """Whether it has tokens for the word, other than `<unk>`."""
        return self._speller.knows(word)

    @property
    def path(self) -> Path:
        """The run folder, or the exported file."""
        return self._engine.run.path

    @cached_property
    def tokens(self) -> list[str]:
        """The vocabulary, by id."""
        return [*self._engine.run.vocabulary.words]

    @cached_property
    def vectors(self) -> Vectors:
        """Its table of input words."""
        run = self._engine.run
        with python_names():
            return _vectors_again(run.location, InputConfig(), run.identity)

    def info(self) -> dict[str, Any]:
        """What `nce-lm info --json` prints."""
        with self._as_a_guest():
            return self._engine.describe()

    @overload
    def score(  # type: ignore[overload-overlap]
        self,
        text: str,
        *,
        log_z: LogZ | None = None,
        oov_penalty: bool = True,
        leave_out: bool = False,
        bos: bool = True,
        eos: bool = True,
        context: Context = "line",
        memory: bool = True,
        errors: Errors = "strict",
    ) -> Score: ...
    @overload
    def score(
        self,
        text: Iterable[str],
        *,
        log_z: LogZ | None = None,
        oov_penalty: bool = True,
        leave_out: bool = False,
        bos: bool = True,
        eos: bool = True,
        context: Context = "line",
        memory: bool = True,
        errors: Errors = "strict",
    ) -> list[Score]: ...
    def score(
        self,
        text: str | Iterable[str],
        *,
        log_z: LogZ | None = None,
        oov_penalty: bool = True,
        leave_out: bool = False,
        bos: bool = True,
        eos: bool = True,
        context: Context = "line",
        memory: bool = True,
        errors: Errors = "strict",
    ) -> Score | list[Score]:
        """As `nce-lm score`, for one text or for many, which share the threads.

        A text of several lines gets the sum over them, each from a fresh start unless the
        `context` is "stream". Without `bos` or `eos`, it is a fragment that lacks its start or its
        end. If `errors` is "skip", a missing value among many texts gets a score of NaN.
        """
        scorer = self._scorers.get(
            options := (log_z, oov_penalty, leave_out, bos, eos, context, memory)
        )
        if scorer and isinstance(text, str):
            data = scorer.tokenizer.visible(clean_string(text, "text 0")) or b"\n"
            if figures := scorer.quickly(data):
                return score_of(figures, data, scorer.tokenizer)
        with self._as_a_guest(context="model.context"):
            scorer = self._scorer(*options)
            results = list(scores_of(scorer, [text] if isinstance(text, str) else text, errors))
            scorer.coverage.warn("the text")
        return results[0] if isinstance(text, str) else results

    def judge(
        self,
        texts: Iterable[str],
        *,
        by: Measure = "perplexity",
        context: Context = "line",
        errors: Errors = "strict",
    ) -> list[float]:
        """The figures that `nce-lm filter` ranks those texts by. Lower is better.

        Unlike a `score`, they do not favour the model's own corpus, and a text that only repeats
        itself gets infinity.
        """
        if isinstance(texts, str):
            raise TypeError("`texts` is many strings. Put a single one in a list.")
        return [value for _, value in self._judged(texts, by, context, errors)]

    def start(self, *, bos: bool = True) -> Hashable:
        """The state at the start of a line or, without `bos`, of a fragment."""
        start: Hashable = self._stepper.start
        return start if bos else FRAGMENT

    def advance(self, state: Hashable, word: str | int) -> tuple[float, Hashable]:
        """The word's natural log-probability, and the state after it. "</s>" ends the line, and
        the words of a line add up to its `score`. A number is the id of one of the `tokens`.
        """
        return self._advance(state, word)[:2]

    def next_log_probs(self, states: Iterable[Hashable]) -> Floats:
        """[states, tokens]: the natural log-probability of every token after each, exactly."""
        if isinstance(states, str | bytes):
            raise TypeError("`states` is many states. Put a single one in a list.")
        with self._as_a_guest():
            return self._stepper.next_log_probs([*states])

    def complete(self, text: str, count: int = 3) -> list[tuple[str, float]]:
        """The likeliest whole words that begin as the last word of a line does, or that follow it
        if it ends in a space. Their probabilities take no account of what was typed of them.
        """
        if operator.index(count) < 0:
            raise ConfigError("`count` must be 0 or more.")
        if not isinstance(text, str):
            raise TypeError("`text` is one string, with spaces between its words.")
        with self._as_a_guest():
            return self._completer.likeliest(text, count)

    def next_words(self, prefix: str = "", count: int = 10) -> list[tuple[str, float]]:
        """The likeliest words after those that begin a line, with their exact probabilities."""
        if operator.index(count) < 0:
            raise ConfigError("`count` must be 0 or more.")
        if not isinstance(prefix, str):
            raise TypeError("`prefix` is one string, with spaces between its words.")
        with self._as_a_guest():
            return self._words.likeliest(prefix, count)

    def evaluate(
        self,
        *files: PathLike,
        context: Context | None = None,
        memory: bool = True,
        settings: Mapping[str, object] | None = None,
    ) -> Evaluation:
        """As `nce-lm eval`: exact, on those files or, with none, on the held-out text.

        `settings` may hold the `input.*` and `eval.*` keys.
        """
        for key in settings or {}:
            if not key.startswith(("input.", "eval.")):
                raise ConfigError(f"evaluate takes only input.* and eval.* settings, not {key!r}.")
        with self._as_a_guest(context="model.context"):
            history = {"model.context": context or "line", "model.memory": memory}
            config = updated(Config(), {**(settings or {}), **history})
            sources = find_sources(file_name(file, "files") for file in files)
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
        with self._as_a_guest():
            sampling = Sampling(count, temperature, top_p, max_tokens, seed, no_unk)
            return list(sample_lines(self._engine, prompt, sampling))

    def export(
        self,
        out: PathLike,
        *,
        format: Format | None = None,
        order: int | None = None,
        max_size: str | int | None = None,
        valid: PathLike | None = None,
        keep_rare: bool = False,
        overwrite: bool = False,
    ) -> dict[str, Any]:
        """As `nce-lm export`. `max_size` is bytes, or a text such as "100MB"."""
        with self._as_a_guest():
            sources = find_sources([] if valid is None else [file_name(valid, "valid")])
            export = exporter(self._engine.run, Path(out), format, order, sources, overwrite)
            return export(self._engine, max_size=size_limit(max_size), keep_rare=keep_rare)

    def _judged(
        self, texts: Iterable[str], by: Measure, context: Context, errors: Errors
    ) -> list[tuple[Score, float]]:
        scorer = self._scorer(None, True, None, True, True, context, True)
        with self._as_a_guest():
            results = list(judged(scorer, texts, by, errors))
            scorer.coverage.warn("the text")
        return results

    def _scorer(self, *options: Any) -> Scorer:
        if options not in self._scorers:
            with self._as_a_guest(context="model.context"):
                self._scorers[options] = Scorer(self._engine, *options)
        return self._scorers[options]

    @cached_property
    def _speller(self) -> Speller:
        return Speller(self._engine.run)

    @cached_property
    def _stepper(self) -> Stepper:
        with self._as_a_guest():
            return Stepper(self._engine, self._speller)

    @cached_property
    def _words(self) -> Words:
        return Words(self._stepper)

    @cached_property
    def _completer(self) -> Completer:
        return Completer(self._stepper)

    @cached_property
    def _advance(self) -> Advance:
        """With nothing around it unless torch is at work, since decoders call it without end."""
        advance = self._stepper.quickest()
        if not needs_torch(self._engine.run, RuntimeConfig(device="cpu")):
            return advance

        def as_a_guest(state: Hashable, word: str | bytes | int) -> tuple[float, Hashable, int]:
            with self._as_a_guest():
                return advance(state, word)

        return as_a_guest

    def _as_a_guest(self, **arguments: str) -> AbstractContextManager[None]:
        if not (runtime := self._engine.runtime):
            return python_names(**arguments)
        return with_torch(runtime.device, self._config.threads, **arguments)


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
    with python_names(**{name: f"runtime.{name}" for name in chosen}):
        config = updated(Config(), {f"runtime.{name}": value for name, value in chosen.items()})
        return Model(find_language_model(None if path is None else Path(path)), config.runtime)


def load_vectors(
    path: PathLike | None = None, *, encoding: str = "utf-8", errors: str = "strict"
) -> Vectors:
    """Opens a run of any kind, an exported model, or a file of word2vec's, GloVe's or fastText's;
    by default, the latest finished run under runs/. The other arguments are for a file's words.
    """
    with python_names(encoding="input.encoding", errors="input.errors"):
        reading = updated(Config(), {"input.encoding": encoding, "input.errors": errors}).input
        found = find_stored(None).path if path is None else Path(file_name(path, "path"))
        return _vectors_at(found.absolute(), reading)[0]


def _vectors_at(path: Path, reading: InputConfig) -> tuple[Vectors, object]:
    """Return the vectors at that path, and a value that tells them from any that replace them."""
    identity: object
    if path.is_dir() or is_exported(path):
        run = find_stored(path)
        space = vectors_of(run)
        identity = run.identity
    else:
        with unchanged(path, path):
            space = open_vectors(path, reading)
            identity = tuple(file_stamp(path))
    return Vectors(path, space, (unpickled, (_cached_vectors, path, reading, identity))), identity


def _vectors_again(path: Path, reading: InputConfig, identity: object) -> Vectors:
    vectors, found_identity = _vectors_at(path, reading)
    if found_identity != identity:
        raise NceLmError(f"{path} has been replaced since it was loaded. Load it again.")
    return vectors


@lru_cache(maxsize=4)  # a pool sends them with every task
def _cached_vectors(path: Path, reading: InputConfig, identity: object) -> Vectors:
    return _vectors_again(path, reading, identity)


@lru_cache(maxsize=4)  # a pool sends the model with every task
def _model_again(path: Path, identity: tuple[object, ...], config: RuntimeConfig) -> Model:
    torch = sys.modules.get("torch")
    if torch and torch.cuda._is_in_bad_fork():  # A forked child cannot use its parent's CUDA.
        config = replace(config, device="cpu")
    with python_names():
        run = find_language_model(path)
        model = Model(run, config)
        if run.identity != identity:
            raise run.replacement_error()
    return model
