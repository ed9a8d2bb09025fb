"""Trains a language model: from the user's files to a run folder and its report."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nce_lm import units
from nce_lm.checkpoint import Arrays
from nce_lm.config.schema import Config
from nce_lm.engine.calibration import Calibrator, correct_gate
from nce_lm.engine.evaluation import add_up, unigram_perplexity
from nce_lm.engine.scoring import Engine, stored_counts
from nce_lm.errors import log
from nce_lm.ngrams import Counted, Counts, count_ngrams, merged, words_before
from nce_lm.nn.device import Runtime, choose_runtime, explaining_lack_of_memory, running
from nce_lm.nn.model import Batch, LanguageModel
from nce_lm.nn.noise import Statistics
from nce_lm.nn.softmax import Shortlist
from nce_lm.progress import SILENT, Progress
from nce_lm.run import BEST, REPORT, SPLITS, Row, Run
from nce_lm.text.corpus import Corpus
from nce_lm.text.encoding import EncodedText, Tokens, encode_for_scoring, encode_sample
from nce_lm.training.batches import Position, batches
from nce_lm.training.costs import Speed, batch_tokens
from nce_lm.training.job import Job, Training, beginning, preparing
from nce_lm.training.loop import Learner, announce, fit
from nce_lm.training.plan import make_plan
from nce_lm.training.step import Step, rate_factor

# Validation during training is an estimate, on this many tokens and from this many words.
_VALIDATION_TOKENS, _VALIDATION_WORDS = 20_000, 4096


def train(job: Job, progress: Progress = SILENT) -> dict[str, Any]:
    """Returns the run's report."""
    with (
        running(job.config.runtime, job.place, training=True) as runtime,
        preparing(job, runtime, progress) as training,
    ):
        if not (run := training.resumed) or not run.report:
            return _train(training)
        with run.reading(REPORT):  # it may have been stopped in its closing evaluation
            texts = _encode(training, run, [x for x in run.splits() if not run.report[x]])
        if not texts:
            return run.report
        return _evaluate(training, run, Engine.load(run, runtime).model, run.report, texts)


def _train(training: Training) -> dict[str, Any]:
    job, corpus, runtime, parent = training.job, training.corpus, training.runtime, training.parent
    vocabulary, ranks = corpus.vocabulary, runtime.ranks
    shape = len(corpus.text.ids), len(vocabulary)
    elapsed = 0 if training.resumed else time.monotonic() - job.started
    plan = ranks.lead(
        lambda: make_plan(training.config, *shape, runtime, elapsed, is_further=bool(job.init_from))
    )
    config = plan.config
    with explaining_lack_of_memory(plan.memory_settings), ExitStack() as stack:
        model = LanguageModel(config.model, vocabulary.unigram(), config.train.seed)
        if parent:
            with parent.reading(BEST):
                model.load_weights(parent.tensors(BEST).arrays)
        model.to(runtime.device).use_gamma(config.objective)
        learner = LanguageLearner(model, corpus, config, runtime)

        # Counts come first, so that a failure there leaves an earlier run as it was.
        counts = None
        if model.gate and ranks.is_leader and not training.resumed:
            counts = count_corpus(corpus, config, runtime.threads, parent, training.progress)
        run = stack.enter_context(beginning(training, config))
        if model.gate:
            ranks.lead(lambda: run.save_counts(counts._asdict()) if counts else None)
            model.use_counts(counts or stored_counts(run), vocabulary.end_id)

        texts = _encode(training, run, run.splits())
        valid_tokens = len(texts["valid"].ids)
        with run.open_text("valid") as valid:
            share = _VALIDATION_TOKENS / valid_tokens
            sample = encode_sample(valid, share, corpus.tokenizer, vocabulary)
        held_out = f"; {valid_tokens:,} {'held out' if corpus.held_out else 'for validation'}"
        announce(training, run, config, learner, plan.describe_budget(), held_out)
        validate = partial(_validate_and_correct_gate, Engine(run, model, runtime), sample)
        report = fit(training, run, learner, config, validate, plan.validations)
        report |= dict.fromkeys([*SPLITS, "calibration"])
        ranks.lead(lambda: run.save_report(report))  # so the run is usable before it is evaluated
        with run.reading(BEST):
            model.eval().load_weights(run.tensors(BEST).arrays)
        return _evaluate(training, run, model, report, texts)


