"""A run's model, loaded, and the probabilities that it gives to records of any length."""

import math
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import asdict, dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from nce_lm.base.arrays import Doubles, Ids, Indices
from nce_lm.base.errors import ConfigError, NceLmError, log, suggest
from nce_lm.base.units import LARGEST_LOG, LN_2, LN_10, perplexity_of
from nce_lm.base.workers import cached_property
from nce_lm.config.schema import Context, LogZ
from nce_lm.io.normalising import lines_with_invisibles
from nce_lm.io.symbols import END, LINE_END
from nce_lm.lm.backends.base import Backend, LogZMethod, Network, Parts, TokenScores, in_order
from nce_lm.lm.backends.compiled import ARCHITECTURES, Compiled, Figures
from nce_lm.lm.scoring.calibration import SHORTLIST_SIZE, Calibration, Overlap, calibrate
from nce_lm.lm.scoring.document_cache import REACH, remembered
from nce_lm.lm.scoring.leave_one_out import AsNew, LeavingOut
from nce_lm.storage.layout import BEST, REPORT, SPLITS
from nce_lm.storage.stored_model import StoredModel
from nce_lm.text.encoded_text import EncodedText
from nce_lm.text.encoding import encode_sample, mirrored, split_tokens
from nce_lm.text.numbering import Numberer
from nce_lm.text.spelling import spelling_log_probs
from nce_lm.text.tokenizers import Tokenizer

if TYPE_CHECKING:
    from nce_lm.devices.runtime import Runtime

_CALIBRATION_BYTES = 50_000
# Beyond these, in nats, a quick ln Z is not the default, and gets a warning if it is asked for.
_SELF_NORMALISED_SD = 0.5
_LARGEST_BIAS = 0.03
_LIGHT_WORK = 100_000  # multiplications for a token, for each thread
_WARMING_TOKENS = 1024  # that a network reads again, to go on with a file after a batch
_SHORT_BYTES = 1 << 14
_ONE_DOCUMENT = np.zeros(1, np.intp)
_NOT_LEARNT = "log_unigram", "gate.sharpness", "gate.corrections"


