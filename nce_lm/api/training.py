"""`train`, `train_vectors` and `train_classifier`.

Each turns its arguments into a job, runs it as the command does, and loads the result.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from nce_lm.api.arguments import optional_file_name
from nce_lm.api.classifier import ARGUMENT_KEYS, Classifier
from nce_lm.api.jobs import make_job, run_job
from nce_lm.api.loading import open_classifier
from nce_lm.api.model import Model, load_stored
from nce_lm.api.process import default_threads, default_torch_modes, entry_point
from nce_lm.api.training_data import (
    CallersError,
    batch_examples,
    batch_scores,
    choose_corpus,
    detect_token_lists,
)
from nce_lm.api.vectors import Vectors, load_with_identity
from nce_lm.base.errors import ConfigError, log
from nce_lm.base.names import python_names
from nce_lm.classifier.example import Example
from nce_lm.config.kinds import CLASSIFIER, LANGUAGE_MODEL, WORD_VECTORS
from nce_lm.config.schema import InputConfig
from nce_lm.io.files import PathLike
from nce_lm.storage.finding import find_language_model, find_stored
from nce_lm.training.job import Job


@entry_point
def train(
    corpus: PathLike | Iterable[PathLike] | None = None,
    *,
    sentences: Iterable[str | Iterable[str]] | None = None,
    valid: PathLike | None = None,
    test: PathLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    resume: bool = False,
    init_from: PathLike | None = None,
    add_words: bool = False,
    config: PathLike | None = None,
    settings: Mapping[str, object] | None = None,
) -> Model:
    """Train a language model, as `nce-lm train` does.

    Give either the files of a `corpus`, or `sentences`. Those are strings or lists of tokens, and
    are read once. `config` is a preset or a YAML file, and `settings` stands for `--set`, as in
    `{"train.time": "10m", "model.arch": "gru"}`.
    """
    with python_names(), default_torch_modes():
        job = make_job(
            LANGUAGE_MODEL,
            choose_corpus(corpus, sentences),
            optional_file_name(config, "config"),
            settings or {},
            valid=optional_file_name(valid, "valid"),
            test=optional_file_name(test, "test"),
            out=_optional_folder(out, "out"),
            overwrite=overwrite,
            resume=resume,
            init_from=_optional_folder(init_from, "init_from"),
            add_words=add_words,
        )
        folder = _run_as_guest(job)
        return load_stored(find_language_model(folder), job.config.runtime)


@entry_point
def train_vectors(
    corpus: PathLike | Iterable[PathLike] | None = None,
    *,
    sentences: Iterable[str | Iterable[str]] | None = None,
    teacher: PathLike | None = None,
    field: str | None = None,
    paired_with: str | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    resume: bool = False,
    init_from: PathLike | Vectors | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, object] | None = None,
) -> Vectors:
    """Train word vectors or text embeddings, as `nce-lm vectors train` does.

    Text embeddings imitate a `teacher`, which is a sentence-transformers model, or learn to match
    each record's `field` with the one that it is `paired_with`. The other arguments are those of
    `train`. If the `sentences` of word vectors are lists, their words stay as they are.
    """
    if isinstance(init_from, Vectors):
        init_from = init_from.path
    arguments = {
        "embeddings.teacher": optional_file_name(teacher, "teacher"),
        "input.field": field,
        "embeddings.paired_with": paired_with,
    }
    settings = dict(settings or {})
    settings |= {key: value for key, value in arguments.items() if value is not None}
    with python_names(field="input.field"), default_torch_modes():
        sentences, are_token_lists = detect_token_lists(sentences)
        job = make_job(
            WORD_VECTORS,
            choose_corpus(corpus, sentences),
            optional_file_name(config, "config"),
            settings,
            out=_optional_folder(out, "out"),
            overwrite=overwrite,
            resume=resume,
            init_from=_optional_folder(init_from, "init_from"),
        )
        if are_token_lists and job.kind is WORD_VECTORS:
            job = _keep_tokens_whole(job)
        folder = _run_as_guest(job)
        vectors, _ = load_with_identity(folder.absolute(), InputConfig())
        return vectors


@entry_point
def train_classifier(
    corpus: PathLike | Iterable[PathLike] | None = None,
    *,
    texts: Iterable[str] | None = None,
    labels: Iterable[Any] | None = None,
    scores: Iterable[Any] | None = None,
    field: str | None = None,
    label: str | None = None,
    score: str | None = None,
    valid: PathLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    init_from: PathLike | Classifier | Vectors | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, object] | None = None,
) -> Classifier:
    """Train a classifier, as `nce-lm classifier train` does.

    Give either the files of a `corpus`, or `texts` with a label or a list of `labels` for each.
    If the files hold records, `field` names the text's field and `label` names the labels'.
    To learn a number, give `scores` in place of `labels`, or `score` in place of `label`.
    `init_from` is a classifier to train further, or vectors whose knowledge of words it is to use.
    """
    _refuse_unclear_examples(corpus, texts, labels, scores)
    if isinstance(init_from, Classifier | Vectors):
        init_from = init_from.path
    settings = dict(settings or {})
    if field is not None:
        settings["input.field"] = field
    if label is not None:
        settings["classifier.label"] = label
    if score is not None or scores is not None:
        settings["classifier.score"] = score or "score"
    examples, sentences = None, None
    if texts is not None:
        examples = (
            batch_examples(texts, labels) if labels is not None else batch_scores(texts, scores)
        )
        sentences = ()  # The job still needs a source, which gives the run its name.
    with python_names(**ARGUMENT_KEYS):
        job = make_job(
            CLASSIFIER,
            choose_corpus(corpus, sentences),
            optional_file_name(config, "config"),
            settings,
            valid=optional_file_name(valid, "valid"),
            out=_optional_folder(out, "out"),
            overwrite=overwrite,
            init_from=_optional_folder(init_from, "init_from"),
        )
        folder = _run_as_guest(job, examples)
        return Classifier(open_classifier(folder), job.config.runtime.threads)


def _run_as_guest(job: Job, examples: Iterable[list[Example]] | None = None) -> Path:
    """Run the job on no more threads than the calling program expects. Return its run folder."""
    threads = job.config.runtime.threads or default_threads()
    job = replace(job, given_settings={**job.given_settings, "runtime.threads": threads})
    try:
        report = run_job(job, examples)
    except CallersError as carrier:
        callers_error = carrier.error
    else:
        return job.out or Path(report["run"])
    raise callers_error  # It is raised outside the handler, so that it keeps its own cause.


def _optional_folder(folder: PathLike | None, argument: str) -> Path | None:
    if folder == "":  # Path("") would mean the working folder.
        raise ConfigError(f"`{argument}` is empty. Name a folder, or leave it out.")
    return Path(folder) if folder else None


def _keep_tokens_whole(job: Job) -> Job:
    """Return the job with a tokenizer that leaves the caller's tokens alone, if it may have one.

    A tokenizer that the caller chose is kept, and so is that of a run that is trained further.
    """
    if not (job.init_from and job.init_from.is_dir()):
        return replace(job, given_settings={"text.tokenizer": "whitespace", **job.given_settings})
    tokenizer = find_stored(job.init_from).config.text.tokenizer
    if tokenizer != "whitespace":
        log.warning(
            f"{job.init_from} splits words by `{tokenizer}`, and the new model will split these "
            "sentences in the same way."
        )
    return job


def _refuse_unclear_examples(corpus: object, texts: object, labels: object, scores: object) -> None:
    num_answers = (labels is not None) + (scores is not None)
    has_only_corpus = corpus is not None and texts is None and num_answers == 0
    has_only_texts = corpus is None and texts is not None and num_answers == 1
    if not (has_only_corpus or has_only_texts):
        raise ConfigError(
            "give either `corpus`, which names files, or both `texts` and `labels`. A scorer takes "
            "`scores` in place of `labels`."
        )
    if any(isinstance(items, str) for items in (texts, labels, scores)):
        raise TypeError(
            "`texts`, `labels` and `scores` have an item for each example, and are not strings."
        )
