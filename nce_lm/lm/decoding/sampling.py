"""Samples lines of text from a model's exact probabilities.

Lines are sampled in batches, a token at a time. Each line has a random generator of its own, so a
seed gives the same first lines however many are asked for.
"""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from nce_lm.base.arrays import Array, Booleans, Floats, Ids, Indices, Integers
from nce_lm.config.sampling import SamplingOptions
from nce_lm.io.cleaning import clean_string
from nce_lm.io.symbols import LINE_END
from nce_lm.lm.backends.base import Backend
from nce_lm.lm.decoding.predictors import NOT_DRAWN, Predictor, make_predictor
from nce_lm.lm.model import ScoringModel
from nce_lm.text.coverage import OovCounter
from nce_lm.text.file_encoder import tokenise_segments

_MAX_BATCH_LINES = 64
# Each line needs a score for every token at each step, so a large vocabulary gets smaller batches.
_MAX_BATCH_SCORES = 1 << 22
_SAMPLING_BLOCK = 256  # tokens, which is about the square root of a vocabulary


def sample_lines(backend: Backend, prompt: str, sampling: SamplingOptions) -> Iterator[str]:
    """Yield lines that begin with the prompt or, if the model reads backwards, end with it."""
    model = backend.model
    vocabulary = model.vocabulary
    is_reversed = model.tokenizer.config.reverse
    prompt_tokens, prompt_ids = _encode_prompt(model, prompt)
    if is_reversed:
        prompt_ids = prompt_ids[::-1]
    # </s> also stands for the start of a line.
    history = np.concatenate([[vocabulary.end_id], prompt_ids])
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
        exponents = np.divide(log_probs - log_probs.max(), sampling.temperature, dtype=np.float64)
        weights = np.exp(exponents.astype(np.float32))
    if sampling.top_p < 1:
        return _sample_nucleus(weights, uniform, sampling.top_p)
    # A running sum over all the tokens would be slow, so a block of them is chosen first.
    block_starts = np.arange(0, len(weights), _SAMPLING_BLOCK)
    block, uniform_in_block = _choose(np.add.reduceat(weights, block_starts), uniform)
    start = block * _SAMPLING_BLOCK
    index, _ = _choose(weights[start : start + _SAMPLING_BLOCK], uniform_in_block)
    return start + index


def _sample_nucleus(weights: Floats, uniform: float, top_p: float) -> int:
    """Draw from the nucleus, which is the fewest tokens that hold `top_p` of the total weight."""
    total = weights.sum(dtype=np.float64)
    # Tokens under this weight cannot together make up the rest, so they need not be sorted.
    ids = np.flatnonzero(weights >= (1 - top_p) * total / len(weights))
    ids = ids[np.argsort(-weights[ids], kind="stable")]
    last = weights[ids].cumsum(dtype=np.float64).searchsorted(top_p * total)
    index, _ = _choose(weights[ids[: last + 1]], uniform)
    return int(ids[index])


def _choose(weights: Floats, uniform: float) -> tuple[int, float]:
    """Return an index drawn in proportion to the weights, and what is left of the randomness.

    That is another number in [0, 1), which says where within the index's weight the draw fell.
    """
    cumulative = weights.cumsum(dtype=np.float64)
    # 1 - uniform is never 0, so an index with no weight is never chosen.
    position = (1 - uniform) * cumulative[-1]
    index = int(cumulative.searchsorted(position))
    remainder = (cumulative[index] - position) / weights[index]
    return index, min(remainder, math.nextafter(1, 0))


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
    predictor = make_predictor(backend.for_single_tokens, num_lines)
    is_unk_barred = sampling.no_unk or vocabulary.counts[vocabulary.unk_id] == 0
    is_barred_later = np.zeros(len(vocabulary), bool)
    is_barred_later[vocabulary.unk_id] = is_unk_barred
    is_barred = is_barred_first | is_barred_later
    lines: list[list[int]] = [[] for _ in range(num_lines)]
    unfinished = np.arange(num_lines)
    inputs = history[:, None].repeat(num_lines, axis=1)  # [tokens, lines]
    for _ in range(sampling.max_tokens):
        predictor.read(inputs, unfinished)
        sampled_ids = np.full(num_lines, vocabulary.end_id)  # A finished line stays at </s>.
        sampled_ids[unfinished] = _sample_next(
            predictor, unfinished, generators, is_barred, sampling
        )
        is_barred = is_barred_later
        unfinished = np.flatnonzero(sampled_ids != vocabulary.end_id)
        if len(unfinished) == 0:
            break
        for line in unfinished.tolist():
            lines[line].append(int(sampled_ids[line]))
        inputs = sampled_ids[None]
    return lines


def _sample_next(
    predictor: Predictor,
    lines: Indices,
    generators: list[np.random.Generator],
    is_barred: Booleans,
    sampling: SamplingOptions,
) -> Ids:
    """Return the next token of each of those lines, which is never one that `is_barred` marks.

    The core can draw from the model's own distribution without computing all of it. If it draws a
    barred token, that line draws again from the other tokens, which leaves their odds as they were.
    """
    ids = np.full(len(lines), NOT_DRAWN, np.int32)
    if sampling.temperature == 1 and sampling.top_p == 1:
        uniforms = np.array([generators[line].random() for line in lines.tolist()])
        ids = predictor.draw_quickly(lines, uniforms)
    remaining = np.flatnonzero((ids == NOT_DRAWN) | is_barred[ids])
    if len(remaining) == 0:
        return ids
    log_probs = predictor.distributions(lines[remaining])
    log_probs[:, np.flatnonzero(is_barred)] = -math.inf
    predictor.backend.refuse_non_finite(float(log_probs.max()))
    for index, line_log_probs in zip(remaining, log_probs, strict=True):
        ids[index] = sample_token(line_log_probs, generators[lines[index]].random(), sampling)
    return ids