@dataclass(frozen=True)
class Engine:
    run: StoredModel
    parts: Parts
    threads: int
    runtime: "Runtime | None" = None  # if torch is at hand
    in_fp32: bool = False  # if that was asked for
    may_use_core: bool = True

    @classmethod
    def load(cls, run: StoredModel, runtime: "Runtime") -> "Engine":
        return cls(run, Parts.of(run), runtime.threads, runtime)

    @cached_property
    def backend(self) -> Backend:
        """The core, wherever it serves."""
        runtime = self.runtime
        is_covered = self.may_use_core and self.parts.config.arch in ARCHITECTURES
        if runtime and not (is_covered and runtime.suits_core and runtime.precision == "fp32"):
            from nce_lm.lm.backends.pytorch import Reference

            with self.run.reading(BEST):
                return Reference(self.parts, runtime)
        with self.run.reading(BEST):
            return Compiled(self.parts, self.threads, self.in_fp32)

    @cached_property
    def stepping_backend(self) -> Backend:
        """For a word at a time, where a GPU would only wait."""
        if self.parts.config.arch not in ARCHITECTURES or isinstance(self.backend, Compiled):
            return self.backend
        return replace(self, runtime=None).backend

    @property
    def network(self) -> Network:
        """For work on a single model."""
        assert isinstance(self.backend, Network)
        return self.backend

    def method(self, name: str, oov_penalty: bool) -> LogZMethod:
        """As `--log-z` names it, with a warning if it is far off."""
        run = self.run
        if name == "exact":
            return LogZMethod("exact", oov_penalty)
        measured = self.calibration if name == "mean" else self._stored_calibration
        if name == "shortlist":
            self._warn_of("the shortlist", measured.shortlist_error_mean if measured else 0)
            return LogZMethod(
                "shortlist", oov_penalty, measured.shortlist_size if measured else SHORTLIST_SIZE
            )
        if name == "learnt":
            if not self.parts.head:
                raise ConfigError(
                    f"{run.path} has no head for --log-z learnt, since it is unfinished or from "
                    "an earlier release. `nce-lm export` fits one. Or use --log-z shortlist."
                )
            self._warn_of("its learnt ln Z", measured.learnt_error_mean if measured else 0)
            return LogZMethod("learnt", oov_penalty)
        if name != "mean" or not measured:
            raise ConfigError(f"--log-z cannot be {name!r}. {suggest(name, get_args(LogZ))}")
        if measured.log_z_sd > _SELF_NORMALISED_SD or not run.config.objective.sets_z:
            log.warning(
                f"{run.path} is not self-normalised: with --log-z mean, each token's score may be "
                f"off by about {measured.log_z_sd:.2f} nats. Use --log-z shortlist, or train with "
                "--objective binary."
            )
        return LogZMethod("mean", oov_penalty, constant=measured.log_z_constant)

    def reading(self, context: Context, memory: bool = True) -> tuple[Context, bool]:
        """The network's context, and whether the memory is used. Beside a memory, a network that
        was trained on lines still reads each by itself.
        """
        own = self.run.config.model
        remembers = bool(context == "stream" and memory and own.memory)
        return own.context if context == "stream" and own.memory else context, remembers

    def first_log_probs(self, ids: Ids, method: LogZMethod) -> Doubles:
        """Of tokens that have no history, not even the start of a line."""
        return self._log_unigram[self.run.vocabulary.known(ids)] + method.spelling(ids)

    def memorisation(self, corpus: Ids, held_out: Ids) -> float:
        """See `LeavingOut`."""
        if not (counts := self.parts.counts):
            return 0.0
        method = (
            LogZMethod("learnt")
            if self.parts.head
            else LogZMethod("shortlist", False, SHORTLIST_SIZE)
        )
        plain = LeavingOut(self.backend, counts, self.run.vocabulary, method, "line", False, 0, 0)
        return plain.measure_memorisation(corpus, held_out)

    @property
    def networks(self) -> list["Engine"]:
        """Return the single models of ours that it is made of, passing over any of KenLM's."""
        return [self]

    def own_members(self) -> list["Engine"]:
        """The single models that it is made of."""
        return [self]

    @property
    def order(self) -> int:
        """Of the longest n-grams that were counted."""
        return self.parts.config.ngrams or 1

    def leaving_out(self, method: LogZMethod, context: Context, is_corpus: bool) -> AsNew | None:
        if not (counts := self.parts.counts):
            return None
        run = self.run
        words = run.config.vocabulary
        is_by_count = run.tokenizer.gives_words and not (words.file or run.manifest["init_from"])
        with run.reading(REPORT):
            figures = words.min_count * is_by_count, float(run.report.get("memorisation") or 0)
        return LeavingOut(
            self.backend, counts, run.vocabulary, method, context, is_corpus, *figures
        )

    @property
    def default_log_z(self) -> LogZ:
        """Return the quickest way to find ln Z that was not far off on the held-out text."""
        measured = self._stored_calibration
        is_biased = measured and abs(measured.learnt_error_mean or 0) > _LARGEST_BIAS
        return "learnt" if self.parts.head and not is_biased else self.careful_log_z

    @property
    def careful_log_z(self) -> LogZ:
        """For when each token's own figure matters."""
        return "exact" if len(self.run.vocabulary) <= 1.5 * SHORTLIST_SIZE else "shortlist"

    @cached_property
    def calibration(self) -> Calibration:
        """From the report, or from a sample of the held-out text if the report has none."""
        if self._stored_calibration:
            return self._stored_calibration
        log.info("Measuring ln Z on the held-out text")
        with (run := self.run).open_text("valid") as text:
            share = _CALIBRATION_BYTES / text.size
            sample = encode_sample(text, share, run.tokenizer, run.vocabulary)
        answers = self.backend.answers(sample, LogZMethod("exact"), self.parts.config.context)
        measured = self.calibrated(sample, LogZMethod("exact"), answers)
        self.refuse_non_finite(measured.log_z_mean)
        return measured

    def calibrated(
        self, text: EncodedText, exact: LogZMethod, answers: Iterable[TokenScores]
    ) -> Calibration:
        context = self.parts.config.context
        return calibrate(self.backend, self.parts, text, context, answers, exact.spells)

    def describe(self) -> dict[str, Any]:
        config, weights = self.parts.config, self.parts.weights
        dense = (
            x for name, x in weights.items() if "words." not in name and name not in _NOT_LEARNT
        )
        tables = (2 - config.tied) * len(self.run.vocabulary) * (config.dim or 0)
        return self.run.describe() | {
            "parameters": tables + sum(array.size for array in dense),
            **{split: self._reported(split) for split in SPLITS},
            "default_log_z": self.default_log_z,
            "calibration": asdict(self.calibration),
        }

    def _reported(self, split: str) -> dict[str, Any] | None:
        """An older report charged every unknown word alike. Its text says what they cost now."""
        run = self.run
        with run.reading(REPORT):
            figures: dict[str, Any] | None = run.report.get(split)
            is_flat = run.manifest["reports_flat_penalty"] and run.config.eval.oov_penalty
            if not (figures and figures["oov"] and is_flat and split in run.splits()):
                return figures
            with run.open_text(split) as clean:
                text = encode_sample(clean, 1, run.tokenizer, run.vocabulary)
            flat = figures["oov"] * math.log(max(run.vocabulary.folded, len(run.vocabulary)))
            more = -float(spelling_log_probs(text.ids).sum()) - flat
            nats = math.log(figures["perplexity"]) * figures["tokens"]
            return figures | {
                "perplexity": perplexity_of(nats + more, figures["tokens"]),
                "bits_per_byte": figures["bits_per_byte"] + more / LN_2 / text.byte_count,
            }

    def refuse_non_finite(self, value: float) -> None:
        if not math.isfinite(value):
            raise NceLmError(
                f"a score is {value}: the weights in {self.run.path} are damaged or have diverged. "
                "Copy the run folder again, or train anew."
            )

    @cached_property
    def _log_unigram(self) -> Doubles:
        return np.log(self.run.vocabulary.unigram())

    @cached_property
    def _stored_calibration(self) -> Calibration | None:
        with self.run.reading(REPORT):
            stored = self.run.report.get("calibration")
            return Calibration.parsed(stored) if stored else None

    def _warn_of(self, method: str, bias: float | None) -> None:
        if bias and abs(bias) > _LARGEST_BIAS:
            log.warning(
                f"with {method}, the held-out perplexity of {self.run.path} may be off by "
                f"{math.expm1(bias):+.1%}. If that matters, use --log-z exact."
            )


