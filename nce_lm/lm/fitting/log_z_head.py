"""What is fitted once the network has learnt: the gate's correction, and the head for ln Z."""

import math
import time
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nce_lm import core
from nce_lm.base.arrays import Floats, Ids
from nce_lm.base.logarithms import perplexity_from_nats
from nce_lm.config.schema import Config
from nce_lm.lm.backends.base import LogZMethod
from nce_lm.lm.backends.network import NetworkBackend
from nce_lm.lm.fitting.gate import CORRECTIONS, SHARPNESS, GateFitter
from nce_lm.lm.scoring.overlap import Overlap
from nce_lm.storage.tensors import Arrays
from nce_lm.text.encoded_text import EncodedText
from nce_lm.text.vocabulary import Vocabulary

QUICK_TOKENS, QUICK_WORDS = 20_000, 4096  # that an estimate is of, and takes ln Z from
HEAD_BATCH = 512

_HEAD_RATE = 0.6  # over the dimension
_GATHERING_SHARE = 0.7  # of its time
_SPAN, _SPANS_PER_SHORTLIST = 256, 32
_MOST_NUMBERS = 1 << 25  # in the hidden vectors that a head is fitted to


def estimate(
    network: NetworkBackend, config: Config, text: EncodedText
) -> tuple[dict[str, float], Arrays]:
    """Quick figures on the text, with the gate's corrections that they take for granted."""
    method, counts = LogZMethod("shortlist", False, QUICK_WORDS), network.model.counts
    hidden, log_probs, log_zs = network.run_network(text, method, config.model.context)
    corrections: Arrays = {}
    if counts:
        found, overlap = counts.look_up(network.model.vocabulary.replace_oov(text.ids)), Overlap()
        overlap.add(found.ngram_count[-1])
        with np.errstate(all="ignore"):  # divergence is explained by the caller
            gate = GateFitter(network.run_gate(hidden, found), log_probs)
            if overlap.is_large:  # such text would teach it to trust the counts alone
                log_probs = gate.log_probs(network.weight(SHARPNESS), network.weight(CORRECTIONS))
            else:
                corrections, log_probs = gate.fit()
    nats = (
        -log_probs.sum()
        - LogZMethod("exact", config.eval.oov_penalty).spelling_log_probs(text.ids).sum()
    )
    with np.errstate(all="ignore"):
        log_z = {"log_z_mean": float(log_zs.mean()), "log_z_sd": float(log_zs.std())}
    return {
        "valid_perplexity": perplexity_from_nats(float(nats), len(log_probs))
    } | log_z, corrections


class HeadPlan(NamedTuple):
    words: int  # made-up ones
    tokens: int  # to fit them to
    steps: int
    seconds: float = math.inf  # on a slow day, it takes fewer of both


