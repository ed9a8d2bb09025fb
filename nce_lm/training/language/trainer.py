"""A whole run: from the user's files to a language model and its report."""

import time
from dataclasses import replace
from typing import Any

from nce_lm.config.descriptions import describe_loss, describe_network
from nce_lm.config.kinds import LANGUAGE_MODEL
from nce_lm.corpus.encoding import EncodedText
from nce_lm.corpus.held_out import encode_for_scoring, encode_sample
from nce_lm.models.language_model import LanguageModel
from nce_lm.progress import SILENT, Progress
from nce_lm.runs.counts import load_counts, save_counts
from nce_lm.runs.trained_model import TrainedModel
from nce_lm.runtime.device import explaining_lack_of_memory
from nce_lm.training.attempt import Attempt, attempting
from nce_lm.training.job import Job
from nce_lm.training.language.closing import SPLIT_NAMES, close
from nce_lm.training.language.counts import new_counts
from nce_lm.training.language.learner import LanguageLearner
from nce_lm.training.language.plan import Plan, make_plan
from nce_lm.training.loop import fit

_WATCHED_TOKENS = 20_000  # of the held-out text, during training


def train(job: Job, progress: Progress = SILENT) -> dict[str, Any]:
    """Returns the run's report."""
    with attempting(job, LANGUAGE_MODEL, progress) as attempt:
        if not (report := attempt.earlier_report()):
            return _train(attempt)
        with attempt.run.reading(attempt.run.report):
            unmeasured = [split for split in attempt.run.splits() if not report[split]]
        if unmeasured:
            stored = TrainedModel.load(attempt.run, attempt.runtime.device)
            trained = replace(stored, config=attempt.config)
            close(attempt, trained, report, _encode(attempt, unmeasured))
        return report


def _train(attempt: Attempt) -> dict[str, Any]:
    corpus, runtime, job = attempt.corpus, attempt.runtime, attempt.job
    shape = len(corpus.text.ids), len(corpus.vocabulary)
    elapsed = 0 if attempt.is_resumed else time.monotonic() - job.started
    plan = runtime.ranks.lead(
        lambda: make_plan(attempt.config, *shape, runtime, elapsed, is_further=bool(job.init_from))
    )
    config = plan.config
    with explaining_lack_of_memory(plan.hungriest):
        model = LanguageModel.untrained(
            config.model, corpus.vocabulary.unigram(), config.train.seed
        )
        trained = TrainedModel(
            config, corpus.tokenizer, corpus.vocabulary, model.to(runtime.device)
        )
        learner = LanguageLearner(trained, corpus, runtime)
        _begin(attempt, trained, learner)
        held_out = _encode(attempt, attempt.run.splits())
        _announce(attempt, plan, model, len(held_out["valid"].ids))
        with attempt.run.open_text("valid") as valid:
            share = _WATCHED_TOKENS / len(held_out["valid"].ids)
            learner.watched = encode_sample(valid, share, corpus.tokenizer, corpus.vocabulary)
        report = fit(attempt, learner, config, plan.validations)
    report |= dict.fromkeys(["valid", "test", "calibration"], None)
    report["parameters"] = model.parameter_count()
    attempt.write_report(report)  # so that the run is usable before the evaluation ends
    close(attempt, trained, report, held_out)
    return report


def _begin(attempt: Attempt, trained: TrainedModel, learner: LanguageLearner) -> None:
    """Counts first, so that a failure there leaves an earlier run as it was."""
    config, runtime, counts = trained.config, attempt.runtime, None
    if config.model.ngrams and not attempt.is_resumed and runtime.ranks.is_leader:
        parent = attempt.parent[0] if attempt.parent else None
        counts = new_counts(attempt.corpus, config, runtime.threads, parent, attempt.progress)
    attempt.begin(config, learner)
    if config.model.ngrams:
        run = attempt.run
        runtime.ranks.lead(lambda: save_counts(run, counts) if counts else None)
        counts = counts or load_counts(run)
        trained.model.use_counts(counts, trained.vocabulary.end_id, runtime.device)


def _encode(attempt: Attempt, splits: list[str]) -> dict[str, EncodedText]:
    corpus, workers, texts = attempt.corpus, attempt.runtime.threads, {}
    for split in splits:
        with attempt.run.open_text(split) as text:
            name = SPLIT_NAMES[split]
            texts[split] = encode_for_scoring(
                text, name, corpus.tokenizer, corpus.vocabulary, workers, attempt.progress
            )
    return texts


def _announce(attempt: Attempt, plan: Plan, model: LanguageModel, valid_tokens: int) -> None:
    source = "held out" if attempt.corpus.held_out else "for validation"
    attempt.announce(
        f"; {valid_tokens:,} {source}",
        describe_network(plan.config.model, model.parameter_count()),
        describe_loss(plan.config),
        plan.describe_budget(),
    )
