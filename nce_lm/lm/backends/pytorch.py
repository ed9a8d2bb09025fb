"""The backend that runs the torch model: for GPUs, bf16, several ranks and the other networks. It
is also what the core is tested against.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import torch

from nce_lm.base.arrays import Floats, Ids, Indices
from nce_lm.config.schema import Context
from nce_lm.devices.runtime import Runtime
from nce_lm.lm.backends.base import (
    FOREIGN_STATE,
    Item,
    LogZMethod,
    Network,
    Parts,
    Softmax,
    Step,
    TokenScores,
)
from nce_lm.lm.ngrams.counts import Matches, features_of
from nce_lm.lm.nn.model import Batch, Prediction, TorchModel
from nce_lm.lm.nn.networks import State
from nce_lm.lm.nn.normalisers import Constant, Exact, Learnt, Normaliser, Shortlist
from nce_lm.storage.quantisation import dequantise_weights
from nce_lm.storage.tensors import Arrays
from nce_lm.text.encoded_text import EncodedText, Tokens

STRETCH_TOKENS = 1 << 17  # whose histories are laid out together
BATCH_TOKENS = 4096

_MAX_SEQUENCES = 256
_PADDING = -1


@dataclass(frozen=True)
class _History:
    """The network has read all but the last of its words."""

    words: tuple[int, ...]
    memory: State = field(default=(), compare=False)


class _OnHost(dict[str, Any]):
    """A model's tensors as arrays. Only those that are asked for leave the device."""

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(name).cpu().numpy()

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


class Reference(Network):
    def __init__(self, parts: Parts, runtime: Runtime, model: TorchModel | None = None) -> None:
        """A model that is given stands in for the parts' weights."""
        if not model:
            unigram = parts.vocabulary.unigram()
            model = TorchModel(parts.config, unigram, seed=None)
            model.load_weights(dequantise_weights(parts.weights, unigram))
            model.to(runtime.device).eval()
        self.parts, self.runtime, self.model = parts, runtime, model
        self.ranks, self.reach = runtime.ranks.count, model.network.reach
        self._normalisers: dict[LogZMethod, Normaliser] = {}
        self.start = _History((parts.vocabulary.end_id,))

    def answers(
        self,
        text: EncodedText,
        method: LogZMethod,
        context: Context = "line",
        found: Matches | None = None,
    ) -> Iterator[TokenScores]:
        if method not in self._normalisers:
            self._normalisers[method] = self.normaliser(method)
        for places, prediction in self.predictions(text, self._normalisers[method], context, found):
            yield answers_of(text, places, prediction, method)

    def stepper(self, method: LogZMethod) -> Step:
        normaliser, vocabulary = self.normaliser(method), self.parts.vocabulary

        def step(state: _History, word: int) -> tuple[float, _History, int]:
            known = vocabulary.unk_id if word < 0 else word
            prediction, found = self._predict(state, known, normaliser)
            following = _History((*state.words, known), prediction.state)
            return (
                float(prediction.log_probs) + float(method.spelling(np.array(word, np.int32))),
                self.start if word == vocabulary.end_id else following,
                int(found.longest()[0]) if found else 1,
            )

        return step

    def softmax(self, text: EncodedText, method: LogZMethod, context: Context = "line") -> Softmax:
        was_training = self.model.training
        self.model.eval()
        own = []
        for places, x in self.predictions(text, self.normaliser(method), context):
            figures = x.hidden.float(), x.softmax.log_probs.double(), x.softmax.log_z.float()
            own.append([places, *(tensor.cpu().numpy() for tensor in figures)])
        self.model.train(was_training)
        places, *columns = map(np.concatenate, zip(*chain(*self.gather(own)), strict=True))
        hidden, log_probs, log_zs = (column[places.argsort()] for column in columns)
        return Softmax(hidden, log_probs + method.spelling(text.ids), log_zs)

    @torch.no_grad()
    def read(self, latest: Ids, memory: State | None) -> tuple[Floats, State]:
        words = self.runtime.tensor(latest[None, :, -1].astype(np.int64))
        starts = words == self.parts.vocabulary.end_id
        hidden, memory = self.model.read(words, starts, memory or (), self.runtime.dtype)
        return hidden[0].float().cpu().numpy(), memory

    def unpacked(self, state: _History) -> tuple[Ids, State]:
        return np.array([state.words], np.int32), state.memory

    @property
    def weights(self) -> Arrays:
        return _OnHost(self.model.state_dict())

    @torch.no_grad()
    def _predict(
        self, state: _History, word: int, normaliser: Normaliser
    ) -> tuple[Prediction, Matches | None]:
        if not isinstance(state, _History):
            raise ValueError(FOREIGN_STATE)
        counts, tensor = self.parts.counts, self.runtime.tensor
        found = counts.look_up_after(state.words, word) if counts else None
        arrays = [[state.words[-1]]], [[len(state.words) == 1]], [word]
        inputs, starts, targets = (tensor(np.array(x)) for x in arrays)
        features = tensor(features_of(found)) if found else None
        batch = Batch(inputs, starts, targets, features, places=tensor(np.zeros(1, np.int64)))
        return self.model(batch, normaliser, state.memory, self.runtime.dtype), found

    def gather(self, value: Item) -> list[Item]:
        return self.runtime.ranks.gather(value)

    def normaliser(self, method: LogZMethod) -> Normaliser:
        """For the weights as they are now."""
        if method.log_z == "exact":
            return Exact(self.model, self.runtime)
        if method.log_z == "shortlist":
            weights = self.parts.shortlist(method)
            return Shortlist(self.model, weights, self.runtime)
        if method.log_z == "mean":
            return Constant(self.model, method.constant)
        assert self.parts.head
        return Learnt(self.model, self.parts.head, self.runtime)

    @torch.no_grad()
    def predictions(
        self,
        text: EncodedText,
        normaliser: Normaliser,
        context: Context,
        found: Matches | None = None,
    ) -> Iterator[tuple[Indices, Prediction]]:
        """With their tokens' places. Each rank runs the whole network, since a history cannot be
        cut and ln Z is most of the work.
        """
        counts, vocabulary, runtime = self.parts.counts, self.parts.vocabulary, self.runtime
        state: State = ()
        for window, continues in _windows(text, vocabulary.end_id, context):
            own = np.flatnonzero(window.places != _PADDING)[runtime.ranks.rank :: self.ranks]
            places, ids = window.places.ravel()[own], window.targets.ravel()[own]
            features = None
            if counts:
                features = features_of(
                    Matches._make(array[:, places] for array in found)
                    if found
                    else counts.look_up_places(text.ids, places, vocabulary.unk_id)
                )
            batch = Batch(
                inputs=runtime.pinned(vocabulary.known(window.inputs)),
                targets=runtime.pinned(vocabulary.known(ids)),
                features=None if features is None else runtime.pinned(features),
                starts=runtime.pinned(window.starts),
                places=runtime.pinned(np.ascontiguousarray(own)),
            ).to(runtime.device)
            prediction = self.model(batch, normaliser, state if continues else (), runtime.dtype)
            state = prediction.state
            yield places, prediction


