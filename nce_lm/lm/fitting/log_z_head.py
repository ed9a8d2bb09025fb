"""Fits the ln Z head, which estimates a trained network's log normaliser from its hidden vector.

The exact normaliser is a sum over the whole vocabulary. The head has the same form, but its sum is
over a few *made-up words*, whose vectors a_j and offsets b_j are free:

    ln Z(h)   = ln Σ_w exp(hidden(h) · vector(w) + offset(w))
    head(h)   = ln Σ_j exp(hidden(h) · a_j + b_j)

They are fitted by least squares, to examples of (hidden, ln Z) from ordinary text and from junk.
This form errs half as much as a layer of as many ReLU units. It also grows as ln Z does for hidden
vectors that are unlike any of the examples.
"""

import math
import time
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nce_lm import core
from nce_lm.base.arrays import Booleans, Floats, Ids, Integers
from nce_lm.lm.backends.base import LogZMethod
from nce_lm.lm.backends.network import NetworkBackend
from nce_lm.lm.fitting.quick_validation import QUICK_WORDS
from nce_lm.storage.tensors import Arrays
from nce_lm.text.encoded_text import EncodedText
from nce_lm.text.vocabulary import Vocabulary

HEAD_BATCH = 512  # The examples in one step.

# The examples come from spans of text, a few of which go through the network at a time.
_SPAN_TOKENS = 256
_SPANS_PER_SHORTLIST = 32
# How often a span is left as it is, and how often it is made into each kind of junk.
_SPAN_KINDS = {"text": 0.6, "shuffled": 0.12, "repeated": 0.2, "unknown": 0.04, "rare": 0.04}
_COLLECTING_FRACTION = 0.7  # The most of a time limit that goes on collecting the examples.
_MAX_HIDDEN_FLOATS = 1 << 25  # In all the examples together, unless that leaves too few of them.

_WHITENED_AT_ONCE = 1 << 14  # In rows. It bounds the size of the temporary product.
_LEVELLING_EXAMPLES = 20_000  # At most this many set the level at which the head starts.
_LEARNING_RATE = 0.6  # It is divided by the width of the hidden vector.
_WARM_UP_STEPS = 30


class HeadPlan(NamedTuple):
    """The size of a head, and how much work goes into fitting it."""

    words: int  # How many made-up words it has.
    tokens: int  # How many examples it is fitted to.
    steps: int
    seconds: float = math.inf  # If this runs short, there are fewer examples and fewer steps.


class _Examples(NamedTuple):
    hidden: Floats  # [examples, dim]
    log_zs: Floats  # [examples]
    is_ordinary: Booleans  # [examples]: whether it is from text, and not from junk


