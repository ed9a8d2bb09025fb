"""What the command line calls each setting, and the same in a Python caller's terms.

A message is written once, with the command line's options. The Python API translates it.
"""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import fields
from typing import get_args

from nce_lm.config.schema import KEYS, LogZ, Sampling
from nce_lm.errors import Interrupted, NceLmError, log

# By the name of the commands' parameter.
SETTINGS = {
    "encoding": "input.encoding",
    "errors": "input.errors",
    "field": "input.field",
    "tokenizer": "text.tokenizer",
    "lowercase": "text.lowercase",
    "unk": "text.unk",
    "min_count": "vocabulary.min_count",
    "max_vocab": "vocabulary.max_size",
    "vocab": "vocabulary.file",
    "arch": "model.arch",
    "context": "model.context",
    "dim": "model.dim",
    "ngrams": "model.ngrams",
    "objective": "objective.name",
    "noise": "noise.name",
    "noise_samples": "noise.samples",
    "epochs": "train.epochs",
    "time": "train.time",
    "seed": "train.seed",
    "vector_arch": "vectors.arch",
    "vector_objective": "vectors.objective",
    "window": "vectors.window",
    "subsample": "vectors.subsample",
    "subwords": "vectors.subwords",
    "device": "runtime.device",
    "precision": "runtime.precision",
    "threads": "runtime.threads",
    "tensorboard": "runtime.tensorboard",
}


def flag_of(name: str) -> str:
    return "--" + name.removeprefix("vector_").replace("_", "-")


_PYTHON_NAMES = {
    **{flag_of(name): key for name, key in SETTINGS.items() if not key.startswith("vectors.")},
    **{flag_of(name): name for name in ("valid", "test", "out", "init_from", "config", "log_z")},
    **{flag_of(field.name): field.name for field in fields(Sampling)},
    "-k": "noise.samples",
    "--model": "path",
    "--set": "settings",
    "--resume": "resume=True",
    "--overwrite": "overwrite=True",
    "--no-oov-penalty": "eval.oov_penalty=False",
}
_WORDS = {"`nce-lm train CORPUS`": "`train`", "`nce-lm train`": "`train`", " to null": " to None"}
# What may follow an option as its value. Anything else is the rest of the sentence.
_CHOICES = [x for hint in (*KEYS.values(), LogZ) for x in get_args(hint) if isinstance(x, str)]
_VALUE = "|".join([*_CHOICES, r"words|char|bpe|cpu|cuda(?::\d+)?|utf-[\w-]+|\d+|NAME|DIR"])
_NAME = re.compile(
    rf"(?<![^\s(])(?:(--[a-z-]+|-k)(?: ({_VALUE}))?|([a-z]+\.[a-z_]+))(?![\w/-]|\.\w)"
)

_arguments: ContextVar[Mapping[str, str] | None] = ContextVar("arguments", default=None)


@contextmanager
def python_names(**arguments: str) -> Iterator[None]:
    """Meanwhile, errors and logs name Python's arguments. `arguments` gives the key that each of
    the caller's stands for; other settings go by their keys.
    """
    by_key = {key: name for name, key in arguments.items()}
    token = _arguments.set(by_key)
    try:
        yield
    except (NceLmError, Interrupted) as error:
        error.args = (_translated(str(error), by_key),)
        raise
    finally:
        _arguments.reset(token)


def _translated(message: str, arguments: Mapping[str, str]) -> str:
    def in_python(match: re.Match[str]) -> str:
        option, value, key = match.groups()
        if option not in _PYTHON_NAMES:
            return f"`{arguments[key]}`" if key in arguments else match[0]
        name = arguments.get(_PYTHON_NAMES[option], _PYTHON_NAMES[option])
        if not value or value.isupper():
            return f"`{name}`"
        return f"`{name}={value}`" if value.isdecimal() else f'`{name}="{value}"`'

    for words, python in _WORDS.items():
        message = message.replace(words, python)
    return _NAME.sub(in_python, message)


def _translate_record(record: logging.LogRecord) -> bool:
    if (arguments := _arguments.get()) is not None:
        record.msg = _translated(record.msg, arguments)
    return True


log.addFilter(_translate_record)
