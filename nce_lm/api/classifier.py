"""`load_classifier` and `Classifier`: a trained classifier, ours or fastText's."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from nce_lm import core
from nce_lm.api import arguments
from nce_lm.api.exporting import ExportRequest, export_classifier
from nce_lm.api.loading import open_classifier
from nce_lm.api.pickling import pickle_as_path
from nce_lm.api.process import default_threads, entry_point
from nce_lm.base.errors import ConfigError
from nce_lm.base.names import python_names
from nce_lm.base.workers import map_in_threads
from nce_lm.classifier.evaluation import evaluate
from nce_lm.classifier.features import pack_texts
from nce_lm.classifier.model import ClassifierModel
from nce_lm.config.keys import with_settings
from nce_lm.config.schema import Config
from nce_lm.config.values import parse_max_size
from nce_lm.io.cleaning import clean_string, is_clean, string_to_utf8, try_clean_records
from nce_lm.io.files import PathLike, Source

# The settings that the arguments of a classifier's calls stand for.
ARGUMENT_KEYS = {"field": "input.field", "label": "classifier.label", "threads": "runtime.threads"}

_BATCH_TEXTS = 256  # A thread classifies this many at a time.

_Result = TypeVar("_Result")


@entry_point
def load_classifier(path: PathLike | None = None, *, threads: int | None = None) -> "Classifier":
    """Load a run folder, an exported file, or fastText's `.bin` or `.ftz`.

    With no path, load the latest classifier under runs/.
    """
    with python_names(**ARGUMENT_KEYS):
        threads = with_settings(Config(), {"runtime.threads": threads}).runtime.threads
        return Classifier(open_classifier(arguments.optional_path(path, "path")), threads)


class Classifier:
    """A trained classifier, from `train_classifier` or `load_classifier`.

    It pickles as its path, and threads may share it.
    """

    def __init__(self, model: ClassifierModel, threads: int | None) -> None:
        self._model = model
        self._threads = threads
        self._location = model.path.absolute()  # The working folder may change later.

    def __reduce__(self) -> tuple[Any, ...]:
        identity = tuple(self._model.identity)
        return pickle_as_path(_load_with_identity, self._location, self._threads, identity)

    def __repr__(self) -> str:
        return f"nce_lm.load_classifier({str(self.path)!r})"

    @property
    def path(self) -> Path:
        """The run folder, or the file."""
        return self._model.path

    @property
    def labels(self) -> list[str]:
        """The names of the labels, without `__label__`."""
        return list(self._model.labels)

    def predict(self, texts: Iterable[str], top: int = 1) -> list[list[tuple[str, float]]]:
        """Return each text's `top` likeliest labels, with their probabilities."""
        if top < 1:
            raise ConfigError("`top` must be 1 or more.")
        predictions: list[list[tuple[str, float]]] = []
        likeliest = partial(self._model.predict, top=top)
        for label_ids, probabilities in self._map_batches(likeliest, texts):
            names = map(self._model.labels.__getitem__, label_ids.ravel().tolist())
            pairs = zip(names, probabilities.ravel().tolist(), strict=True)
            # Given the same iterator n times, `zip` takes n consecutive items for each row. That is
            # faster than a loop over the texts.
            labels_per_text = label_ids.shape[1]
            rows = zip(*[pairs] * labels_per_text, strict=True)
            predictions += map(list, rows)
        return predictions

    def probabilities(self, texts: Iterable[str], label: str) -> list[float]:
        """Return the probability of that label for each text."""
        with python_names():
            label_id = self._model.label_id(str(label))
        probabilities: list[float] = []
        classify = partial(self._model.probabilities, label_id=label_id)
        for batch in self._map_batches(classify, texts):
            probabilities += batch.tolist()
        return probabilities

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
        with python_names(**ARGUMENT_KEYS):
            config = with_settings(Config(), {"input.field": field, "classifier.label": label})
            return evaluate_sources(self, arguments.find_files(files, "files"), config, leave_out)

    def export(
        self,
        out: PathLike,
        *,
        max_size: str | int | None = None,
        keep_rare: bool = False,
        overwrite: bool = False,
    ) -> dict[str, Any]:
        """Save the classifier as one file, and return what `nce-lm export --json` prints.

        `max_size` is a number of bytes, or a text such as "5MB".
        """
        with python_names():
            request = ExportRequest(
                Path(out),
                max_bytes=parse_max_size(max_size),
                keep_rare=keep_rare,
                overwrite=overwrite,
            )
            return export_classifier(self._model, request)

    def _map_batches(
        self, classify: Callable[[core.Texts], _Result], texts: Iterable[str]
    ) -> Iterator[_Result]:
        """Apply the function to each batch of the texts, in threads if there may be several."""
        arguments.refuse_single_string(texts)
        batches = _pack_batches(iter(texts), self._model.needs_clean_text)
        is_one_batch = isinstance(texts, list | tuple) and len(texts) <= _BATCH_TEXTS
        threads = 1 if is_one_batch else self._threads or default_threads()
        return map_in_threads(classify, batches, threads) if threads > 1 else map(classify, batches)


def evaluate_sources(
    classifier: Classifier, sources: Sequence[Source], config: Config, leave_out: bool
) -> dict[str, Any]:
    """Do the work of `Classifier.evaluate`, reading the sources as `config` says."""
    threads = classifier._threads or default_threads()
    return evaluate(classifier._model, sources, config, threads, leave_out)


def _load_with_identity(path: Path, threads: int | None) -> tuple[Classifier, Hashable]:
    model = open_classifier(path)
    return Classifier(model, threads), tuple(model.identity)


def _pack_batches(texts: Iterator[str], must_clean: bool) -> Iterator[core.Texts]:
    while batch := list(islice(texts, _BATCH_TEXTS)):
        yield _pack(batch, must_clean)


def _pack(texts: list[str], must_clean: bool) -> core.Texts:
    """Return the texts as the core takes them: their bytes end to end, with their offsets."""
    # Nearly always each text is one clean line, and then they can all be encoded at once.
    with suppress(TypeError, UnicodeError):
        data = "\n".join([*texts, ""]).encode()
        line_ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1
        if len(line_ends) == len(texts) and (not must_clean or is_clean(data)):
            return core.Texts(data, np.append(0, line_ends))
    encoded = list(map(encode_text, texts))
    return pack_texts(clean_texts(encoded) if must_clean else encoded)


def encode_text(text: str) -> bytes:
    """Return a caller's text as UTF-8. Raise TypeError if it is not a string."""
    if not isinstance(text, str):
        raise TypeError(f"texts are strings, and {text!r:.60} is not.")
    return string_to_utf8(text, "a text")


def clean_texts(texts: list[bytes]) -> list[bytes]:
    """Clean the texts all at once if that is possible, and otherwise one at a time."""
    return try_clean_records(texts, None) or [
        clean_string(text.decode(), "a text") for text in texts
    ]
