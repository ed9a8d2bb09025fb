"""Training and using a classifier from Python."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from nce_lm import core
from nce_lm.api.process import file_name, unpickled, usual_threads
from nce_lm.api.training import carried, job_of, trained
from nce_lm.base.errors import ConfigError, NceLmError
from nce_lm.base.names import python_names
from nce_lm.base.workers import batched_by_size, threaded_map
from nce_lm.classifier.evaluation import evaluate
from nce_lm.classifier.export import export
from nce_lm.classifier.loading import find_labeller
from nce_lm.classifier.model import Labeller, texts_of
from nce_lm.classifier.reading import Example, names_of
from nce_lm.config.kinds import CLASSIFIER
from nce_lm.config.schema import Config, size_limit, updated
from nce_lm.io.cleaning import clean_quickly, clean_string, encode_string, is_clean
from nce_lm.io.files import PathLike, find_sources

_BATCH_BYTES, _BATCH_TEXTS = 1 << 17, 256
_NAMES = {"field": "input.field", "label": "classifier.label", "threads": "runtime.threads"}
_MISSING: Any = object()


class Classifier:
    """From `train_classifier` or `load_classifier`. It pickles as its path, and threads may share
    it.
    """

    def __init__(self, labeller: Labeller, threads: int | None) -> None:
        self._labeller, self._threads, self._location = labeller, threads, labeller.path.absolute()

    def __reduce__(self) -> tuple[Any, ...]:
        identity = tuple(self._labeller.identity)
        return unpickled, (_classifier_again, self._location, identity, self._threads)

    def __repr__(self) -> str:
        return f"nce_lm.load_classifier({str(self.path)!r})"

    @property
    def path(self) -> Path:
        return self._labeller.path

    @property
    def labels(self) -> list[str]:
        """Without `__label__`."""
        return [*self._labeller.labels]

    def predict(self, texts: Iterable[str], top: int = 1) -> list[list[tuple[str, float]]]:
        """For each text, its `top` likeliest labels with their probabilities."""
        if top < 1:
            raise ConfigError("`top` must be 1 or more.")
        names, result = self._labeller.labels, list[list[tuple[str, float]]]()
        for labels, chances in self._each(partial(self._labeller.likeliest, top=top), texts):
            pairs = zip(
                map(names.__getitem__, labels.ravel().tolist()),
                chances.ravel().tolist(),
                strict=True,
            )
            result += map(list, zip(*[pairs] * labels.shape[1], strict=True))
        return result

    def probabilities(self, texts: Iterable[str], label: str) -> list[float]:
        """Of that label, for each text."""
        with python_names():
            chances = partial(self._labeller.chances, label=self._labeller.number_of(str(label)))
        return [x for some in self._each(chances, texts) for x in some.tolist()]

    def evaluate(
        self,
        *files: PathLike,
        field: str | None = None,
        label: str | None = None,
        leave_out: bool = True,
    ) -> dict[str, Any]:
        """Return what `nce-lm classifier eval --json` prints.

        With `leave_out`, the texts that the model was trained on are not measured.
        """
        if not files:
            raise ConfigError("`evaluate` needs a file of labelled text.")
        with python_names(**_NAMES):
            config = updated(Config(), {"input.field": field, "classifier.label": label})
            sources = find_sources(file_name(file, "files") for file in files)
            threads = self._threads or usual_threads()
            return evaluate(self._labeller, sources, config, threads, leave_out)

    def export(
        self,
        out: PathLike,
        *,
        max_size: str | int | None = None,
        keep_rare: bool = False,
        overwrite: bool = False,
    ) -> dict[str, Any]:
        """As `nce-lm export`. `max_size` is bytes, or a text such as "5MB"."""
        with python_names():
            return export(
                self._labeller, Path(out), size_limit(max_size), [], Config(), keep_rare, overwrite
            )

    def _each(self, work: Any, texts: Iterable[str]) -> Iterator[Any]:
        if isinstance(texts, str):
            raise TypeError("`texts` is many strings. Put a single one in a list.")
        each = iter(texts)
        batches = iter(lambda: [*islice(each, _BATCH_TEXTS)], [])
        cleaned = (_texts_of(batch, self._labeller.tidies) for batch in batches)
        is_few = isinstance(texts, list | tuple) and len(texts) <= _BATCH_TEXTS
        threads = 1 if is_few else self._threads or usual_threads()
        return threaded_map(work, cleaned, threads) if threads > 1 else map(work, cleaned)


def load_classifier(path: PathLike | None = None, *, threads: int | None = None) -> Classifier:
    """Opens a run, an exported file, or fastText's `.bin` or `.ftz`; by default, the latest run."""
    with python_names(**_NAMES):
        threads = updated(Config(), {"runtime.threads": threads}).runtime.threads
        return Classifier(
            find_labeller(None if path is None else Path(file_name(path, "path"))), threads
        )


