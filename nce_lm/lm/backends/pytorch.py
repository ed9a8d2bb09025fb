"""The backend that runs the torch model: for GPUs, bf16, several ranks, GRUs and transformers.

It is also the reference that the core is tested against.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from nce_lm import core
from nce_lm.base.arrays import Array, Floats, Ids, Indices
from nce_lm.base.properties import cached_property
from nce_lm.config.schema import Context
from nce_lm.lm.backends.base import (
    FOREIGN_STATE,
    Backend,
    Compute,
    Item,
    LogZMethod,
    StepFunction,
    TokenScores,
)
from nce_lm.lm.backends.compiled import CORE_ARCHITECTURES, CoreBackend
from nce_lm.lm.backends.network import GateOutput, NetworkBackend, NetworkOutput
from nce_lm.lm.backends.torch_windows import PADDING, cut_into_windows
from nce_lm.lm.model import LanguageModel
from nce_lm.lm.ngrams.counts import Matches, TokenCounts
from nce_lm.lm.nn.gate import GateWeights, gate_features
from nce_lm.lm.nn.model import Batch, Prediction, TorchModel
from nce_lm.lm.nn.networks import NetworkState
from nce_lm.lm.nn.normalisers import (
    ConstantNormaliser,
    ExactNormaliser,
    HeadNormaliser,
    Normaliser,
    ShortlistNormaliser,
)
from nce_lm.storage.layout import BEST
from nce_lm.storage.quantisation import dequantise_weights
from nce_lm.text.encoded_text import EncodedText, TargetTokens

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class _History:
    """This backend's state: the words of a line so far, starting with </s> in place of <s>."""

    words: tuple[int, ...]
    # The network's state after it has read all but the last of the words.
    recurrent_state: NetworkState = field(default=(), compare=False)


