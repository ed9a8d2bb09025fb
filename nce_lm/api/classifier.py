"""`load_classifier` and `Classifier`: a trained classifier, ours or fastText's."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from nce_lm import core
from nce_lm.api import arguments
from nce_lm.api.exporting import ExportRequest, export_classifier
from nce_lm.api.loading import open_classifier
from nce_lm.api.pickling import pickle_as_path
from nce_lm.api.process import default_threads, entry_point
from nce_lm.api.strings import encode_text
from nce_lm.base.arrays import Floats
from nce_lm.base.checksums import checksum_bytes
from nce_lm.base.errors import ConfigError
from nce_lm.base.names import python_names
from nce_lm.base.properties import cached_property
from nce_lm.base.workers import map_in_threads
from nce_lm.classifier.evaluation import evaluate
from nce_lm.classifier.explaining import DEFAULT_COUNT, explain
from nce_lm.classifier.features import pack_texts
from nce_lm.classifier.model import ClassifierModel
from nce_lm.config.keys import with_settings
from nce_lm.config.schema import Config
from nce_lm.config.values import parse_max_size
from nce_lm.io.cleaning import clean_texts, is_clean
from nce_lm.io.files import PathLike, Source

# The settings that the arguments of a classifier's calls stand for.
ARGUMENT_KEYS = {
    "field": "input.field",
    "label": "classifier.label",
    "score": "classifier.score",
    "threads": "runtime.threads",
}

# A thread classifies a batch at a time. After the first, they have about this many bytes.
_FIRST_BATCH_TEXTS = 32
_BATCH_BYTES = 1 << 18
_MAX_BATCH_TEXTS = 4096

_Result = TypeVar("_Result")


@entry_point
def load_classifier(path: PathLike | None = None, *, threads: int | None = None) -> "Classifier":
    """Load a run folder, an exported file, or fastText's `.bin` or `.ftz`.

    With no path, load the latest classifier under runs/.
    """
    with python_names(**ARGUMENT_KEYS):
        threads = with_settings(Config(), {"runtime.threads": threads}).runtime.threads
        return Classifier(open_classifier(arguments.optional_model(path, "path")), threads)


class Classifier:
    """A trained classifier, from `train_classifier` or `load_classifier`.

    It pickles as its path, and threads may share it.
    """

    def __init__(self, model: ClassifierModel, threads: int | None) -> None:
        self._model = model
        self._threads = threads
        self._location = model.path.absolute()  # The working folder may change later.
        self._label_ids: dict[str, int] = {}  # by the names that callers have given

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle_as_path(_load_with_identity, self._location, self._threads, self._identity)

    def __repr__(self) -> str:
        return f"nce_lm.load_classifier({str(self.path)!r})"

    @cached_property
    def _identity(self) -> Hashable:
        """What tells it from any other model. A copy of its file has the same."""
        if self._model.stored:
            return tuple(self._model.identity)
        return checksum_bytes([memoryview(self._model.contents)])

    @property
    def path(self) -> Path:
        """The run folder, or the file."""
        return self._model.path

    @property
    def labels(self) -> list[str]:
        """The names of the labels, without `__label__`. A scorer has none."""
        return [] if self.is_scorer else list(self._model.labels)

    @property
    def is_scorer(self) -> bool:
        """Whether it predicts a number, and not labels."""
        return self._model.is_scorer

    def predict(self, texts: Iterable[str], top: int = 1) -> list[list[tuple[str, float]]]:
        """Return each text's `top` likeliest labels, with their probabilities."""
        if self._model.is_scorer:
            raise ConfigError(f"{self.path} is a scorer, which has no labels. Call `scores`.")
        if top < 1:
            raise ConfigError("`top` must be 1 or more.")
        return self._classify(lambda batch: self._model.predict_names(batch, top), texts)

    def probabilities(self, texts: Iterable[str], label: str) -> list[float]:
        """Return the probability of that label for each text."""
        label_id = self._label_id(str(label))
        return self._classify(
            lambda batch: self._model.probabilities(batch, label_id).tolist(), texts
        )

    def scores(self, texts: Iterable[str]) -> Floats:
        """Return a scorer's score for each text, as float32."""
        if not self.is_scorer:
            raise ConfigError(f"{self.path} predicts labels. Call `predict` or `probabilities`.")
        scores = self._classify(lambda batch: self._model.scores(batch).tolist(), texts)
        return np.array(scores, np.float32)

    def explain(
        self, text: str, label: str | None = None, count: int = DEFAULT_COUNT
    ) -> list[tuple[str, float]]:
        """Return up to `count` words that did most to decide a text's label or score, with weights.

        The label is by default the likeliest. A word's weight is how far the label's log-odds, or
        the score, would fall without the word.
        """
        arguments.refuse_unless_string(text, "text")
        arguments.refuse_negative_count(count)
        packed = pack_strings([text], self._model.needs_clean_text)
        if label is not None:
            label_id = self._label_id(str(label))
        else:
            label_id = 0 if self.is_scorer else int(self._model.predict(packed, 1)[0][0, 0])
        data, _ = packed.copy_range(0, 1)
        return explain(self._model, data.decode(), label_id, count)

    def evaluate(
        self,
        *files: PathLike,
        field: str | None = None,
        label: str | None = None,
        score: str | None = None,
        leave_out: bool = True,
    ) -> dict[str, Any]:
        """Return what `nce-lm classifier eval --json` prints.

        With `leave_out`, the texts that the model was trained on are not measured.
        """
        if not files:
            raise ConfigError("`evaluate` needs a file of labelled text.")
        with python_names(**ARGUMENT_KEYS):
            settings = {"input.field": field, "classifier.label": label, "classifier.score": score}
            config = with_settings(Config(), settings)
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

    def _label_id(self, label: str) -> int:
        """Return a label's id. It is kept, since finding it takes longer than a prediction."""
        if label not in self._label_ids:
            with python_names():
                self._label_ids[label] = self._model.label_id(label)
        return self._label_ids[label]

    def _classify(
        self, classify_batch: Callable[[core.Texts], list[_Result]], texts: Iterable[str]
    ) -> list[_Result]:
        """Return the function's result for each text. Several batches are shared among threads."""
        arguments.refuse_single_string(texts)
        must_clean = self._model.needs_clean_text
        unread_texts = iter(texts)
        first_texts = list(islice(unread_texts, _FIRST_BATCH_TEXTS + 1))
        if len(first_texts) <= _FIRST_BATCH_TEXTS:
            return classify_batch(pack_strings(first_texts, must_clean))

        batches = _pack_batches(chain(first_texts, unread_texts), must_clean)
        threads = self._threads or default_threads()
        if threads == 1:
            return list(chain.from_iterable(map(classify_batch, batches)))
        return list(chain.from_iterable(map_in_threads(classify_batch, batches, threads)))


