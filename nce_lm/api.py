"""Training and using a model from Python, as the command line does."""

import os
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import lru_cache, partial
from itertools import chain, compress, islice, pairwise, repeat, starmap
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, get_args, overload

import numpy as np

from nce_lm.config.kinds import LANGUAGE_MODEL, WORD_VECTORS, Kind
from nce_lm.config.names import python_names
from nce_lm.config.schema import (
    Config,
    Context,
    InputConfig,
    LogZ,
    RuntimeConfig,
    Sampling,
    checked,
    size_limit,
    updated,
)
from nce_lm.engine.evaluation import Evaluation, evaluate
from nce_lm.engine.opening import engine_of, needs_torch
from nce_lm.engine.scoring import Engine, Scorer, tokens_of
from nce_lm.engine.stepping import FRAGMENT, Speller, Stepper
from nce_lm.errors import ConfigError, NceLmError, log, suggest
from nce_lm.stored.finding import find_model, find_run
from nce_lm.stored.run import Run
from nce_lm.system import allowed_cores
from nce_lm.text.cleaning import clean_string, encode_string
from nce_lm.text.records import BATCH_BYTES
from nce_lm.text.sources import PathLike, Source, find_sources
from nce_lm.text.tokenizers import Tokenizer
from nce_lm.units import LN_2, LN_10, perplexity_of
from nce_lm.vectors.importing import open_vectors
from nce_lm.vectors.public import Vectors
from nce_lm.workers import batched_by_size, cached_property

if TYPE_CHECKING:
    from nce_lm.training.job import Job

Format = Literal["ncelm", "arpa"]
Advance = Callable[[Hashable, str | bytes], tuple[float, Hashable, int]]


@dataclass(frozen=True)
class Score:
    """Of one text, its end mark included."""

    log_prob: float  # the natural logarithm
    tokens: int
    oov: int
    repetition: ClassVar[float | None] = None  # the share of its cost that a memory saves
    # Its tokens' figures as float64, its clean text, the tokenizer, and which tokens count.
    _source: ClassVar[tuple[Any, ...]] = b"", b"", None, None

    def __getstate__(self) -> dict[str, Any]:
        derived = "words", "token_log_probs", "bits_per_byte", "repetition"
        return asdict(self) | {name: getattr(self, name) for name in derived}

    @cached_property
    def bits_per_byte(self) -> float:
        return -self.log_prob / LN_2 / max(len(self._source[1]), 1)

    @cached_property
    def words(self) -> list[str]:
        """The tokens as the tokenizer found them, with `</s>` after each line."""
        return list(compress(tokens_of(*self._source[1:3]), self._scored))

    @cached_property
    def token_log_probs(self) -> list[float]:
        """The natural logarithm for each of `words`."""
        return list(compress(np.frombuffer(self._source[0]).tolist(), self._scored))

    @property
    def _scored(self) -> Iterable[bool]:
        return repeat(True) if self._source[3] is None else self._source[3]

    @property
    def log10_prob(self) -> float:
        return self.log_prob / LN_10

    @property
    def perplexity(self) -> float:
        return perplexity_of(-self.log_prob, max(self.tokens, 1))


