"""Runs the network over a text of any length, with lines of any length, in bounded memory."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nce_lm.config.schema import Context
from nce_lm.corpus.batches import Tokens, tokens_between
from nce_lm.corpus.encoding import EncodedText
from nce_lm.corpus.vocabulary import Vocabulary
from nce_lm.models.language_model import LanguageModel
from nce_lm.models.network import State
from nce_lm.runtime.device import Runtime

BATCH_TOKENS = 8192

_MAX_SEQUENCES = 64


def hidden_vectors(
    model: LanguageModel,
    text: EncodedText,
    vocabulary: Vocabulary,
    context: Context,
    runtime: Runtime,
) -> Iterator[tuple[Tensor, NDArray[np.int32]]]:
    """The hidden vector before each token, with that token's id, a batch at a time, in order."""
    state: State = ()
    for start in range(0, len(text.ids), BATCH_TOKENS):
        tokens = tokens_between(text, start, start + BATCH_TOKENS, vocabulary.end_id, context)
        tokens = tokens._replace(inputs=vocabulary.known(tokens.inputs))
        # The first history may have begun in the batch before, and the last may go on in the next.
        # Those between are whole, so they can run side by side.
        starts = np.flatnonzero(tokens.starts)
        first, last = starts[[0, -1]] if len(starts) else (0, 0)
        order = np.arange(len(tokens.inputs))
        hidden = []
        if first:
            hidden.append(_run(model, tokens, order[:first, None], state, runtime)[0][:, 0])
        if first < last:
            places, real = _side_by_side(starts)
            vectors = _run(model, tokens, places.T, (), runtime)[0]
            hidden.append(vectors.transpose(0, 1)[runtime.tensor(real)])
        vectors, state = _run(model, tokens, order[last:, None], state, runtime)
        yield torch.cat([*hidden, vectors[:, 0]]), tokens.targets


def _side_by_side(starts: NDArray[np.intp]) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """Deals the histories between `starts` into rows of about one length.

    Returns each cell's place in the text, and whether the cell is real or padding.
    """
    first, last = starts[[0, -1]]
    rows = min(_MAX_SEQUENCES, (last - first) // np.diff(starts).max())
    edges = np.unique(starts[starts.searchsorted(np.linspace(first, last, rows + 1))])
    places = edges[:-1, None] + np.arange(np.diff(edges).max())
    return places.clip(max=last), places < edges[1:, None]


def _run(
    model: LanguageModel, tokens: Tokens, places: NDArray[np.intp], state: State, runtime: Runtime
) -> tuple[Tensor, State]:
    inputs, starts = runtime.tensor(tokens.inputs[places]), runtime.tensor(tokens.starts[places])
    with runtime.autocast():
        hidden, state = model(inputs.long(), starts, state)
    return hidden, state
