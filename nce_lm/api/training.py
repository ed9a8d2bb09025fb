"""Training from Python, on files or on sentences."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice, starmap
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nce_lm.api.model import Model, load_vectors
from nce_lm.api.process import file_name, usual_threads, with_torch
from nce_lm.base.errors import ConfigError, NceLmError, log
from nce_lm.base.names import python_names
from nce_lm.base.workers import Item
from nce_lm.config.kinds import LANGUAGE_MODEL, WORD_VECTORS, Kind
from nce_lm.config.schema import checked
from nce_lm.io.cleaning import encode_string
from nce_lm.io.files import PathLike, Source, find_sources
from nce_lm.storage.finding import find_language_model, find_stored
from nce_lm.vectors.public import Vectors

if TYPE_CHECKING:
    from nce_lm.training.job import Job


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
    """As `nce-lm train`, on the files in `corpus` or on `sentences`: strings or lists of tokens,
    which are read once. `config` is a preset or a YAML file, and `settings` stands for `--set`:
    `{"train.time": "10m", "model.arch": "gru"}`.
    """
    from nce_lm.lm.training import trainer as language

    with with_torch():
        folders = out, overwrite, resume, init_from
        job = job_of(LANGUAGE_MODEL, corpus, sentences, *folders, config, settings)
        files = {"valid": valid, "test": test}
        valid, test = (None if x is None else file_name(x, name) for name, x in files.items())
        job = replace(job, valid=valid, test=test, add_words=add_words)
        return Model(find_language_model(trained(language.train, job)), job.config.runtime)


def train_vectors(
    corpus: PathLike | Iterable[PathLike] | None = None,
    *,
    sentences: Iterable[str | Iterable[str]] | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    resume: bool = False,
    init_from: PathLike | Vectors | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, object] | None = None,
) -> Vectors:
    """As `nce-lm vectors train`, with the arguments of `train`. If the `sentences` are lists, their
    words stay as they are.
    """
    from nce_lm.vectors import trainer

    with python_names():
        init_from = init_from.path if isinstance(init_from, Vectors) else init_from
        are_lists = False
        if sentences is not None and not isinstance(sentences, str | bytes | os.PathLike):
            first = [*islice(sentences := iter(sentences), 1)]
            sentences, are_lists = (
                chain(first, sentences),
                not all(isinstance(x, str) for x in first),
            )
        folders = out, overwrite, resume, init_from
        job = job_of(WORD_VECTORS, corpus, sentences, *folders, config, settings)
        if are_lists and job.init_from and job.init_from.is_dir():
            if (name := find_stored(job.init_from).config.text.tokenizer) != "whitespace":
                log.warning(f"{job.init_from} splits words by `{name}`, and so will split these.")
        elif are_lists:
            job = replace(job, choices={"text.tokenizer": "whitespace", **job.choices})
        return load_vectors(trained(trainer.train_vectors, job))


def job_of(
    kind: Kind,
    corpus: PathLike | Iterable[PathLike] | None,
    sentences: Iterable[str | Iterable[str]] | None,
    out: PathLike | None,
    overwrite: bool,
    resume: bool,
    init_from: PathLike | None,
    config: PathLike | None,
    settings: Mapping[str, object] | None,
) -> "Job":
    from nce_lm.training.job import Job, read_choices

    for name, folder in (("out", out), ("init_from", init_from)):
        if folder == "":
            raise ConfigError(f"`{name}` is empty. Name a folder, or leave it out.")
    target, parent = (Path(folder) if folder else None for folder in (out, init_from))
    choices = read_choices(None if config is None else file_name(config, "config"))
    choices |= checked(settings or {})
    return Job(kind, _sources(corpus, sentences), choices, target, overwrite, resume, parent)


def trained(work: Callable[["Job"], dict[str, Any]], job: "Job") -> Path:
    threads = job.config.runtime.threads or usual_threads()
    try:
        report = work(replace(job, choices={**job.choices, "runtime.threads": threads}))
        return job.out or Path(report["run"])
    except _CallersError as carrier:
        failure: Exception = carrier.args[0]
    raise failure  # out here, it keeps its own cause


def _sources(
    corpus: PathLike | Iterable[PathLike] | None, sentences: Iterable[str | Iterable[str]] | None
) -> list[Source]:
    if sentences is not None and corpus is None:
        if isinstance(sentences, str | bytes | os.PathLike):
            raise ConfigError(
                "`sentences` takes many sentences, not one string. Give a file as `corpus`."
            )
        return [Source("sentences", sentences=carried(starmap(_line_of, enumerate(sentences))))]
    if sentences is not None or corpus is None:
        raise ConfigError("give either `corpus`, which names files, or `sentences`.")
    if not (files := [corpus] if isinstance(corpus, str | os.PathLike) else list(corpus)):
        raise ConfigError("`corpus` is an empty list. Name at least one file.")
    if not all(isinstance(file, str | os.PathLike) for file in files):
        raise ConfigError("`corpus` names files. Give lists of tokens as `sentences`.")
    if all(isinstance(x, str) and " " in x and not os.path.lexists(x) for x in files):
        raise ConfigError(
            f"`corpus` names files, and there is no {files[0]!r:.60}. Give text as `sentences`."
        )
    return find_sources(files)


class _CallersError(BaseException):
    """Carries a failure of the caller's own iterable past those who would explain it as theirs."""


def carried(items: Iterable[Item]) -> Iterator[Item]:
    try:
        yield from items
    except Exception as error:
        raise _CallersError(error) from None


def _line_of(index: int, sentence: str | Iterable[str]) -> bytes:
    name = f"sentence {index}"
    if not isinstance(sentence, str):
        is_list = isinstance(sentence, Iterable) and not isinstance(sentence, bytes | Mapping)
        tokens: list[Any] = list(sentence) if is_list else [sentence]
        for token in tokens:
            if not isinstance(token, str):
                raise TypeError(
                    f"`sentences` takes strings or lists of strings, and {name} has {token!r:.60}."
                )
            if len(token.split()) > 1:
                raise NceLmError(
                    f"{name} has the token {token!r:.60}, which its white space would cut in two. "
                    "Join its parts, for example with _, or give the sentence as a string."
                )
        sentence = " ".join(" ".join(tokens).split())  # a token may be a line break
    return encode_string(sentence, name) + b"\n"
