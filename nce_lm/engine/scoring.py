"""A run's model, loaded, and the probabilities that it gives to text of any length."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import chain
from typing import Any, get_args

import numpy as np
import torch
from numpy.typing import NDArray

from nce_lm.config.schema import Context, LogZ
from nce_lm.engine.calibration import SHORTLIST_SIZE, Calibration, Calibrator, Overlap, ScoredTokens
from nce_lm.errors import ConfigError, NceLmError, log, suggest
from nce_lm.ngrams.evidence import Counts, Found, evidence_of, without_records
from nce_lm.ngrams.hashed import Hashed
from nce_lm.ngrams.trie import Trie
from nce_lm.nn.device import Runtime
from nce_lm.nn.model import Batch, LanguageModel
from nce_lm.nn.networks import NETWORKS, State
from nce_lm.nn.softmax import Constant, Exact, Normaliser, Shortlist
from nce_lm.stored.run import BEST, CONFIG, COUNTS, REPORT, Run
from nce_lm.text.clean import END, LINE_END
from nce_lm.text.encoding import EncodedText, Tokens, encode_sample, split_tokens
from nce_lm.text.tokenizers import Tokenizer
from nce_lm.text.vocabulary import OUT_OF_VOCABULARY, Coverage
from nce_lm.units import LN_10

STRETCH_TOKENS = 1 << 17  # whose histories are laid out together
BATCH_TOKENS = 4096

_MAX_SEQUENCES = 256
_PADDING = -1
_CALIBRATION_BYTES = 50_000
# Beyond these, in nats, a quick ln Z gets a warning.
_SELF_NORMALISED_SD = 0.5
_SHORTLIST_BIAS = 0.03


@dataclass(frozen=True)
class Engine:
    run: Run
    model: LanguageModel  # in evaluation mode
    counts: Counts | None
    runtime: Runtime

    @classmethod
    def load(cls, run: Run, runtime: Runtime) -> "Engine":
        """With the weights that did best on the held-out text."""
        config, vocabulary, report = run.config.model, run.vocabulary, run.report
        with run.reading(CONFIG):
            for size in ["dim", "layers"] + ["span"] * bool(NETWORKS[config.arch].defaults.span):
                if getattr(config, size) is None:
                    raise ValueError(f"it has no model.{size}")
        with run.reading(BEST):
            model = LanguageModel(config, vocabulary.unigram(), seed=None)
            weights, facts = run.tensors(BEST)
            if facts["step"] != report.get("best_step", facts["step"]):
                raise ValueError("it is from another step than report.json names")
            model.load_weights(weights)
        return cls(run, model.to(runtime.device).eval(), stored_counts(run), runtime)

    @torch.no_grad()
    def score_tokens(
        self,
        text: EncodedText,
        normaliser: Normaliser,
        context: Context,
        oov_penalty: bool,
        found: Found | None = None,
    ) -> Iterator[ScoredTokens]:
        """Every token once, in any order, on one of the ranks. Each runs the whole network, since a
        history cannot be cut and ln Z is most of the work. `found` stands in for the counts.
        """
        model, vocabulary, runtime = self.model, self.run.vocabulary, self.runtime
        penalty = math.log(vocabulary.oov_divisor) if oov_penalty else 0.0
        state: State = ()
        for window, continues in _windows(text, vocabulary.end_id, context):
            own = np.flatnonzero(window.places != _PADDING)[
                runtime.ranks.rank :: runtime.ranks.count
            ]
            places, ids = window.places.ravel()[own], window.targets.ravel()[own]
            evidence = None
            if self.counts:
                evidence = evidence_of(
                    Found._make(array[:, places] for array in found)
                    if found
                    else self.counts.look_up_places(text.ids, places, vocabulary.unk_id)
                )
            batch = Batch(
                inputs=runtime.pinned(vocabulary.known(window.inputs)),
                targets=runtime.pinned(vocabulary.known(ids)),
                evidence=None if evidence is None else runtime.pinned(evidence),
                starts=runtime.pinned(window.starts),
                places=runtime.pinned(np.ascontiguousarray(own)),
            ).to(runtime.device)
            prediction = model(batch, normaliser, state if continues else (), runtime.dtype)
            state = prediction.state
            log_probs = prediction.log_probs.cpu().double().numpy()
            log_probs -= penalty * (ids == OUT_OF_VOCABULARY)
            yield ScoredTokens(places, log_probs, batch, prediction)

    def normaliser(self, name: str) -> Normaliser:
        """As `--log-z` names it, with a warning if it is far off."""
        run = self.run
        if name == "exact":
            return Exact(self.model, self.runtime)
        if name == "shortlist":
            size = SHORTLIST_SIZE
            if run.report.get("calibration"):  # it is not worth measuring only to warn
                size, bias = self.calibration.shortlist_size, self.calibration.shortlist_error_mean
                if abs(bias) > _SHORTLIST_BIAS:
                    log.warning(
                        f"with the shortlist, the held-out perplexity of {run.path} may be off by "
                        f"{math.expm1(bias):+.1%}. If that matters, use --log-z exact."
                    )
            return Shortlist(self.model, run.vocabulary.unigram(), size, self.runtime)
        if name != "mean":
            raise ConfigError(f"--log-z cannot be {name!r}. {suggest(name, get_args(LogZ))}")
        deviation = self.calibration.log_z_sd
        if deviation > _SELF_NORMALISED_SD or not run.config.objective.sets_z:
            log.warning(
                f"{run.path} is not self-normalised: with --log-z mean, each token's score may be "
                f"off by about {deviation:.2f} nats. Use --log-z shortlist, or train with "
                "--objective binary."
            )
        return Constant(self.model, self.calibration.log_z_constant)

    @property
    def default_log_z(self) -> LogZ:
        return "exact" if len(self.run.vocabulary) <= 1.5 * SHORTLIST_SIZE else "shortlist"

    @cached_property
    def calibration(self) -> Calibration:
        """From the report, or from a sample of the held-out text if the report has none."""
        run = self.run
        with run.reading(REPORT):
            if stored := run.report.get("calibration"):
                return Calibration(**{key: value + 0 for key, value in stored.items()})
        log.info("Measuring ln Z on the held-out text")
        with run.open_text("valid") as text:
            sample = encode_sample(
                text, _CALIBRATION_BYTES / text.size, run.tokenizer, run.vocabulary
            )
        calibrator = Calibrator(self.model, run.vocabulary, self.runtime)
        for scored in self.score_tokens(
            sample, self.normaliser("exact"), run.config.model.context, False
        ):
            calibrator.add(scored)
        measured = calibrator.result()
        self.refuse_non_finite(measured.log_z_mean)
        return measured

    def describe(self) -> dict[str, Any]:
        return self.run.describe() | {
            "parameters": self.model.parameter_count(),
            "valid": self.run.report.get("valid"),
            "test": self.run.report.get("test"),
            "default_log_z": self.default_log_z,
            "calibration": asdict(self.calibration),
        }

    def refuse_non_finite(self, value: float) -> None:
        if not math.isfinite(value):
            raise NceLmError(
                f"a score is {value}: the weights in {self.run.path} are damaged or have diverged. "
                "Copy the run folder again, or train anew."
            )


@dataclass(frozen=True)
class Scores:
    """Of a batch of records. One that was skipped has a single token, with a score of NaN."""

    text: bytes
    tokenizer: Tokenizer
    ids: NDArray[np.int32]
    token_log_probs: NDArray[np.float64]
    edges: NDArray[np.intp]  # of the records, among the tokens

    @cached_property
    def log_probs(self) -> NDArray[np.float64]:
        return np.add.reduceat(self.token_log_probs, self.edges[:-1])

    @property
    def token_counts(self) -> NDArray[np.intp]:
        return np.diff(self.edges)

    @property
    def oov_counts(self) -> NDArray[np.intp]:
        return np.add.reduceat(self.ids == OUT_OF_VOCABULARY, self.edges[:-1], dtype=np.intp)

    @property
    def perplexities(self) -> NDArray[np.float64]:
        with np.errstate(over="ignore"):
            return np.exp(-self.log_probs / self.token_counts)

    def tokens(self) -> Iterator[str]:
        """Split again on demand: as strings, a long line's tokens would fill the memory."""
        tokens = chain.from_iterable(split_tokens(self.text, self.tokenizer))
        return (END if token == LINE_END else token for token in tokens)

    def differences(self, against: "Scores") -> NDArray[np.float64]:
        """Moore and Lewis's cross-entropy difference, in log₁₀ units for each of these tokens.

        One count divides both sides, so the other model may have another tokenizer.
        """
        return (against.log_probs - self.log_probs) / (LN_10 * self.token_counts)


