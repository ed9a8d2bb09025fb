"""Spells the options and commands in a message for whoever is calling.

A message that tells the user what to change must name something that the user can type. On the
command line that is `--overwrite`, and in a Python program it is `overwrite=True`. So a message is
written once, with `option`, `setting_name` and `command` in place of those names.

Each entry point says who is calling. A command runs inside `command_line_names`, and a public
Python function inside `python_names`. Where a command calls such a function, the command line's
spelling is kept.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

# The key of the setting that each option stands for. A Python caller gives the key in `settings`.
SETTING_KEYS = {
    "--encoding": "input.encoding",
    "--errors": "input.errors",
    "--field": "input.field",
    "--plain": "input.plain",
    "--tokenizer": "text.tokenizer",
    "--lowercase": "text.lowercase",
    "--unk": "text.unk",
    "--reverse": "text.reverse",
    "--phrases": "text.phrases",
    "--min-count": "vocabulary.min_count",
    "--max-vocab": "vocabulary.max_size",
    "--vocab": "vocabulary.file",
    "--arch": "model.arch",
    "--context": "model.context",
    "--dim": "model.dim",
    "--ngrams": "model.ngrams",
    "--no-memory": "model.memory",
    "--objective": "objective.name",
    "--noise": "noise.name",
    "--noise-samples": "noise.samples",
    "--epochs": "train.epochs",
    "--time": "train.time",
    "--seed": "train.seed",
    "--window": "vectors.window",
    "--subsample": "vectors.subsample",
    "--subwords": "vectors.subwords",
    "--teacher": "embeddings.teacher",
    "--paired-with": "embeddings.paired_with",
    "--label": "classifier.label",
    "--score": "classifier.score",
    "--no-oov-penalty": "eval.oov_penalty",
    "--device": "runtime.device",
    "--precision": "runtime.precision",
    "--threads": "runtime.threads",
    "--tensorboard": "runtime.tensorboard",
}

# What a Python caller writes in place of each option. An option that takes no value is listed
# with the value that it stands for. An entry here replaces that option's entry in `SETTING_KEYS`.
PYTHON_NAMES = SETTING_KEYS | {
    "--add-words": "add_words=True",
    "--config": "config",
    "--count": "count",
    "--format": "format",
    "--init-from": "init_from",
    "-k": "noise.samples",
    "--keep-rare": "keep_rare=True",
    "--label": "label",
    "--leave-out": "leave_out=True",
    "--log-z": "log_z",
    "--max-size": "max_size",
    "--max-tokens": "max_tokens",
    "--model": "path",
    "--no-leave-out": "leave_out=False",
    "--no-memory": "memory=False",
    "--no-oov-penalty": "eval.oov_penalty=False",
    "--no-unk": "no_unk",
    "--order": "order",
    "--out": "out",
    "--overwrite": "overwrite=True",
    "--paired-with": "paired_with",
    "--plain": "input.plain=True",
    "--resume": "resume=True",
    "--score": "score",
    "--seed": "seed",
    "--set": "settings",
    "--teacher": "teacher",
    "--temperature": "temperature",
    "--test": "test",
    "--top": "top",
    "--top-p": "top_p",
    "--valid": "valid",
    "--weights": "weights",
    "--words": "words",
}

PYTHON_FUNCTIONS = {
    "train": "train",
    "vectors train": "train_vectors",
    "vectors train --teacher": "train_vectors(teacher=…)",
    "classifier train": "train_classifier",
    "export": "export",
}

# During a Python call, this maps a setting's key to the argument that stands for it, if the call
# has one. At any other time it is None, and options are spelt as on the command line.
_python_arguments: ContextVar[Mapping[str, str] | None] = ContextVar("arguments", default=None)
_is_in_command: ContextVar[bool] = ContextVar("is_in_command", default=False)


def option(flag: str, value: str | int | None = None) -> str:
    """Return an option, with its value if one is given, as the caller would write it.

    `option("--arch", "gru")` is `--arch gru` on the command line, and `model.arch="gru"` in Python.
    A value in capitals, such as DIR, is a placeholder that only the command line shows.
    """
    arguments = _python_arguments.get()
    if arguments is None or flag not in PYTHON_NAMES:
        return flag if value is None else f"{flag} {value}"
    usual_name = PYTHON_NAMES[flag]
    name = arguments.get(usual_name, usual_name)  # This call may have an argument for the setting.
    is_placeholder = str(value).isupper()
    if value is None or is_placeholder:
        return f"`{name}`"
    if str(value).isdecimal():
        return f"`{name}={value}`"
    return f'`{name}="{value}"`'


def setting_name(key: str) -> str:
    """Return a setting's key, or the name of the Python argument that stands for it."""
    arguments = _python_arguments.get() or {}
    return f"`{arguments[key]}`" if key in arguments else key


def command(name: str, placeholder: str = "") -> str:
    """Return a command, such as "vectors train", or the Python function that does the same."""
    if is_python_caller() and name in PYTHON_FUNCTIONS:
        return f"`{PYTHON_FUNCTIONS[name]}`"
    return f"`nce-lm {name} {placeholder}`" if placeholder else f"`nce-lm {name}`"


def invocation() -> str:
    """Return what the caller would repeat to try again: a "command" or a "call"."""
    return "call" if is_python_caller() else "command"


def null() -> str:
    """Return the value that leaves a setting open, as the caller would write it."""
    return "None" if is_python_caller() else "null"


def is_python_caller() -> bool:
    """Return whether messages are for a Python program, and not for the command line."""
    return _python_arguments.get() is not None


def is_in_command() -> bool:
    """Return whether this thread is running one of the command line's commands."""
    return _is_in_command.get()


@contextmanager
def command_line_names() -> Iterator[None]:
    """Inside the block, spell options as flags, even during calls to the Python API."""
    token = _is_in_command.set(True)
    try:
        yield
    finally:
        _is_in_command.reset(token)


@contextmanager
def python_names(**keys: str) -> Iterator[None]:
    """Inside the block, spell options as Python's arguments, unless a command is the caller.

    Each keyword is an argument that stands for a setting, as in `threads="runtime.threads"`.
    Messages name any other setting by its key.
    """
    if _is_in_command.get():
        yield
        return
    token = _python_arguments.set({key: argument for argument, key in keys.items()})
    try:
        yield
    finally:
        _python_arguments.reset(token)


def current_names() -> Mapping[str, str] | None:
    """Return how this thread spells options, for `use_names` in a worker that it starts."""
    return _python_arguments.get()


def use_names(names: Mapping[str, str] | None) -> None:
    """Make a new thread or process spell options as the one that gave `current_names` does."""
    _python_arguments.set(names)
