"""Trains a model in a run folder that is ready for it, and reports on it."""

import logging
from dataclasses import asdict, dataclass
from typing import Any

from nce_lm import units
from nce_lm.config.descriptions import describe_loss, describe_network
from nce_lm.corpus.batches import batches
from nce_lm.corpus.encoding import EncodedText
from nce_lm.corpus.held_out import encode_for_scoring, encode_sample
from nce_lm.corpus.preparation import Corpus
from nce_lm.errors import Interrupted
from nce_lm.files import write_json
from nce_lm.progress import Progress
from nce_lm.runs.checkpoints import load_checkpoint
from nce_lm.runs.folder import FORMAT_VERSION, RunFolder
from nce_lm.runs.trained_model import TrainedModel
from nce_lm.runtime.device import Runtime, set_up
from nce_lm.scoring.calibration import Calibrator
from nce_lm.scoring.evaluation import Evaluation, Evaluator, unigram_perplexity
from nce_lm.scoring.normalisers import Normaliser, Shortlist
from nce_lm.training.budget import Budget
from nce_lm.training.costs import Speed, batch_tokens
from nce_lm.training.loop import fit
from nce_lm.training.monitor import Monitor
from nce_lm.training.plan import Plan
from nce_lm.training.step import Step

# Validation during training is an estimate, from this much text and this many words.
_WATCHED_TOKENS = 20_000
_SHORTLIST_SIZE = 4096

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Session:
    run: RunFolder
    corpus: Corpus
    plan: Plan
    trained: TrainedModel
    runtime: Runtime
    progress: Progress

    def encode(self, split: str) -> EncodedText:
        corpus = self.corpus
        with self.run.open_text(split) as text:
            name = "the test text" if split == "test" else "the held-out text"
            return encode_for_scoring(
                text, name, corpus.tokenizer, corpus.vocabulary, self.runtime.threads, self.progress
            )

    def fit(self, step: Step, held_out: dict[str, EncodedText], started: float) -> Monitor:
        config, model, text = self.plan.config, self.trained.model, self.corpus.text
        vocabulary, runtime = self.corpus.vocabulary, self.runtime
        assert config.train.window and config.train.sequences
        self._announce(held_out)
        with self.run.open_text("valid") as valid:
            share = _WATCHED_TOKENS / len(held_out["valid"].ids)
            watched = encode_sample(valid, share, self.corpus.tokenizer, vocabulary)

        def estimate() -> Evaluation:
            shortlist = Shortlist(model, vocabulary.unigram(), _SHORTLIST_SIZE, runtime)
            return self._evaluator(runtime, shortlist)(watched)

        shape = config.train.window, config.train.sequences
        data = batches(text, vocabulary.end_id, config.model.context, *shape, config.train.seed)
        monitor = Monitor(model, self.run, estimate, batch_tokens(config), started)
        budget = Budget(config, len(text.ids), started)
        with self.progress.task("Training", 1) as update:
            signal = fit(step, data, budget, monitor, self.plan.checkpoints, update)
        if signal:
            raise Interrupted(signal, f"The model so far is saved in {self.run.path}")
        return monitor

    def close(self, monitor: Monitor, held_out: dict[str, EncodedText]) -> dict[str, Any]:
        """Evaluates exactly. A report is written first, so that the run counts as finished."""
        config, model, size = self.plan.config, self.trained.model, len(self.corpus.vocabulary)
        report: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "run": str(self.run.path),
            "valid": None,
            "test": None,
            "calibration": None,
            "vocabulary_size": size,
            "parameters": model.parameter_count(),
            "corpus_tokens": len(self.corpus.text.ids),
            "tokens_trained": monitor.tokens,
            "steps": monitor.steps,
            "best_step": monitor.best_step,
            "tokens_per_second": monitor.tokens_per_second,
            "seconds": monitor.seconds,
            "device": str(self.runtime.device),
            "precision": self.runtime.precision,
            "threads": self.runtime.threads,
            "config": asdict(config),
        }
        write_json(self.run.report, report)
        runtime = set_up(config.runtime, training=False)
        tokens = sum(len(text.ids) for text in held_out.values())
        seconds = units.duration(Speed(runtime).evaluation(config, size, tokens))
        log.info(f"The model is ready in {self.run.path}. Exact evaluation takes about {seconds}.")
        if monitor.best_step != monitor.steps:
            log.info(f"It did best at step {monitor.best_step:,} of {monitor.steps:,}.")
            load_checkpoint(model, self.run.best)
        for split, text in held_out.items():
            calibrator = Calibrator(self.trained, runtime) if split == "valid" else None
            with self.progress.task(f"Evaluating {split}", len(text.ids)) as update:
                report[split] = asdict(self._evaluator(runtime, calibrator)(text, update))
            if calibrator:
                report["calibration"] = asdict(calibrator.result())
            write_json(self.run.report, report)
        unigram = unigram_perplexity(held_out["valid"], self.corpus.vocabulary)
        if report["valid"]["perplexity_known"] > 1.05 * unigram:
            log.warning(
                f"on known words the model is worse than their frequencies alone ({unigram:,.1f}). "
                "Lower the learning rates, or check that the held-out text is like the corpus."
            )
        return report

    def _evaluator(self, runtime: Runtime, normaliser: Normaliser | None) -> Evaluator:
        config, trained = self.plan.config, self.trained
        return Evaluator(
            trained.model,
            trained.vocabulary,
            config.model.context,
            runtime,
            config.eval.oov_penalty,
            normaliser,
        )

    def _announce(self, held_out: dict[str, EncodedText]) -> None:
        config, corpus = self.plan.config, self.corpus
        source = "held out" if corpus.held_out else "for validation"
        for label, line in {
            "Corpus": f"{len(corpus.text.ids):,} tokens, a vocabulary of "
            f"{len(corpus.vocabulary):,}; {len(held_out['valid'].ids):,} {source}",
            "Model": describe_network(config.model, self.trained.model.parameter_count()),
            "Loss": describe_loss(config),
            "Budget": f"{self.plan.describe_budget()} on {self.runtime.describe()}",
            "Run": str(self.run.path),
        }.items():
            log.info(f"{label:<7}{line}")
