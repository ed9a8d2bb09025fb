"""Trains a language model: from the user's files to a run folder and its report."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nce_lm import core
from nce_lm.base import units
from nce_lm.base.arrays import Doubles, Ids, Integers
from nce_lm.base.errors import NceLmError, log
from nce_lm.base.progress import progress_task
from nce_lm.base.units import parse_duration
from nce_lm.config.kinds import LANGUAGE_MODEL
from nce_lm.config.schema import Config
from nce_lm.devices.gpus import may_use_gpu
from nce_lm.devices.limits import allowed_cores, allowed_memory
from nce_lm.devices.runtime import CoreRuntime, Runtime, explaining_lack_of_memory
from nce_lm.devices.tuning import tuned_for
from nce_lm.lm.backends.base import Backend, Compute, LogZMethod
from nce_lm.lm.backends.choosing import make_backend, make_network_backend
from nce_lm.lm.backends.network import NetworkBackend
from nce_lm.lm.export.packing import sample_for
from nce_lm.lm.fitting.log_z_head import fit_head
from nce_lm.lm.fitting.quick_validation import QUICK_TOKENS, validate_quickly
from nce_lm.lm.loading import load_counts, load_language_model, load_single_line_ngrams
from nce_lm.lm.model import LanguageModel
from nce_lm.lm.ngrams.counting import count_ngrams
from nce_lm.lm.ngrams.counts import Ngrams
from nce_lm.lm.ngrams.merging import merge_tries
from nce_lm.lm.ngrams.pruning import find_single_line_repeats, prune_by_count
from nce_lm.lm.ngrams.trie import Trie
from nce_lm.lm.saving import log_z_head_file
from nce_lm.lm.scoring.evaluation import evaluate_encoded, evaluate_scores, unigram_perplexity
from nce_lm.lm.scoring.memorisation import measure_memorisation
from nce_lm.lm.training.core_learner import CoreLearner, can_train_in_core
from nce_lm.lm.training.costs import Speed
from nce_lm.lm.training.learner import LanguageLearner
from nce_lm.lm.training.plan import Plan, make_plan
from nce_lm.storage.finding import find_stored
from nce_lm.storage.layout import BEST, COUNTS, LOG_Z_HEAD, REPORT, SINGLE_LINE_NGRAMS, SPLITS
from nce_lm.storage.run_folder import MetricsRow, RunFolder
from nce_lm.storage.run_writer import RunWriter
from nce_lm.storage.stored_model import StoredModel
from nce_lm.storage.tensors import Arrays
from nce_lm.text.cache import open_cache_folder
from nce_lm.text.corpus import Corpus
from nce_lm.text.encoded_text import EncodedText
from nce_lm.text.file_encoder import encode_evaluation_text, encode_sample
from nce_lm.text.vocabulary import Vocabulary
from nce_lm.training.job import Job, PreparedJob, start_torch_for_job
from nce_lm.training.loop import Validation, train_loop
from nce_lm.training.new_run import begin_run
from nce_lm.training.preparation import prepare_job
from nce_lm.training.reporting import log_summary

Pairs = tuple[Integers, Integers]

_COUNTS_SHARE = 0.5  # of the memory, at most
_OLD_BYTES = 400_000
_PAIRED_TOKENS = 1 << 24  # any positive noise is correct, so a part of a long corpus will do


def train(job: Job) -> dict[str, Any]:
    """Returns the run's report. torch is imported only if the core does not serve."""
    wanted = job.config.runtime
    in_bf16 = core.HAS_FAST_BF16 and wanted.precision != "fp32"
    cores = CoreRuntime(wanted.threads or allowed_cores(), in_bf16)
    with ExitStack() as stack:
        runtime: Runtime = cores
        if (
            job.rank_info.world_size > 1
            or may_use_gpu(wanted.device)
            or not can_train_in_core(job.config, cores)
        ):
            runtime = stack.enter_context(start_torch_for_job(job))
        stack.enter_context(tuned_for(runtime.threads))
        training = stack.enter_context(prepare_job(job, runtime))
        if can_train_in_core(training.config, runtime):  # by now it has any earlier run's settings
            training = replace(training, runtime=cores)
        elif runtime is cores:
            training = replace(training, runtime=stack.enter_context(start_torch_for_job(job)))
        if not (run := training.resumed) or not run.report:
            return _train(training)
        with run.reading(REPORT):  # it may have been stopped in its closing evaluation
            texts = _encode(training, run, [x for x in run.splits() if not run.report[x]])
        return _evaluate(training, run.report, texts, run.path) if texts else run.report


