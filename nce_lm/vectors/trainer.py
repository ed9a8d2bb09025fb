"""Trains word vectors: from the user's files to a run folder and its report."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nce_lm import units
from nce_lm.config.schema import Config, ngram_lengths, settled
from nce_lm.errors import ConfigError, NceLmError
from nce_lm.nn.device import Runtime, computing_on, explaining_lack_of_memory, running
from nce_lm.nn.noise import NOISES, ContextFree
from nce_lm.progress import SILENT, Progress
from nce_lm.stored.run import BEST
from nce_lm.stored.tensors import Arrays
from nce_lm.text.corpus import Corpus
from nce_lm.training.batches import BLOCK_TOKENS, Walk
from nce_lm.training.job import Job, Training, beginning, preparing
from nce_lm.training.loop import Learner, announce, fit
from nce_lm.training.plan import FURTHER, Rule, to_three_figures
from nce_lm.vectors import kernel
from nce_lm.vectors.batched import Batched
from nce_lm.vectors.problem import Problem, keep_probabilities
from nce_lm.vectors.subwords import Subwords
from nce_lm.vectors.threaded import Threaded

MAX_DIM = 2048  # the kernel is unrolled for its width, and would take minutes to compile

# More than this many times the usual passes add nothing, however much time there is.
_USEFUL_EPOCHS = 4
_FEWEST_STEPS = 100  # so that the rate falls smoothly
_THREAD_TOKENS = 1 << 18  # in a step: a fraction of a second
_ACCELERATOR_STEP_TOKENS = 1 << 21
# With less text, batches must be too small to keep a GPU busy, so `auto` stays with the kernel.
_ACCELERATOR_TOKENS = 64_000_000
_INITIAL_NORM = 0.6  # word2vec's tenth of this only delays learning
_DECAYS_IN_EPOCH = 8  # each is a pass over the tables
_EPOCHS = Rule(5, {"tokens": (16e6, -0.4)}, 1, 30)
# A small corpus has no text to spare, and too little to hold its vectors up against decay.
_SUBSAMPLE = Rule(1e-4, {"tokens": (3e6, -1)}, 1e-4, 1)
_DECAY_SHARE = Rule(1, {"kept": (5e5, 0.75)}, high=1)


def train_vectors(job: Job, progress: Progress = SILENT) -> dict[str, Any]:
    """Returns the run's report."""
    if job.place.ranks > 1:
        raise ConfigError("word vectors are trained by one process. Run it without torchrun.")
    if not issubclass(NOISES[noise := job.config.noise.name], ContextFree):
        raise ConfigError(f"{noise} noise is for language models. Choose --noise unigram.")
    if noise != "unigram":  # the default power is unigram noise's
        job = replace(job, choices={"noise.power": 1.0, **job.choices})
    with (
        running(job.config.runtime, training=True) as runtime,
        preparing(job, runtime, progress) as training,
    ):
        if training.resumed and training.resumed.report:
            return training.resumed.report
        corpus, config = training.corpus, training.config
        _refuse_if_no_pairs(corpus, config)
        if config.runtime.device == "auto" and len(corpus.text.ids) < _ACCELERATOR_TOKENS:
            runtime = replace(runtime, device=torch.device("cpu"))
        plan = plan_vectors(config, corpus.counts, runtime, is_further=bool(job.init_from))
        # torch's own pool would fight the kernel's threads for the cores.
        with (
            computing_on(runtime.device, 1),
            explaining_lack_of_memory("--dim, --max-vocab or --window"),
        ):
            return _train(replace(training, runtime=runtime), plan)


def _train(training: Training, plan: Config) -> dict[str, Any]:
    learner = VectorLearner(plan, training.corpus, training.runtime)
    with training.progress.task("Compiling the kernel, once for each width", None):
        learner.compile()
    if parent := training.parent:
        with parent.reading(BEST):
            learner.load_weights(parent.tensors(BEST).arrays)
    budget = units.epochs(plan.train.epochs or 0)
    if plan.train.time:
        budget = f"{plan.train.time} in all, and at most {budget},"
    with beginning(training, plan) as run:
        announce(training, run, plan, learner, budget)
        report = fit(training, run, learner, plan)
        return run.save_report(report)