class Scorer:
    """Scores records, each from a fresh start."""

    def __init__(
        self,
        engine: Engine,
        log_z: str | None = None,
        oov_penalty: bool = True,
        leaves_out: bool = False,
    ) -> None:
        """With `leaves_out`, each record is scored as if it had not been counted."""
        self.engine = engine
        self.coverage = Coverage(engine.run.vocabulary)
        self._normaliser = engine.normaliser(log_z or engine.default_log_z)
        self._oov_penalty, self._leaves_out = oov_penalty, leaves_out
        self._overlap = Overlap()
        if engine.run.config.model.context == "stream":
            log.warning(
                f"{engine.run.path} was trained with --context stream, but each line is scored "
                "from a fresh start, which it seldom saw. A model trained with --context line is "
                "better at that."
            )

    def __call__(self, texts: Sequence[bytes | None]) -> Scores:
        """Of one or more clean texts. One with no line is scored as a blank line."""
        engine, run = self.engine, self.engine.run
        records = [text or b"\n" for text in texts]
        text = b"".join(records)
        ids = np.concatenate([*map(self.coverage.ids_of, split_tokens(text, run.tokenizer))])
        self.coverage.count(ids)
        line_ends = np.flatnonzero(ids == run.vocabulary.end_id) + 1
        last_lines = np.cumsum([record.count(b"\n") for record in records]) - 1
        edges = np.append(0, line_ends[last_lines])
        log_probs = np.empty(len(ids))
        encoded = EncodedText(ids, np.zeros(1, np.int64), len(text))
        found = None
        if self._leaves_out and engine.counts:
            found = engine.counts.look_up(run.vocabulary.known(ids))
            found = without_records(found, line_ends, edges[1:])
        for scored in engine.score_tokens(
            encoded, self._normaliser, "line", self._oov_penalty, found
        ):
            log_probs[scored.places] = scored.log_probs
            self._overlap.add(scored.prediction.mixture)
        if not found:
            self._overlap.warn(f"the text that {run.path} is scoring")
        engine.refuse_non_finite(float(log_probs.sum()))
        log_probs[edges[:-1][[text is None for text in texts]]] = math.nan
        return Scores(text, run.tokenizer, ids, log_probs, edges)


