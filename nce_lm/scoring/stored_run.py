"""Evaluates a stored run."""

import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack

from nce_lm.config.schema import Config, Context
from nce_lm.corpus.held_out import encode_for_scoring, read_for_scoring
from nce_lm.corpus.reading.reader import name_of
from nce_lm.corpus.reading.sources import Source
from nce_lm.errors import NceLmError
from nce_lm.progress import SILENT, Progress
from nce_lm.runs.folder import RunFolder
from nce_lm.runs.trained_model import TrainedModel
from nce_lm.runtime.device import explaining_lack_of_memory, set_up
from nce_lm.scoring.evaluation import Evaluation, Evaluator

log = logging.getLogger(__name__)


@explaining_lack_of_memory()
def evaluate_run(
    run: RunFolder,
    sources: Sequence[Source],
    config: Config,
    context: Context | None = None,
    progress: Progress = SILENT,
) -> Evaluation:
    """Exactly, on the sources or, with none, on the run's held-out text.

    Of `config`, only `input`, `eval` and `runtime` count. The rest is the model's own.
    """
    runtime = set_up(config.runtime, training=False)
    trained = TrainedModel.load(run, runtime.device)
    if config.eval.oov_penalty and not trained.config.eval.oov_penalty:
        log.info("To match this run's own report, add --no-oov-penalty.")
    with ExitStack() as stack:
        if sources:
            reading = read_for_scoring(sources, config.input, runtime.threads, progress)
            text, name = stack.enter_context(reading), name_of(sources)
        else:
            text, name = stack.enter_context(run.open_text("valid")), "the held-out text"
        encoded = encode_for_scoring(
            text, name, trained.tokenizer, trained.vocabulary, runtime.threads, progress
        )
    evaluator = Evaluator(
        trained.model,
        trained.vocabulary,
        context or trained.config.model.context,
        runtime,
        config.eval.oov_penalty,
    )
    with progress.task("Evaluating", len(encoded.ids)) as update:
        evaluation = evaluator(encoded, update)
    if not math.isfinite(evaluation.perplexity):
        raise NceLmError(
            f"the perplexity is {evaluation.perplexity}: the weights in {run.best} are damaged or "
            "have diverged. Copy the run folder again, or train anew."
        )
    return evaluation
