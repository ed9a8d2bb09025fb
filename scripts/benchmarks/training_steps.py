"""Prepare a corpus and take single training steps in this process, so that they can be timed.

The public API trains only whole models, so this module uses the package's internals.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench
from nce_lm import core
from nce_lm.config.keys import with_settings
from nce_lm.config.schema import Config
from nce_lm.devices.runtime import CoreRuntime
from nce_lm.io.files import find_sources
from nce_lm.lm.training.core_learner import can_train_in_core
from nce_lm.lm.training.counts import count_corpus
from nce_lm.lm.training.learner import LanguageLearner, batch_tokens
from nce_lm.lm.training.plan import make_plan
from nce_lm.lm.training.trainer import make_learner
from nce_lm.text.corpus import Corpus
from nce_lm.text.preparation import prepare_corpus

Settings = Mapping[str, object]  # by key, such as {"model.dim": 64}
Step = Callable[[], object]  # Each call fetches a batch and trains on it.

WITHOUT_COUNTS: Settings = {"model.ngrams": 0}

_FRACTION_OF_BUDGET_SPENT = 0.7  # A step needs one for its learning rate.
_ZIPF_LINES = 200_000
_ZIPF_WORDS_PER_LINE = 20


def make_config(bench: Bench, settings: Settings | None = None) -> Config:
    """Return a configuration with the bench's epochs, which keeps every word as the peers do."""
    common = {"vocabulary.min_count": 1, "train.epochs": bench.epochs}
    return with_settings(Config(), {**common, **(settings or {})})


def prepare_benchmark_corpus(bench: Bench, text: Path, settings: Settings | None = None) -> Corpus:
    """Turn raw text into a vocabulary and token ids, with nothing cached and nothing held out."""
    bench.use_empty_cache()
    config = make_config(bench, settings)
    return prepare_corpus(
        find_sources([text]), config, hold_out=False, workers=bench.runtime.threads
    )


def prepare_zipf_corpus(bench: Bench, vocabulary_size: int) -> Corpus:
    """Generate and prepare a text whose words are drawn independently by Zipf's law."""
    num_words = vocabulary_size - 2  # The vocabulary also has </s> and <unk>.
    weights = 1 / np.arange(1, num_words + 1)
    shape = (_ZIPF_LINES, _ZIPF_WORDS_PER_LINE)
    words = np.random.default_rng(0).choice(num_words, shape, p=weights / weights.sum())
    text = bench.scratch / "zipf.txt"
    np.savetxt(text, words, "%d")
    # The list keeps the words that were never drawn in the vocabulary.
    word_list = bench.scratch / "zipf-words.txt"
    np.savetxt(word_list, np.arange(num_words), "%d")
    return prepare_benchmark_corpus(bench, text, {"vocabulary.file": str(word_list)})


def plan_training(bench: Bench, corpus: Corpus, settings: Settings) -> Config:
    """Return the configuration that training would choose for this corpus, given those settings."""
    config = make_config(bench, settings)
    return make_plan(config, len(corpus.text.ids), len(corpus.vocabulary), bench.runtime).config


def make_training_step(
    bench: Bench, corpus: Corpus, plan: Config, threads: int | None = None
) -> Step:
    """Return a function that fetches a batch and trains on it, as the trainer does."""
    return step_of(make_benchmark_learner(bench, corpus, plan, threads))


def step_of(learner: LanguageLearner) -> Step:
    return partial(learner.learn, _FRACTION_OF_BUDGET_SPENT)


def make_benchmark_learner(
    bench: Bench, corpus: Corpus, plan: Config, threads: int | None = None
) -> LanguageLearner:
    """Return the learner that the trainer would use, on all the bench's threads by default."""
    threads = threads or bench.runtime.threads
    torch_runtime = replace(bench.runtime, threads=threads)
    counts = count_corpus(corpus, plan, threads) if plan.model.ngrams else None
    uses_core = can_train_in_core(plan, torch_runtime)
    runtime = CoreRuntime(threads, core.HAS_FAST_BF16) if uses_core else torch_runtime
    learner = make_learner(corpus, plan, runtime, counts)
    learner.counts = counts
    return learner


def measure_training_speed(step: Step, plan: Config, seconds: float) -> float:
    """Train for that long, and return the tokens a second. It is a mean, so stalls count."""
    step()  # The first step of all also reads the corpus.
    start = time.perf_counter()
    num_steps = 0
    elapsed = 0.0
    while num_steps == 0 or elapsed < seconds:
        step()
        num_steps += 1
        elapsed = time.perf_counter() - start
    return num_steps * batch_tokens(plan) / elapsed


def repeat_step(step: Step, num_steps: int) -> Step:
    """Return a function that takes several steps, so that they can be timed together."""
    return lambda: [step() for _ in range(num_steps)]
