"""Turns the text that a Python program trains on into what the trainers read.

That text is the names of files, or else an iterable of strings. An iterable is read only once, and
only when the trainer asks for it, so a call that is refused leaves it unread.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice, starmap, zip_longest
from typing import Any, TypeVar

from nce_lm.api.strings import encode_text
from nce_lm.base.errors import ConfigError, NceLmError
from nce_lm.base.strings import format_count
from nce_lm.base.workers import batched_by_size
from nce_lm.classifier.example import Example
from nce_lm.classifier.label_names import parse_labels
from nce_lm.classifier.numbers import ScoreParser
from nce_lm.classifier.reading import warn_of_missing_values
from nce_lm.io.cleaning import clean_texts, string_to_utf8
from nce_lm.io.files import PathLike, Source

Corpus = PathLike | Iterable[PathLike]
Sentences = Iterable[str | Iterable[str]]

_Item = TypeVar("_Item")

_EXAMPLE_BATCH_BYTES = 1 << 17
_MISSING: Any = object()


class CallersError(BaseException):
    """Carries an exception from the caller's own iterable out through the trainer.

    The trainer explains some exceptions as its own, such as an OSError as a full disk. This class
    is not an Exception, so none of its handlers catch it.
    """

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


def choose_corpus(corpus: Corpus | None, sentences: Sentences | None) -> list[PathLike] | Source:
    """Return the files that `corpus` names, or a source of the `sentences`. One must be given."""
    if corpus is not None and sentences is None:
        return _list_files(corpus)
    if sentences is None or corpus is not None:
        raise ConfigError("give either `corpus`, which names files, or `sentences`.")
    if _is_string_or_path(sentences):
        raise ConfigError(
            "`sentences` takes many sentences, not one string. Give a file as `corpus`."
        )
    lines = starmap(_encode_sentence, enumerate(sentences))
    return Source("sentences", sentences=_carrying_errors(lines))


def detect_token_lists(sentences: Sentences | None) -> tuple[Sentences | None, bool]:
    """Look at the first sentence. Return all the sentences, and whether it is a list of tokens."""
    if sentences is None or _is_string_or_path(sentences):
        return sentences, False
    rest = iter(sentences)
    head = list(islice(rest, 1))
    is_token_list = bool(head) and not isinstance(head[0], str)
    return chain(head, rest), is_token_list


def batch_examples(texts: Iterable[str], labels: Iterable[Any]) -> Iterator[list[Example]]:
    """Return batches of a classifier's examples, given a label or a list of them for each text."""
    return _batch(_make_examples(texts, labels))


def batch_scores(texts: Iterable[str], scores: Any) -> Iterator[list[Example]]:
    """Return batches of a scorer's examples. A text whose score is None or NaN is left out."""
    return _batch(_make_scored_examples(texts, scores))


def _batch(examples: Iterator[Example]) -> Iterator[list[Example]]:
    carried = _carrying_errors(examples)
    return batched_by_size(carried, lambda example: len(example.text) + 1, _EXAMPLE_BATCH_BYTES)


def _is_string_or_path(value: object) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def _list_files(corpus: Corpus) -> list[PathLike]:
    files = [corpus] if isinstance(corpus, str | os.PathLike) else list(corpus)
    if not files:
        raise ConfigError("`corpus` is an empty list. Name at least one file.")
    if not all(isinstance(file, str | os.PathLike) for file in files):
        raise ConfigError("`corpus` names files. Give lists of tokens as `sentences`.")
    if all(map(_looks_like_sentence, files)):
        raise ConfigError(
            f"`corpus` names files, and there is no {files[0]!r:.60}. Give text as `sentences`."
        )
    return files


def _looks_like_sentence(name: PathLike) -> bool:
    return isinstance(name, str) and " " in name and not os.path.lexists(name)


def _carrying_errors(items: Iterable[_Item]) -> Iterator[_Item]:
    try:
        yield from items
    except Exception as error:
        raise CallersError(error) from None


def _encode_sentence(index: int, sentence: str | Iterable[str]) -> bytes:
    """Return a string, or a list of tokens, as UTF-8 with a line end."""
    name = f"sentence {index}"
    text = sentence if isinstance(sentence, str) else _join_tokens(sentence, name)
    return string_to_utf8(text, name) + b"\n"


def _join_tokens(sentence: object, name: str) -> str:
    if isinstance(sentence, Iterable) and not isinstance(sentence, bytes | Mapping):
        tokens: list[Any] = list(sentence)
    else:
        tokens = [sentence]  # The check below refuses it.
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
    return " ".join(" ".join(tokens).split())  # Splitting drops any token that is a line break.


def _make_examples(texts: Iterable[str], labels: Iterable[Any]) -> Iterator[Example]:
    for index, (text, label) in enumerate(_pair_with_clean_texts(texts, labels, "labels")):
        label_names = parse_labels(label)
        if label_names is None:
            raise NceLmError(
                f"text {index} has no label: {label!r:.60} cannot be one. Give a string, a number "
                "or a list."
            )
        yield Example(text, label_names)


def _make_scored_examples(texts: Iterable[str], scores: Iterable[Any]) -> Iterator[Example]:
    parser = ScoreParser()
    num_missing = 0
    for index, (text, value) in enumerate(_pair_with_clean_texts(texts, scores, "scores")):
        try:
            score = parser.parse(value)
        except ValueError as error:
            raise NceLmError(f"text {index} {error}.") from None
        if score is None:
            num_missing += 1
        else:
            yield Example(text, [], score)
    parser.refuse_if_ambiguous("`scores`")
    if num_missing:
        warn_of_missing_values(num_missing, "no score")


def _pair_with_clean_texts(
    texts: Iterable[str], answers: Iterable[Any], argument: str
) -> Iterator[tuple[bytes, Any]]:
    for index, (text, answer) in enumerate(zip_longest(texts, answers, fillvalue=_MISSING)):
        if text is _MISSING or answer is _MISSING:
            shorter = "texts" if text is _MISSING else argument
            raise ConfigError(
                f"`{shorter}` ends after {format_count(index, 'item')}, and the other argument has "
                "more."
            )
        (clean_text,) = clean_texts([encode_text(text)])
        yield clean_text.strip(), answer
