"""A whole run: from the user's files to a run folder and its report."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nce_lm.config.combinations import refuse_contradictions
from nce_lm.config.schema import Config
from nce_lm.corpus.clean_text import CleanText
from nce_lm.corpus.held_out import read_for_scoring
from nce_lm.corpus.preparation import prepare
from nce_lm.corpus.reading.sources import find_sources, refuse_rereading
from nce_lm.models.language_model import LanguageModel
from nce_lm.noise import Statistics
from nce_lm.progress import SILENT, Progress
from nce_lm.runs.folder import RunFolder, check_writable
from nce_lm.runs.locating import RUNS, new_run
from nce_lm.runs.trained_model import TrainedModel
from nce_lm.runtime.device import explaining_lack_of_memory, set_up
from nce_lm.training.plan import make_plan
from nce_lm.training.session import Session
from nce_lm.training.step import Step


@dataclass(frozen=True)
class Job:
    """What a run reads and where it writes."""

    corpus: Sequence[str]
    valid: str | None = None
    test: str | None = None
    out: Path | None = None
    overwrite: bool = False


@explaining_lack_of_memory()
def train(
    job: Job, config: Config, progress: Progress = SILENT, started: float | None = None
) -> dict[str, Any]:
    """Returns the run's report. `started` is the `time.monotonic()` that a time limit runs from."""
    started = started or time.monotonic()
    refuse_contradictions(config)
    sources = find_sources(job.corpus)
    paths = {"valid": job.valid, "test": job.test}
    given = {split: find_sources([path]) for split, path in paths.items() if path is not None}
    refuse_rereading([*sources, *(source for found in given.values() for source in found)])
    if job.out:
        RunFolder(job.out).check_usable(job.overwrite)
    else:
        check_writable(RUNS)
    runtime = set_up(config.runtime, training=True)

    with ExitStack() as stack:
        # These are small, so a mistake in one should not wait for the corpus.
        texts = {
            split: stack.enter_context(
                read_for_scoring(found, config.input, runtime.threads, progress)
            )
            for split, found in given.items()
        }
        hold_out = "valid" not in texts
        corpus = prepare(
            sources, config, hold_out=hold_out, workers=runtime.threads, progress=progress
        )
        if corpus.held_out:
            opened = CleanText.load(corpus.held_out, corpus.held_out_lengths)
            texts["valid"] = stack.enter_context(opened)
        shape = len(corpus.text.ids), len(corpus.vocabulary)
        plan = make_plan(config, *shape, runtime, time.monotonic() - started)
        unigram = corpus.vocabulary.unigram()
        model = LanguageModel.untrained(plan.config.model, unigram, config.train.seed)
        trained = TrainedModel(
            plan.config, corpus.tokenizer, corpus.vocabulary, model.to(runtime.device)
        )
        step = Step(model, Statistics(unigram, corpus.text.ids), plan.config, runtime)
        # Only now, with the corpus read and the model in memory, is an earlier run replaced.
        run = RunFolder(job.out) if job.out else new_run(sources[0].path)
        run.check_usable(job.overwrite)
        trained.begin_run(run, corpus.key, sources, texts)

    session = Session(run, corpus, plan, trained, runtime, progress)
    held_out = {split: session.encode(split) for split in paths if split in texts}
    return session.close(session.fit(step, held_out, started), held_out)