def train_classifier(
    corpus: PathLike | Iterable[PathLike] | None = None,
    *,
    texts: Iterable[str] | None = None,
    labels: Iterable[Any] | None = None,
    field: str | None = None,
    label: str | None = None,
    valid: PathLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    init_from: PathLike | Classifier | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, object] | None = None,
) -> Classifier:
    """As `nce-lm classifier train`, on the files in `corpus`, or on `texts` with a label or a list
    of labels for each. `field` and `label` name the fields of records.
    """
    from nce_lm.classifier import trainer

    with python_names(**_NAMES):
        if (corpus is None) == (texts is None) or (texts is None) != (labels is None):
            raise ConfigError(
                "give either `corpus`, which names files, or both `texts` and `labels`."
            )
        if isinstance(texts, str) or isinstance(labels, str):
            raise TypeError(
                "`texts` and `labels` have an item for each example, and are not strings."
            )
        fields = {
            _NAMES[key]: x for key, x in {"field": field, "label": label}.items() if x is not None
        }
        parent = init_from.path if isinstance(init_from, Classifier) else init_from
        sentences = None if texts is None else ()
        job = job_of(
            CLASSIFIER,
            corpus,
            sentences,
            out,
            overwrite,
            False,
            parent,
            config,
            {**(settings or {}), **fields},
        )
        job = replace(job, valid=None if valid is None else file_name(valid, "valid"))
        given = None
        if texts is not None and labels is not None:
            given = batched_by_size(
                carried(_examples(texts, labels)), lambda x: len(x.text) + 1, _BATCH_BYTES
            )
        return load_classifier(
            trained(partial(trainer.train_classifier, given=given), job),
            threads=job.config.runtime.threads,
        )


def _examples(texts: Iterable[str], labels: Iterable[Any]) -> Iterator[Example]:
    for index, (text, value) in enumerate(zip_longest(texts, labels, fillvalue=_MISSING)):
        if text is _MISSING or value is _MISSING:
            raise ConfigError(
                f"`{'texts' if text is _MISSING else 'labels'}` ends after {index:,} items, and "
                "the other goes on."
            )
        if not (names := names_of(value)):
            raise NceLmError(
                f"text {index} has no label: {value!r:.60} is none. Give a string, a number or a "
                "list."
            )
        yield Example(_cleaned([_encoded(text)])[0].strip(), names)


def _texts_of(texts: list[str], tidies: bool) -> core.Texts:
    with suppress(TypeError, UnicodeError):  # nearly always, they can be taken all at once
        data = "\n".join([*texts, ""]).encode()
        ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1
        if len(ends) == len(texts) and (not tidies or is_clean(data)):
            return core.Texts(data, np.append(0, ends))
    encoded = [*map(_encoded, texts)]
    return texts_of(_cleaned(encoded) if tidies else encoded)


def _encoded(text: str) -> bytes:
    if not isinstance(text, str):
        raise TypeError(f"texts are strings, and {text!r:.60} is not.")
    return encode_string(text, "a text")


def _cleaned(texts: list[bytes]) -> list[bytes]:
    return clean_quickly(texts, None) or [clean_string(x.decode(), "a text") for x in texts]


@lru_cache(maxsize=4)  # a pool sends it with every task
def _classifier_again(path: Path, identity: tuple[object, ...], threads: int | None) -> Classifier:
    if tuple((labeller := find_labeller(path)).identity) != identity:
        raise NceLmError(f"{path} has been replaced since it was loaded. Load it again.")
    return Classifier(labeller, threads)