def count_corpus(
    corpus: Corpus,
    plan: Config,
    threads: int,
    parent: Run | None = None,
    progress: Progress = SILENT,
) -> Counts:
    """A model that is trained further keeps its parent's counts too."""
    assert plan.model.ngrams and plan.train.counted_tokens
    ids, vocabulary = corpus.text.ids, corpus.vocabulary
    counted = Counted(len(ids), plan.train.counted_tokens)
    shape = plan.model.ngrams, vocabulary.end_id, len(vocabulary)
    with progress.task("Counting", 1) as update:
        counts = count_ngrams(ids, counted, *shape, threads, update)
        return merged(stored_counts(parent), counts) if parent else counts


class LanguageLearner(Learner):
    remedy = (
        "Lower train.learning_rate and train.row_learning_rate with --set, or try --precision fp32."
    )

    def __init__(
        self, model: LanguageModel, corpus: Corpus, plan: Config, runtime: Runtime
    ) -> None:
        # With another run's vocabulary, the model expects other frequencies than the text has.
        # Batch noise is the text itself. Any other must also push down the words that it lacks.
        unigram = corpus.unigram
        if plan.noise.name != "batch":
            unigram = (corpus.vocabulary.unigram() + unigram) / 2
        self.parameters, self.step_tokens = model.parameter_count(), batch_tokens(plan)
        self.step = Step(model, Statistics(unigram, corpus.text.ids), plan, runtime)
        self._corpus, self._plan, self._runtime = corpus, plan, runtime
        self._position = Position()

    def learn(self, spent: float) -> Tensor:
        batch, self._position = next(self._batches)
        return self.step(batch, rate_factor(spent))

    def watch(self) -> Row:
        return {"gamma": self.step.model.gamma.item()}

    def weights(self) -> Arrays:
        return _arrays(self.step.model.state_dict())

    def load_weights(self, weights: Arrays) -> None:
        self.step.model.load_weights(weights)

    def state(self) -> Arrays:
        step = self.step
        assert step.generator
        own = {"position": np.array(self._position), "random": step.generator.get_state().numpy()}
        own |= _arrays({f"memory.{index}": tensor for index, tensor in enumerate(step.state)})
        state = _arrays(step.optimizer_state())
        for rank, arrays in enumerate(self._runtime.ranks.gather(own)):
            state |= {f"rank{rank}.{name}": array for name, array in arrays.items()}
        return state

    def restore(self, state: Arrays, is_same_arithmetic: bool) -> None:
        step, runtime, prefix = self.step, self._runtime, f"rank{self._runtime.ranks.rank}."
        assert step.generator
        for name, tensor in step.optimizer_state().items():
            tensor.copy_(torch.from_numpy(state[name].reshape(tensor.shape)))
        self._position = Position(*state[prefix + "position"].tolist())
        if is_same_arithmetic:
            step.generator.set_state(torch.from_numpy(state[prefix + "random"]))
            while (name := f"{prefix}memory.{len(step.state)}") in state:
                tensor = runtime.tensor(state[name])
                step.state += (tensor.view(torch.bfloat16) if tensor.itemsize == 2 else tensor,)
        else:
            step.generator = runtime.generator(self._plan.train.seed, *self._position)

    @cached_property
    def _batches(self) -> Iterator[tuple[Batch, Position]]:
        train, context, ranks = self._plan.train, self._plan.model.context, self._runtime.ranks
        assert train.window and train.sequences
        text, end_id = self._corpus.text, self._corpus.vocabulary.end_id
        shape, share = (train.window, train.sequences // ranks.count), (ranks.rank, ranks.count)
        data = batches(text, end_id, context, *shape, train.seed, share, self._position)
        return self._runtime.prefetched((self._batch_of(x), position) for x, position in data)

    def _batch_of(self, tokens: Tokens) -> Batch:
        ids, end_id = self._corpus.text.ids, self._corpus.vocabulary.end_id
        arrays: list[NDArray[Any]] = [tokens.inputs, tokens.starts, tokens.targets]
        if (order := self._plan.model.ngrams) and (most := self._plan.train.counted_tokens):
            arrays.append(words_before(ids, tokens.places, order - 1, end_id))
            arrays.append(Counted(len(ids), most).includes(tokens.places))
        return Batch(*map(self._runtime.pinned, arrays))


def _validate_and_correct_gate(engine: Engine, sample: EncodedText) -> Row:
    run, model = engine.run, engine.model.eval()
    shortlist = Shortlist(model, run.vocabulary.unigram(), _VALIDATION_WORDS, engine.runtime)
    context, oov_penalty = run.config.model.context, run.config.eval.oov_penalty
    scored = list(engine.score_tokens(sample, shortlist, context, oov_penalty))
    valid = add_up(engine, sample, scored)
    mixtures = [x.prediction.mixture for x in scored if x.prediction.mixture]
    saved = correct_gate(model.gate, mixtures, engine.runtime.ranks) if model.gate else 0.0
    model.train()
    return {
        "valid_perplexity": valid.perplexity * math.exp(-saved / valid.tokens),
        "log_z_mean": valid.log_z_mean,
        "log_z_sd": valid.log_z_sd,
    }


def _evaluate(
    training: Training,
    run: Run,
    model: LanguageModel,
    report: dict[str, Any],
    texts: dict[str, EncodedText],
) -> dict[str, Any]:
    """The report with the model's exact figures on those texts. Each is stored as it comes."""
    config, vocabulary = run.config, run.vocabulary
    runtime = choose_runtime(training.config.runtime, training.runtime.ranks)
    engine = Engine(run, model, runtime)
    tokens = sum(len(text.ids) for text in texts.values()) / runtime.ranks.count
    seconds = units.duration(Speed(runtime).evaluation(config, len(vocabulary), tokens))
    log.info(f"The model is ready in {run.path}. Exact evaluation takes about {seconds}.")
    if report["best_step"] != report["steps"]:
        log.info(f"It did best at step {report['best_step']:,} of {report['steps']:,}.")
    for split, text in texts.items():
        calibrator = Calibrator(model, vocabulary, runtime) if split == "valid" else None
        exact = engine.normaliser("exact")
        scored = engine.score_tokens(text, exact, config.model.context, config.eval.oov_penalty)
        with training.progress.task(f"Evaluating {split}", len(text.ids)) as update:
            figures = add_up(
                engine,
                text,
                map(calibrator.add, scored) if calibrator else scored,
                SPLITS[split],
                update,
            )
        report = report | {split: asdict(figures)}
        if calibrator:
            report["calibration"] = asdict(calibrator.result())
            if figures.perplexity_known > 1.05 * (unigram := unigram_perplexity(text, vocabulary)):
                log.warning(
                    "on known words the model is worse than their frequencies alone "
                    f"({unigram:,.1f}). Lower the learning rates, or check that the held-out text "
                    "is like the corpus."
                )
        runtime.ranks.lead(partial(run.save_report, report))
    return report


def _encode(training: Training, run: Run, splits: list[str]) -> dict[str, EncodedText]:
    texts, workers = {}, training.runtime.threads
    for split in splits:
        with run.open_text(split) as text:
            texts[split] = encode_for_scoring(
                text, SPLITS[split], run.tokenizer, run.vocabulary, workers, training.progress
            )
    return texts


def _arrays(tensors: dict[str, Tensor]) -> Arrays:
    """numpy has no bf16, so its bits are kept as integers."""
    return {
        name: (tensor.view(torch.int16) if tensor.itemsize == 2 else tensor).cpu().numpy()
        for name, tensor in tensors.items()
    }
