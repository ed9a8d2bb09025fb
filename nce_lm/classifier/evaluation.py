"""`classifier eval`: how well a classifier does on labelled text that it was not trained on."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Ids
from nce_lm.base.errors import NceLmError, log
from nce_lm.base.names import option
from nce_lm.base.workers import map_in_threads
from nce_lm.classifier.copies import (
    COPY_AGREEMENT,
    MAX_TEXT_BYTES,
    SIMILAR_AGREEMENT,
    CopyFinder,
    TrainedTexts,
    agreement_histogram,
    choose_leave_out_threshold,
    read_trained_texts,
)
from nce_lm.classifier.example import Example
from nce_lm.classifier.features import pack_texts
from nce_lm.classifier.meter import Figures, Meter, Predictions, ScoreMeter
from nce_lm.classifier.model import ClassifierModel
from nce_lm.classifier.reading import read_examples_for
from nce_lm.config.schema import Config
from nce_lm.io.fields import quote_names
from nce_lm.io.files import Source, describe_sources
from nce_lm.storage.layout import REPORT
from nce_lm.storage.stored_model import StoredModel

_MAX_LISTED_LABELS = 5  # A message lists no more than this.


def evaluate(
    model: ClassifierModel,
    sources: Sequence[Source],
    config: Config,
    threads: int,
    leave_out: bool = True,
) -> Figures:
    """Return what `classifier eval --json` prints. `config` says how to read the sources.

    With `leave_out`, the figures are for the texts that the model was not trained on. If the files
    have no such text, they are the figures that training found on its held-out examples.
    """
    stored = model.stored
    trained = read_trained_texts(stored) if stored and leave_out else TrainedTexts.empty()
    figures = measure_new_texts(model, sources, config, trained, threads)
    name = describe_sources(sources)
    if stored and figures["examples"] == 0:
        return figures | _figures_from_training(stored, name)

    if trained.hash_limit < 1:
        log.info(
            f"{model.path} does not record all of its training texts. Make sure that it was not "
            f"trained on {name}."
        )
    if num_left_out := figures["left_out"]:
        log.warning(
            f"left out {num_left_out:,} of the {num_left_out + figures['examples']:,} texts of "
            f"{name}, because the model was trained on them or on near copies."
        )
    if unknown_labels := figures.get("unknown_labels"):
        log.warning(
            f"{model.path} lacks {len(unknown_labels):,} of the labels in {name}, which "
            f"count as missed: {quote_names(unknown_labels[:_MAX_LISTED_LABELS])}."
        )
    return figures


def measure_new_texts(
    model: ClassifierModel,
    sources: Sequence[Source],
    config: Config,
    trained: TrainedTexts,
    threads: int,
) -> Figures:
    """Return the figures for the texts that are not copies or near copies of `trained` texts.

    The key "left_out" has the number of the others.
    """
    batches = (batch for batch in read_examples_for(model, sources, config) if batch)
    first_batch = next(batches, None)
    if first_batch is None:
        raise NceLmError(f"{describe_sources(sources)} is empty: it has no labelled text.")
    finder = CopyFinder(trained, [example.text for example in first_batch])

    def predict_and_compare(examples: list[Example]) -> tuple[Predictions, Ids]:
        texts = [example.text for example in examples]
        predictions = _predict(model, examples)
        agreements = finder.agreements([text[:MAX_TEXT_BYTES] for text in texts])
        return predictions, agreements

    # Which threshold applies is known only at the end, and a pipe cannot be read twice. So there is
    # a meter for each.
    meters = {
        threshold: ScoreMeter() if model.is_scorer else Meter(model.labels)
        for threshold in (SIMILAR_AGREEMENT, COPY_AGREEMENT)
    }
    histogram = np.zeros(core.SIGNATURE_SIZE + 1, np.int64)
    all_batches = chain([first_batch], batches)
    for predictions, agreements in map_in_threads(predict_and_compare, all_batches, threads):
        histogram += agreement_histogram(agreements)
        for threshold, meter in meters.items():
            meter.add(predictions.select(agreements < threshold))
    meter = meters[choose_leave_out_threshold(histogram)]
    return meter.figures() | {"left_out": int(histogram.sum()) - meter.num_examples}


def _predict(model: ClassifierModel, examples: list[Example]) -> Predictions:
    texts = pack_texts([example.text for example in examples])
    if model.is_scorer:
        return Predictions(examples, np.zeros(len(examples), np.int32), model.scores(texts))
    label_ids, probabilities = model.predict(texts, top=1)
    return Predictions(examples, label_ids.ravel(), probabilities.ravel())


def _figures_from_training(stored: StoredModel, name: str) -> Figures:
    """Warn that the named file has no new text, and return the run's held-out figures, if any."""
    with stored.reading(REPORT):
        figures: Figures | None = stored.report["valid"]
    cause = f"the model was trained on every text of {name}, or on a near copy"
    remedy = f"Give it new texts, or add {option('--no-leave-out')} to include its training texts."
    if figures is None:
        log.warning(f"{cause}, so there are no figures. {remedy}")
        return {}
    log.warning(f"{cause}. These are the figures on the examples that training held out. {remedy}")
    return figures
