"""Turns a language model, or a mixture, into a back-off n-gram model.

For a single model:

1. Its counts are smoothed by Kneser-Ney. A model without counts gets them from text that it writes.
2. The network adds some bigrams, and gives its own probability for every listed n-gram.
3. The two kinds of probability are blended, in the proportions that suit the held-out text.
4. The blend is pruned back to the first model's number of n-grams, and is used if it is better.

Without held-out text there is only the first step. A mixture's members are converted one by one.
Then every n-gram that any of them lists gets the weighted mean of their probabilities.

Throughout, `original` is the model as it was before redaction, and `held_out` has token ids with
<unk> in place of each unknown word.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Booleans, Doubles, Ids
from nce_lm.base.progress import progress_task
from nce_lm.lm.backends.base import Compute
from nce_lm.lm.backends.choosing import make_network_backend
from nce_lm.lm.backends.mixture import MemberBackend
from nce_lm.lm.backends.network import NetworkBackend
from nce_lm.lm.export.arpa.ranking import RankedModel
from nce_lm.lm.export.arpa.sampling import count_sampled_text
from nce_lm.lm.export.arpa.teacher import Teacher
from nce_lm.lm.export.members import exportable_members
from nce_lm.lm.model import LanguageModel, Mixture, ScoringModel
from nce_lm.lm.ngrams.backoff import BackoffModel
from nce_lm.lm.ngrams.blend_fitting import fit_blend
from nce_lm.lm.ngrams.blending import Blend, Blender
from nce_lm.lm.ngrams.counts import NONE
from nce_lm.lm.ngrams.indexing import NgramIndex, NgramWords
from nce_lm.lm.ngrams.kneser_ney import IndexedCounts
from nce_lm.lm.ngrams.trie import Trie
from nce_lm.text.vocabulary import Vocabulary

# A blend has only four numbers, so it is fitted to just the start of the held-out text.
_TOKENS_TO_FIT_BLEND = 20_000

# A new bigram must promise to save this many nats. After redaction the bar is higher: the network's
# best guesses were mostly seen once and may not come back, so the rest keep less of their promise.
# Both were tuned on the Penn Treebank, and the second also on the benchmark's `sotu` and `mix`.
_MIN_NATS_SAVED = 0.04
_MIN_NATS_SAVED_AFTER_REDACTION = 1.0


class Conversion(NamedTuple):
    """The result of converting a model."""

    ranked: RankedModel
    # On the held-out text, without the network. It is None for a mixture, or with no such text.
    kneser_ney_perplexity: float | None


class _ConvertedMember(NamedTuple):
    """A mixture's member as a back-off model, which still uses the member's own ids."""

    model: BackoffModel
    weight: float
    joint_ids: Ids  # The mixture's id for each of the member's words.
    member_ids: Ids  # The member's id for each of the mixture's words, or <unk> if it lacks one.
    # The words that it lacks divide its <unk> among them. This is the log of each word's fraction.
    log_fractions: Doubles


@dataclass(frozen=True)
class Converter:
    """Converts models, with those means of computing and that folder for temporary files."""

    compute: Compute
    scratch_folder: Path

    def convert(
        self, model: ScoringModel, original: ScoringModel, order: int, held_out: Ids | None
    ) -> Conversion:
        """Return a back-off model of that order which imitates the model or mixture."""
        originals = exportable_members(original)
        if isinstance(model, Mixture):
            return Conversion(self._convert_mixture(model, originals, order, held_out), None)
        network = make_network_backend(model, self.compute)
        return self._convert_single_model(network, originals[0], order, held_out)

    def _convert_single_model(
        self, network: NetworkBackend, original: LanguageModel, order: int, held_out: Ids | None
    ) -> Conversion:
        vocabulary = network.model.vocabulary
        trie = network.model.counts or count_sampled_text(network, order, self.scratch_folder)
        if held_out is None:
            return Conversion(_plain_kneser_ney(trie, order, vocabulary), None)
        held_out_ngrams = text_ngrams(held_out, order, vocabulary.end_id)
        if sum(trie.level_sizes[1:order]) == 0:
            plain = _plain_kneser_ney(trie, order, vocabulary)
            return Conversion(plain, plain.model.perplexity(held_out_ngrams))

        blended, plain_perplexity = _blend(network, original, trie, held_out_ngrams)
        with progress_task("Pruning"):
            blended_perplexity = blended.largest.perplexity(held_out_ngrams)
        if blended_perplexity < plain_perplexity:
            return Conversion(blended, plain_perplexity)
        del blended  # The plain model is made again, so that the two never share the memory.
        return Conversion(_plain_kneser_ney(trie, order, vocabulary), plain_perplexity)

    def _convert_mixture(
        self, mixture: Mixture, originals: list[LanguageModel], order: int, held_out: Ids | None
    ) -> RankedModel:
        joint = mixture.vocabulary
        weights = [member.weight for member in mixture.members]
        members = []
        for model, original, weight in zip(
            exportable_members(mixture), originals, weights, strict=True
        ):
            network = make_network_backend(model, self.compute)
            extended = MemberBackend(network, joint)
            member_order = min(order, model.config.model.ngrams or order)
            member_held_out = None if held_out is None else extended.member_ids[held_out]
            ranked, _ = self._convert_single_model(network, original, member_order, member_held_out)
            converted = _ConvertedMember(
                model=ranked.largest,
                weight=weight,
                joint_ids=model.vocabulary.map_ids_to(joint),
                member_ids=extended.member_ids,
                log_fractions=extended.log_fractions,
            )
            members.append(converted)
        with progress_task("Mixing"):
            mixed = _mix(members, joint, order)
        return RankedModel(mixed, joint.unigram(), mixed.index.num_ngrams)


def text_ngrams(ids: Ids, order: int, end_id: int) -> NgramWords:
    """Return the n-gram that ends at each token of a text, as [order, tokens].

    No n-gram reaches back beyond the <s> of its line. One that would is padded with NONE.
    """
    padded = np.pad(ids, (order - 1, 0), constant_values=end_id)
    ngrams = np.array([padded[position : position + len(ids)] for position in range(order)])
    # In the last row, `end_id` is the predicted </s>. In any other row it is <s>.
    for position in reversed(range(order - 2)):
        next_words = ngrams[position + 1]
        ngrams[position, (next_words == end_id) | (next_words == NONE)] = NONE
    return ngrams


def _plain_kneser_ney(trie: Trie, order: int, vocabulary: Vocabulary) -> RankedModel:
    with progress_task("Smoothing"):
        model = Blender.from_counts(IndexedCounts.from_trie(trie, order)).build_model(Blend())
    return RankedModel(model, vocabulary.unigram(), model.index.num_ngrams)


def _blend(
    network: NetworkBackend, original: LanguageModel, trie: Trie, held_out_ngrams: NgramWords
) -> tuple[RankedModel, float]:
    """Return the counts blended with the network, and the perplexity that they have without it."""
    vocabulary = network.model.vocabulary
    with progress_task("Smoothing"):
        counts = IndexedCounts.from_trie(trie, order=len(held_out_ngrams))
        blender = Blender.from_counts(counts)
        # Redaction may have dropped the ln Z head, but that still suits the words that are left.
        teacher = Teacher(network, counts, original.log_z_head)
        del counts  # to save memory
        plain_perplexity = blender.build_model(Blend()).perplexity(held_out_ngrams)
    num_ngrams = blender.index.num_ngrams

    blender = blender.with_bigrams(_find_new_bigrams(teacher, blender, vocabulary, original))
    network_probs = [np.zeros(len(vocabulary), np.float32)]  # Those of single words are not used.
    for level in range(1, blender.index.order):
        with progress_task(f"Asking the network about {level + 1}-grams", 1) as update:
            network_probs.append(teacher.ngram_probs(blender.index, level, update))
        network.refuse_non_finite(float(network_probs[-1].sum()))
    blender = replace(blender, network_probs=network_probs)

    with progress_task("Blending"):
        blend = fit_blend(blender, held_out_ngrams[:, :_TOKENS_TO_FIT_BLEND])
        model = blender.build_model(blend)
    return RankedModel(model, vocabulary.unigram(), num_ngrams), plain_perplexity


def _find_new_bigrams(
    teacher: Teacher, blender: Blender, vocabulary: Vocabulary, original: LanguageModel
) -> NgramWords:
    """Return the bigrams that the network would add. None that redaction dropped may come back."""
    min_nats_saved = _MIN_NATS_SAVED
    if original.counts and original.counts.level_sizes[1] > blender.index.level_sizes[1]:
        min_nats_saved = _MIN_NATS_SAVED_AFTER_REDACTION
    with progress_task("Finding new bigrams", 1) as update:
        bigrams = teacher.propose_bigrams(blender, min_nats_saved, update)
        if original.counts:
            original_ids = vocabulary.map_ids_to(original.vocabulary)
            bigrams = bigrams[:, _are_uncounted(original_ids[bigrams], original.counts)]
    return bigrams


def _are_uncounted(bigrams: NgramWords, counts: Trie) -> Booleans:
    """Return whether the trie lacks each bigram."""
    words = np.full((counts.order, bigrams.shape[1]), NONE, np.int32)
    words[:2] = bigrams
    _, bigram_counts = counts.find_ngrams(words)
    return np.asarray(bigram_counts == 0)


def _mix(members: Sequence[_ConvertedMember], joint: Vocabulary, order: int) -> BackoffModel:
    """Return a model that lists the n-grams of all the members, with their mean probabilities."""
    index = _index_ngrams_of_all(members, joint, order)
    probabilities = []
    for level in range(order):
        ngrams = index.ngram_words(level)
        mixed = np.zeros(ngrams.shape[1])
        for member in members:
            factors = member.weight * np.exp(member.log_fractions)[ngrams[-1]]
            mixed += factors * member.model.predict(member.member_ids[ngrams])
        probabilities.append(mixed)
    return BackoffModel(index, probabilities)


def _index_ngrams_of_all(
    members: Sequence[_ConvertedMember], joint: Vocabulary, order: int
) -> NgramIndex:
    ngrams_by_level: list[list[NgramWords]] = [[] for _ in range(1, order)]  # Bigrams come first.
    for member in members:
        index = member.model.index
        for level in range(1, index.order):
            ngrams_by_level[level - 1].append(member.joint_ids[index.ngram_words(level)])
    return NgramIndex.build(len(joint), joint.end_id, ngrams_by_level)
