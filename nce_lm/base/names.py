"""The options that stand for settings, and what a Python caller has in place of each option.

A message is written once. It names options through `option` and `command`, which spell them for
whoever is calling: the command line, or a Python program.
"""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from nce_lm.base.errors import Interrupted, NceLmError, log


class Setting(NamedTuple):
    key: str
    value: str  # how help shows it. A switch has none
    help: str  # with no full stop, the schema's choices are listed after it


OPTIONS = {
    "--encoding": Setting("input.encoding", "NAME", "The text's encoding, if not UTF-8."),
    "--errors": Setting("input.errors", "NAME", "On unreadable lines"),
    "--field": Setting("input.field", "NAME", "The text's, in JSON Lines, Parquet, CSV or TSV."),
    "--plain": Setting("input.plain", "", "Read it as plain text, whatever it looks like."),
    "--tokenizer": Setting(
        "text.tokenizer", "NAME", "auto, whitespace, words, bpe, FILE, hf:NAME."
    ),
    "--lowercase": Setting("text.lowercase", "", "Ignore letter case."),
    "--unk": Setting("text.unk", "TOKEN", "How the text spells <unk>."),
    "--reverse": Setting("text.reverse", "", "Read each line from its end."),
    "--min-count": Setting("vocabulary.min_count", "N", "Rarer words are unknown. Default: 2."),
    "--max-vocab": Setting("vocabulary.max_size", "N", "The largest vocabulary."),
    "--vocab": Setting("vocabulary.file", "FILE", "A fixed list of words."),
    "--arch": Setting("model.arch", "NAME", "The network"),
    "--context": Setting("model.context", "NAME", "What a history spans"),
    "--dim": Setting("model.dim", "N", "The network's width."),
    "--ngrams": Setting("model.ngrams", "N", "Order of the counts; 0 for none."),
    "--no-memory": Setting("model.memory", "", "With --context stream: no memory of its words."),
    "--objective": Setting("objective.name", "NAME", "The loss"),
    "--noise": Setting("noise.name", "NAME", "The noise"),
    "--noise-samples": Setting("noise.samples", "K", "How many noise words."),
    "--epochs": Setting("train.epochs", "N", "Passes; may be a fraction."),
    "--time": Setting("train.time", "90s", "Wall-clock limit: 90s, 15m, 2h."),
    "--seed": Setting("train.seed", "N", "Default: 0."),
    "--no-oov-penalty": Setting("eval.oov_penalty", "", "Score unseen words as plain <unk>."),
    "--device": Setting("runtime.device", "NAME", "auto, cpu, cuda or cuda:N."),
    "--precision": Setting("runtime.precision", "NAME", "Of matrix products"),
    "--threads": Setting("runtime.threads", "N", "Default: every allowed core."),
    "--tensorboard": Setting("runtime.tensorboard", "", "Also log for TensorBoard."),
}
VECTOR_OPTIONS = OPTIONS | {
    "--min-count": Setting("vocabulary.min_count", "N", "Rarer words are left out. Default: 5."),
    "--arch": Setting("vectors.arch", "NAME", "The model"),
    "--dim": Setting("model.dim", "N", "Default: 100."),
    "--objective": Setting("vectors.objective", "NAME", "The loss"),
    "--noise": Setting("noise.name", "NAME", "Any that needs no history. Default: unigram."),
    "--noise-samples": Setting("noise.samples", "K", "For each pair. Default: 5."),
    "--phrases": Setting("text.phrases", "", "Join collocations, such as new_york."),
    "--window": Setting("vectors.window", "N", "Words on each side. Default: 5."),
    "--subsample": Setting(
        "vectors.subsample", "T", "Thin out words above this frequency; 0 for none."
    ),
    "--subwords": Setting("vectors.subwords", "3-6", "Character n-grams: any word gets a vector."),
}
CLASSIFIER_OPTIONS = OPTIONS | {
    "--label": Setting("classifier.label", "NAME", "With --field: the field of the labels."),
    "--dim": Setting("model.dim", "N", "Of a feature's vector."),
    "--noise-samples": Setting("noise.samples", "K", "How many noise labels."),
}

