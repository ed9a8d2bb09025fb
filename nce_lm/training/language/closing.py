"""The exact evaluation that follows training."""

import logging
from dataclasses import asdict
from typing import Any

from nce_lm import units
from nce_lm.corpus.encoding import EncodedText
from nce_lm.runs.checkpoints import read_stored
from nce_lm.runs.trained_model import TrainedModel
from nce_lm.runtime.start import set_up
from nce_lm.scoring.calibration import Calibrator
from nce_lm.scoring.evaluation import Evaluator, unigram_perplexity
from nce_lm.scoring.overlap import Overlap
from nce_lm.training.attempt import Attempt
from nce_lm.training.language.costs import Speed

SPLIT_NAMES = {"valid": "the held-out text", "test": "the test text"}

log = logging.getLogger(__name__)


def close(
    attempt: Attempt, trained: TrainedModel, report: dict[str, Any], texts: dict[str, EncodedText]
) -> None:
    """Adds the best weights' figures on those texts to the report, and stores each as it comes."""
    run, config = attempt.run, trained.config
    runtime = set_up(config.runtime, training=False, ranks=attempt.runtime.ranks)
    tokens = sum(len(text.ids) for text in texts.values()) / runtime.ranks.count
    seconds = units.duration(Speed(runtime).evaluation(config, len(trained.vocabulary), tokens))
    log.info(f"The model is ready in {run.path}. Exact evaluation takes about {seconds}.")
    if report["best_step"] != report["steps"]:
        log.info(f"It did best at step {report['best_step']:,} of {report['steps']:,}.")
    with run.reading(run.best):
        trained.model.load_weights(read_stored(run, run.best).arrays)
    for split, text in texts.items():
        calibrator = Calibrator(trained, runtime) if split == "valid" else None
        evaluator, overlap = Evaluator.of(trained, runtime, calibrator), Overlap()
        observers = [overlap.add, calibrator.observe] if calibrator else [overlap.add]
        with attempt.progress.task(f"Evaluating {split}", len(text.ids)) as update:
            report[split] = asdict(evaluator(text, update, observers))
        overlap.warn(SPLIT_NAMES[split])
        if calibrator:
            report["calibration"] = asdict(calibrator.result())
            _warn_if_useless(report[split], unigram_perplexity(text, trained.vocabulary))
        attempt.write_report(report)


def _warn_if_useless(valid: dict[str, float], unigram: float) -> None:
    if valid["perplexity_known"] > 1.05 * unigram:
        log.warning(
            f"on known words the model is worse than their frequencies alone ({unigram:,.1f}). "
            "Lower the learning rates, or check that the held-out text is like the corpus."
        )