def _train(training: PreparedJob[Runtime]) -> dict[str, Any]:
    plan = _planned(training, origin := _origin_of(training))
    corpus, runtime, parent = training.corpus, training.runtime, training.parent
    vocabulary, ranks, config, new = corpus.vocabulary, runtime.ranks, plan.config, None
    if config.runtime.cuda_graphs and (runtime.is_cpu or ranks.count > 1):
        log.warning("runtime.cuda_graphs is for a job on one GPU, so it has no effect here.")
    with explaining_lack_of_memory(plan.memory_settings), ExitStack() as stack:
        # What needs most memory comes first, so that a failure leaves an earlier run as it was.
        counts = load_counts(training.resumed) if training.resumed else None
        threads = runtime.threads * ranks.local_count  # the other ranks are waiting
        is_new = ranks.is_leader and not training.resumed
        if config.model.ngrams and is_new:
            counts = new = count_corpus(corpus, config, threads, parent)
        lone = lone_ngrams(corpus, new, threads, parent) if is_new else None
        learner = make_learner(corpus, config, runtime, counts)
        if parent:
            with parent.reading(BEST):
                learner.load_weights(_inherited_weights(parent, vocabulary))
        run = stack.enter_context(begin_run(training, config))
        ranks.run_on_leader(lambda: RunWriter(run).save(COUNTS, new.arrays) if new else None)
        ranks.run_on_leader(
            lambda: RunWriter(run).save(SINGLE_LINE_NGRAMS, lone._asdict()) if lone else None
        )
        new = None  # its file can go
        learner.counts = counts = load_counts(run)
        parts = LanguageModel(
            run,
            config,
            corpus.tokenizer,
            vocabulary,
            {},
            counts,
            word_frequencies=usage_of(training, origin),
        )

        texts = _encode(training, run, run.splits())
        valid_tokens = len(texts["valid"].ids)
        with run.open_text("valid") as valid:
            share = QUICK_TOKENS / valid_tokens
            sample = encode_sample(valid, share, corpus.tokenizer, vocabulary)
        held_out = f"; {valid_tokens:,} {'held out' if corpus.held_out_path else 'for validation'}"
        log_summary(training, run, config, learner, plan.describe_budget(), held_out)
        validate = partial(_validated, learner, parts, sample)
        validation = Validation(validate, plan.validations, plan.validation_seconds)
        report = train_loop(training, run, learner, config, validation, plan.head_seconds)
        began = time.monotonic()
        with run.reading(BEST):
            learner.load_weights(run.tensors(BEST).arrays)
        with progress_task("Fitting ln Z"):
            samples = [corpus.text.ids, *_old_text(origin, corpus)]
            alone, head = learner.network(parts, is_alone=True), plan.head
            if config.train.time:
                left = (
                    parse_duration(config.train.time)
                    - report["seconds"]
                    - (time.monotonic() - began)
                )
                head = head._replace(seconds=max(0.95 * left, plan.head_seconds / 2, 0.1))
            ranks.run_on_leader(
                lambda: RunWriter(run).save(
                    LOG_Z_HEAD, log_z_head_file(parts, fit_head(alone, samples, head))
                )
            )
        report["seconds"] += time.monotonic() - began
        report |= {"repeats": corpus.repeated_fraction} | dict.fromkeys([*SPLITS, "calibration"])
        ranks.run_on_leader(
            partial(RunWriter(run).save_report, report)
        )  # so the run is usable before it is evaluated
        return _evaluate(training, report, texts, run.path)


def _planned(training: PreparedJob[Runtime], origin: StoredModel | None) -> Plan:
    job, corpus, parent, runtime = training.job, training.corpus, training.parent, training.runtime
    elapsed = 0 if training.resumed else time.monotonic() - job.started
    shape = len(corpus.text.ids), len(corpus.vocabulary)
    more: dict[str, Any] = {"is_further": bool(job.init_from)}
    inherited = load_counts(parent) if parent else None
    more["inherited"] = inherited.num_ngrams if inherited else 0
    more["inherited_tokens"] = max(origin.manifest["corpus_tokens"], 10**6) if origin else 0
    return runtime.ranks.run_on_leader(
        lambda: make_plan(training.config, *shape, runtime, elapsed, **more)
    )


