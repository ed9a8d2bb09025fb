"""Perplexity and the other totals over a text."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from nce_lm.config.schema import Context
from nce_lm.corpus.encoding import EncodedText
from nce_lm.corpus.vocabulary import OUT_OF_VOCABULARY, Vocabulary
from nce_lm.models.language_model import LanguageModel
from nce_lm.objectives.words import word_scores
from nce_lm.progress import Update, ignore
from nce_lm.runtime.device import Runtime
from nce_lm.scoring.histories import hidden_vectors
from nce_lm.scoring.normalisers import Exact, Normaliser

_LARGEST_LOG = 700.0  # a little more, and exp overflows


@dataclass(frozen=True)
class Evaluation:
    perplexity: float
    perplexity_known: float
    bits_per_byte: float
    tokens: int
    oov: int
    lines: int
    log_z_mean: float
    log_z_sd: float


@dataclass(frozen=True)
class Evaluator:
    model: LanguageModel
    vocabulary: Vocabulary
    context: Context
    runtime: Runtime
    oov_penalty: bool = True
    normaliser: Normaliser | None = None  # exact, unless another is given

    def __call__(self, text: EncodedText, update: Update = ignore) -> Evaluation:
        was_training = self.model.training
        try:
            with torch.no_grad():
                self.model.eval()
                return self._evaluate(text, update)
        finally:
            self.model.train(was_training)

    def _evaluate(self, text: EncodedText, update: Update) -> Evaluation:
        model, vocabulary, runtime = self.model, self.vocabulary, self.runtime
        normaliser = self.normaliser or Exact(model, runtime)
        tokens = oov = lines = 0
        nats = known_nats = log_z_sum = log_z_squares = 0.0
        for hidden, ids in hidden_vectors(model, text, vocabulary, self.context, runtime):
            targets = runtime.tensor(vocabulary.known(ids)).long()
            scores = word_scores(hidden, targets, model.lookup)
            log_z = normaliser(hidden, targets, scores).cpu().double().numpy()
            costs = log_z - scores.cpu().numpy()
            known = ids != OUT_OF_VOCABULARY
            tokens += len(ids)
            oov += int(np.count_nonzero(~known))
            lines += int(np.count_nonzero(ids == vocabulary.end_id))
            nats += float(costs.sum())
            known_nats += float(costs[known].sum())
            log_z_sum += float(log_z.sum())
            log_z_squares += float(np.square(log_z).sum())
            update(tokens)
        if self.oov_penalty:
            nats += oov * math.log(vocabulary.oov_divisor)
        log_z_mean = log_z_sum / tokens
        return Evaluation(
            perplexity=_exp(nats / tokens),
            perplexity_known=_exp(known_nats / max(tokens - oov, 1)),
            bits_per_byte=nats / math.log(2) / text.byte_count,
            tokens=tokens,
            oov=oov,
            lines=lines,
            log_z_mean=log_z_mean,
            log_z_sd=math.sqrt(max(log_z_squares / tokens - log_z_mean**2, 0)),
        )


def unigram_perplexity(text: EncodedText, vocabulary: Vocabulary) -> float:
    """What an untrained model's `perplexity_known` is."""
    costs = -np.log(vocabulary.unigram())
    nats = tokens = 0.0
    for ids in text.blocks():
        known = ids[ids != OUT_OF_VOCABULARY]
        nats, tokens = nats + costs[known].sum(), tokens + len(known)
    return math.exp(nats / tokens)


def _exp(x: float) -> float:
    return math.inf if x > _LARGEST_LOG else math.exp(x)