def plan_head(dim: int, tokens_trained: float) -> HeadPlan:
    """It takes a few hundredths of the time that the training took."""
    tokens = min(max(tokens_trained / 30, 1000), max(_MOST_NUMBERS / dim, 50_000), 400_000)
    steps = min(max(tokens_trained**0.5, 30), 3000)
    return HeadPlan(min(max(5 * dim // 4, 24), 256), int(tokens), int(steps))


def fit_head(network: NetworkBackend, texts: Sequence[Ids], plan: HeadPlan) -> Arrays:
    """Made-up words whose Z is like that of all the real ones, after those texts and after junk.

    ln Z is the log of a sum of exponentials, and so is this. It errs half as much as a layer of
    as many ReLU units, and grows as ln Z does where it has seen nothing.
    """
    began, (vectors, offsets) = time.monotonic(), network.output_layer()
    if len(offsets) > plan.words:
        random, hidden, log_zs = np.random.default_rng(0), [], []
        spans = _spans(texts, network.model.vocabulary, random)
        # Each part has a shortlist of its own, so that their errors cancel.
        for left in range(math.ceil(plan.tokens / _SPAN), 0, -_SPANS_PER_SHORTLIST):
            ids = np.concatenate([next(spans) for _ in range(min(left, _SPANS_PER_SHORTLIST))])
            text = EncodedText(ids.astype(np.int32), np.zeros(1, np.int64), 0)
            part = network.run_network(
                text, LogZMethod("shortlist", False, QUICK_WORDS, shortlist_phase=random.random())
            )
            hidden.append(part.hidden)
            log_zs.append(part.log_zs)
            if time.monotonic() - began > _GATHERING_SHARE * plan.seconds:
                break
        examples = np.concatenate(hidden), np.concatenate(log_zs)
        hidden.clear()
        plan = plan._replace(
            seconds=max(plan.seconds - (time.monotonic() - began), plan.seconds / 10)
        )
        vectors, offsets = _stand_ins(vectors, offsets, *examples, plan, random)
    return {"vectors": vectors.astype(np.float32), "offsets": offsets.astype(np.float32)}


def _spans(
    texts: Sequence[Ids], vocabulary: Vocabulary, random: np.random.Generator
) -> Iterator[NDArray[np.integer]]:
    """Stretches of the texts in turn. Some are made into the kinds of junk that a filter meets."""
    end, others = vocabulary.end_id, np.empty(_SPAN, np.int64)
    for ids in cycle(texts):
        start = random.integers(len(ids))
        span = vocabulary.replace_oov(ids.take(range(start, start + _SPAN), mode="wrap"))
        kind = random.choice(
            ["text", "shuffled", "repeated", "unknown", "rare"], p=[0.6, 0.12, 0.2, 0.04, 0.04]
        )
        if kind == "shuffled":
            span = random.permutation(span)
        elif kind == "repeated":
            lengths = random.geometric(1 / 12, _SPAN) + 2
            span = random.permutation(span).repeat(lengths)
            span[lengths.cumsum() - 1] = end
        elif kind != "text":
            others[:] = vocabulary.unk_id
            if kind == "rare":
                others[:] = len(vocabulary) ** random.random(_SPAN)
            span = np.where((random.random(_SPAN) < random.random()) & (span != end), others, span)
        yield np.append(span[: _SPAN - 1], end)


def _stand_ins(
    vectors: Floats,
    offsets: Floats,
    hidden: Floats,
    log_zs: Floats,
    plan: HeadPlan,
    random: np.random.Generator,
) -> tuple[Floats, Floats]:
    """They start as likely words, and learn by Adam. Whitened vectors take far fewer steps."""
    began = time.monotonic()
    hidden -= (mean := hidden.mean(0))
    variances, axes = np.linalg.eigh(hidden.T @ hidden / len(hidden))
    scales = np.sqrt(variances.clip(0) + 0.01 * variances.mean() + 1e-8)
    whitening, usual = axes / scales, offsets + vectors @ mean
    chosen = np.argsort(-usual - random.gumbel(size=len(usual)))[: plan.words]
    even = float(log_zs.mean()) - math.log(plan.words)
    head = np.column_stack(
        [vectors[chosen] @ axes * scales, usual[chosen].clip(even - 2, even + 1)]
    )
    for start in range(0, len(hidden), 1 << 14):
        hidden[start : start + (1 << 14)] @= whitening
    some = slice(0, None, 1 + len(hidden) // 20_000)
    first = core.log_partition(hidden[some].copy(), head[:, :-1].copy(), head[:, -1].copy())
    head[:, -1] -= (first - log_zs[some]).mean()
    inputs, (means, squares) = (
        np.ones((HEAD_BATCH, head.shape[1]), np.float32),
        np.zeros_like([head, head]),
    )
    for step, rows in enumerate(random.integers(len(hidden), size=(plan.steps, HEAD_BATCH)), 1):
        spent = max((step - 1) / plan.steps, (time.monotonic() - began) / plan.seconds)
        if spent >= 1:
            break
        inputs[:, :-1] = hidden[rows]
        terms = head @ inputs.T
        terms -= (peaks := terms.max(0))
        sums = np.exp(terms, out=terms).sum(0)
        slopes = 2 / HEAD_BATCH * (peaks + np.log(sums) - log_zs[rows]) / sums
        gradient = terms @ (inputs * slopes[:, None])
        means += 0.1 * (gradient - means)
        squares += 0.01 * (gradient * gradient - squares)
        rate = _HEAD_RATE / max(len(mean), 20) * min(1, step / 30, 1.5 * (1 - spent))
        head -= rate / (1 - 0.9**step) * means / (np.sqrt(squares / (1 - 0.99**step)) + 1e-8)
    made_up = head[:, :-1] @ whitening.T
    return made_up, head[:, -1] - made_up @ mean
