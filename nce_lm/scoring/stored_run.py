"""A run that has been loaded for use."""

import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, get_args

from nce_lm.config.schema import Config, Context, LogZ, RuntimeConfig
from nce_lm.corpus.held_out import encode_for_scoring, encode_sample, read_for_scoring
from nce_lm.corpus.reading.reader import name_of
from nce_lm.corpus.reading.sources import Source
from nce_lm.errors import ConfigError, suggest
from nce_lm.progress import SILENT, Progress
from nce_lm.runs.folder import RunFolder
from nce_lm.runs.trained_model import TrainedModel
from nce_lm.runtime.device import ONE_RANK, explaining_lack_of_memory
from nce_lm.runtime.ranks import Ranks
from nce_lm.runtime.start import set_up
from nce_lm.scoring.calibration import SHORTLIST_SIZE, Calibration, Calibrator
from nce_lm.scoring.evaluation import Evaluation, Evaluator
from nce_lm.scoring.normalisers import Constant, Exact, Normaliser, Shortlist
from nce_lm.scoring.overlap import Overlap
from nce_lm.scoring.scorer import Scorer, refuse_non_finite

_CALIBRATION_BYTES = 50_000
# Beyond these, in nats, a quick ln Z gets a warning.
_SELF_NORMALISED_SD = 0.5
_SHORTLIST_BIAS = 0.03

log = logging.getLogger(__name__)


class StoredRun:
    @explaining_lack_of_memory()
    def __init__(self, run: RunFolder, runtime: RuntimeConfig, ranks: Ranks = ONE_RANK) -> None:
        self.run = run
        self.runtime = set_up(runtime, training=False, ranks=ranks)
        self.trained = TrainedModel.load(run, self.runtime.device)
        self.report = run.read_report()

    @property
    def default_log_z(self) -> LogZ:
        return "exact" if len(self.trained.vocabulary) <= 1.5 * SHORTLIST_SIZE else "shortlist"

    @cached_property
    def calibration(self) -> Calibration:
        """From the report, or from a sample of the held-out text if the report has none."""
        with self.run.reading(self.run.report):
            if stored := self.report.get("calibration"):
                stored = {"log_z_constant": stored["log_z_mean"]} | stored  # before format 4
                return Calibration(**{key: value + 0 for key, value in stored.items()})
        log.info("Measuring ln Z on the held-out text")
        trained, calibrator = self.trained, Calibrator(self.trained, self.runtime)
        with self.run.open_text("valid") as text:
            share = _CALIBRATION_BYTES / text.size
            sample = encode_sample(text, share, trained.tokenizer, trained.vocabulary)
        Evaluator.of(trained, self.runtime, calibrator)(sample, observers=[calibrator.observe])
        measured = calibrator.result()
        refuse_non_finite(measured.log_z_mean, self.run.path)
        return measured

    @explaining_lack_of_memory()
    def evaluate(
        self,
        sources: Sequence[Source],
        config: Config,
        context: Context | None = None,
        progress: Progress = SILENT,
    ) -> Evaluation:
        """Exactly, on the sources or, with none, on the run's held-out text.

        Of `config`, only `input` and `eval` count. The rest is the model's own.
        """
        trained, workers = self.trained, self.runtime.threads
        if config.eval.oov_penalty and not trained.config.eval.oov_penalty:
            log.info("To match this run's own report, add --no-oov-penalty.")
        with ExitStack() as stack:
            if sources:
                reading = read_for_scoring(sources, config.input, workers, progress)
                text, name = stack.enter_context(reading), name_of(sources)
            else:
                text, name = stack.enter_context(self.run.open_text("valid")), "the held-out text"
            encoded = encode_for_scoring(
                text, name, trained.tokenizer, trained.vocabulary, workers, progress
            )
        evaluator = self._evaluator(
            context or trained.config.model.context, config.eval.oov_penalty
        )
        overlap = Overlap()
        with progress.task("Evaluating", len(encoded.ids)) as update:
            evaluation = evaluator(encoded, update, [overlap.add])
        overlap.warn(name)
        refuse_non_finite(evaluation.perplexity, self.run.path)
        return evaluation

    def scorer(self, log_z: str | None = None, oov_penalty: bool = True) -> Scorer:
        normaliser = self._normaliser(log_z or self.default_log_z)
        if self.trained.config.model.context == "stream":
            log.warning(
                f"{self.run.path} was trained with --context stream, but each line is scored from "
                "a fresh start, which it seldom saw. A model trained with --context line is better "
                "at that."
            )
        evaluator = self._evaluator("line", oov_penalty, normaliser)
        return Scorer(evaluator, self.trained.tokenizer, self.run.path)

    def describe(self) -> dict[str, Any]:
        return self.trained.describe(self.run) | {
            "parameters": self.trained.model.parameter_count(),
            "valid": self.report.get("valid"),
            "test": self.report.get("test"),
            "default_log_z": self.default_log_z,
            "calibration": asdict(self.calibration),
        }

    def _normaliser(self, name: str) -> Normaliser:
        trained, path = self.trained, self.run.path
        if name == "exact":
            return Exact(trained.model, self.runtime)
        if name == "shortlist":
            size = SHORTLIST_SIZE
            if self.report.get("calibration"):  # it is not worth measuring only to warn
                size, bias = self.calibration.shortlist_size, self.calibration.shortlist_error_mean
                if abs(bias) > _SHORTLIST_BIAS:
                    log.warning(
                        f"with the shortlist, the held-out perplexity of {path} may be off by "
                        f"{math.expm1(bias):+.1%}. If that matters, use --log-z exact."
                    )
            return Shortlist(trained.model, trained.vocabulary.unigram(), size, self.runtime)
        if name != "mean":
            raise ConfigError(f"--log-z cannot be {name!r}. {suggest(name, get_args(LogZ))}")
        deviation = self.calibration.log_z_sd
        if deviation > _SELF_NORMALISED_SD or not trained.config.objective.sets_z:
            log.warning(
                f"{path} is not self-normalised: with --log-z mean, each token's score may be off "
                f"by about {deviation:.2f} nats. Use --log-z shortlist, or train with --objective "
                "binary."
            )
        return Constant(self.calibration.log_z_constant)

    def _evaluator(
        self, context: Context, oov_penalty: bool, normaliser: Normaliser | None = None
    ) -> Evaluator:
        evaluator = Evaluator.of(self.trained, self.runtime, normaliser)
        return replace(evaluator, context=context, oov_penalty=oov_penalty)