@dataclass(frozen=True)
class Scores:
    """Of a batch of records. One that was skipped has a single token, with a score of NaN."""

    text: bytes
    tokenizer: Tokenizer
    ids: Ids
    token_log_probs: Doubles
    edges: Indices  # of the records, among the tokens
    last_lines: Indices | slice  # of the records, among the lines
    repetitions: Doubles | None = None  # of each record's cost, what the memory saves
    unscored_id: int | None = None  # of the end mark, if it is there only to part the lines

    @cached_property
    def log_probs(self) -> Doubles:
        return np.add.reduceat(self.token_log_probs, self.edges[:-1])

    @property
    def token_counts(self) -> Indices:
        if self.unscored_id is None:
            return np.diff(self.edges)
        return np.add.reduceat(self.ids != self.unscored_id, self.edges[:-1], dtype=np.intp)

    @property
    def oov_counts(self) -> Indices:
        return np.add.reduceat(self.ids < 0, self.edges[:-1], dtype=np.intp)

    @cached_property
    def byte_counts(self) -> Indices:
        """Of the clean text, with one for each line end."""
        ends = np.flatnonzero(np.frombuffer(self.text, np.uint8) == ord("\n")) + 1
        return np.diff(ends[self.last_lines], prepend=0)

    @property
    def bits(self) -> Doubles:
        return -self.log_probs / LN_2

    @property
    def perplexities(self) -> Doubles:
        return np.exp(np.minimum(-self.log_probs / self._divisors, LARGEST_LOG))

    def tokens(self) -> Iterator[str]:
        """Split again on demand: as strings, a long line's tokens would fill the memory."""
        return tokens_of(self.text, self.tokenizer)

    def differences(self, against: "Scores") -> Doubles:
        """Moore and Lewis's cross-entropy difference, in log₁₀ units for each of these tokens.

        One count divides both sides, so the other model may have another tokenizer.
        """
        return (against.log_probs - self.log_probs) / (LN_10 * self._divisors)

    @property
    def _divisors(self) -> Indices:
        """A blank fragment has no token."""
        return np.maximum(self.token_counts, 1)