def plan_vectors(
    config: Config, counts: NDArray[np.int64], runtime: Runtime, *, is_further: bool = False
) -> Config:
    """`counts` are the words' in the corpus. Vectors that are trained further should move less."""
    settings, tokens = config.vectors, int(counts.sum())
    if (config.model.dim or 0) > MAX_DIM:
        raise ConfigError(f"word vectors can have at most {MAX_DIM:,} dimensions. Lower --dim.")
    usual = round(_EPOCHS(tokens=tokens))
    epochs = config.train.epochs or (_USEFUL_EPOCHS * usual if config.train.time else usual)
    most = _THREAD_TOKENS * runtime.threads if runtime.is_cpu else _ACCELERATOR_STEP_TOKENS
    subsample = _SUBSAMPLE(tokens=tokens) if settings.subsample is None else settings.subsample
    kept = float(counts @ keep_probabilities(counts, subsample))
    is_cbow = settings.arch == "cbow"
    decay = (6 if is_cbow else 2 * (settings.window + 1)) * _DECAY_SHARE(kept=kept)
    rounded = {
        "train.row_learning_rate": (0.15 if is_cbow else 0.05) * (FURTHER if is_further else 1),
        "vectors.subsample": subsample,
        "vectors.weight_decay": 0
        if is_further
        else min(decay, 24) / (4 if settings.subwords else 1),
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

    def __init__(self, plan: Config, corpus: Corpus, runtime: Runtime) -> None:
        dim, vocabulary = plan.model.dim, corpus.vocabulary
        assert dim and plan.vectors.step_tokens and plan.train.row_learning_rate
        self.step_tokens = plan.vectors.step_tokens
        self.subwords = Subwords.of(vocabulary.words, ngram_lengths(plan.vectors.subwords))
        rows = 2 * len(vocabulary) + len(self.subwords.keys)
        needed = 2 * 4 * rows * dim  # the tables are copied to be saved
        runtime.refuse_if_over_memory(
            needed, f"{rows:,} rows of {dim:,} dimensions", "--dim or --max-vocab"
        )
        bags = self.subwords.bags(vocabulary.words, own_rows=True)
        marks = vocabulary.end_id, vocabulary.unk_id
        problem = Problem(plan, corpus.counts, marks, bags, runtime)
        self.engine = (Threaded if runtime.is_cpu else Batched)(problem, dim, runtime)
        self.parameters = rows * dim
        bound = _INITIAL_NORM * (3 / dim) ** 0.5
        self.engine.inputs.uniform_(-bound, bound, generator=runtime.generator(plan.train.seed))
        self._rate, self._seed = plan.train.row_learning_rate, plan.train.seed
        self._weight_decay = plan.vectors.weight_decay or 0.0
        self._walk = Walk(len(corpus.text.ids), plan.train.seed)
        keep = (problem.keep * 2**31).astype(np.uint32)
        ids = np.asarray(corpus.text.ids)
        self._subsample = partial(kernel.subsample, ids, keep=keep, end_id=problem.end_id)

    def compile(self) -> None:
        """By a step on no text."""
        self.engine([(partial(self._subsample, np.zeros((1, 2), np.int64), seed=0), 0)], 0.0)

    def learn(self, spent: float) -> Tensor:
        # The place in the text is the whole random state.
        random = np.random.default_rng([self._seed, self._walk.taken])
        rate, decays = self._rate * (1 - spent), self._decays_so_far()
        count = max(min(self.engine.pieces, self.step_tokens // BLOCK_TOKENS), 1)
        sizes = np.diff(np.linspace(0, self.step_tokens, count + 1).round()).astype(int)
        seeds = random.integers(2**63, size=(count, 2)).tolist()
        pieces = [
            (partial(self._subsample, self._walk.take(size), seed=first), second)
            for size, (first, second) in zip(sizes.tolist(), seeds, strict=True)
        ]
        if due := self._weight_decay * (self._decays_so_far() - decays) / _DECAYS_IN_EPOCH:
            tables = self.engine.inputs, self.engine.contexts
            for table, factors in zip(tables, self.engine.rates, strict=True):
                table.mul_((-due * rate * factors).exp_())
        return self.engine(pieces, rate)

    def weights(self) -> Arrays:
        tables = {name: table.cpu().numpy() for name, table in self._tables().items()}
        return tables | {"ngrams.keys": self.subwords.keys}

    def state(self) -> Arrays:
        return {"position": np.array(self._walk.taken)}

    def load_weights(self, weights: Arrays) -> None:
        for name, table in self._tables().items():
            if weights[name].shape != table.shape:
                raise ValueError("it does not match config.yaml and vocabulary.tsv")
            table.copy_(torch.from_numpy(weights[name]))

    def restore(self, state: Arrays, is_same_arithmetic: bool) -> None:
        self._walk.taken = int(state["position"])

    def _decays_so_far(self) -> int:
        return self._walk.taken * _DECAYS_IN_EPOCH // self._walk.tokens

    def _tables(self) -> dict[str, Tensor]:
        words, ngrams = self.engine.inputs.tensor_split([len(self.engine.contexts)])
        contexts = self.engine.contexts
        return {"words.weight": words, "ngrams.weight": ngrams, "contexts.weight": contexts}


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
