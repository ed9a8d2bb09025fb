"""Samples text from a model's exact probabilities."""

import math
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nce_lm.config.schema import Sampling
from nce_lm.engine.backend import Way
from nce_lm.engine.mixing import MixedEngine
from nce_lm.engine.scoring import Engine
from nce_lm.nn.networks import State
from nce_lm.text.clean import LINE_END
from nce_lm.text.cleaning import clean_string
from nce_lm.text.coverage import Coverage
from nce_lm.text.encoding import split_tokens

_MAX_SEQUENCES = 64
_MAX_SCORES = 1 << 22
_PROMPT_WINDOW = 64
_REACH = 7  # of the longest context that counts can have

# Reads [words, lines] more, and gives every word's log-probability after the lines that go on.
_Read = Callable[[NDArray[np.int64], NDArray[np.intp]], Tensor]


def generate(engine: Engine, prompt: str, sampling: Sampling) -> Iterator[str]:
    """Lines that begin with the prompt or, if the model reads backwards, end with it. Each has its
    own random numbers, whatever the count.
    """
    tokenizer, vocabulary = engine.run.tokenizer, engine.run.vocabulary
    text = tokenizer.visible(clean_string(prompt.replace("\n", " "), "the prompt"))
    parts = split_tokens(text, tokenizer)
    tokens = [token for part in parts for token in part if token != LINE_END]
    coverage = Coverage(vocabulary)
    coverage.count(ids := coverage.ids_of(tokens))
    coverage.warn("the prompt")
    way = -1 if tokenizer.config.reverse else 1
    history = np.append(vocabulary.end_id, vocabulary.known(ids)[::way])
    barred = np.zeros(len(vocabulary), bool)
    if tokens and prompt[-1].isspace() and way > 0:  # a subword must not extend a whole word
        barred[:] = [not tokenizer.puts_space_between(tokens[-1], w) for w in vocabulary.words]
        barred[vocabulary.end_id] = False
    seed = np.random.SeedSequence(sampling.seed)
    randoms = (np.random.default_rng(seed.spawn(1)[0]) for _ in range(sampling.count))
    sequences = min(max(_MAX_SCORES // len(vocabulary), 1), _MAX_SEQUENCES)
    while batch := list(islice(randoms, sequences)):
        for line in _continuations(engine, history, barred, batch, sampling):
            yield tokenizer.join([*tokens[::way], *(vocabulary.words[x] for x in line)][::way])


@torch.no_grad()
def _continuations(
    engine: Engine,
    history: NDArray[np.int64],
    barred_first: NDArray[np.bool_],
    randoms: list[np.random.Generator],
    sampling: Sampling,
) -> list[list[int]]:
    runtime, vocabulary = engine.runtime, engine.run.vocabulary
    assert runtime
    read = (
        _mixed_reader(engine, len(randoms)) if isinstance(engine, MixedEngine) else _reader(engine)
    )
    lines: list[list[int]] = [[] for _ in randoms]
    inputs, going = history[:, None].repeat(len(lines), 1), np.arange(len(lines))
    for step in range(sampling.max_tokens):
        scores = read(inputs, going)
        if sampling.no_unk:
            scores[:, vocabulary.unk_id] = -math.inf
        if step == 0:
            scores.masked_fill_(runtime.tensor(barred_first), -math.inf)
        engine.refuse_non_finite(float(scores.max()))
        points = runtime.tensor(np.array([[randoms[line].random()] for line in going]))
        inputs = np.full((1, len(lines)), vocabulary.end_id)
        inputs[0, going] = choose(scores, points, sampling).cpu().numpy()
        going = np.flatnonzero(inputs[0] != vocabulary.end_id)
        for line in going:
            lines[line].append(int(inputs[0, line]))
        if not len(going):
            break
    return lines


def _reader(engine: Engine) -> _Read:
    model, runtime = engine.reference.model, engine.reference.runtime
    state: State = ()
    latest: list[NDArray[np.int64]] = []

    def read(inputs: NDArray[np.int64], going: NDArray[np.intp]) -> Tensor:
        nonlocal state, latest
        for words in runtime.tensor(inputs).split(_PROMPT_WINDOW):
            starts = words == engine.run.vocabulary.end_id
            hidden, state = model.read(words, starts, state, runtime.dtype)
        latest = [*latest, *inputs][-_REACH:]
        return next_log_probs(engine, hidden[-1, runtime.tensor(going)], np.array(latest)[:, going])

    return read


def _mixed_reader(engine: MixedEngine, lines: int) -> _Read:
    backend, runtime = engine.stepping_backend, engine.runtime
    step, states = backend.stepper(Way("learnt")), [backend.start] * lines

    def read(inputs: NDArray[np.int64], going: NDArray[np.intp]) -> Tensor:
        assert runtime
        for line in going:
            for word in inputs[:, line].tolist():
                states[line] = step(states[line], word)[1]
        return runtime.tensor(np.array([backend.next_log_probs(states[line]) for line in going]))

    return read


def next_log_probs(engine: Engine, hidden: Tensor, latest: NDArray[np.int64]) -> Tensor:
    """Of every word, after each history's [words, histories] latest words."""
    found = None
    if counts := engine.parts.counts:
        text = np.pad(latest.T, ((0, 0), (0, 1)))  # any word will do after each
        places = np.arange(len(latest), text.size, len(latest) + 1)
        found = counts.look_up_places(text.ravel().astype(np.int32), places)
    return engine.reference.all_log_probs(hidden, found)


def choose(scores: Tensor, points: Tensor, sampling: Sampling) -> Tensor:
    """A word for each row of scores, given a column of points that are uniform in [0, 1)."""
    if sampling.temperature == 0:
        return scores.argmax(1)
    scores = scores.double() - scores.amax(1, keepdim=True)
    weights, order = (scores / sampling.temperature).exp_(), None
    if sampling.top_p < 1:
        weights, order = weights.sort(dim=1, descending=True, stable=True)
    sums = weights.cumsum(1)
    # The nucleus is the fewest words that hold top_p of the mass.
    mass = sums.gather(1, torch.searchsorted(sums, sampling.top_p * sums[:, -1:]))
    chosen = torch.searchsorted(sums, (1 - points) * mass)
    return (chosen if order is None else order.gather(1, chosen))[:, 0]