def answers_of(
    text: EncodedText, places: Indices, prediction: Prediction, method: LogZMethod
) -> TokenScores:
    log_probs = prediction.log_probs.cpu().double().numpy()
    log_probs += method.spelling(text.ids[places])
    log_zs = prediction.softmax.log_z.float().cpu().numpy()
    if not (mixture := prediction.mixture):
        return TokenScores(
            places, log_probs, log_zs, np.ones_like(log_zs), np.zeros(len(places), "i")
        )
    reliances = mixture.reliance.cpu().numpy()
    return TokenScores(places, log_probs, log_zs, reliances, longest_of(mixture.log_parts))


def longest_of(log_parts: torch.Tensor) -> Ids:
    """`TokenScores.longest`"""
    by_count, alike = log_parts[..., 1:].isfinite().int().chunk(2, -1)
    return (by_count[..., -1] + alike[..., -1]).cpu().numpy()


def _windows(text: EncodedText, end_id: int, context: Context) -> Iterator[tuple[Tokens, bool]]:
    """The text as padded batches, each with whether it goes on from the state of the one before."""
    start = 0
    while start < len(text.ids):
        tokens = text.tokens(start, start + STRETCH_TOKENS + 1, end_id, context)
        ends = np.flatnonzero(tokens.starts[1:]) + 1
        if len(tokens.starts) <= STRETCH_TOKENS or not len(ends):
            ends = np.append(ends, min(len(tokens.starts), STRETCH_TOKENS))
        if not tokens.starts[0]:  # a history too long for one stretch goes on alone
            ends = ends[:1]
        layout = _side_by_side(ends)
        steps = max(BATCH_TOKENS // layout.shape[1], 1)
        for step in range(0, len(layout), steps):
            cells = layout[step : step + steps]
            window = Tokens._make(array[cells] for array in tokens)
            window.places[cells == _PADDING] = _PADDING
            yield window, step > 0 or not tokens.starts[0]
        start += int(ends[-1])


def _side_by_side(ends: Indices) -> Indices:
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
