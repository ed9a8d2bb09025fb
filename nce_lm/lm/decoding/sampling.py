"""Samples lines of text from a model's exact probabilities.

Lines are sampled in batches, a token at a time. Each line has a random generator of its own, so a
seed gives the same first lines however many are asked for.
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from nce_lm.base.arrays import Array, Booleans, Ids, Indices, Integers
from nce_lm.config.sampling import SamplingOptions
from nce_lm.io.cleaning import clean_string
from nce_lm.io.symbols import LINE_END
from nce_lm.lm.backends.base import Backend, LogZMethod
from nce_lm.lm.backends.network import NetworkBackend
from nce_lm.lm.model import ScoringModel
from nce_lm.text.coverage import OovCounter
from nce_lm.text.file_encoder import tokenise_segments

_MAX_BATCH_LINES = 64
# Each line needs a score for every token at each step, so a large vocabulary gets smaller batches.
_MAX_BATCH_SCORES = 1 << 22


def sample_lines(backend: Backend, prompt: str, sampling: SamplingOptions) -> Iterator[str]:
    """Yield lines that begin with the prompt or, if the model reads backwards, end with it."""
    model = backend.model
    vocabulary = model.vocabulary
    is_reversed = model.tokenizer.config.reverse
    prompt_tokens, prompt_ids = _encode_prompt(model, prompt)
    if is_reversed:
        prompt_ids = prompt_ids[::-1]
    history = np.append(vocabulary.end_id, prompt_ids)  # </s> also stands for the start of a line.
    is_barred_first = np.zeros(len(vocabulary), bool)
    if prompt_tokens and prompt[-1].isspace() and not is_reversed:
        # The space says that the prompt's last word is complete, so no subword may extend it.
        is_barred_first = _continues_word(model)

    seeds = np.random.SeedSequence(sampling.seed)
    generators = (np.random.default_rng(seeds.spawn(1)[0]) for _ in range(sampling.count))
    batch_size = min(max(_MAX_BATCH_SCORES // len(vocabulary), 1), _MAX_BATCH_LINES)
    while batch := list(islice(generators, batch_size)):
        for ids in _sample_batch(backend, history, is_barred_first, batch, sampling):
            tokens = [vocabulary.words[token_id] for token_id in ids]
            if is_reversed:
                yield model.tokenizer.join(tokens[::-1] + prompt_tokens)
            else:
                yield model.tokenizer.join(prompt_tokens + tokens)


def sample_token(log_probs: Array, uniform: float, sampling: SamplingOptions) -> int:
    """Return the id of a sampled token, given a random number that is uniform in [0, 1).

    `log_probs` has a value for each token, and need not be normalised.
    """
    if sampling.temperature == 0:
        return int(log_probs.argmax())
    with np.errstate(over="ignore"):  # A tiny temperature overflows to -inf, whose weight is 0.
        weights = np.exp((log_probs.astype(float) - log_probs.max()) / sampling.temperature)
    # Only top-p needs the likeliest tokens first.
    ids = np.argsort(-weights, kind="stable") if sampling.top_p < 1 else np.arange(len(weights))
    cumulative = weights[ids].cumsum()
    # The nucleus is the fewest tokens that hold top_p of the total weight.
    nucleus_weight = cumulative[cumulative.searchsorted(sampling.top_p * cumulative[-1])]
    # 1 - uniform is never 0, so a token with no weight is never chosen.
    return int(ids[cumulative.searchsorted((1 - uniform) * nucleus_weight)])


def _encode_prompt(model: ScoringModel, prompt: str) -> tuple[list[str], Ids]:
    """Return the prompt's tokens and their ids, with <unk>'s id for an unknown one."""
    clean_text = clean_string(prompt.replace("\n", " "), "the prompt")
    clean_text = model.tokenizer.remove_invisibles(clean_text)
    tokens: list[str] = []
    for segment in tokenise_segments(clean_text, model.tokenizer):
        tokens += [token for token in segment if token != LINE_END]
    coverage = OovCounter(model.vocabulary)
    ids = coverage.encode(tokens)
    coverage.count(ids)
    coverage.warn("the prompt")
    return tokens, model.vocabulary.replace_oov(ids)


def _continues_word(model: ScoringModel) -> Booleans:
    """Return, for each token, whether it would be joined to the word before it."""
    texts = model.tokenizer.appended_texts(model.vocabulary.words)
    continues_word = np.array([text[:1] != " " for text in texts])
    continues_word[model.vocabulary.end_id] = False
    return continues_word


def _sample_batch(
    backend: Backend,
    history: Integers,
    is_barred_first: Booleans,
    generators: list[np.random.Generator],
    sampling: SamplingOptions,
) -> list[list[int]]:
    """Return one continuation of the history for each generator, as token ids without </s>.

    `is_barred_first` marks the tokens with which no continuation may begin.
    """
    vocabulary = backend.model.vocabulary
    num_lines = len(generators)
    predictor = _make_predictor(backend.for_single_tokens, num_lines)
    is_unk_barred = sampling.no_unk or vocabulary.counts[vocabulary.unk_id] == 0
    lines: list[list[int]] = [[] for _ in range(num_lines)]
    unfinished = np.arange(num_lines)
    inputs = history[:, None].repeat(num_lines, axis=1)  # [tokens, lines]
    for step in range(sampling.max_tokens):
        log_probs = predictor.read_and_predict(inputs, unfinished)
        if is_unk_barred:
            log_probs[:, vocabulary.unk_id] = -math.inf
        if step == 0:
            log_probs[:, is_barred_first] = -math.inf
        backend.refuse_non_finite(float(log_probs.max()))

        sampled_ids = np.full(num_lines, vocabulary.end_id)  # A finished line stays at </s>.
        for line, line_log_probs in zip(unfinished, log_probs, strict=True):
            sampled_ids[line] = sample_token(line_log_probs, generators[line].random(), sampling)
        unfinished = np.flatnonzero(sampled_ids != vocabulary.end_id)
        if len(unfinished) == 0:
            break
        for line in unfinished:
            lines[line].append(int(sampled_ids[line]))
        inputs = sampled_ids[None]
    return lines


class _NetworkPredictor:
    """Follows a batch of lines with a single model, whose network reads all of them at once."""

    def __init__(self, backend: NetworkBackend, num_lines: int) -> None:
        self._backend = backend
        # The ids of each line's last few tokens, as [lines, tokens], with the newest on the right.
        self._latest_words = backend.line_start_words(num_lines)
        self._recurrent_states: Any = None

    def read_and_predict(self, inputs: Integers, unfinished: Indices) -> Array:
        """Read [tokens, lines] more ids. Return log-probabilities as [unfinished, vocabulary]."""
        for ids in inputs.astype(np.int32):
            self._latest_words = np.column_stack([self._latest_words[:, 1:], ids])
            hidden, self._recurrent_states = self._backend.advance_network(
                self._latest_words, self._recurrent_states
            )
        return self._backend.distributions(hidden[unfinished], self._latest_words[unfinished])


class _MixturePredictor:
    """Does the same with a mixture, which has no one network, by stepping each line's state."""

    def __init__(self, backend: Backend, num_lines: int) -> None:
        self._backend = backend
        # The steps' scores are not used, so a quick estimate of ln Z will do.
        self._step = backend.step_function(LogZMethod("learnt"))
        self._states = [backend.start_state] * num_lines

    def read_and_predict(self, inputs: Integers, unfinished: Indices) -> Array:
        states = self._states
        for line in unfinished:
            for token_id in inputs[:, line].tolist():
                states[line] = self._step(states[line], token_id)[1]
        return self._backend.next_log_probs([states[line] for line in unfinished])


def _make_predictor(backend: Backend, num_lines: int) -> _NetworkPredictor | _MixturePredictor:
    if isinstance(backend, NetworkBackend):
        return _NetworkPredictor(backend, num_lines)
    return _MixturePredictor(backend, num_lines)
