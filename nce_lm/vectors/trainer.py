"""Trains word vectors: from the user's files to a run folder and its report."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from nce_lm.base import units
from nce_lm.base.arrays import Integers
from nce_lm.base.errors import ConfigError, NceLmError
from nce_lm.base.system import allowed_cores, may_use_gpu, tuned_for
from nce_lm.config.schema import Config, ngram_lengths, settled
from nce_lm.devices.processor import Cores, Processor, explaining_lack_of_memory
from nce_lm.nce.distributions import DISTRIBUTIONS
from nce_lm.storage.layout import BEST, VECTORS
from nce_lm.storage.run_writer import RunWriter
from nce_lm.storage.tensors import MISMATCH, Arrays
from nce_lm.text.corpus import Corpus
from nce_lm.training.batches import BLOCK_TOKENS, Walk
from nce_lm.training.job import Job, Training, beginning, preparing, running_torch
from nce_lm.training.loop import Learner, announce, fit
from nce_lm.training.rules import Rule, to_three_figures
from nce_lm.vectors.composing import CENTRE, EVIDENCE, SCALE, composed
from nce_lm.vectors.initialisation import FileOrigin, grown, random_rows
from nce_lm.vectors.problem import Problem, Solver, keep_probabilities
from nce_lm.vectors.subwords import Subwords
from nce_lm.vectors.threaded import Threaded

MAX_DIM = 2048

# More than this many times the usual passes add nothing, however much time there is.
_USEFUL_EPOCHS = 4
_FEWEST_STEPS = 100  # so that the rate falls smoothly
_THREAD_TOKENS = 1 << 18  # in a step: a fraction of a second
_ACCELERATOR_STEP_TOKENS = 1 << 21
# With less text, batches must be too small to keep a GPU busy, so `auto` stays with the kernel.
_ACCELERATOR_TOKENS = 64_000_000
_GROWING_EPOCHS, _GROWING_DECAY = 5, 4  # new words learn quickly among words that are settled
_DECAYS_IN_EPOCH = 8  # each is a pass over the tables
_EPOCHS = Rule(5, {"tokens": (16e6, -0.4)}, 4, 30)
# A small corpus has no text to spare, and too little to hold its vectors up against decay.
_SUBSAMPLE = Rule(1e-4, {"tokens": (3e6, -1)}, 1e-4, 1)
_DECAY_SHARE = Rule(1, {"kept": (5e5, 0.75)}, high=1)


def train_vectors(job: Job) -> dict[str, Any]:
    """Returns the run's report."""
    if job.place.ranks > 1:
        raise ConfigError("word vectors are trained by one process. Run it without torchrun.")
    if (noise := job.config.noise.name) not in DISTRIBUTIONS:
        raise ConfigError(f"{noise} noise is for language models. Choose --noise unigram.")
    if noise != "unigram":  # the default power is unigram noise's
        job = replace(job, choices={"noise.power": 1.0, **job.choices})
    wanted, read_origin = job.config.runtime, cache(partial(FileOrigin, config=job.config))
    processor: Processor = Cores(wanted.threads or allowed_cores())
    with tuned_for(processor.threads), ExitStack() as stack:
        if wanted.device.startswith("cuda"):  # a missing one is refused before any reading
            processor = stack.enter_context(running_torch(job))
        training = stack.enter_context(preparing(job, processor, read_origin))
        if training.resumed and training.resumed.report:
            return training.resumed.report
        corpus, config, start = training.corpus, training.config, {}
        _refuse_if_no_pairs(corpus, config)
        if (
            wanted.device == "auto"
            and len(corpus.text.ids) >= _ACCELERATOR_TOKENS
            and may_use_gpu("auto")
        ):
            training = replace(training, runtime=stack.enter_context(running_torch(job)))
        plan = plan_vectors(config, corpus.counts, training.runtime, is_further=bool(job.init_from))
        stack.enter_context(explaining_lack_of_memory("--dim, --max-vocab or --window"))
        if training.resumed:
            start = training.resumed.tensors(BEST).arrays
        elif job.init_from:
            start = grown(training.parent or read_origin(job.init_from), corpus.vocabulary, plan)
        return _train(training, plan, start)


def _train(training: Training[Processor], plan: Config, start: Arrays) -> dict[str, Any]:
    learner = VectorLearner(plan, training.corpus, training.runtime, start)
    budget = units.epochs(plan.train.epochs or 0)
    if plan.train.time:
        budget = f"{plan.train.time} in all, and at most {budget},"
    with beginning(training, plan) as run:
        announce(training, run, plan, learner, budget)
        report = fit(training, run, learner, plan)
        RunWriter(run).save(VECTORS, composed(learner.weights(), run.vocabulary, plan))
        return RunWriter(run).save_report(report)