def plan_head(dim: int, tokens_trained: float) -> HeadPlan:
    """Return a plan that takes a few hundredths of the time that training the network took."""
    words = min(max(5 * dim // 4, 24), 256)
    if dim == core.CACHE_LINE_FLOATS:
        # This is the width of `fast`. A head of whole SIMD vectors saves 3% of its time, and on
        # `sotu` it raises the error in a line's perplexity from 1.1% to only 1.3%.
        words = dim
    max_tokens = min(max(_MAX_HIDDEN_FLOATS / dim, 50_000), 400_000)
    tokens = min(max(tokens_trained / 30, 1000), max_tokens)
    steps = min(max(tokens_trained**0.5, 30), 3000)
    return HeadPlan(words, int(tokens), int(steps))


def fit_head(network: NetworkBackend, texts: Sequence[Ids], plan: HeadPlan) -> Arrays:
    """Return the head's [words, dim] "vectors" and [words] "offsets", fitted to those texts.

    A vocabulary that is no larger than the planned head serves as the head itself, and is exact.
    """
    began = time.monotonic()
    vectors, offsets = network.output_layer()
    if len(offsets) > plan.words:
        random = np.random.default_rng(0)
        deadline = began + _COLLECTING_FRACTION * plan.seconds
        examples = _collect_examples(network, texts, plan.tokens, deadline, random)
        seconds_left = plan.seconds - (time.monotonic() - began)
        plan = plan._replace(seconds=max(seconds_left, plan.seconds / 10))
        vectors, offsets = _fit_made_up_words(vectors, offsets, examples, plan, random)
    return {"vectors": vectors.astype(np.float32), "offsets": offsets.astype(np.float32)}


def _collect_examples(
    network: NetworkBackend,
    texts: Sequence[Ids],
    num_tokens: int,
    deadline: float,
    random: np.random.Generator,
) -> _Examples:
    """Run the network over about that many tokens, or over fewer if the deadline comes first."""
    spans = _draw_spans(texts, network.model.vocabulary, random)
    hidden = []
    log_zs = []
    is_ordinary = []
    for spans_left in range(math.ceil(num_tokens / _SPAN_TOKENS), 0, -_SPANS_PER_SHORTLIST):
        group = list(islice(spans, min(spans_left, _SPANS_PER_SHORTLIST)))
        ids = np.concatenate([span for span, _kind in group])
        is_ordinary += [np.full(len(span), kind == "text") for span, kind in group]
        one_document = np.zeros(1, np.int64)
        text = EncodedText(ids.astype(np.int32), document_starts=one_document, byte_count=0)
        # Each group of spans gets its ln Z from another shortlist, so that their errors cancel.
        phase = random.random()  # It selects the shortlist.
        method = LogZMethod("shortlist", shortlist_size=QUICK_WORDS, shortlist_phase=phase)
        output = network.run_network(text, method)
        hidden.append(output.hidden)
        log_zs.append(output.log_zs)
        if time.monotonic() > deadline:
            break
    return _Examples(np.concatenate(hidden), np.concatenate(log_zs), np.concatenate(is_ordinary))


def _draw_spans(
    texts: Sequence[Ids], vocabulary: Vocabulary, random: np.random.Generator
) -> Iterator[tuple[NDArray[np.integer], str]]:
    """Yield random spans of each text in turn, with their kinds. Each finishes with </s>.

    Some are made into the kinds of junk that a filter meets, where ln Z must be right too.
    """
    for ids in cycle(texts):
        start = random.integers(len(ids))
        span = vocabulary.replace_oov(ids.take(range(start, start + _SPAN_TOKENS), mode="wrap"))
        kind = random.choice(list(_SPAN_KINDS), p=list(_SPAN_KINDS.values()))
        tokens = span if kind == "text" else _make_junk(span, kind, vocabulary, random)
        yield np.concatenate([tokens[: _SPAN_TOKENS - 1], [vocabulary.end_id]]), kind


def _make_junk(
    span: Ids, kind: str, vocabulary: Vocabulary, random: np.random.Generator
) -> NDArray[np.integer]:
    """Return at least as many tokens as the span has, spoilt in the way that `kind` names."""
    if kind == "shuffled":
        return random.permutation(span)
    if kind == "repeated":  # Each line is one word, over and over.
        line_lengths = random.geometric(1 / 12, len(span)) + 2
        lines = random.permutation(span).repeat(line_lengths)
        lines[line_lengths.cumsum() - 1] = vocabulary.end_id
        return lines

    # Some of the words are replaced, by <unk> or by ids that are drawn log-uniformly.
    if kind == "rare":
        replacements = (len(vocabulary) ** random.random(len(span))).astype(np.int64)
    else:
        replacements = np.full(len(span), vocabulary.unk_id, np.int64)
    draws = random.random(len(span))
    replaced_fraction = random.random()
    is_replaced = (draws < replaced_fraction) & (span != vocabulary.end_id)
    return np.where(is_replaced, replacements, span)


def _fit_made_up_words(
    vectors: Floats,
    offsets: Floats,
    examples: _Examples,
    plan: HeadPlan,
    random: np.random.Generator,
) -> tuple[Floats, Floats]:
    """Return the vectors and offsets of the made-up words, given those of the real ones.

    The fit takes far fewer steps if the hidden vectors are whitened, which is done in place:

        whitened = (hidden - mean) @ axes / scales

    Meanwhile the head is one [words, dim + 1] matrix for those, whose last column is the offsets.
    """
    began = time.monotonic()
    mean, axes, scales = _whiten(examples.hidden)

    # The made-up words start as real ones, drawn without replacement by their probability at the
    # mean hidden vector. Each starts with something near an equal part of Z.
    scores_at_mean = offsets + vectors @ mean
    noisy_scores = scores_at_mean + random.gumbel(size=len(scores_at_mean))
    chosen = np.argsort(-noisy_scores)[: plan.words]  # This is the Gumbel top-k method.
    equal_score = float(examples.log_zs.mean()) - math.log(plan.words)
    first_offsets = scores_at_mean[chosen].clip(equal_score - 2, equal_score + 1)
    head = np.column_stack([vectors[chosen] @ axes * scales, first_offsets])
    head[:, -1] -= _mean_error(head, examples, np.arange(len(examples.log_zs)))

    _train_by_adam(head, examples, plan, began, random)
    # Errors on junk may have been traded for a bias on ordinary text, which would shift perplexity.
    if examples.is_ordinary.any():
        head[:, -1] -= _mean_error(head, examples, np.flatnonzero(examples.is_ordinary))

    # Undo the whitening, so that the head reads the network's hidden vectors as they are.
    head_vectors = head[:, :-1] @ (axes / scales).T
    return head_vectors, head[:, -1] - head_vectors @ mean


def _whiten(hidden: Floats) -> tuple[Floats, Floats, Floats]:
    """Whiten the rows in place. Return their mean, their principal axes and each axis's scale."""
    mean = hidden.mean(0)
    hidden -= mean
    variances, axes = np.linalg.eigh(hidden.T @ hidden / len(hidden))
    # The added terms keep an axis along which nothing varies from being magnified without limit.
    scales = np.sqrt(variances.clip(0) + 0.01 * variances.mean() + 1e-8)
    whitening = axes / scales
    for start in range(0, len(hidden), _WHITENED_AT_ONCE):
        hidden[start : start + _WHITENED_AT_ONCE] @= whitening
    return mean, axes, scales


def _mean_error(head: Floats, examples: _Examples, rows: Integers) -> float:
    """Return how far the head is above ln Z on average, over those rows or an even part of them."""
    rows = rows[:: 1 + len(rows) // _LEVELLING_EXAMPLES]
    estimates = core.log_partition(examples.hidden[rows], head[:, :-1].copy(), head[:, -1].copy())
    return float((estimates - examples.log_zs[rows]).mean())


def _train_by_adam(
    head: Floats, examples: _Examples, plan: HeadPlan, began: float, random: np.random.Generator
) -> None:
    """Lower the head's squared error in place, by Adam with β₁ = 0.9 and β₂ = 0.99.

    The plan's seconds count from `began`, which is a reading of `time.monotonic`.
    """
    num_examples, dim = examples.hidden.shape
    inputs = np.ones((HEAD_BATCH, dim + 1), np.float32)  # The last column stays 1, for the offsets.
    first_moment = np.zeros_like(head)
    second_moment = np.zeros_like(head)
    peak_rate = _LEARNING_RATE / max(dim, 20)
    batches = random.integers(num_examples, size=(plan.steps, HEAD_BATCH))
    for step, rows in enumerate(batches, 1):
        spent = max((step - 1) / plan.steps, (time.monotonic() - began) / plan.seconds)
        if spent >= 1:
            break
        inputs[:, :-1] = examples.hidden[rows]
        gradient = _squared_error_gradient(head, inputs, examples.log_zs[rows])
        first_moment += 0.1 * (gradient - first_moment)
        second_moment += 0.01 * (gradient * gradient - second_moment)
        # The rate warms up, holds, and falls to zero over the last two thirds.
        rate = peak_rate * min(1, step / _WARM_UP_STEPS, 1.5 * (1 - spent))
        root_mean_square = np.sqrt(second_moment / (1 - 0.99**step))
        head -= rate / (1 - 0.9**step) * first_moment / (root_mean_square + 1e-8)


def _squared_error_gradient(head: Floats, inputs: Floats, log_zs: Floats) -> Floats:
    """Return the gradient, by the head, of the mean of (logsumexp(head @ input) - ln Z)²."""
    scores = head @ inputs.T  # [words, batch]
    max_scores = scores.max(0)
    scores -= max_scores
    terms = np.exp(scores, out=scores)
    sums = terms.sum(0)
    errors = max_scores + np.log(sums) - log_zs
    # The slope of logsumexp by each score is the softmax, terms / sums.
    slopes = 2 / len(inputs) * errors / sums
    return np.asarray(terms @ (inputs * slopes[:, None]))