def stored_counts(run: Run) -> Counts | None:
    if not (order := run.config.model.ngrams):
        return None
    arrays, size, end_id = run.tensors(COUNTS).arrays, len(run.vocabulary), run.vocabulary.end_id
    with run.reading(COUNTS):
        return Hashed(arrays, order, size, end_id) if "keys" in arrays else Trie(arrays, end_id)


def _windows(text: EncodedText, end_id: int, context: Context) -> Iterator[tuple[Tokens, bool]]:
    """The text as padded batches, each with whether it goes on from the state of the one before."""
    start = 0
    while start < len(text.ids):
        tokens = text.tokens(start, start + STRETCH_TOKENS + 1, end_id, context)
        ends = np.flatnonzero(tokens.starts[1:]) + 1
        if len(tokens.starts) <= STRETCH_TOKENS or not len(ends):
            ends = np.append(ends, min(len(tokens.starts), STRETCH_TOKENS))
        if not tokens.starts[0]:  # a history too long for one stretch goes on alone
            ends = ends[:1]
        layout = _side_by_side(ends)
        steps = max(BATCH_TOKENS // layout.shape[1], 1)
        for step in range(0, len(layout), steps):
            cells = layout[step : step + steps]
            window = Tokens._make(array[cells] for array in tokens)
            window.places[cells == _PADDING] = _PADDING
            yield window, step > 0 or not tokens.starts[0]
        start += int(ends[-1])


def _side_by_side(ends: NDArray[np.intp]) -> NDArray[np.intp]:
    """Packs histories into [steps, sequences] places: the longest first, each into the shortest
    sequence so far, which leaves almost no padding.
    """
    lengths = np.diff(ends, prepend=0)
    sequences = int(min(_MAX_SEQUENCES, ends[-1] // lengths.max()))
    filled = [(0, sequence) for sequence in range(sequences)]
    cells = np.empty_like(lengths)  # where each history starts in the flattened layout
    order = np.argsort(-lengths, kind="stable")
    for history, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        step, sequence = filled[0]
        heapq.heapreplace(filled, (step + length, sequence))
        cells[history] = step * sequences + sequence
    places = np.arange(ends[-1])
    layout = np.full(max(filled)[0] * sequences, _PADDING)
    layout[np.repeat(cells - (ends - lengths) * sequences, lengths) + places * sequences] = places
    return layout.reshape(-1, sequences)