class Model:
    """A trained language model, from `train` or `load`. It is mapped, so processes share it."""

    def __init__(self, run: Run, config: RuntimeConfig) -> None:
        self._config = config
        self._engine = engine_of(run, config.threads or _usual_threads())
        if needs_torch(run, config):
            self._engine = self._torch_engine
        with self._as_a_guest(self._engine):
            _ = self._engine.backend  # now, so that forked workers need not each make it
        self._scorers: dict[tuple[object, ...], Scorer] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        run = self._engine.run
        return _unpickled, (run.location, run.identity, self._config)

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
    def vectors(self) -> Vectors:
        """Its table of input words."""
        return load_vectors(self._engine.run.location)

    def info(self) -> dict[str, Any]:
        """What `nce-lm info --json` prints."""
        with self._as_a_guest(self._engine):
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
    ) -> Score | list[Score]:
        """As `nce-lm score`, for one text or for many, which share the threads.

        A text of several lines gets the sum over them, each from a fresh start unless the
        `context` is "stream". Without `bos` or `eos`, it is a fragment that lacks its start or its
        end.
        """
        scorer = self._scorers.get(
            options := (log_z, oov_penalty, leave_out, bos, eos, context, memory)
        )
        if scorer and isinstance(text, str):
            data = clean_string(text, "text 0") or b"\n"
            if figures := scorer.quickly(data):
                return _score(figures, data, scorer.tokenizer)
        with self._as_a_guest(self._engine, context="model.context"):
            scorer = scorer or self._scorers.setdefault(options, Scorer(self._engine, *options))
            results = list(_scores(scorer, _cleaned([text] if isinstance(text, str) else text)))
            scorer.coverage.warn("the text")
        return results[0] if isinstance(text, str) else results

    def start(self, *, bos: bool = True) -> Hashable:
        """The state at the start of a line or, without `bos`, of a fragment."""
        start: Hashable = self._stepper.start
        return start if bos else FRAGMENT

    def advance(self, state: Hashable, word: str) -> tuple[float, Hashable]:
        """The word's natural log-probability, and the state after it. "</s>" ends the line, and
        the words of a line add up to its `score`.
        """
        return self._advance(state, word)[:2]

    def next_words(self, prefix: str = "", count: int = 10) -> list[tuple[str, float]]:
        """The likeliest words after those that begin a line, with their exact probabilities."""
        if count < 0:
            raise ConfigError("`count` must be 0 or more.")
        if not isinstance(prefix, str):
            raise TypeError("`prefix` is one string, with spaces between its words.")
        with self._as_a_guest(self._engine):
            return self._stepper.next_words(prefix, count)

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
        with self._as_a_guest(self._engine, context="model.context"):
            history = {"model.context": context or "line", "model.memory": memory}
            config = updated(Config(), {**(settings or {}), **history})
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
        from nce_lm.engine.sampling import generate

        with self._as_a_guest(self._torch_engine):
            sampling = Sampling(count, temperature, top_p, max_tokens, seed, no_unk)
            return list(generate(self._torch_engine, prompt, sampling))

    def export(
        self,
        out: PathLike,
        *,
        format: Format | None = None,
        order: int | None = None,
        max_size: str | int | None = None,
        valid: PathLike | None = None,
    ) -> dict[str, Any]:
        """As `nce-lm export`. `max_size` is bytes, or a text such as "100MB"."""
        with self._as_a_guest(self._torch_engine):
            sources = find_sources([] if valid is None else [_file(valid, "valid")])
            export = exporter(Path(out), format, order)
            return export(self._torch_engine, max_size=size_limit(max_size), valid=sources)

    @cached_property
    def _speller(self) -> Speller:
        return Speller(self._engine.run)

    @cached_property
    def _stepper(self) -> Stepper:
        with self._as_a_guest(self._engine):
            return Stepper(self._engine, self._speller)

    @cached_property
    def _advance(self) -> Advance:
        """With nothing around it unless torch is at work, since decoders call it without end."""
        advance = self._stepper.advance
        if not needs_torch(self._engine.run, RuntimeConfig(device="cpu")):
            return advance

        def as_a_guest(state: Hashable, word: str | bytes) -> tuple[float, Hashable, int]:
            with self._as_a_guest(self._engine):
                return advance(state, word)

        return as_a_guest

    @cached_property
    def _torch_engine(self) -> Engine:
        from nce_lm.nn.device import choose_runtime

        config = replace(self._config, threads=self._engine.threads)
        return replace(self._engine, runtime=choose_runtime(config))

    def _as_a_guest(self, engine: Engine, **arguments: str) -> AbstractContextManager[None]:
        if not engine.runtime:
            return python_names(**arguments)
        return _with_torch(engine.runtime.device, self._config.threads, **arguments)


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
        return Model(find_model(None if path is None else Path(path)), config.runtime)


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
    add_words: bool = False,
    config: PathLike | None = None,
    settings: Mapping[str, object] | None = None,
) -> Model:
    """As `nce-lm train`, on the files in `corpus` or on `sentences`: strings or lists of tokens,
    which are read once. `config` is a preset or a YAML file, and `settings` stands for `--set`:
    `{"train.time": "10m", "model.arch": "gru"}`.
    """
    from nce_lm.training import language

    with _with_torch():
        folders = out, overwrite, resume, init_from
        job = _job(LANGUAGE_MODEL, corpus, sentences, *folders, config, settings)
        files = {"valid": valid, "test": test}
        valid, test = (None if x is None else _file(x, name) for name, x in files.items())
        job = replace(job, valid=valid, test=test, add_words=add_words)
        return Model(find_model(_trained(language.train, job)), job.config.runtime)


