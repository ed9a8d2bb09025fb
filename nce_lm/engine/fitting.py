"""What is fitted once the network has learnt: the gate's correction, and the head for ln Z."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nce_lm.config.schema import Config
from nce_lm.engine.backend import Way
from nce_lm.engine.calibration import Overlap
from nce_lm.engine.evaluation import add_up
from nce_lm.engine.reference import Reference, answers_of, longest_of
from nce_lm.nn.model import Gate, Mixture, Shares
from nce_lm.nn.optimizers import Adam
from nce_lm.nn.processor import ONE_RANK, Ranks
from nce_lm.nn.softmax import Shortlist
from nce_lm.stored.tensors import Arrays
from nce_lm.text.encoding import EncodedText
from nce_lm.text.vocabulary import Vocabulary

Ids = NDArray[np.int32]

QUICK_TOKENS, QUICK_WORDS = 20_000, 4096  # that an estimate is of, and takes ln Z from
HEAD_BATCH = 512

_SHARPNESSES = 1.0, 0.8, 0.5, 0.0
_ROUNDS = 10
# Imagined tokens that agree with the gate, so that a short text moves it little.
_PRIOR_TOKENS = 10
_HEAD_RATE = 0.6  # over the dimension
_SPAN, _SPANS_PER_SHORTLIST = 256, 32
_MOST_NUMBERS = 1 << 25  # in the hidden vectors that a head is fitted to


def estimate(reference: Reference, config: Config, text: EncodedText) -> dict[str, float]:
    """Corrects the gate on the text, and returns quick figures for the model that results."""
    model, vocabulary = reference.model, reference.parts.vocabulary
    was_training = model.training
    model.eval()
    shortlist = reference.normaliser(way := Way("shortlist", config.eval.oov_penalty, QUICK_WORDS))
    predicted = list(reference.predictions(text, shortlist, config.model.context))
    valid = add_up(reference, vocabulary, text, (answers_of(text, *x, way) for x in predicted))
    mixtures = [x.mixture for _, x in predicted if x.mixture]
    saved = correct_gate(model.gate, mixtures, reference.runtime.ranks) if model.gate else 0.0
    model.train(was_training)
    return {
        "valid_perplexity": valid.perplexity * math.exp(-saved / valid.tokens),
        "log_z_mean": valid.log_z_mean,
        "log_z_sd": valid.log_z_sd,
    }


def correct_gate(gate: Gate, mixtures: list[Mixture], ranks: Ranks) -> float:
    """Fits the gate's sharpness and corrections to all ranks' tokens. Returns the nats saved.

    The gate learns on text that the network may know by heart, that may repeat itself, or that may
    differ from the text to come. A few dozen numbers make up for all three.
    """
    own = [[tensor.cpu() for tensor in (*mixture[:2], *mixture.shares)] for mixture in mixtures]
    batches = [batch for share in ranks.gather(own) for batch in share]
    log_probs, log_parts, *rest = map(torch.cat, zip(*batches, strict=True))
    shares, overlap = Shares._make(rest), Overlap()
    overlap.add(longest_of(log_parts))
    if overlap.is_large:  # such text would teach it to trust the counts alone
        return 0.0
    groups = torch.eye(len(gate.corrections), dtype=torch.float64)[shares.matched]
    # Against the present probabilities, so that the likelihood is the gain.
    ratios = (log_parts.double() - log_probs.unsqueeze(1)).exp()
    best = -math.inf
    for sharpness in _SHARPNESSES:
        logits = (sharpness * shares.logits.double()).where(shares.exists, -math.inf)
        gain, factors = _fitted(logits.softmax(1), ratios, groups)
        if not gain > best:
            break
        best = gain
        gate.sharpness.fill_(sharpness)
        gate.corrections.copy_(factors.log())
    return best


def _fitted(shares: Tensor, ratios: Tensor, groups: Tensor) -> tuple[float, Tensor]:
    """Scales each part's share until it is the share of the tokens that the part accounts for."""
    factors, scaled = shares.new_ones(groups.shape[1], shares.shape[1]), shares
    for _ in range(_ROUNDS):
        earned, given = groups.T @ _normalised(scaled * ratios), groups.T @ scaled
        factors = (earned + _PRIOR_TOKENS) / (given / factors + _PRIOR_TOKENS)
        scaled = _normalised(shares * (groups @ factors))
    return float((scaled * ratios).sum(1).log().sum()), factors


def _normalised(rows: Tensor) -> Tensor:
    return rows / rows.sum(1, keepdim=True)


class HeadPlan(NamedTuple):
    words: int  # made-up ones
    tokens: int  # to fit them to
    steps: int


