"""The probability of each token of a text, and perplexity and the other totals over them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nce_lm.config.schema import Context
from nce_lm.corpus.encoding import EncodedText
from nce_lm.corpus.vocabulary import OUT_OF_VOCABULARY, Vocabulary
from nce_lm.models.gate import Mixture
from nce_lm.models.language_model import LanguageModel
from nce_lm.ngrams.keys import words_before
from nce_lm.objectives.words import word_scores
from nce_lm.progress import Update, ignore
from nce_lm.runs.trained_model import TrainedModel
from nce_lm.runtime.device import Runtime
from nce_lm.scoring.histories import hidden_vectors
from nce_lm.scoring.moments import Moments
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


class ScoredTokens(NamedTuple):
    places: NDArray[np.intp]  # in the text
    log_probs: NDArray[np.float64]
    log_z: NDArray[np.float64]
    mixture: Mixture | None  # if the model has counts


@dataclass(frozen=True)
class Evaluator:
    model: LanguageModel
    vocabulary: Vocabulary
    context: Context
    runtime: Runtime
    oov_penalty: bool = True
    normaliser: Normaliser | None = None  # exact, unless another is given

    @classmethod
    def of(
        cls, trained: TrainedModel, runtime: Runtime, normaliser: Normaliser | None = None
    ) -> "Evaluator":
        """With the model's own settings."""
        context, penalty = trained.config.model.context, trained.config.eval.oov_penalty
        return cls(trained.model, trained.vocabulary, context, runtime, penalty, normaliser)

    def __call__(
        self,
        text: EncodedText,
        update: Update = ignore,
        observers: Sequence[Callable[[Mixture], None]] = (),
    ) -> Evaluation:
        log_z, ranks = Moments(), self.runtime.ranks
        oov = lines = 0
        nats = known_nats = 0.0
        was_training = self.model.training
        self.model.eval()
        try:
            for scored in self.score_tokens(text):
                ids = text.ids[scored.places]
                known = ids != OUT_OF_VOCABULARY
                oov += int(np.count_nonzero(~known))
                lines += int(np.count_nonzero(ids == self.vocabulary.end_id))
                nats -= float(scored.log_probs.sum())
                known_nats -= float(scored.log_probs[known].sum())
                log_z.add(scored.log_z)
                if scored.mixture:
                    for observe in observers:
                        observe(scored.mixture)
                update(log_z.count * ranks.count)
        finally:
            self.model.train(was_training)
        log_z = sum(ranks.gather(log_z), Moments())
        oov, lines, nats, known_nats = map(
            sum, zip(*ranks.gather((oov, lines, nats, known_nats)), strict=True)
        )
        return Evaluation(
            perplexity=perplexity_of(nats, log_z.count),
            perplexity_known=perplexity_of(known_nats, max(log_z.count - oov, 1)),
            bits_per_byte=nats / math.log(2) / text.byte_count,
            tokens=log_z.count,
            oov=oov,
            lines=lines,
            log_z_mean=log_z.mean,
            log_z_sd=log_z.sd,
        )

    @torch.no_grad()
    def score_tokens(self, text: EncodedText) -> Iterator[ScoredTokens]:
        """Every token once, in any order, on one of the ranks. Each runs the whole network, since a
        history cannot be cut and ln Z is most of the work. The model must be in evaluation mode.
        """
        model, vocabulary, runtime = self.model, self.vocabulary, self.runtime
        normaliser = self.normaliser or Exact(model, runtime)
        penalty = math.log(vocabulary.oov_divisor) if self.oov_penalty else 0.0
        for hidden, places in hidden_vectors(model, text, vocabulary, self.context, runtime):
            if runtime.ranks.count > 1:
                own = slice(runtime.ranks.rank, None, runtime.ranks.count)
                hidden, places = hidden[own], places[own]
                if not len(places):
                    continue
            ids = text.ids[places]
            targets = runtime.tensor(vocabulary.known(ids)).long()
            scores = word_scores(hidden, targets, model.lookup)
            log_z, mixture = normaliser(hidden, targets, scores), None
            if model.gate:
                before = words_before(text.ids, places, model.ngrams.lengths, vocabulary.end_id)
                evidence = model.ngrams.evidence(runtime.tensor(vocabulary.known(before)), targets)
                mixture = model.gate(hidden, evidence, scores - log_z)
            log_probs = _doubles(mixture.log_probs if mixture else scores - log_z)
            log_probs -= penalty * (ids == OUT_OF_VOCABULARY)
            yield ScoredTokens(places, log_probs, _doubles(log_z), mixture)


def _doubles(tensor: Tensor) -> NDArray[np.float64]:
    return tensor.cpu().double().numpy()


def unigram_perplexity(text: EncodedText, vocabulary: Vocabulary) -> float:
    """The `perplexity_known` of the words' frequencies alone."""
    costs = -np.log(vocabulary.unigram())
    nats = tokens = 0.0
    for ids in text.blocks():
        known = ids[ids != OUT_OF_VOCABULARY]
        nats, tokens = nats + costs[known].sum(), tokens + len(known)
    return math.exp(nats / tokens)


def perplexity_of(nats: float, tokens: int) -> float:
    if not tokens:
        return math.nan
    return math.inf if nats / tokens > _LARGEST_LOG else math.exp(nats / tokens)