class TorchBackend(NetworkBackend):
    """Runs a model on the device of `compute.runtime`."""

    def __init__(
        self,
        model: LanguageModel,
        compute: Compute,
        module: TorchModel | None = None,
        fills_cache: bool = True,
    ) -> None:
        """Training passes in the `module` that it is fitting, to stand in for `model.weights`."""
        assert compute.runtime
        self.model = model
        self.compute = compute
        self.runtime = compute.runtime
        self.module = module or self._load_module()
        self.num_ranks = self.runtime.ranks.count
        self.fills_cache = fills_cache and model.config.model.fills_cache
        self.max_history = None if self.fills_cache else self.module.network.reach
        self.start_state = _History((model.vocabulary.end_id,))
        self._normalisers: dict[LogZMethod, Normaliser] = {}

    @cached_property
    def for_single_tokens(self) -> Backend:
        if self.model.config.model.arch not in CORE_ARCHITECTURES:
            return self
        with self.model.source.reading(BEST):  # A GPU would only wait for each token.
            return CoreBackend(self.model, self.compute._replace(runtime=None), self.fills_cache)

    @cached_property
    def without_history_cache(self) -> "TorchBackend":
        if not self.fills_cache:
            return self
        return TorchBackend(self.model, self.compute, self.module, fills_cache=False)

    def gather(self, value: Item) -> list[Item]:
        return self.runtime.ranks.gather(value)

    def score_in_batches(
        self,
        text: EncodedText,
        method: LogZMethod,
        context: Context = "line",
        given_counts: TokenCounts | None = None,
    ) -> Iterator[TokenScores]:
        if method not in self._normalisers:
            self._normalisers[method] = self.make_normaliser(method)
        normaliser = self._normalisers[method]
        for positions, prediction in self.predict(text, normaliser, context, given_counts):
            scores = _to_token_scores(positions, prediction)
            scores.log_probs[:] += method.spelling_log_probs(text.ids[positions])
            yield scores

    def run_network(
        self, text: EncodedText, method: LogZMethod, context: Context = "line"
    ) -> NetworkOutput:
        was_training = self.module.training
        self.module.eval()
        batches = []
        for positions, prediction in self.predict(text, self.make_normaliser(method), context):
            hidden = _to_numpy(prediction.hidden.float())
            log_probs = _to_numpy(prediction.softmax.log_probs.double())
            log_zs = _to_numpy(prediction.softmax.log_z.float())
            batches.append((positions, hidden, log_probs, log_zs))
        self.module.train(was_training)

        all_batches = chain.from_iterable(self.gather(batches))
        positions, hidden, log_probs, log_zs = map(np.concatenate, zip(*all_batches, strict=True))
        order = positions.argsort()
        spelling = method.spelling_log_probs(text.ids)
        return NetworkOutput(hidden[order], log_probs[order] + spelling, log_zs[order])

    def run_gate(self, hidden: Floats, matches: Matches, cache: Floats | None) -> GateOutput:
        weights = self._gate_weights(hidden, matches, cache)
        return GateOutput(
            logits=_to_numpy(weights.logits.where(weights.is_unmasked, -torch.inf)),
            observed_log_probs=_to_numpy(weights.features.observed_log_probs),
            num_known_contexts=_to_numpy(weights.num_known_contexts.int()),
        )

    def step_function(self, method: LogZMethod) -> StepFunction:
        normaliser = self.make_normaliser(method)
        vocabulary = self.model.vocabulary
        counts = self.model.counts

        def step(state: _History, word: int) -> tuple[float, _History, int]:
            if not isinstance(state, _History):
                raise ValueError(FOREIGN_STATE)
            known_word = vocabulary.unk_id if word < 0 else word
            matches = counts.look_up_after(state.words, known_word) if counts else None
            prediction = self._predict_one(state, known_word, matches, normaliser)
            spelling = method.spelling_log_probs(np.array(word, np.int32))
            log_prob = float(prediction.log_probs) + float(spelling)
            ngram_length = int(matches.longest_ngram_lengths()[0]) if matches else 1
            if word == vocabulary.end_id:
                return log_prob, self.start_state, ngram_length
            return log_prob, _History((*state.words, known_word), prediction.state), ngram_length

        return step

    def next_log_probs(self, states: Sequence[_History]) -> Floats:
        latest_words = self.line_start_words(len(states))
        hidden_vectors = []
        for row, state in zip(latest_words, states, strict=True):
            words = state.words[-len(row) :]
            row[-len(words) :] = words
            hidden, _ = self.advance_network(row[None], state.recurrent_state)
            hidden_vectors.append(hidden)
        return self.distributions(np.concatenate(hidden_vectors), latest_words)

    @torch.no_grad()
    def advance_network(
        self, latest_words: Ids, recurrent_states: NetworkState | None
    ) -> tuple[Floats, NetworkState]:
        last_words = latest_words[None, :, -1].astype(np.int64)  # [1, histories]
        inputs = self.runtime.to_device(last_words)
        starts_history = inputs == self.model.vocabulary.end_id
        hidden, states = self.module.run_network(
            inputs, starts_history, recurrent_states or (), self.runtime.dtype
        )
        return _to_numpy(hidden[0].float()), states

    def distributions(self, hidden: Floats, latest_words: Ids) -> Floats:
        vectors, offsets = self.output_layer()
        log_probs: Floats = hidden @ vectors.T + offsets
        log_probs -= log_probs.max(1, keepdims=True)
        log_probs -= np.log(np.exp(log_probs).sum(1, np.float64, keepdims=True))
        counts = self.model.counts
        if not counts:
            return log_probs

        matches = self._match_contexts(latest_words)
        cache = self._cache_evidence_after(latest_words, np.zeros(len(latest_words), np.int32))
        log_gate_weights = _to_numpy(
            self._gate_weights(hidden, matches, cache).log_weights.double()
        )
        log_probs += log_gate_weights[:, :1]
        # [histories, vocabulary]: each word's probability from all the other components together.
        count_weights, cache_weights = np.hsplit(
            np.exp(log_gate_weights[:, 1:]), [2 * (self.model.order - 1)]
        )
        from_counts = counts.mix_count_components(matches, count_weights)
        if cache is not None:
            for row, words, weights in zip(from_counts, latest_words, cache_weights, strict=True):
                row += self._history_cache.compute_distribution(words, *weights)
        counted = np.nonzero(from_counts)
        log_probs[counted] = np.logaddexp(log_probs[counted], np.log(from_counts[counted]))
        return log_probs

    def weight(self, name: str) -> Floats:
        return _to_numpy(self.module.state_dict()[name])

    def make_normaliser(self, method: LogZMethod) -> Normaliser:
        """Return what finds ln Z by that method, for the weights as they are now."""
        if method.log_z == "exact":
            return ExactNormaliser(self.module, self.runtime)
        if method.log_z == "shortlist":
            return ShortlistNormaliser(self.module, self.shortlist(method), self.runtime)
        if method.log_z == "mean":
            return ConstantNormaliser(self.module, method.constant)
        assert self.model.log_z_head
        return HeadNormaliser(self.module, self.model.log_z_head, self.runtime)

    @torch.no_grad()
    def predict(
        self,
        text: EncodedText,
        normaliser: Normaliser,
        context: Context,
        given_counts: TokenCounts | None = None,
    ) -> Iterator[tuple[Indices, Prediction]]:
        """Yield the positions of some of this rank's tokens, with the module's output for them.

        Every rank runs the network over the whole text, since a history cannot be cut. They share
        out only the softmax, which is most of the work.
        """
        runtime = self.runtime
        state: NetworkState = ()
        for window, continues in cut_into_windows(text, self.model.vocabulary.end_id, context):
            if not continues:
                state = ()
            real_cells = np.flatnonzero(window.positions != PADDING)
            cells = np.ascontiguousarray(real_cells[runtime.ranks.rank :: self.num_ranks])
            positions = window.positions.ravel()[cells]
            batch = self._make_batch(
                window, cells, self._features(text, positions, context, given_counts)
            )
            prediction = self.module(batch, normaliser, state, runtime.dtype)
            state = prediction.state
            yield positions, prediction

    def _load_module(self) -> TorchModel:
        unigram = self.model.vocabulary.unigram()
        module = TorchModel(self.model.config.model, unigram, seed=None)
        module.load_weights(dequantise_weights(self.model.weights, unigram))
        return module.to(self.runtime.device).eval()

    def _features(
        self,
        text: EncodedText,
        positions: Indices,
        context: Context,
        given_counts: TokenCounts | None,
    ) -> Floats | None:
        """Return the gate's features of the tokens at those positions, if the model has a gate."""
        counts = self.model.counts
        if not counts:
            return None
        if given_counts:
            selected = given_counts.at(positions)
        else:
            unk_id = self.model.vocabulary.unk_id
            selected = counts.look_up_at(text.ids, positions, unk_id).token_counts()
        return _to_numpy(
            gate_features(selected, _CPU, self.cache_evidence(text, context, positions))
        )

    def _make_batch(self, window: TargetTokens, cells: Indices, features: Floats | None) -> Batch:
        """Return a batch that reads the whole window, and scores those of its flattened cells."""
        pinned = self.runtime.pinned
        vocabulary = self.model.vocabulary
        batch = Batch(
            inputs=pinned(vocabulary.replace_oov(window.inputs)),
            starts_history=pinned(window.resets_history),
            targets=pinned(vocabulary.replace_oov(window.targets.ravel()[cells])),
            gate_features=None if features is None else pinned(features),
            scored_indices=pinned(cells),
        )
        return batch.to(self.runtime.device)

    @torch.no_grad()
    def _predict_one(
        self, state: _History, word: int, matches: Matches | None, normaliser: Normaliser
    ) -> Prediction:
        to_device = self.runtime.to_device
        features = None
        if matches:
            latest_words = np.array([state.words[-core.HISTORY_CACHE_SIZE :]], np.int32)
            cache = self._cache_evidence_after(latest_words, np.array([word], np.int32))
            features = gate_features(matches.token_counts(), self.runtime.device, cache)
        batch = Batch(
            inputs=to_device(np.array([[state.words[-1]]])),
            starts_history=to_device(np.array([[len(state.words) == 1]])),
            targets=to_device(np.array([word])),
            gate_features=features,
            scored_indices=to_device(np.zeros(1, np.int64)),
        )
        dtype = self.runtime.dtype
        prediction: Prediction = self.module(batch, normaliser, state.recurrent_state, dtype)
        return prediction

    def _match_contexts(self, latest_words: Ids) -> Matches:
        """Look up the contexts at the end of each history, whatever word may come next.

        A dummy word is looked up after each. Only what is said of its contexts has any meaning.
        """
        assert self.model.counts
        dummy_words = np.zeros(len(latest_words), np.int32)
        text, positions = self._write_as_lines(latest_words, dummy_words)
        return self.model.counts.look_up_at(text.ids, positions)

    def _cache_evidence_after(self, latest_words: Ids, next_words: Ids) -> Floats | None:
        """Return the `cache_evidence` of a word after each history."""
        text, positions = self._write_as_lines(latest_words, next_words)
        return self.cache_evidence(text, "line", positions)

    def _write_as_lines(self, latest_words: Ids, next_words: Ids) -> tuple[EncodedText, Indices]:
        """Return a text with a line for each history and its next word, and those words' places."""
        line_ends = np.full(len(latest_words), self.model.vocabulary.end_id, np.int32)
        rows = np.column_stack([line_ends, latest_words, next_words])
        last_of_each_row = np.arange(rows.shape[1] - 1, rows.size, rows.shape[1])
        return EncodedText(rows.ravel(), np.zeros(1, np.int64), byte_count=0), last_of_each_row

    @torch.no_grad()
    def _gate_weights(self, hidden: Floats, matches: Matches, cache: Floats | None) -> GateWeights:
        assert self.module.gate
        features = gate_features(matches.token_counts(), self.runtime.device, cache)
        weights: GateWeights = self.module.gate(self.runtime.to_device(hidden), features)
        return weights


def _to_token_scores(positions: Indices, prediction: Prediction) -> TokenScores:
    log_probs = prediction.log_probs.cpu().double().numpy()
    log_zs = _to_numpy(prediction.softmax.log_z.float())
    gated = prediction.gated
    if gated is None:
        no_counts = np.zeros(len(positions), np.int32)
        return TokenScores(positions, log_probs, log_zs, np.ones_like(log_zs), no_counts)
    # The longest context's uniform component has every n-gram that was counted at least once, and
    # its discounted component those that were counted at least twice.
    features = gated.gate_weights.features
    observed_log_probs = features.observed_log_probs[..., : 2 * features.num_contexts]
    has_token = observed_log_probs.isfinite().int()
    in_discounted, in_uniform = has_token.chunk(2, -1)  # Each is [tokens, contexts].
    longest_counts = _to_numpy(in_discounted[..., -1] + in_uniform[..., -1])
    return TokenScores(
        positions, log_probs, log_zs, _to_numpy(gated.softmax_posteriors), longest_counts
    )


def _to_numpy(tensor: Tensor) -> Array:
    return tensor.cpu().numpy()