def plan_head(dim: int, tokens_trained: float) -> HeadPlan:
    """It takes a few hundredths of the time that the training took."""
    tokens = min(max(tokens_trained / 30, 1000), max(_MOST_NUMBERS / dim, 50_000), 400_000)
    steps = min(max(tokens_trained**0.5, 30), 3000)
    return HeadPlan(min(max(5 * dim // 4, 24), 256), int(tokens), int(steps))


def fit_head(reference: Reference, texts: Sequence[Ids], plan: HeadPlan) -> Arrays:
    """Made-up words whose Z is like that of all the real ones, after those texts and after junk.

    ln Z is the log of a sum of exponentials, and so is this. It errs half as much as a layer of
    as many ReLU units, and grows as ln Z does where it has seen nothing.
    """
    vectors, offsets = (x.detach() for x in reference.model.lookup())
    if len(offsets) > plan.words:
        random = np.random.default_rng(0)
        hidden, log_zs = _examples(reference, texts, plan.tokens, random)
        vectors, offsets = _stand_ins(vectors, offsets, hidden, log_zs, plan, random)
    return {"vectors": vectors.cpu().numpy(), "offsets": offsets.cpu().numpy()}


def _examples(
    reference: Reference, texts: Sequence[Ids], tokens: int, random: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Hidden vectors and their ln Z. Each part has its own shortlist, so their errors cancel."""
    model, vocabulary = reference.model, reference.parts.vocabulary
    runtime = replace(reference.runtime, ranks=ONE_RANK)
    alone, spans = Reference(reference.parts, runtime, model), _spans(texts, vocabulary, random)
    hidden, log_zs = list[Tensor](), list[Tensor]()
    for left in range(math.ceil(tokens / _SPAN), 0, -_SPANS_PER_SHORTLIST):
        part = np.concatenate([next(spans) for _ in range(min(left, _SPANS_PER_SHORTLIST))])
        weights = reference.parts.shortlist(QUICK_WORDS, random.random())
        text = EncodedText(part.astype(np.int32), np.zeros(1, np.int64), 0)
        for _, prediction in alone.predictions(text, Shortlist(model, weights, runtime), "line"):
            hidden.append(prediction.hidden.float())
            log_zs.append(prediction.softmax.log_z)
    return torch.cat(hidden), torch.cat(log_zs)


def _spans(
    texts: Sequence[Ids], vocabulary: Vocabulary, random: np.random.Generator
) -> Iterator[NDArray[np.integer]]:
    """Stretches of the texts in turn. Some are made into the kinds of junk that a filter meets."""
    end, others = vocabulary.end_id, np.empty(_SPAN, np.int64)
    for ids in cycle(texts):
        start = random.integers(len(ids))
        span = vocabulary.known(ids.take(range(start, start + _SPAN), mode="wrap"))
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


@torch.enable_grad()
def _stand_ins(
    vectors: Tensor,
    offsets: Tensor,
    hidden: Tensor,
    log_zs: Tensor,
    plan: HeadPlan,
    random: np.random.Generator,
) -> tuple[Tensor, Tensor]:
    """They start as likely words. They learn on whitened vectors, which takes far fewer steps."""
    mean = hidden.mean(0)
    variances, axes = torch.linalg.eigh(hidden.sub_(mean).T @ hidden / len(hidden))
    scales = (variances.clamp(min=0) + 0.01 * variances.mean() + 1e-8).sqrt()
    whitening, usual = axes / scales, offsets + vectors @ mean
    chosen = (usual + usual.new_tensor(random.gumbel(size=len(usual)))).topk(plan.words).indices
    even = float(log_zs.mean()) - math.log(plan.words)
    matrix = (vectors[chosen] @ axes * scales).requires_grad_()
    bias = usual[chosen].clamp(even - 2, even + 1).requires_grad_()
    for part in hidden.split(1 << 14):
        part.copy_(part @ whitening)

    def errors(rows: Tensor | slice) -> Tensor:
        return torch.addmm(bias, hidden[rows], matrix.T).logsumexp(1) - log_zs[rows]

    adam, some = Adam([matrix, bias], 0), slice(0, None, 1 + len(hidden) // 20_000)
    bias.data -= errors(some).detach().mean()
    rate = _HEAD_RATE / max(len(mean), 20)
    batches = random.integers(len(hidden), size=(plan.steps, HEAD_BATCH))
    for step, rows in enumerate(torch.from_numpy(batches).to(hidden.device)):
        errors(rows).square().mean().backward()
        factor = min(1, (step + 1) / 30, 1.5 * (1 - step / plan.steps))
        adam.step(hidden.new_tensor(adam.advance(rate * factor)))
    made_up = matrix.detach() @ whitening.T
    return made_up, bias.detach() - made_up @ mean