def plan_vectors(
    config: Config, counts: Integers, runtime: Processor, *, is_further: bool = False
) -> Config:
    """`counts` are the words' in the corpus."""
    settings, tokens = config.vectors, int(counts.sum())
    if (config.model.dim or 0) > MAX_DIM:
        raise ConfigError(f"word vectors can have at most {MAX_DIM:,} dimensions. Lower --dim.")
    usual = round(_EPOCHS(tokens=tokens))
    usual = min(usual, _GROWING_EPOCHS) if is_further else usual
    epochs = config.train.epochs or (_USEFUL_EPOCHS * usual if config.train.time else usual)
    most = _THREAD_TOKENS * runtime.threads if runtime.is_cpu else _ACCELERATOR_STEP_TOKENS
    subsample = _SUBSAMPLE(tokens=tokens) if settings.subsample is None else settings.subsample
    kept = float(counts @ keep_probabilities(counts, subsample))
    is_cbow = settings.arch == "cbow"
    decay = (6 if is_cbow else 2 * (settings.window + 1)) * _DECAY_SHARE(kept=kept)
    rounded = {
        "train.row_learning_rate": 0.15 if is_cbow else 0.05,
        "vectors.subsample": subsample,
        "vectors.weight_decay": (_GROWING_DECAY if is_further else min(decay, 24))
        / (4 if settings.subwords else 1),
    }
    exact = {
        "model.dim": 100,
        "train.epochs": epochs,
        "noise.samples": 5,
        "vectors.context_weight": int(is_cbow and not settings.subwords),
        "vectors.draws": min(max(32, 2 * (config.noise.samples or 0)), 512),
        "vectors.step_tokens": min(max(int(epochs * tokens / _FEWEST_STEPS), 64), most),
    }
    return settled(config, to_three_figures(rounded) | exact)


class VectorLearner(Learner):
    remedy = "Lower train.row_learning_rate with --set."
    minds_busy_cores = False

    def __init__(self, plan: Config, corpus: Corpus, runtime: Processor, start: Arrays) -> None:
        """`start` has the weights to begin with, or is empty."""
        dim, vocabulary, lengths = (
            plan.model.dim,
            corpus.vocabulary,
            ngram_lengths(plan.vectors.subwords),
        )
        assert dim and plan.vectors.step_tokens and plan.train.row_learning_rate
        self.step_tokens, self._size = plan.vectors.step_tokens, len(vocabulary)
        subwords = (
            Subwords(lengths, start["ngrams.keys"])
            if start
            else Subwords.of(vocabulary.words, lengths)
        )
        self._fixed = {name: start[name] for name in (CENTRE, EVIDENCE, SCALE) if name in start}
        self._fixed["ngrams.keys"] = subwords.keys
        rows = 2 * len(vocabulary) + len(subwords.keys)
        needed = 2 * 4 * rows * dim  # the tables are copied to be saved
        runtime.refuse_if_over_memory(
            needed, f"{rows:,} rows of {dim:,} dimensions", "--dim or --max-vocab"
        )
        bags = subwords.bags(vocabulary.words, own_rows=True)
        marks, ids = (vocabulary.end_id, vocabulary.unk_id), np.asarray(corpus.text.ids)
        problem = Problem(plan, ids, corpus.counts, marks, bags, start.get(EVIDENCE))
        self.solver, self.parameters = solver_for(problem, dim, runtime), rows * dim
        self._rate, self._seed = plan.train.row_learning_rate, plan.train.seed
        self._weight_decay = plan.vectors.weight_decay or 0.0
        self._walk = Walk(len(ids), plan.train.seed)
        if start:
            self.load_weights(start)
        else:
            inputs = random_rows(rows - len(vocabulary), dim, plan.train.seed)
            self.solver.load(inputs, np.zeros((len(vocabulary), dim), np.float32))

    def learn(self, spent: float) -> Any:
        # The place in the text is the whole random state.
        random = np.random.default_rng([self._seed, self._walk.taken])
        rate, decays = self._rate * (1 - spent), self._decays_so_far()
        count = max(min(self.solver.pieces, self.step_tokens // BLOCK_TOKENS), 1)
        sizes = np.diff(np.linspace(0, self.step_tokens, count + 1).round()).astype(int)
        pieces = [(self._walk.take(size), int(random.integers(2**63))) for size in sizes.tolist()]
        if due := self._weight_decay * (self._decays_so_far() - decays) / _DECAYS_IN_EPOCH:
            self.solver.shrink(due * rate)
        return self.solver(pieces, rate)

    def weights(self) -> Arrays:
        inputs, contexts = self.solver.tables()
        tables = {"words.weight": inputs[: self._size], "ngrams.weight": inputs[self._size :]}
        return tables | {"contexts.weight": contexts} | self._fixed

    def state(self) -> Arrays:
        return {"position": np.array(self._walk.taken)} | self.solver.state()

    def load_weights(self, weights: Arrays) -> None:
        if any(weights[name].shape != table.shape for name, table in self.weights().items()):
            raise ValueError(MISMATCH)
        inputs = np.concatenate([weights["words.weight"], weights["ngrams.weight"]])
        self.solver.load(inputs, weights["contexts.weight"])

    def restore(self, state: Arrays, is_same_arithmetic: bool) -> None:
        self._walk.taken = int(state["position"])
        for name, array in self.solver.state().items():
            array[:] = state.get(name, 0)  # a GPU has none, and nor had format 4

    def _decays_so_far(self) -> int:
        return self._walk.taken * _DECAYS_IN_EPOCH // self._walk.tokens


def solver_for(problem: Problem, dim: int, runtime: Any) -> Solver:
    if runtime.is_cpu:
        return Threaded(problem, dim, runtime.threads)
    from nce_lm.vectors.batched import Batched

    return Batched(problem, dim, runtime)


def _refuse_if_no_pairs(corpus: Corpus, config: Config) -> None:
    vocabulary = corpus.vocabulary
    for ids in corpus.text.blocks():
        is_word = ids[ids != vocabulary.unk_id] != vocabulary.end_id
        if np.any(is_word[1:] & is_word[:-1]):
            return
    raise NceLmError(
        "vectors are learnt from the words around a word, and no line has two words of the "
        f"vocabulary, which has {len(vocabulary) - 2:,}. Give running text, lower --min-count from "
        f"{config.vocabulary.min_count}, or use --tokenizer bpe for a script without spaces."
    )
