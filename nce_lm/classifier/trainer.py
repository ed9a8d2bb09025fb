"""`classifier train`: from labelled text to a run folder and its report."""

import json
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nce_lm.base.errors import ConfigError, NceLmError
from nce_lm.base.names import command, option
from nce_lm.classifier.copies import SIGNATURES, TrainedTexts, read_trained_texts
from nce_lm.classifier.coverage import TypicalTexts
from nce_lm.classifier.example import Example
from nce_lm.classifier.fasttext import load_if_fasttext
from nce_lm.classifier.kept_examples import format_kept_examples, read_kept_examples
from nce_lm.classifier.loading import find_classifier
from nce_lm.classifier.numbers import refuse_ratings_as_labels
from nce_lm.classifier.packed_examples import ExampleBatch
from nce_lm.classifier.reading import read_examples, read_packed_examples, without_missing_numbers
from nce_lm.classifier.training.examples import Examples, Role
from nce_lm.classifier.training.final_model import FinalModel, train_final_model
from nce_lm.classifier.training.grouping import group_copies
from nce_lm.classifier.training.plan import first_plan
from nce_lm.classifier.training.samples import choose_kept_examples
from nce_lm.classifier.training.secrets import mark_nothing, mark_secrets
from nce_lm.classifier.training.storing import store_examples
from nce_lm.classifier.training.training_set import TrainingSet, choose_reference_length
from nce_lm.classifier.weights import Table, Weights, read_weights
from nce_lm.config.keys import get_settings, with_settings
from nce_lm.config.kinds import CLASSIFIER
from nce_lm.config.schema import Config
from nce_lm.devices.limits import allowed_cores
from nce_lm.devices.runtime import explaining_lack_of_memory
from nce_lm.devices.tuning import tuned_for
from nce_lm.embedding.table import TextEmbeddings
from nce_lm.io.atomic import delete_folder
from nce_lm.io.files import describe_sources
from nce_lm.storage.exported import is_exported
from nce_lm.storage.finding import find_stored
from nce_lm.storage.layout import EXAMPLES, FEATURES, LABELS, MANIFEST
from nce_lm.storage.manifest import Report
from nce_lm.storage.migrations import FORMAT_VERSION
from nce_lm.storage.run_folder import RunFolder
from nce_lm.storage.run_writer import FileContents, RunWriter
from nce_lm.training.job import Job, describe_changes
from nce_lm.training.output_folder import claim_new_folder, claim_output_folder

_STORED_BITS = 8  # A run folder has each number of the table at this precision.
_FEATURE_SETTINGS = ["classifier.pairs", "classifier.characters"]


class _Parent(NamedTuple):
    """What training takes from the model that --init-from names. The defaults are for no parent."""

    trained_texts: TrainedTexts
    weights: Weights | None = None
    labels: Sequence[str] = ()
    kept_examples: Sequence[Example] = ()
    feature_settings: Mapping[str, object] = {}
    embeddings: TextEmbeddings | None = None


def train_classifier(
    job: Job,
    example_batches: Iterable[list[Example]] | None,
    open_embeddings: Callable[[Path], TextEmbeddings],
) -> Report:
    """Train a classifier, and return its run's report.

    If there are `example_batches`, it learns from those in place of the job's files.
    `open_embeddings` opens an --init-from that is no classifier.
    """
    if job.rank_info.world_size > 1:
        raise ConfigError("a classifier is trained by one process. Run it without torchrun.")
    threads = job.config.runtime.threads or allowed_cores()
    with ExitStack() as stack, tuned_for(threads), explaining_lack_of_memory(option("--dim")):
        claim_output_folder(job, stack)
        parent = _load_parent(job, open_embeddings)
        config = with_settings(job.config, parent.feature_settings)
        examples = _read_all_examples(job, config, example_batches, parent, threads)
        plan = first_plan(config, job.given_settings, examples, parent.weights)

        grouping = group_copies(examples, parent.trained_texts, threads)
        kept_examples = choose_kept_examples(examples)
        learns_secrets = config.train.secrets == "keep"
        data = TrainingSet(
            examples=examples,
            marked=mark_nothing(examples) if learns_secrets else mark_secrets(examples, threads),
            typical=TypicalTexts.from_examples(kept_examples, examples.label_names),
            reference_length=choose_reference_length(examples, parent.weights),
            copies_per_text=grouping.copies_per_text,
            parent=parent.weights,
            embeddings=parent.embeddings,
        )
        model = train_final_model(job, data, config, plan, threads)

        files: dict[str, FileContents] = {
            LABELS: json.dumps(examples.label_names, ensure_ascii=False),
            EXAMPLES: format_kept_examples(kept_examples),
            SIGNATURES: grouping.trained_texts.write,
        }
        writer = _write_model(job, stack, model, files)
        return writer.save_report(_build_report(job, writer.run, examples, model, threads))


def _load_parent(job: Job, open_embeddings: Callable[[Path], TextEmbeddings]) -> _Parent:
    if not job.init_from:
        return _Parent(TrainedTexts.empty())
    if not _is_classifier(job.init_from):
        return _Parent(TrainedTexts.empty(), embeddings=open_embeddings(job.init_from))
    model = find_classifier(job.init_from)
    if model.stored is None:
        raise ConfigError(
            f"{option('--init-from')} {job.init_from} is not a classifier that "
            f"{command('classifier train')} made."
        )
    stored = model.stored
    if model.is_scorer != (job.config.classifier.score is not None):
        advice = f"Add {option('--score')}" if model.is_scorer else f"Leave out {option('--score')}"
        learnt = "a score" if model.is_scorer else "labels"
        raise ConfigError(f"{option('--init-from')} {job.init_from} has learnt {learnt}. {advice}.")
    if changes := describe_changes(stored.config, job.given_settings, CLASSIFIER.shape_keys):
        raise ConfigError(
            f"{option('--init-from')} fixes the features and the width, but {changes}. Leave that "
            "out."
        )
    return _Parent(
        weights=read_weights(stored),
        trained_texts=read_trained_texts(stored),
        labels=model.labels,
        kept_examples=read_kept_examples(stored),
        feature_settings=get_settings(stored.config, _FEATURE_SETTINGS),
        embeddings=model.embeddings,
    )