def train_vectors(
    corpus: PathLike | Iterable[PathLike] | None = None,
    *,
    sentences: Iterable[str | Iterable[str]] | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    resume: bool = False,
    init_from: PathLike | Vectors | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, object] | None = None,
) -> Vectors:
    """As `nce-lm vectors train`, with the arguments of `train`. If the `sentences` are lists, their
    words stay as they are.
    """
    from nce_lm.vectors import trainer

    with python_names():
        init_from = init_from.path if isinstance(init_from, Vectors) else init_from
        are_lists = False
        if sentences is not None and not isinstance(sentences, str | bytes | os.PathLike):
            first = [*islice(sentences := iter(sentences), 1)]
            sentences, are_lists = (
                chain(first, sentences),
                not all(isinstance(x, str) for x in first),
            )
        folders = out, overwrite, resume, init_from
        job = _job(WORD_VECTORS, corpus, sentences, *folders, config, settings)
        if are_lists and job.init_from and job.init_from.is_dir():
            if (name := find_run(job.init_from, None).config.text.tokenizer) != "whitespace":
                log.warning(f"{job.init_from} splits words by `{name}`, and so will split these.")
        elif are_lists:
            job = replace(job, choices={"text.tokenizer": "whitespace", **job.choices})
        return load_vectors(_trained(trainer.train_vectors, job))


def load_vectors(
    path: PathLike | None = None, *, encoding: str = "utf-8", errors: str = "strict"
) -> Vectors:
    """Opens a run of any kind, an exported model, or a file of word2vec's, GloVe's or fastText's;
    by default, the latest finished run under runs/. The other arguments are for a file's words.
    """
    with python_names(encoding="input.encoding", errors="input.errors"):
        reading = updated(Config(), {"input.encoding": encoding, "input.errors": errors}).input
        found = find_run(None, None).path if path is None else Path(_file(path, "path"))
        return _vectors_at(found.absolute(), reading)


def _vectors_at(path: Path, reading: InputConfig) -> Vectors:
    return Vectors(
        path, open_vectors(path, reading), (_vectors_again, (path, reading, _stamp(path)))
    )


@lru_cache(maxsize=4)  # a pool sends them with every task
def _vectors_again(path: Path, reading: InputConfig, stamp: object) -> Vectors:
    if _stamp(path) != stamp:
        raise NceLmError(f"{path} has been replaced since its vectors were loaded. Load it again.")
    return _vectors_at(path, reading)


def _stamp(path: Path) -> object:
    return Run(path).identity if path.is_dir() else (path.stat().st_size, path.stat().st_mtime_ns)


