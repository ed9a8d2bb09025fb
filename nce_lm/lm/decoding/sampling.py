"""Samples text from a model's exact probabilities."""

import math
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np

from nce_lm.base.arrays import Array, Booleans, Indices, Integers
from nce_lm.config.sampling import SamplingOptions
from nce_lm.io.cleaning import clean_string
from nce_lm.io.symbols import LINE_END
from nce_lm.lm.backends.base import Backend, LogZMethod
from nce_lm.lm.backends.network import NetworkBackend
from nce_lm.text.coverage import OovCounter
from nce_lm.text.file_encoder import tokenise_segments

_MAX_SEQUENCES = 64
_MAX_SCORES = 1 << 22

# Reads [words, lines] more, and gives every word's log-probability after the lines that go on.
_Read = Callable[[Integers, Indices], Array]


def sample_lines(engine: Backend, prompt: str, sampling: SamplingOptions) -> Iterator[str]:
    """Lines that begin with the prompt or, if the model reads backwards, end with it. Each has its
    own random numbers, whatever the count.
    """
    tokenizer, vocabulary = engine.model.tokenizer, engine.model.vocabulary
    text = tokenizer.remove_invisibles(clean_string(prompt.replace("\n", " "), "the prompt"))
    parts = tokenise_segments(text, tokenizer)
    tokens = [token for part in parts for token in part if token != LINE_END]
    coverage = OovCounter(vocabulary)
    coverage.count(ids := coverage.encode(tokens))
    coverage.warn("the prompt")
    method = -1 if tokenizer.config.reverse else 1
    history = np.append(vocabulary.end_id, vocabulary.replace_oov(ids)[::method])
    barred = np.zeros(len(vocabulary), bool)
    if tokens and prompt[-1].isspace() and method > 0:  # a subword must not extend a whole word
        barred[:] = [tail[:1] != " " for tail in tokenizer.appended_texts(vocabulary.words)]
        barred[vocabulary.end_id] = False
    seed = np.random.SeedSequence(sampling.seed)
    randoms = (np.random.default_rng(seed.spawn(1)[0]) for _ in range(sampling.count))
    sequences = min(max(_MAX_SCORES // len(vocabulary), 1), _MAX_SEQUENCES)
    while batch := list(islice(randoms, sequences)):
        for line in _continuations(engine, history, barred, batch, sampling):
            yield tokenizer.join(
                [*tokens[::method], *(vocabulary.words[x] for x in line)][::method]
            )


def _continuations(
    engine: Backend,
    history: Integers,
    barred_first: Booleans,
    randoms: list[np.random.Generator],
    sampling: SamplingOptions,
) -> list[list[int]]:
    vocabulary, backend = engine.model.vocabulary, engine.for_single_tokens
    read = (_reader if isinstance(backend, NetworkBackend) else _mixed_reader)(
        backend, len(randoms)
    )
    lines: list[list[int]] = [[] for _ in randoms]
    inputs, going = history[:, None].repeat(len(lines), 1), np.arange(len(lines))
    for step in range(sampling.max_tokens):
        scores = read(inputs, going)
        if sampling.no_unk or not vocabulary.counts[vocabulary.unk_id]:
            scores[:, vocabulary.unk_id] = -math.inf
        if step == 0:
            scores[:, barred_first] = -math.inf
        engine.refuse_non_finite(float(scores.max()))
        inputs = np.full((1, len(lines)), vocabulary.end_id)
        inputs[0, going] = [
            choose(x, randoms[line].random(), sampling)
            for x, line in zip(scores, going, strict=True)
        ]
        going = np.flatnonzero(inputs[0] != vocabulary.end_id)
        for line in going:
            lines[line].append(int(inputs[0, line]))
        if not len(going):
            break
    return lines


def _reader(network: Backend, lines: int) -> _Read:
    assert isinstance(network, NetworkBackend)
    latest, memory = network.line_start_words(lines), None

    def read(inputs: Integers, going: Indices) -> Array:
        nonlocal latest, memory
        for words in inputs.astype(np.int32):
            latest = np.column_stack([latest[:, 1:], words])
            hidden, memory = network.advance_network(latest, memory)
        return network.distributions(hidden[going], latest[going])

    return read


def _mixed_reader(backend: Backend, lines: int) -> _Read:
    step, states = backend.step_function(LogZMethod("learnt")), [backend.start_state] * lines

    def read(inputs: Integers, going: Indices) -> Array:
        for line in going:
            for word in inputs[:, line].tolist():
                states[line] = step(states[line], word)[1]
        return backend.next_log_probs([states[line] for line in going])

    return read


def choose(scores: Array, point: float, sampling: SamplingOptions) -> int:
    """A word, given a point that is uniform in [0, 1)."""
    if sampling.temperature == 0:
        return int(scores.argmax())
    with np.errstate(over="ignore"):
        weights = np.exp((scores.astype(float) - scores.max()) / sampling.temperature)
    order = np.argsort(-weights, kind="stable") if sampling.top_p < 1 else np.arange(len(weights))
    sums = weights[order].cumsum()
    # The nucleus is the fewest words that hold top_p of the mass.
    mass = sums[sums.searchsorted(sampling.top_p * sums[-1])]
    return int(order[sums.searchsorted((1 - point) * mass)])