def _is_classifier(path: Path) -> bool:
    """Return whether a path holds a classifier, ours or fastText's, as opposed to vectors."""
    if is_exported(path) or RunFolder(path).has(MANIFEST):
        return find_stored(path, flag="--init-from").kind is CLASSIFIER
    return load_if_fasttext(path, allows_vectors=True) is not None


def _read_all_examples(
    job: Job,
    config: Config,
    example_batches: Iterable[ExampleBatch] | None,
    parent: _Parent,
    threads: int,
) -> Examples:
    def read_validation(labels: list[str]) -> Iterable[list[Example]]:
        if not job.valid:
            return ()
        batches = read_examples(job.held_out_sources["valid"], config, labels)
        return without_missing_numbers(batches, labels)

    if example_batches is None:
        example_batches = read_packed_examples(job.corpus, config, parent.labels, threads)
    batches: dict[Role, Iterable[ExampleBatch]] = {
        Role.ORDINARY: without_missing_numbers(example_batches, parent.labels),
        Role.KEPT_BY_PARENT: [list(parent.kept_examples)],
    }
    parent_scale = parent.weights.scale if parent.weights else None
    examples = store_examples(batches, read_validation, parent.labels, parent_scale)
    _check_examples(job, examples)
    return examples


def _check_examples(job: Job, examples: Examples) -> None:
    """Raise NceLmError if no useful classifier could come of these examples."""
    name = describe_sources(job.corpus)
    if examples.num_training == 0:
        answer = "label" if job.config.classifier.score is None else "score"
        raise NceLmError(f"{name} is empty: it has no text with a {answer}.")
    if job.valid and len(examples) == examples.num_training:
        raise NceLmError(f"{job.valid} is empty: it has no text with one of the labels.")
    if not examples.scale:
        _check_labels(job, examples)
    elif examples.num_labels == 0:
        raise NceLmError(
            f"every text of {name} has the score {examples.scale.lowest:g}, so there is nothing to "
            "learn. Add texts with other scores."
        )


def _check_labels(job: Job, examples: Examples) -> None:
    name = describe_sources(job.corpus)
    labels = examples.label_names
    if not labels:
        raise NceLmError(f"no text of {name} has a label: all their lists are empty.")
    if not job.init_from and not examples.have_several_labels:
        refuse_ratings_as_labels(labels, examples.num_training, name)
    if len(labels) < 2 and not examples.may_lack_labels:
        raise NceLmError(
            f"every text of {name} has the label {labels[0]!r}, and a classifier needs at least "
            "two. Add examples of another. To find text like this, use a language model from "
            f"{command('train')}."
        )
    are_flags = set(labels) in ({"0", "1"}, {"False", "True"})
    if are_flags and examples.have_several_labels:
        raise NceLmError(
            f"the labels of {name} look like rows of flags, such as [0, 1, 0]. Give each text the "
            "names of its labels instead."
        )
    missing = [labels[label_id] for label_id in np.flatnonzero(examples.label_counts == 0)]
    if missing:
        raise NceLmError(
            f"{name} has no example of {len(missing):,} of the labels of {job.init_from}, such as "
            f"{missing[0]!r}, which would be forgotten. Add some, or give {option('--init-from')} "
            "the run's folder, which keeps a few examples of each label."
        )


def _write_model(
    job: Job, stack: ExitStack, model: FinalModel, files: dict[str, FileContents]
) -> RunWriter:
    """Write all of the run but its report.

    It is written into a subfolder (that is what `is_next` asks for), so any earlier run stays
    whole. It takes that run's place when its report is saved.
    """
    run = RunFolder(job.out or claim_new_folder(job, stack), is_next=True)
    delete_folder(run.location)
    writer = RunWriter(run)
    stack.callback(writer.remove_if_useless)
    manifest = {
        "kind": CLASSIFIER.name,
        "sources": describe_sources(job.corpus),
        "init_from": str(job.init_from) if job.init_from else None,
    }
    writer.begin(manifest, model.plan, files, held_out={}, made_from=job.made_from)
    table = Table.quantised(model.weights.table.as_floats(), _STORED_BITS)
    writer.save(FEATURES, replace(model.weights, table=table).as_arrays())
    return writer


def _build_report(
    job: Job, run: RunFolder, examples: Examples, model: FinalModel, threads: int
) -> Report:
    measurement = model.measurement
    return {
        "format_version": FORMAT_VERSION,
        "run": str(run.path),
        "examples": examples.num_training,
        "examples_trained": model.num_examples_trained,
        "labels": examples.num_labels,
        "score_range": examples.score_range,
        "features": model.weights.num_rows,
        "uses_embeddings": model.weights.head is not None,
        "seconds": time.monotonic() - job.started,
        "threads": threads,
        "config": CLASSIFIER.settings_by_section(model.plan),
        "valid": measurement.figures if measurement else None,
        "valid_exported": measurement.exported_figures if measurement else None,
    }
