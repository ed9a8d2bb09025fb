"""A loaded language model, as plain data. `loading` makes one, and a backend computes with it.

Nothing here changes once it is made. To get a pruned or a quantised model, `dataclasses.replace`
its fields.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nce_lm.base.properties import cached_property
from nce_lm.config.schema import Config
from nce_lm.lm.ngrams.trie import Trie
from nce_lm.storage.stored_model import StoredModel
from nce_lm.storage.tensors import Arrays
from nce_lm.text.tokenizers import Tokenizer
from nce_lm.text.vocabulary import Vocabulary, detect_letter_case


@dataclass(frozen=True)
class Calibration:
    """How ln Z was spread on the held-out text, and how far off each quick estimate of it was.

    The figures are in nats. The fields' names are keys of a run's report.
    """

    tokens: int  # How many were measured.
    log_z_mean: float
    log_z_sd: float
    shortlist_size: int
    shortlist_error_mean: float
    shortlist_error_sd: float
    log_z_constant: float  # The constant that leaves the perplexity as it is, if used for ln Z.
    # For a model with an ln Z head: the error in a token's cost, and in a line's mean cost.
    learnt_error_mean: float | None = None
    learnt_error_sd: float | None = None
    learnt_line_error_sd: float | None = None


@dataclass(frozen=True, eq=False)
class _TextModel:
    """What a single model and a mixture both have: a way of reading text."""

    source: StoredModel  # Where it was loaded from, which also has its report and held-out text.
    config: Config
    tokenizer: Tokenizer
    vocabulary: Vocabulary

    @cached_property
    def letter_case(self) -> str | None:
        """The case of its corpus, "lower" or "upper", or None if the corpus had both."""
        tokens = self.vocabulary.attested_words
        if self.tokenizer.has_word_tokens:
            return detect_letter_case(tokens)
        # A subword's name may not show its case, so look at the text that it stands for.
        return detect_letter_case(self.tokenizer.appended_texts(tokens))


@dataclass(frozen=True, eq=False)
class LanguageModel(_TextModel):
    """A network, with the n-gram counts that its gate mixes in. `nn/model.py` has the formulas."""

    weights: Arrays  # By their names in torch. An exported file's tables are still quantised.
    counts: Trie | None = None
    # The arrays "vectors" and "offsets". ln Z is about logsumexp(hidden @ vectors.T + offsets).
    log_z_head: Arrays | None = None
    # How often each word is expected, if further training has made the vocabulary's counts stale.
    word_frequencies: NDArray[np.floating] | None = None
    calibration: Calibration | None = None  # None until the run has been evaluated.

    @property
    def order(self) -> int:
        """The length of the longest n-grams that were counted, or 1 for a network alone."""
        return self.config.model.ngrams or 1


@dataclass(frozen=True, eq=False)
class KenlmModel:
    """An ARPA or KenLM file, as the `kenlm` module has loaded it. It serves only in a mixture."""

    ngrams: Any  # A kenlm.Model.
    vocabulary: Vocabulary
    snapshot_owner: object  # It keeps alive the copy of the file that KenLM has mapped.

    @property
    def order(self) -> int:
        """The length of its longest n-grams."""
        return int(self.ngrams.order)


class Member(NamedTuple):
    """One model of a mixture."""

    model: LanguageModel | KenlmModel
    weight: float


@dataclass(frozen=True, eq=False)
class Mixture(_TextModel):
    """The weighted mean of several models' probabilities. Its vocabulary has the words of all."""

    members: list[Member]

    @property
    def order(self) -> int:
        """The length of the longest n-grams that any member has."""
        return max(member.model.order for member in self.members)

    def with_models(self, models: Sequence[LanguageModel | KenlmModel]) -> "Mixture":
        """Return a copy whose members are those models, with the same weights."""
        pairs = zip(models, self.members, strict=True)
        return replace(self, members=[Member(model, old.weight) for model, old in pairs])


# Whatever a user can name with --model, to score text with.
ScoringModel = LanguageModel | Mixture


def language_models_in(model: ScoringModel) -> list[LanguageModel]:
    """Return a single model itself, or the members of a mixture that are not KenLM's."""
    if isinstance(model, LanguageModel):
        return [model]
    return [member.model for member in model.members if isinstance(member.model, LanguageModel)]


def joint_vocabulary(models: Sequence[LanguageModel | KenlmModel], unk: str) -> Vocabulary:
    """Return the vocabulary of a mixture of those models, in which <unk> is spelt as `unk`.

    A word's frequency is its mean frequency in the models that have it.
    """
    frequencies: dict[str, list[float]] = {}
    for model in models:
        vocabulary = model.vocabulary
        for word, frequency in zip(vocabulary.words, vocabulary.unigram().tolist(), strict=True):
            joint_word = unk if word == vocabulary.unk else word
            frequencies.setdefault(joint_word, []).append(frequency)
    means = {word: sum(values) / len(values) for word, values in frequencies.items()}

    # KenLM's <unk> is any one unseen word, and a `LanguageModel`'s is all of them together. So only
    # the latter says how often a word is unknown. The lowest of those frequencies is taken, since
    # the mixture knows every word that any member knows.
    native = [model.vocabulary for model in models if isinstance(model, LanguageModel)]
    if native:
        means[unk] = min(vocabulary.unigram()[vocabulary.unk_id] for vocabulary in native)
    num_folded = max((vocabulary.num_folded_words for vocabulary in native), default=0)
    probabilities = np.array(list(means.values()))
    return Vocabulary.from_probabilities(list(means), probabilities, unk, num_folded)