def evaluate_sources(
    classifier: Classifier, sources: Sequence[Source], config: Config, leave_out: bool
) -> dict[str, Any]:
    """Do the work of `Classifier.evaluate`, reading the sources as `config` says."""
    threads = classifier._threads or default_threads()
    return evaluate(classifier._model, sources, config, threads, leave_out)


def _load_with_identity(path: Path, threads: int | None) -> tuple[Classifier, Hashable]:
    classifier = Classifier(open_classifier(path), threads)
    return classifier, classifier._identity


def _pack_batches(texts: Iterator[str], must_clean: bool) -> Iterator[core.Texts]:
    size = _FIRST_BATCH_TEXTS
    while batch := list(islice(texts, size)):
        yield pack_strings(batch, must_clean)
        size = min(1 + _BATCH_BYTES * len(batch) // (sum(map(len, batch)) + 1), _MAX_BATCH_TEXTS)


def pack_strings(texts: list[str], must_clean: bool) -> core.Texts:
    """Return the texts as the core takes them: their bytes end to end, with their offsets."""
    # Nearly always each text is one clean line, and then they can all be encoded at once.
    joined = core.join_lines(texts)
    if joined and (not must_clean or is_clean(joined[0])):
        return core.Lines(joined[0])
    encoded = list(map(encode_text, texts))
    return pack_texts(clean_texts(encoded) if must_clean else encoded)