def make_learner(
    corpus: Corpus, plan: Config, runtime: Any, counts: Trie | None
) -> LanguageLearner:
    if isinstance(runtime, CoreRuntime):
        return CoreLearner(corpus, plan, runtime)
    from nce_lm.lm.training.torch_learner import TorchLearner

    threads = runtime.threads * runtime.ranks.local_count
    pairs = runtime.ranks.run_on_leader(lambda: pairs_for(plan, counts, corpus, threads))
    return TorchLearner(corpus, plan, runtime, pairs)


def _validated(learner: LanguageLearner, parts: LanguageModel, text: EncodedText) -> MetricsRow:
    """Quick figures, once the gate has been corrected."""
    figures, corrections = validate_quickly(learner.network(parts), learner.plan, text)
    learner.correct_gate(corrections)
    return figures


def _origin_of(training: PreparedJob[Runtime]) -> StoredModel | None:
    """The model that the run started from, if it is still where it was."""
    if training.resumed and (path := training.resumed.manifest["init_from"]):
        with suppress(NceLmError):
            return find_stored(Path(path), LANGUAGE_MODEL)
    return training.parent


def usage_of(training: PreparedJob[Runtime], origin: StoredModel | None) -> Doubles | None:
    """Half as in the new text, and half as before. By the old frequencies alone, a shortlist would
    pass over the new domain's commonest words, and ln Z would come out too low.
    """
    corpus = training.corpus
    if corpus.has_fresh_vocabulary:
        return None
    before = corpus.vocabulary.unigram()
    if origin and (usage := load_language_model(origin).word_frequencies) is not None:
        before = (
            before
            + usage[origin.vocabulary.replace_oov(corpus.vocabulary.map_ids_to(origin.vocabulary))]
        ) / 2
    return np.asarray((corpus.unigram + before / before.sum()) / 2)


def _old_text(origin: StoredModel | None, corpus: Corpus) -> list[Ids]:
    if not (origin and "valid" in origin.splits()):
        return []
    with origin.open_text("valid") as text:
        return [
            encode_sample(text, _OLD_BYTES / text.size, corpus.tokenizer, corpus.vocabulary).ids
        ]


def _inherited_weights(parent: StoredModel, vocabulary: Vocabulary) -> Arrays:
    """A word that is new starts as the `<unk>` that it was to the parent."""
    weights = parent.best_weights()
    if not (added := len(vocabulary) - len(parent.vocabulary)):
        return weights
    log.info(f"Added {added:,} word{'s' * (added > 1)} to the vocabulary of {parent.path}")
    rows = parent.vocabulary.replace_oov(vocabulary.map_ids_to(parent.vocabulary))
    tables = {name: x[rows] for name, x in weights.items() if name.endswith("words.weight")}
    return weights | tables | {"log_unigram": np.log(vocabulary.unigram()).astype(np.float32)}


def count_corpus(
    corpus: Corpus, plan: Config, threads: int, parent: StoredModel | None = None
) -> Trie:
    """A model that is trained further keeps its parent's counts too."""
    order, most = plan.model.ngrams, plan.train.counted_tokens
    assert order and most
    ids, vocabulary = corpus.text.ids, corpus.vocabulary
    if most < len(ids):
        log.info(
            f"Counting {most / len(ids):.0%} of the corpus, in stretches from all over it. "
            "A longer --time or a higher train.counted_tokens would count more."
        )
    with open_cache_folder() as folder:
        with progress_task("Counting", 1) as update:
            shape = order, vocabulary.end_id, len(vocabulary)
            counts = count_ngrams(ids, *shape, most, threads, folder, update)
        if parent and (inherited := load_counts(parent)):
            with progress_task("Merging the counts"):
                counts = merge_tries(
                    inherited, counts, parent.vocabulary.map_ids_to(vocabulary), folder
                )
        if (size := counts.num_bytes) > (room := _COUNTS_SHARE * allowed_memory()):
            with progress_task("Pruning"):
                counts = prune_by_count(counts, room, folder)
            floors = (f"{n}-grams {x}" for n, x in enumerate(counts.min_counts.tolist()) if x > 1)
            log.warning(
                f"the counts would take {units.format_size(size)}, over half of the memory, so "
                "the rarest n-grams are pruned. The lowest counts that are kept: "
                f"{', '.join(floors)}."
            )
    return counts


def lone_ngrams(
    corpus: Corpus, counts: Trie | None, threads: int, parent: StoredModel | None
) -> Ngrams:
    """Those that `export` could not tell from their counts."""
    vocabulary = corpus.vocabulary
    own = find_single_line_repeats(
        corpus.text.ids, vocabulary.end_id, vocabulary.counts, counts, threads
    )
    if not parent:
        return own
    return Ngrams.concatenate(
        [load_single_line_ngrams(parent).renumbered(parent.vocabulary.map_ids_to(vocabulary)), own]
    )


