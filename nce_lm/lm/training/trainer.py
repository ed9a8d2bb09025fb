"""Runs a job that trains a language model. Read it from top to bottom.

1. Prepare the corpus, and choose whether the core or torch will take the steps.
2. Make a plan, which fills in the settings that the user left open.
3. Count the n-grams, make a learner, and begin the run folder.
4. Take steps until the budget is spent, validating now and then.
5. Fit the ln Z head to the best checkpoint. From here on, the model can be used.
6. Evaluate it exactly on the held-out texts.

Under torchrun every rank runs all of this, but only the leader, rank 0, plans, counts and writes.
"""

import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from nce_lm import core
from nce_lm.base.errors import log
from nce_lm.base.names import setting_name
from nce_lm.base.progress import progress_task
from nce_lm.config.schema import Config
from nce_lm.devices.gpus import may_use_gpu
from nce_lm.devices.limits import allowed_cores
from nce_lm.devices.runtime import CoreRuntime, Runtime, explaining_lack_of_memory
from nce_lm.devices.tuning import tuned_for
from nce_lm.lm.fitting.log_z_head import HeadPlan, fit_head
from nce_lm.lm.fitting.quick_validation import QUICK_TOKENS, validate_quickly
from nce_lm.lm.loading import load_counts
from nce_lm.lm.model import LanguageModel
from nce_lm.lm.ngrams.trie import Trie
from nce_lm.lm.saving import log_z_head_file
from nce_lm.lm.training.core_learner import CoreLearner, can_train_in_core
from nce_lm.lm.training.counts import (
    bigrams_for_noise,
    count_corpus,
    find_single_line_ngrams,
    index_counts,
)
from nce_lm.lm.training.evaluation import encode_held_out, evaluate_run, finish_evaluation
from nce_lm.lm.training.learner import LanguageLearner, is_on_one_gpu
from nce_lm.lm.training.parent import (
    expected_word_frequencies,
    find_parent,
    inherited_weights,
    measure_inheritance,
    sample_held_out_text,
)
from nce_lm.lm.training.plan import Plan, make_plan
from nce_lm.storage.layout import BEST, COUNTS, LOG_Z_HEAD, NGRAM_INDEX, SINGLE_LINE_NGRAMS, SPLITS
from nce_lm.storage.manifest import Report
from nce_lm.storage.run_folder import MetricsRow, RunFolder
from nce_lm.storage.run_writer import RunWriter
from nce_lm.storage.stored_model import StoredModel
from nce_lm.storage.tensors import Arrays
from nce_lm.text.corpus import Corpus
from nce_lm.text.file_encoder import encode_sample
from nce_lm.training.job import Job, PreparedJob, start_torch_for_job
from nce_lm.training.loop import Validation, train_loop
from nce_lm.training.new_run import begin_run
from nce_lm.training.preparation import prepare_job
from nce_lm.training.reporting import log_summary


def train(job: Job) -> Report:
    """Train a language model, or resume its training, and return the run's report."""
    with ExitStack() as stack:
        prepared = _prepare(job, stack)
        if prepared.resumed and prepared.resumed.report:  # It has already taken its last step.
            return finish_evaluation(prepared, prepared.resumed)

        parent = find_parent(prepared)
        plan = _plan(prepared, parent)
        stack.enter_context(explaining_lack_of_memory(plan.memory_settings))
        run, learner = _begin(prepared, plan.config, stack)

        corpus = prepared.corpus
        model = LanguageModel(
            run,
            plan.config,
            corpus.tokenizer,
            corpus.vocabulary,
            weights={},  # The learner has them.
            counts=learner.counts,
            word_frequencies=expected_word_frequencies(corpus, parent),
        )
        held_out = encode_held_out(run, run.splits(), prepared.runtime.threads)
        valid_tokens = len(held_out["valid"].ids)
        validation = _make_validation(learner, model, plan, valid_tokens)
        _log_plan(prepared, run, learner, plan, valid_tokens)

        report = train_loop(prepared, run, learner, plan.config, validation, plan.head_seconds)

        began = time.monotonic()
        with run.reading(BEST):
            learner.load_weights(run.tensors(BEST).arrays)
        seconds_spent = report["seconds"] + time.monotonic() - began
        _fit_log_z_head(run, learner, model, parent, plan.head_for_time_left(seconds_spent))
        report["seconds"] += time.monotonic() - began

        report["repeats"] = corpus.repeated_fraction
        # The report is saved with its figures missing, so the run can be used during evaluation.
        report |= dict.fromkeys([*SPLITS, "calibration"])
        prepared.runtime.ranks.run_on_leader(partial(RunWriter(run).save_report, report))
        return evaluate_run(prepared, run.path, report, held_out)


def _prepare(job: Job, stack: ExitStack) -> PreparedJob[Runtime]:
    """Prepare the job, with the runtime that will train it. torch is started only if needed."""
    wanted = job.config.runtime
    uses_bf16 = core.HAS_FAST_BF16 and wanted.precision != "fp32"
    core_runtime = CoreRuntime(wanted.threads or allowed_cores(), uses_bf16)
    may_need_torch = (
        job.rank_info.world_size > 1
        or may_use_gpu(wanted.device)
        or not can_train_in_core(job.config, core_runtime)
    )
    runtime: Runtime = core_runtime
    if may_need_torch:
        runtime = stack.enter_context(start_torch_for_job(job))
    stack.enter_context(tuned_for(runtime.threads))
    prepared = stack.enter_context(prepare_job(job, runtime))

    # Choose again, since the settings now include those of a resumed run or of a parent.
    if can_train_in_core(prepared.config, runtime):
        return replace(prepared, runtime=core_runtime)
    if not may_need_torch:
        return replace(prepared, runtime=stack.enter_context(start_torch_for_job(job)))
    return prepared