def _job(
    kind: Kind,
    corpus: PathLike | Iterable[PathLike] | None,
    sentences: Iterable[str | Iterable[str]] | None,
    out: PathLike | None,
    overwrite: bool,
    resume: bool,
    init_from: PathLike | None,
    config: PathLike | None,
    settings: Mapping[str, object] | None,
) -> "Job":
    from nce_lm.training.job import Job, read_choices

    for name, folder in (("out", out), ("init_from", init_from)):
        if folder == "":
            raise ConfigError(f"`{name}` is empty. Name a folder, or leave it out.")
    target, parent = (Path(folder) if folder else None for folder in (out, init_from))
    choices = read_choices(None if config is None else _file(config, "config"))
    choices |= checked(settings or {})
    return Job(kind, _sources(corpus, sentences), choices, target, overwrite, resume, parent)


def _trained(work: Callable[["Job"], dict[str, Any]], job: "Job") -> Path:
    threads = job.config.runtime.threads or _usual_threads()
    try:
        report = work(replace(job, choices={**job.choices, "runtime.threads": threads}))
        return job.out or Path(report["run"])
    except _CallersError as carrier:
        failure: Exception = carrier.args[0]
    raise failure  # out here, it keeps its own cause


def exporter(out: Path, format: str | None, order: int | None) -> Callable[..., dict[str, Any]]:
    """Of that format or, by default, of the one that the name suggests."""
    format = format or ("arpa" if ".arpa" in out.suffixes else "ncelm")
    if format not in get_args(Format):
        raise ConfigError(f"--format cannot be {format!r}. {suggest(format, get_args(Format))}")
    if format == "arpa":
        from nce_lm.arpa.converting import export_arpa

        return partial(export_arpa, path=out, order=order)
    if order is not None:
        raise ConfigError("--order is that of an ARPA file. Add --format arpa.")
    from nce_lm.engine.export import export

    return partial(export, path=out)


@contextmanager
def _with_torch(device: Any = None, threads: int | None = None, **arguments: str) -> Iterator[None]:
    """Whatever autocast and gradient modes the caller is in, and with messages in its terms."""
    import torch

    from nce_lm.nn.device import computing_on

    with (
        python_names(**arguments),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        torch.inference_mode(False),
        torch.enable_grad(),
        computing_on(device, threads) if device else nullcontext(),
    ):
        yield


def _usual_threads() -> int:
    """As many as torch uses, or would use."""
    if torch := sys.modules.get("torch"):
        return int(torch.get_num_threads())
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    return (chosen.isdecimal() and int(chosen)) or allowed_cores()


@lru_cache(maxsize=4)  # a pool sends the model with every task
def _unpickled(path: Path, identity: tuple[object, ...], config: RuntimeConfig) -> Model:
    with python_names():
        if (run := find_model(path)).identity != identity:
            raise run.replacement()
        return Model(run, config)


def _scores(scorer: Scorer, texts: Iterable[bytes]) -> Iterator[Score]:
    for batch in batched_by_size(texts, lambda data: len(data) + 1, BATCH_BYTES):
        scores = scorer(batch)
        columns = (x.tolist() for x in (scores.log_probs, scores.token_counts, scores.oov_counts))
        figures = scores.token_log_probs.tobytes()
        rows = zip(zip(*columns, strict=True), pairwise(scores.edges.tolist()), batch, strict=True)
        for index, (row, (a, b), text) in enumerate(rows):
            scored = None if scores.unscored_id is None else scores.ids[a:b] != scores.unscored_id
            score = _score((*row, figures[8 * a : 8 * b]), text or b"\n", scores.tokenizer, scored)
            if scores.repetitions is not None:
                vars(score)["repetition"] = scores.repetitions.item(index)
            yield score


def _score(
    figures: tuple[Any, ...], text: bytes, tokenizer: Tokenizer, scored: Any = None
) -> Score:
    """A frozen class's own way is slow."""
    own = (score := object.__new__(Score)).__dict__
    own["log_prob"], own["tokens"], own["oov"], each = figures
    own["_source"] = each, text, tokenizer, scored
    return score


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
