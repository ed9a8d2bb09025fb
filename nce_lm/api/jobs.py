"""Makes a training job of any kind from what the user gave, and runs it.

The three training commands, and the three functions of `training.py`, all go through here.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nce_lm.config.keys import parse_values
from nce_lm.config.kinds import CLASSIFIER, TEXT_EMBEDDINGS, WORD_VECTORS, Kind
from nce_lm.io.files import PathLike, Source, find_sources
from nce_lm.storage.layout import MANIFEST
from nce_lm.storage.locating import locate_model
from nce_lm.storage.run_folder import RunFolder
from nce_lm.training.job import Job, read_config_option

if TYPE_CHECKING:
    from nce_lm.classifier.example import Example
    from nce_lm.embedding.table import TextEmbeddings


def make_job(
    kind: Kind,
    corpus: Sequence[PathLike] | Source,
    config: str | None,
    settings: Mapping[str, object],
    **job_fields: Any,
) -> Job:
    """Check what the user asked for, and return it as a job.

    `config` names a preset or a YAML file, which the `settings` override. The keywords are the
    other fields of a `Job`, such as `out`.
    """
    if job_fields.get("init_from"):
        job_fields["init_from"] = locate_model(job_fields["init_from"])
    choices = read_config_option(config) | parse_values(settings)
    if kind is WORD_VECTORS and _asks_for_embeddings(choices, job_fields):
        kind = TEXT_EMBEDDINGS
    # The job checks itself before it has a corpus, so that a mistake in the usage is reported
    # before a missing file.
    job = Job(kind, [], choices, **job_fields)
    sources = [corpus] if isinstance(corpus, Source) else find_sources(corpus)
    return replace(job, corpus=sources)


def _asks_for_embeddings(choices: Mapping[str, object], job_fields: Mapping[str, Any]) -> bool:
    """Return whether a job of `vectors train` is for text embeddings, and not for word vectors."""
    if choices.get("embeddings.teacher") or choices.get("embeddings.paired_with"):
        return True
    out = job_fields.get("out")
    if not (out and job_fields.get("resume")):
        return False
    # A resumed run need not be given its settings again. One that is to replace another is newer.
    runs = [RunFolder(out, is_next=True), RunFolder(out)]
    newest = next((run for run in runs if run.has(MANIFEST) and run.has_weights()), None)
    return newest is not None and newest.kind is TEXT_EMBEDDINGS


def run_job(job: Job, examples: "Iterable[list[Example]] | None" = None) -> dict[str, Any]:
    """Train the job's model, and return its run's report.

    A classifier may be given batches of `examples` in place of the job's corpus. Only the trainer
    that is needed is imported.
    """
    if job.kind is CLASSIFIER:
        from nce_lm.classifier.trainer import train_classifier

        return train_classifier(job, examples, _open_embeddings)
    if job.kind is TEXT_EMBEDDINGS:
        from nce_lm.vectors.text_training.trainer import train_embeddings

        return train_embeddings(job)
    if job.kind is WORD_VECTORS:
        from nce_lm.vectors.training.trainer import train_vectors

        return train_vectors(job)
    from nce_lm.lm.training.trainer import train

    return train(job)


def _open_embeddings(path: Path) -> "TextEmbeddings":
    """Open any vectors for a classifier to start from."""
    from nce_lm.vectors.as_embeddings import as_text_embeddings
    from nce_lm.vectors.loading import open_vectors

    return as_text_embeddings(open_vectors(path)).quantised()
