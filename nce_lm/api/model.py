"""`load` and `Model`: a trained language model, as a Python program or a command uses it.

A method checks its arguments, enters `_as_guest`, and hands the work to `nce_lm.lm`. The functions
at the end of the file are what the commands need beyond the documented calls.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from nce_lm import core
from nce_lm.api import arguments
from nce_lm.api.exporting import ExportRequest, export_language_model
from nce_lm.api.loading import load_as_guest, open_for_command
from nce_lm.api.pickling import load_again, pickle_as_path
from nce_lm.api.process import borrowing_torch, entry_point
from nce_lm.api.scores import Errors, Score, judge_texts, make_score, score_texts
from nce_lm.base.arrays import Floats
from nce_lm.base.errors import ConfigError
from nce_lm.base.names import python_names
from nce_lm.base.properties import cached_property
from nce_lm.config.keys import with_settings
from nce_lm.config.sampling import SamplingOptions
from nce_lm.config.schema import Config, Context, InputConfig, LogZ, RuntimeConfig
from nce_lm.config.values import parse_max_size
from nce_lm.devices.ranks import NOT_DISTRIBUTED, RankInfo
from nce_lm.io.cleaning import clean_string
from nce_lm.io.files import PathLike, Source
from nce_lm.lm.backends.base import AdvanceFunction, Backend
from nce_lm.lm.backends.choosing import needs_torch
from nce_lm.lm.decoding.next_words import NextWordRanker
from nce_lm.lm.decoding.states import FRAGMENT_START, Stepper, WordSplitter
from nce_lm.lm.export.options import Format
from nce_lm.lm.scoring.evaluation import Evaluation, evaluate
from nce_lm.lm.scoring.options import ScoringOptions
from nce_lm.lm.scoring.scorer import Scorer
from nce_lm.lm.scoring.summary import describe_model
from nce_lm.storage.finding import find_language_model
from nce_lm.storage.stored_model import StoredModel

if TYPE_CHECKING:
    from nce_lm.api.vectors import Vectors
    from nce_lm.lm.decoding.completion.completer import Completer


@entry_point
def load(
    path: PathLike | None = None,
    *,
    device: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
) -> "Model":
    """Load a run folder or an exported file. With no path, load the latest run under runs/.

    It changes nothing process-wide. `threads` holds only while one of the model's methods runs.
    """
    settings = {
        "runtime.device": device,
        "runtime.precision": precision,
        "runtime.threads": threads,
    }
    with python_names(
        device="runtime.device", precision="runtime.precision", threads="runtime.threads"
    ):
        config = with_settings(Config(), settings).runtime
        return load_stored(find_language_model(arguments.optional_model(path, "path")), config)


class Model:
    """A trained language model, from `train` or `load`. Processes share its mapped files."""

    def __init__(self, backend: Backend, config: RuntimeConfig, *, is_guest: bool = True) -> None:
        """A model that is not a guest is a command's, whose process is already set up for it."""
        self._backend = backend
        self._config = config
        self._is_guest = is_guest
        self._scorers: dict[tuple[object, ...], Scorer] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        stored = self._backend.model.source
        return pickle_as_path(_load_with_identity, stored.location, self._config, stored.identity)

    def __repr__(self) -> str:
        return f"nce_lm.load({str(self.path)!r})"

    def __contains__(self, word: str | bytes) -> bool:
        """Return whether the model can write the word without `<unk>`."""
        return self._splitter.knows(word)

    @property
    def path(self) -> Path:
        """The run folder, or the exported file."""
        return self._backend.model.source.path

    @cached_property
    def tokens(self) -> list[str]:
        """The vocabulary, by id."""
        return list(self._backend.model.vocabulary.words)

    @cached_property
    def vectors(self) -> "Vectors":
        """The model's input embeddings, as word vectors."""
        from nce_lm.api.vectors import load_with_identity

        stored = self._backend.model.source
        return load_again(load_with_identity, stored.location, InputConfig(), stored.identity)

    def info(self) -> dict[str, Any]:
        """Return what `nce-lm info --json` prints."""
        with self._as_guest():
            return describe_model(self._backend)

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
        """Score one text, or many, as `nce-lm score` does. Many texts share the threads.

        A text of several lines gets the sum over them, each from a fresh start unless the
        `context` is "stream". Without `bos` or `eos`, it is a fragment that lacks its start or its
        end. If `errors` is "skip", a missing value among many texts gets a score of NaN.
        """
        # These are the fields of `ScoringOptions`, in order. A plain tuple is quicker to make, and
        # is the same key in `_scorers`.
        leave_out_mode = "always" if leave_out else "never"
        is_for_filter = False
        options = (log_z, oov_penalty, leave_out_mode, bos, eos, context, memory, is_for_filter)

        # Programs often score one short line at a time. Once there is a scorer for the options,
        # such a line goes straight to the core. The shortcut gives None for a text it cannot score.
        scorer = self._scorers.get(options)
        if scorer and isinstance(text, str):
            clean_text = scorer.tokenizer.remove_invisibles(clean_string(text, "text 0"))
            clean_text = clean_text or b"\n"  # An empty text is scored as a blank line.
            figures = scorer.try_shortcut(clean_text)
            if figures:
                return make_score(figures, clean_text, scorer.tokenizer)

        with self._as_guest(context="model.context"):
            scorer = self._scorer(ScoringOptions._make(options))
            scores = list(score_texts(scorer, [text] if isinstance(text, str) else text, errors))
            scorer.coverage.warn("the text")  # It warns once, if too many words were unknown.
        return scores[0] if isinstance(text, str) else scores

    def judge(
        self,
        texts: Iterable[str],
        *,
        by: str = "perplexity",
        context: Context = "line",
        errors: Errors = "strict",
    ) -> list[float]:
        """Return the figures that `nce-lm filter` ranks those texts by. Lower is better.

        Unlike a `score`, they do not favour the model's own corpus, and a text that only repeats
        itself gets infinity.
        """
        arguments.refuse_single_string(texts)
        return [figure for _, figure in self._judged(texts, by, context, errors)]

    def start(self, *, bos: bool = True) -> Hashable:
        """Return the state at the start of a line or, without `bos`, of a fragment."""
        line_start: Hashable = self._stepper.start_state
        return line_start if bos else FRAGMENT_START

    def advance(self, state: Hashable, word: str | int) -> tuple[float, Hashable]:
        """Return the word's natural log-probability after that state, and the next state.

        "</s>" ends the line, and the words of a line add up to its `score`. A number is the id of
        one of the `tokens`.
        """
        return self._advance(state, word)[:2]

    def next_log_probs(self, states: Iterable[Hashable]) -> Floats:
        """Return every token's exact natural log-probability after each state: [states, tokens]."""
        if isinstance(states, str | bytes):
            raise TypeError("`states` takes a list of states. Put a single one in a list.")
        with self._as_guest():
            return self._stepper.next_log_probs(list(states))

    def complete(self, text: str, count: int = 3) -> list[tuple[str, float]]:
        """Return the likeliest whole words that begin as the last word of the text does.

        If the text ends in a space, they are the words that follow it. Each comes with its
        probability, which takes no account of what has been typed of it.
        """
        arguments.refuse_negative_count(count)
        arguments.refuse_unless_string(text, "text")
        with self._as_guest():
            return self._completer.likeliest(text, count)

    def next_words(self, prefix: str = "", count: int = 10) -> list[tuple[str, float]]:
        """Return the likeliest words after the start of a line, with their exact probabilities."""
        arguments.refuse_negative_count(count)
        arguments.refuse_unless_string(prefix, "prefix")
        with self._as_guest():
            return self._next_word_ranker.likeliest(prefix, count)

    def evaluate(
        self,
        *files: PathLike,
        context: Context | None = None,
        memory: bool = True,
        settings: Mapping[str, object] | None = None,
    ) -> Evaluation:
        """Measure the exact perplexity of the files, as `nce-lm eval` does.

        With no files, it measures the held-out text. `settings` may hold the `input.*` and `eval.*`
        keys.
        """
        choices = dict(settings or {})
        for key in choices:
            if not key.startswith(("input.", "eval.")):
                raise ConfigError(
                    f"evaluate takes only input.* and eval.* settings, not {key!r}.", setting=key
                )
        if context:
            choices["model.context"] = context
        choices["model.memory"] = memory
        with self._as_guest(context="model.context"):
            return evaluate_sources(self, arguments.find_files(files, "files"), choices)

    def generate(
        self,
        prompt: str = "",
        count: int = 1,
        *,
        temperature: float = SamplingOptions.temperature,
        top_p: float = SamplingOptions.top_p,
        max_tokens: int = SamplingOptions.max_tokens,
        seed: int | None = None,
        no_unk: bool = False,
    ) -> list[str]:
        """Sample `count` lines that begin with the prompt, as `nce-lm generate` does."""
        with self._as_guest():
            sampling = SamplingOptions(count, temperature, top_p, max_tokens, seed, no_unk)
            return list(generate_lines(self, prompt, sampling))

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
        """Save the model as one file, and return what `nce-lm export --json` prints.

        `max_size` is a number of bytes, or a text such as "100MB".
        """
        with self._as_guest():
            request = ExportRequest(
                Path(out),
                format=format,
                order=order,
                max_bytes=parse_max_size(max_size),
                valid=[] if valid is None else arguments.find_files([valid], "valid"),
                keep_rare=keep_rare,
                overwrite=overwrite,
            )
            return export_language_model(self._backend, request)

    def _judged(
        self, texts: Iterable[str], by: str, context: Context, errors: Errors
    ) -> list[tuple[Score, float]]:
        """Return each text's score, with the figure that `judge` gives for it."""
        scorer = self._scorer(ScoringOptions(leave_out="auto", context=context, is_for_filter=True))
        with self._as_guest():
            results = list(judge_texts(scorer, texts, by, errors))
            scorer.coverage.warn("the text")
        return results

    def _scorer(self, options: ScoringOptions) -> Scorer:
        """Return the scorer with those options. It is kept, so that it gives each warning once."""
        if options not in self._scorers:
            with self._as_guest(context="model.context"):
                self._scorers[options] = Scorer(self._backend, options)
        return self._scorers[options]

    @property
    def _without_history_cache(self) -> "Model":
        """The same model, with a history cache that always stays empty."""
        return _ModelWithoutHistoryCache(self)

    @cached_property
    def _splitter(self) -> WordSplitter:
        return WordSplitter(self._backend.model)

    @cached_property
    def _stepper(self) -> Stepper:
        with self._as_guest():
            return Stepper(self._backend, self._splitter)

    @cached_property
    def _next_word_ranker(self) -> NextWordRanker:
        return NextWordRanker(self._stepper)

    @cached_property
    def _completer(self) -> "Completer":
        from nce_lm.lm.decoding.completion.completer import Completer

        return Completer(self._stepper)

    @cached_property
    def _core_stepper(self) -> core.WordStepper | None:
        return self._stepper.make_core_stepper()

    @cached_property
    def _advance(self) -> AdvanceFunction:
        """The function behind `advance`, which also returns the length of the n-gram it found.

        Decoders call it for every word of every hypothesis, so it is wrapped only if it uses torch.
        """
        if self._core_stepper:
            return self._core_stepper.advance
        advance = self._stepper.advance
        # With these settings, torch is needed only for an architecture that the core lacks.
        if not needs_torch(self._backend.model.source, RuntimeConfig(device="cpu")):
            return advance

        def advance_as_guest(
            state: Hashable, word: str | bytes | int
        ) -> tuple[float, Hashable, int]:
            with self._as_guest():
                return advance(state, word)

        return advance_as_guest

    def _as_guest(self, **argument_keys: str) -> AbstractContextManager[None]:
        """Return the context in which a method works inside the caller's process (process.py).

        In it, messages name Python's arguments, and any change to torch's settings is temporary.
        Each keyword is an argument that stands for a setting, as in `context="model.context"`.
        """
        runtime = self._backend.compute.runtime
        if runtime and self._is_guest:
            return borrowing_torch(runtime, self._config.threads, **argument_keys)
        return python_names(**argument_keys)


