"""Runs the network over a text of any length, with lines of any length, in bounded memory."""

import heapq
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from nce_lm.config.schema import Context
from nce_lm.corpus.batches import tokens_between
from nce_lm.corpus.encoding import EncodedText
from nce_lm.corpus.vocabulary import Vocabulary
from nce_lm.models.language_model import LanguageModel
from nce_lm.models.network import State
from nce_lm.runtime.device import Runtime

STRETCH_TOKENS = 1 << 17  # whose histories are laid out together
BATCH_TOKENS = 4096

_MAX_SEQUENCES = 256
_PADDING = -1


def hidden_vectors(
    model: LanguageModel,
    text: EncodedText,
    vocabulary: Vocabulary,
    context: Context,
    runtime: Runtime,
) -> Iterator[tuple[Tensor, NDArray[np.intp]]]:
    """The hidden vector before each token, with that token's place in the text, in any order."""
    start = 0
    state: State = ()
    while start < len(text.ids):
        tokens = tokens_between(text, start, start + STRETCH_TOKENS + 1, vocabulary.end_id, context)
        inputs = vocabulary.known(tokens.inputs)
        ends = np.flatnonzero(tokens.starts[1:]) + 1
        if len(inputs) <= STRETCH_TOKENS or not len(ends):
            ends = np.append(ends, min(len(inputs), STRETCH_TOKENS))
        if tokens.starts[0]:
            state = ()
        else:  # a history too long for one stretch goes on alone, from its state
            ends = ends[:1]
        layout = _side_by_side(ends)
        window = max(BATCH_TOKENS // layout.shape[1], 1)
        for step in range(0, len(layout), window):
            places = layout[step : step + window]
            words, starts = runtime.tensor(inputs[places]), runtime.tensor(tokens.starts[places])
            with runtime.autocast():
                hidden, state = model(words.long(), starts, state)
            real = np.flatnonzero(places != _PADDING)
            hidden = hidden.flatten(0, 1)
            if len(real) < len(hidden):
                hidden = hidden.index_select(0, runtime.tensor(real))
            yield hidden, start + places.ravel()[real]
        start += int(ends[-1])


def _side_by_side(ends: NDArray[np.intp]) -> NDArray[np.intp]:
    """Packs histories into [steps, sequences] places: the longest first, each into the shortest
    sequence so far, which leaves almost no padding.
    """
    lengths = np.diff(ends, prepend=0)
    sequences = int(min(_MAX_SEQUENCES, ends[-1] // lengths.max()))
    filled = [(0, sequence) for sequence in range(sequences)]
    cells = np.empty_like(lengths)  # where each history starts in the flattened layout
    order = np.argsort(-lengths, kind="stable")
    for history, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        step, sequence = filled[0]
        heapq.heapreplace(filled, (step + length, sequence))
        cells[history] = step * sequences + sequence
    places = np.arange(ends[-1])
    layout = np.full(max(filled)[0] * sequences, _PADDING)
    layout[np.repeat(cells - (ends - lengths) * sequences, lengths) + places * sequences] = places
    return layout.reshape(-1, sequences)