def tokens_of(text: bytes, tokenizer: Tokenizer) -> Iterator[str]:
    tokens = chain.from_iterable(split_tokens(text, tokenizer))
    return (END if token == LINE_END else token for token in tokens)


class Scorer:
    """Scores records, each from a fresh start. Several threads may use one at once."""

    def __init__(
        self,
        engine: Engine,
        log_z: str | None = None,
        oov_penalty: bool = True,
        leave_out: bool | None = False,
        bos: bool = True,
        eos: bool = True,
        context: Context = "line",
        memory: bool = True,
    ) -> None:
        """With `leave_out`, each record is scored as if it were new; with None, wherever the model
        can tell. Without `bos` or `eos`, each line is a fragment that lacks its start or its end.
        In a stream, a record's lines are one history.
        """
        if context not in get_args(Context):
            raise ConfigError(
                f"--context cannot be {context!r}. {suggest(context, get_args(Context))}"
            )
        if context == "stream" and not (bos and eos):
            raise ConfigError("--context stream takes whole lines, with their starts and ends.")
        self.context = context
        self.leave_out = leave_out
        self._network_context, self.remembers = engine.reading(context, memory)
        self._trail: tuple[Ids, Doubles] | None = None
        if leave_out is not False and not (bos and eos):
            raise ConfigError("--leave-out takes whole lines, so it needs their starts and ends.")
        self._reverses = engine.run.config.text.reverse
        self.opens, self._closes = (eos, bos) if self._reverses else (bos, eos)
        self.engine, self._backend = engine, engine.backend
        self.tokenizer, self._overlap, self._calls = engine.run.tokenizer, Overlap(), 0
        self._numberer = Numberer(self.tokenizer, engine.run.vocabulary, engine.threads)
        self.coverage = self._numberer.coverage
        self._method = engine.method(log_z or engine.default_log_z, oov_penalty)
        self._left_out = None
        if leave_out is not False:
            self._left_out = engine.leaving_out(
                self._method, self._network_context, bool(leave_out)
            )
        self._short = None
        is_usual = bos and eos and context == "line" and not (self._left_out or self._reverses)
        if is_usual and isinstance(self._backend, Compiled):
            self._short = self._backend.for_short_texts(self._method)
        self._takes_text = self._numberer.is_by_spaces and not self.tokenizer.config.lowercase
        if engine.run.config.model.context == "stream" != context:
            log.warning(
                f"{engine.run.path} was trained with --context stream, but each line is scored "
                "from a fresh start, which it seldom saw. Score with --context stream too, or "
                "train with --context line."
            )

    def continuing(self) -> "Scorer":
        """For one file, in one thread. All that it is given is one history."""
        (scorer := copy(self))._trail = np.zeros(0, np.int32), np.zeros(0)
        return scorer

    @property
    def waits_on_python(self) -> bool:
        """Whether it is so fast that its threads would idle while a batch is read and printed."""
        if not isinstance(self._backend, Compiled) or self.engine.threads == 1:
            return False
        return self._backend.work(self._method) < _LIGHT_WORK * self.engine.threads

    def __call__(self, texts: Sequence[bytes | None]) -> Scores:
        """Of clean texts. One with no line is scored as a blank line."""
        if not texts:
            ids, edges, none = np.zeros(0, np.int32), np.zeros(1, np.intp), np.zeros(0)
            repetitions = none if self.remembers else None
            return Scores(b"", self.tokenizer, ids, none, edges, edges[:0], repetitions)
        whole = b"".join(records := [text or b"\n" for text in texts])
        line_ends = np.flatnonzero(np.frombuffer(whole, np.uint8) == ord("\n"))
        last_lines = line_ends.searchsorted(np.cumsum([*map(len, records)]) - 1)
        if changed := {*last_lines.searchsorted(lines_with_invisibles(whole)).tolist()}:
            sizes = np.diff(last_lines, prepend=-1)
            for at in changed:
                records[at] = self.tokenizer.visible(records[at]) or b"\n"
                sizes[at] = records[at].count(b"\n")
            whole, last_lines = b"".join(records), sizes.cumsum() - 1
        scores = self.lines(whole, last_lines)
        if None in texts:
            scores.token_log_probs[scores.edges[:-1][[text is None for text in texts]]] = math.nan
        return scores

    def lines(self, text: bytes, last_lines: Indices | slice = slice(None)) -> Scores:
        """Of clean text. Each line is a record, or the records end at the `last_lines`."""
        vocabulary, ids = self.engine.run.vocabulary, self._numberer(text)
        line_ends = np.flatnonzero(ids == vocabulary.end_id) + 1
        edges = np.append(0, line_ends[last_lines])
        order = mirrored(line_ends) if self._reverses else slice(None)
        if self.context == "stream":
            plain, log_probs = (x[order] for x in self._of_documents(ids[order], edges))
            self.engine.refuse_non_finite(float(plain.sum()))
            costs = [np.add.reduceat(x, edges[:-1]) - 1e-9 for x in (log_probs, plain)]
            saved = 1 - costs[0] / costs[1] if self.remembers else None
            return Scores(text, self.tokenizer, ids, log_probs, edges, last_lines, saved)
        if self.opens:
            log_probs = self._log_probs(ids[order], edges[1:])[order]
        else:
            log_probs = self._of_fragments(ids[order], line_ends)[order]
        self.engine.refuse_non_finite(float(log_probs.sum()))
        if self._closes:
            return Scores(text, self.tokenizer, ids, log_probs, edges, last_lines)
        log_probs[line_ends - 1] = 0
        return Scores(
            text, self.tokenizer, ids, log_probs, edges, last_lines, None, vocabulary.end_id
        )

    def _of_documents(self, ids: Ids, edges: Indices) -> tuple[Doubles, Doubles]:
        """Without the memory, and with any."""
        before, known = self._trail or (ids[:0], np.zeros(0))
        documents = edges[:1] if self._trail else edges[:-1]
        lead = before[-_WARMING_TOKENS:] if self._network_context == "stream" else ids[:0]
        ends = len(lead) + edges[not len(lead) :]
        plain = self._log_probs(np.append(lead, ids), ends, documents)
        whole = np.append(before, ids), np.append(known, plain := plain[len(lead) :])
        if self._trail:
            self._trail = whole[0][-REACH:], whole[1][-REACH:]
        if not self.remembers:
            return plain, plain
        unk_id, spelling = self.engine.run.vocabulary.unk_id, self._method.spelling(whole[0])
        return plain, remembered(*whole, documents, unk_id, spelling, len(before))

    def _of_fragments(self, ids: Ids, line_ends: Indices) -> Doubles:
        """Each comes after an unknown word, and its first token goes by its frequency alone."""
        starts = np.append(0, line_ends[:-1])
        led_in = np.insert(ids, starts, self.engine.run.vocabulary.unk_id)
        log_probs = np.delete(self._log_probs(led_in, line_ends), starts + np.arange(len(starts)))
        log_probs[starts] = self.engine.first_log_probs(ids[starts], self._method)
        return log_probs

    def _log_probs(
        self, ids: Ids, record_ends: Indices, documents: Indices = _ONE_DOCUMENT
    ) -> Doubles:
        """In the order that the model reads."""
        if self._left_out:
            return self._left_out(ids, record_ends, documents)
        text = EncodedText(ids, documents, 0)
        answers = self._backend.answers(text, self._method, self._network_context)
        _, log_probs, _, _, longest = in_order(self._backend, answers, len(ids))
        self._overlap.add(longest)
        self._overlap.warn(f"the text that {self.engine.run.path} is scoring")
        return log_probs

    def quickly(self, text: bytes) -> Figures | None:
        """For one short record, with as little Python as can be.

        None if it has to take the long way. So do calls 1, 2, 4, 8 and so on, which are enough to
        tell whether a warning is due.
        """
        self._calls = calls = self._calls + 1
        if not (self._short and calls & calls - 1 and len(text) < _SHORT_BYTES):
            return None
        figures = self._short(text if self._takes_text else self._numberer.ids_of(text))
        return figures if figures[0] > -math.inf else None
