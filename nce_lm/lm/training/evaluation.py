"""The evaluation that closes a run: exact figures on its held-out texts, added to its report.

It can take long, because it sums over the whole vocabulary. So the report is saved after each text,
and `--resume` evaluates only those texts whose figures are still missing.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path

from nce_lm.base import units
from nce_lm.base.errors import log
from nce_lm.base.names import option
from nce_lm.config.schema import Config
from nce_lm.devices.runtime import CoreRuntime, Runtime
from nce_lm.lm.backends.base import Compute
from nce_lm.lm.backends.choosing import make_network_backend
from nce_lm.lm.backends.network import NetworkBackend
from nce_lm.lm.loading import load_language_model
from nce_lm.lm.scoring.evaluation import evaluate_encoded, unigram_perplexity
from nce_lm.lm.scoring.memorisation import measure_memorisation
from nce_lm.lm.training.parent import find_parent, measure_forgetting
from nce_lm.lm.training.speed import Speed
from nce_lm.storage.layout import REPORT, SPLITS, TOKENIZER, VOCABULARY
from nce_lm.storage.manifest import Report
from nce_lm.storage.run_folder import RunFolder
from nce_lm.storage.run_writer import RunWriter
from nce_lm.storage.stored_model import StoredModel
from nce_lm.text.corpus import Corpus
from nce_lm.text.encoded_text import EncodedText
from nce_lm.text.file_encoder import encode_evaluation_text
from nce_lm.training.job import PreparedJob

# The user is warned if the perplexity is more than this many times that of the unigram model.
_MAX_RATIO_TO_UNIGRAM = 1.05


def encode_held_out(run: StoredModel, splits: list[str], workers: int) -> dict[str, EncodedText]:
    """Return the tokens of the run's held-out text for each split, such as "valid"."""
    texts = {}
    for split in splits:
        with run.open_text(split) as text:
            texts[split] = encode_evaluation_text(
                text, SPLITS[split], run.tokenizer, run.vocabulary, workers, _oov_advice(run)
            )
    return texts


def _oov_advice(run: StoredModel) -> str | None:
    """Return what to do about unknown words, if the run cannot change its tokenizer or words."""
    if run.manifest["init_from"]:
        return (
            f"The tokenizer and the vocabulary come from {option('--init-from')}. With "
            f"{option('--add-words')}, the vocabulary also takes the corpus's words."
        )
    word_list = run.config.vocabulary.file
    if not word_list:
        return None
    subword_definition = Path(word_list).with_name(TOKENIZER)
    if Path(word_list).name == VOCABULARY and subword_definition.is_file():
        return (
            f"{word_list} lists subwords, but {option('--vocab')} takes whole words. Give "
            f"{option('--tokenizer', str(subword_definition))} in place of {option('--vocab')}."
        )
    return f"Add words to the list in {option('--vocab')}, or leave that out."


def finish_evaluation(prepared: PreparedJob[Runtime], run: RunFolder) -> Report:
    """Return the report of a trained run, completing it if the run was stopped in evaluation."""
    with run.reading(REPORT):
        missing_splits = [split for split in run.splits() if not run.report[split]]
        texts = encode_held_out(run, missing_splits, prepared.runtime.threads)
    if not texts:
        return run.report
    return evaluate_run(prepared, run.path, run.report, texts)


def evaluate_run(
    prepared: PreparedJob[Runtime], folder: Path, report: Report, texts: dict[str, EncodedText]
) -> Report:
    """Add the model's figures on those texts to its report. Save the report, and return it."""
    run = RunFolder(folder)  # It is opened afresh, since its files have changed.
    ranks = prepared.runtime.ranks

    def save(new_report: Report) -> Report:
        return ranks.run_on_leader(partial(RunWriter(run).save_report, new_report))

    with _open_backend(run, prepared) as backend:
        tokens_per_rank = sum(len(text.ids) for text in texts.values()) / ranks.count
        _log_readiness(backend, report, tokens_per_rank)
        for split, text in texts.items():
            report = save(report | _evaluate_split(backend, split, text, prepared.corpus))
        if run.manifest["init_from"]:
            forgetting = measure_forgetting(find_parent(prepared), backend)
            report = save(report | {"old_valid": forgetting})
    return report


@contextmanager
def _open_backend(run: StoredModel, prepared: PreparedJob[Runtime]) -> Iterator[NetworkBackend]:
    """Yield a backend for the stored model. It is in fp32, unless the user chose a precision."""
    if isinstance(prepared.runtime, CoreRuntime):
        yield make_network_backend(load_language_model(run), Compute(prepared.runtime.threads))
        return
    from nce_lm.devices.torch_setup import choose_runtime, computing_on

    runtime = choose_runtime(prepared.config.runtime, prepared.runtime.ranks)
    with computing_on(runtime.device, None, runtime.dtype):
        yield make_network_backend(load_language_model(run), Compute(runtime.threads, runtime))


def _log_readiness(backend: NetworkBackend, report: Report, tokens_to_evaluate: float) -> None:
    model, compute = backend.model, backend.compute
    speed = Speed(compute.runtime or CoreRuntime(compute.threads))
    seconds = speed.evaluation_seconds(model.config, len(model.vocabulary), tokens_to_evaluate)
    duration = units.format_duration(seconds)
    log.info(f"The model is ready in {model.source.path}. Exact evaluation takes about {duration}.")
    if report["best_step"] != report["steps"]:
        log.info(f"It did best at step {report['best_step']:,} of {report['steps']:,}.")


def _evaluate_split(
    backend: NetworkBackend, split: str, text: EncodedText, corpus: Corpus
) -> Report:
    """Return the report's entries for one held-out text.

    Besides its own figures, the validation text gives the "calibration" and the "memorisation".
    """
    is_validation = split == "valid"
    figures, calibration = evaluate_encoded(backend, text, SPLITS[split], calibrates=is_validation)
    entries: Report = {split: asdict(figures)}
    if not calibration:
        return entries
    entries["calibration"] = asdict(calibration)
    # This figure is for `filter`, which scores without the history cache.
    filter_backend = backend.without_history_cache
    entries["memorisation"] = measure_memorisation(filter_backend, corpus.text.ids, text.ids)
    unigram = unigram_perplexity(text, backend.model.vocabulary)
    if figures.perplexity_known > _MAX_RATIO_TO_UNIGRAM * unigram:
        log.warning(
            f"on known words the model is worse than their frequencies alone ({unigram:,.1f}). "
            + _explain_poor_model(backend.model.config)
        )
    return entries


def _explain_poor_model(config: Config) -> str:
    if config.objective.name == "negative" and config.noise.name != "uniform":
        return (
            "Negative sampling learns a word's probability divided by that of the noise. "
            f"{option('--objective', 'binary')} is the same loss with NCE's correction for that."
        )
    return "Lower the learning rates, or check that the held-out text is like the corpus."