_ARGUMENTS = ["valid", "test", "out", "init_from", "config", "log_z", "max_size", "format", "order"]
_ARGUMENTS += ["weights", "label", "top", "count", "temperature", "top_p", "max_tokens"]
_ARGUMENTS += ["no_unk", "seed"]
_PYTHON_NAMES = {
    **{flag: setting.key for flag, setting in (VECTOR_OPTIONS | OPTIONS).items()},
    **{f"--{name.replace('_', '-')}": name for name in _ARGUMENTS},
    "-k": "noise.samples",
    "--model": "path",
    "--set": "settings",
    "--leave-out": "leave_out=True",
    "--no-leave-out": "leave_out=False",
    "--resume": "resume=True",
    "--add-words": "add_words=True",
    "--overwrite": "overwrite=True",
    "--keep-rare": "keep_rare=True",
    "--plain": "input.plain=True",
    "--no-memory": "memory=False",
    "--no-oov-penalty": "eval.oov_penalty=False",
}
_PHRASES = {
    r"`nce-lm train(?: CORPUS)?`": "`train`",
    r"`(?:nce-lm )?vectors train`": "`train_vectors`",
    r"`nce-lm classifier train`": "`train_classifier`",
    r"`nce-lm export`": "`export`",
    r"(?<= to )null(?=[,.](?: |$))": "None",
    r"(?<=repeat the )command": "call",
    r" Is a shell variable unset\?": "",
}
# What may follow an option as its value. Anything else is the rest of the sentence.
_CHOICES = "strict replace skip lstm gru transformer log-bilinear line stream binary ranking sampled-softmax softmax unigram uniform log-uniform bigram batch thin keep skipgram cbow negative auto fp32 bf16 exact shortlist learnt mean".split()  # noqa: E501, SIM905
_VALUE = "|".join(
    [
        *_CHOICES,
        r"3-6|words|char|bpe|arpa|cpu|cuda(?::\d+)?|utf-[\w-]+|\d+|NAME|DIR|[\w./-]*/[\w./-]*\w",
    ]
)
# What is in quotes is the user's own text.
_NAME = re.compile(
    rf"(?<![^\s(])(?:'.*?'|(--[a-z-]+|-k)(?: ({_VALUE}))?|([a-z]+\.[a-z_]+))(?![\w/-]|\.\w)"
)

_arguments: ContextVar[Mapping[str, str] | None] = ContextVar("arguments", default=None)

_PYTHON_FUNCTIONS = {
    "train": "train",
    "vectors train": "train_vectors",
    "classifier train": "train_classifier",
    "export": "export",
}


def option(flag: str, value: str | int | None = None) -> str:
    """Return an option, with its value if one is given, as the caller would write it.

    `option("--arch", "gru")` is `--arch gru` on the command line, and `model.arch="gru"` in Python.
    A value in capitals, such as DIR, is a placeholder that only the command line shows. Python's
    name for an option that takes no value is listed with its value, as in `overwrite=True`.
    """
    arguments = _arguments.get()
    if arguments is None or flag not in _PYTHON_NAMES:
        return flag if value is None else f"{flag} {value}"
    name = _PYTHON_NAMES[flag]
    name = arguments.get(name, name)
    if value is None or str(value).isupper():
        return f"`{name}`"
    if str(value).isdecimal():
        return f"`{name}={value}`"
    return f'`{name}="{value}"`'


def setting_name(key: str) -> str:
    """Return a setting's key, or the name of the Python argument that stands for it."""
    arguments = _arguments.get() or {}
    return f"`{arguments[key]}`" if key in arguments else key


def command(name: str, placeholder: str = "") -> str:
    """Return a command, such as "vectors train", or the Python function that does the same."""
    if is_python_caller() and name in _PYTHON_FUNCTIONS:
        return f"`{_PYTHON_FUNCTIONS[name]}`"
    return f"`nce-lm {name} {placeholder}`" if placeholder else f"`nce-lm {name}`"


def invocation() -> str:
    """Return what the caller would repeat to try again: a "command" or a "call"."""
    return "call" if is_python_caller() else "command"


def is_python_caller() -> bool:
    """Return whether messages are for a Python program, and not for the command line."""
    return _arguments.get() is not None


def current_names() -> Mapping[str, str] | None:
    """Return how this thread spells options, for `use_names` in a worker that it starts."""
    return _arguments.get()


def use_names(names: Mapping[str, str] | None) -> None:
    """Make a new thread or process spell options as the one that gave `current_names` does."""
    _arguments.set(names)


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

    for phrase, python in _PHRASES.items():
        message = re.sub(phrase, python, message)
    return _NAME.sub(in_python, message)


def _translate_record(record: logging.LogRecord) -> bool:
    if (arguments := _arguments.get()) is not None:
        record.msg = _translated(record.msg, arguments)
    return True


log.addFilter(_translate_record)