def pairs_for(plan: Config, counts: Trie | None, corpus: Corpus, threads: int) -> Pairs | None:
    """For bigram noise. They come from the model's counts, if it has any."""
    if plan.noise.name != "bigram":
        return None
    if counts:
        return counts.bigram_counts()
    shape = 2, corpus.vocabulary.end_id, len(corpus.vocabulary)
    with open_cache_folder() as folder:
        return count_ngrams(
            corpus.text.ids, *shape, _PAIRED_TOKENS, threads, folder
        ).bigram_counts()


def _evaluate(
    training: PreparedJob[Runtime],
    report: dict[str, Any],
    texts: dict[str, EncodedText],
    folder: Path,
) -> dict[str, Any]:
    """The report with the model's exact figures on those texts. Each is stored as it comes."""
    run, ranks = RunFolder(folder), training.runtime.ranks  # afresh, since it has changed
    config, vocabulary = run.config, run.vocabulary
    with _engine_of(run, training) as engine:
        tokens = sum(len(text.ids) for text in texts.values()) / ranks.count
        speed = Speed(engine.compute.runtime or CoreRuntime(engine.compute.threads))
        seconds = units.format_duration(speed.evaluation(config, len(vocabulary), tokens))
        log.info(f"The model is ready in {run.path}. Exact evaluation takes about {seconds}.")
        if report["best_step"] != report["steps"]:
            log.info(f"It did best at step {report['best_step']:,} of {report['steps']:,}.")
        for split, text in texts.items():
            figures, calibration = evaluate_encoded(
                engine, text, SPLITS[split], calibrates=split == "valid"
            )
            report = report | {split: asdict(figures)}
            if calibration:
                report["calibration"] = asdict(calibration)
                report["memorisation"] = measure_memorisation(
                    engine, training.corpus.text.ids, text.ids
                )
                if figures.perplexity_known > 1.05 * (
                    unigram := unigram_perplexity(text, vocabulary)
                ):
                    log.warning(
                        "on known words the model is worse than their frequencies alone "
                        f"({unigram:,.1f}). Lower the learning rates, or check that the held-out "
                        "text is like the corpus."
                    )
            report = ranks.run_on_leader(partial(RunWriter(run).save_report, report))
        if run.manifest["init_from"]:
            report["old_valid"] = _on_old_text(_origin_of(training), engine)
            report = ranks.run_on_leader(partial(RunWriter(run).save_report, report))
    return report


@contextmanager
def _engine_of(run: StoredModel, training: PreparedJob[Runtime]) -> Iterator[NetworkBackend]:
    """In fp32, unless another precision was asked for."""
    if isinstance(training.runtime, CoreRuntime):
        yield make_network_backend(load_language_model(run), Compute(training.runtime.threads))
        return
    from nce_lm.devices.torch_setup import choose_runtime, computing_on

    runtime = choose_runtime(training.config.runtime, training.runtime.ranks)
    with computing_on(runtime.device, None, runtime.dtype):
        yield make_network_backend(load_language_model(run), Compute(runtime.threads, runtime))


def _on_old_text(origin: StoredModel | None, engine: Backend) -> dict[str, Any] | None:
    """What adapting has cost: both models' figures on the first one's held-out text."""
    if not (origin and "valid" in origin.splits()):
        log.info("The old model has no held-out text. To see what was forgotten, `eval` old text.")
        return None
    models = {
        "before": make_backend(load_language_model(origin), engine.compute),
        "after": engine,
    }
    method, figures = LogZMethod("exact", engine.model.config.eval.oov_penalty), {}
    for key, model in models.items():
        with origin.open_text("valid") as text:
            sample = sample_for(model.model, text)
        with progress_task("Evaluating the old held-out text", len(sample.ids)) as update:
            answers = model.score_in_batches(sample, method, origin.config.model.context)
            totals = evaluate_scores(model, sample, answers, None, update)
        figures[key] = asdict(totals)
    return figures


def _encode(
    training: PreparedJob[Runtime], run: StoredModel, splits: list[str]
) -> dict[str, EncodedText]:
    texts, workers = {}, training.runtime.threads
    for split in splits:
        with run.open_text(split) as text:
            texts[split] = encode_evaluation_text(
                text, SPLITS[split], run.tokenizer, run.vocabulary, workers
            )
    return texts