def _plan(prepared: PreparedJob[Runtime], parent: StoredModel | None) -> Plan:
    corpus, runtime = prepared.corpus, prepared.runtime
    elapsed = 0 if prepared.resumed else time.monotonic() - prepared.job.started
    inheritance = measure_inheritance(prepared, parent)
    tokens = len(corpus.text.ids)
    vocabulary_size = len(corpus.vocabulary)
    plan = runtime.ranks.run_on_leader(
        lambda: make_plan(prepared.config, tokens, vocabulary_size, runtime, elapsed, inheritance)
    )
    if plan.config.runtime.cuda_graphs and not is_on_one_gpu(runtime):
        setting = setting_name("runtime.cuda_graphs")
        log.warning(f"{setting} is for a job on one GPU, so it has no effect here.")
    return plan


def _begin(
    prepared: PreparedJob[Runtime], config: Config, stack: ExitStack
) -> tuple[RunFolder, LanguageLearner]:
    """Return the run's folder, with its counts in it, and a learner that is ready to step.

    The folder is begun last, so that running out of memory leaves any earlier run in it as it was.
    """
    corpus, parent, ranks = prepared.corpus, prepared.parent, prepared.runtime.ranks
    counts = None
    new_files: dict[str, Arrays] = {}
    if prepared.resumed:
        counts = load_counts(prepared.resumed)
    elif ranks.is_leader:
        threads = prepared.runtime.threads * ranks.local_count  # The other ranks are only waiting.
        if config.model.ngrams:
            counts = count_corpus(corpus, config, threads, parent)
            new_files[COUNTS] = counts.arrays
            if index := index_counts(counts, config):
                new_files[NGRAM_INDEX] = index
        single_line_ngrams = find_single_line_ngrams(corpus, counts, threads, parent)
        new_files[SINGLE_LINE_NGRAMS] = single_line_ngrams._asdict()

    learner = make_learner(corpus, config, prepared.runtime, counts)
    if parent:
        with parent.reading(BEST):
            learner.load_weights(inherited_weights(parent, corpus.vocabulary))

    run = stack.enter_context(begin_run(prepared, config))

    def save_new_files() -> None:
        for name, arrays in new_files.items():
            RunWriter(run).save(name, arrays)

    ranks.run_on_leader(save_new_files)
    # Every rank reads the counts from the run, so the leader's temporary file of them can go.
    learner.counts = load_counts(run)
    return run, learner


def make_learner(
    corpus: Corpus, config: Config, runtime: Runtime, counts: Trie | None
) -> LanguageLearner:
    """Return the learner for that runtime. Only the leader's `counts` are read, for bigram noise.

    The caller must still set the learner's own `counts`.
    """
    bigram_counts = None
    if config.noise.name == "bigram":
        ranks = runtime.ranks
        threads = runtime.threads * ranks.local_count
        bigram_counts = ranks.run_on_leader(lambda: bigrams_for_noise(corpus, counts, threads))
    if isinstance(runtime, CoreRuntime):
        return CoreLearner(corpus, config, runtime, bigram_counts)
    from nce_lm.devices.torch_runtime import TorchRuntime
    from nce_lm.lm.training.torch_learner import TorchLearner

    assert isinstance(runtime, TorchRuntime)
    return TorchLearner(corpus, config, runtime, bigram_counts)


def _make_validation(
    learner: LanguageLearner, model: LanguageModel, plan: Plan, valid_tokens: int
) -> Validation:
    """Return a validation on a sample of the held-out text. Each one also corrects the gate."""
    with model.source.open_text("valid") as text:
        sample = encode_sample(text, QUICK_TOKENS / valid_tokens, model.tokenizer, model.vocabulary)

    def measure() -> MetricsRow:
        result = validate_quickly(learner.backend(model), model.config, sample)
        learner.correct_gate(result.gate_correction)
        return result.metrics

    return Validation(measure, plan.validations, plan.validation_seconds)


def _log_plan(
    prepared: PreparedJob[Runtime],
    run: RunFolder,
    learner: LanguageLearner,
    plan: Plan,
    valid_tokens: int,
) -> None:
    was_cut_from_corpus = prepared.corpus.held_out_path is not None
    held_out = f"; {valid_tokens:,} {'held out' if was_cut_from_corpus else 'for validation'}"
    log_summary(prepared, run, plan.config, learner, plan.describe_budget(), held_out)


def _fit_log_z_head(
    run: RunFolder,
    learner: LanguageLearner,
    model: LanguageModel,
    parent: StoredModel | None,
    head_plan: HeadPlan,
) -> None:
    """Fit the ln Z head to the learner's weights, and save it.

    A model that has been trained further may still meet text like its parent's, so the head is
    fitted to that as well as to the corpus.
    """
    with progress_task("Fitting ln Z"):
        texts = [learner.corpus.text.ids]
        if parent and "valid" in parent.splits():
            texts.append(sample_held_out_text(parent, model).ids)
        backend = learner.backend(model, is_alone=True)

        def fit_and_save() -> None:
            head = fit_head(backend, texts, head_plan)
            RunWriter(run).save(LOG_Z_HEAD, log_z_head_file(model, head))

        learner.runtime.ranks.run_on_leader(fit_and_save)