class _ModelWithoutHistoryCache(Model):
    """A model whose history cache always stays empty.

    A plain `Model` is unpickled by loading its file again, which would turn the cache back on.
    """

    def __init__(self, original: Model) -> None:
        backend = original._backend.without_history_cache
        super().__init__(backend, original._config, is_guest=original._is_guest)
        self._original = original

    def __reduce__(self) -> tuple[Any, ...]:
        return _ModelWithoutHistoryCache, (self._original,)


def load_stored(stored: StoredModel, config: RuntimeConfig) -> Model:
    """Load a stored model for a Python program."""
    if config.device == "auto":  # A process that has started CUDA cannot fork workers.
        config = replace(config, device="cpu")
    return Model(load_as_guest(stored, config), config)


def _load_with_identity(path: Path, config: RuntimeConfig) -> tuple[Model, Hashable]:
    if config.device.startswith("cuda"):
        from nce_lm.devices.cuda import is_cuda_lost_by_fork

        if is_cuda_lost_by_fork():
            config = replace(config, device="cpu")
    stored = find_language_model(path)
    model = load_stored(stored, config)
    return model, stored.identity


@contextmanager
def open_model(
    stored: StoredModel,
    config: RuntimeConfig,
    *,
    rank_info: RankInfo = NOT_DISTRIBUTED,
    is_light_work: bool = False,
) -> Iterator[Model]:
    """Load a stored model for a command. The arguments are those of `open_for_command`."""
    with open_for_command(
        [stored], config, rank_info=rank_info, is_light_work=is_light_work
    ) as backends:
        yield Model(backends[0], config, is_guest=False)


def evaluate_sources(
    model: Model, sources: list[Source], settings: Mapping[str, object]
) -> Evaluation:
    """Evaluate the model on the sources or, with none, on its held-out text.

    Unless the settings have a `model.context`, the text is read as the model was trained to.
    """
    config = with_settings(Config(), settings)
    context = config.model.context if "model.context" in settings else None
    return evaluate(model._backend, sources, config, context)


def generate_lines(model: Model, prompt: str, sampling: SamplingOptions) -> Iterator[str]:
    """Return the sampled lines, each as soon as it is complete."""
    from nce_lm.lm.decoding.sampling import sample_lines  # numpy.random is slow to import.

    return sample_lines(model._backend, prompt, sampling)
