"""`nce-lm export --format arpa`: Kneser-Ney on the counts, improved by the network, and pruned."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nce_lm.base import units
from nce_lm.base.arrays import Doubles, Ids
from nce_lm.base.compression import open_compressed
from nce_lm.base.errors import ConfigError, log
from nce_lm.base.progress import progress_task
from nce_lm.base.properties import cached_property
from nce_lm.config.schema import InputConfig
from nce_lm.devices.limits import allowed_memory
from nce_lm.io.files import Source
from nce_lm.io.outputs import OutputFile
from nce_lm.io.symbols import END
from nce_lm.lm.backends.base import Backend
from nce_lm.lm.backends.choosing import make_backend
from nce_lm.lm.backends.mixture import MixtureBackend
from nce_lm.lm.backends.network import NetworkBackend
from nce_lm.lm.export.distillation import Teacher, sample_text
from nce_lm.lm.export.members import exportable_members
from nce_lm.lm.export.packing import judging_text, sample_for, without_rare
from nce_lm.lm.model import LanguageModel, Mixture, ScoringModel
from nce_lm.lm.ngrams.arpa import format_arpa
from nce_lm.lm.ngrams.backoff import BackoffModel, NgramIndex, NgramWords
from nce_lm.lm.ngrams.blending import Blend, Blender
from nce_lm.lm.ngrams.counting import count_ngrams
from nce_lm.lm.ngrams.counts import NONE
from nce_lm.lm.ngrams.kneser_ney import IndexedCounts
from nce_lm.lm.ngrams.trie import Trie
from nce_lm.storage.stored_model import StoredModel
from nce_lm.text.subwords import SubwordTokenizer

_USUAL_ORDER, _KENLM_ORDERS, _MOST_ORDER = 3, range(2, 7), 8
_SAMPLED_TOKENS = 100_000, 10_000_000  # twice the corpus, within these
_BYTES_PER_NGRAM = 200  # of memory
_NEMO_OFFSET = 100
_IDS = 1 << 16  # that are looked up at once
_FITTED_TOKENS = 20_000
_TRIES_TO_FILL, _FULL = 4, 0.97


@dataclass(frozen=True)
class _Ranked:
    """A model with n-grams to spare."""

    model: BackoffModel
    unigram: Doubles
    ngrams: int  # how many it is to have, beyond the words

    def best(self, count: float) -> BackoffModel:
        """At most that many n-grams."""
        if count >= len(self._falling):
            return self.model
        return self.model.subset([x > self._falling[max(int(count), 0)] for x in self._worths])

    @cached_property
    def _worths(self) -> list[Doubles]:
        return self.model.pruning_costs(self.unigram)

    @cached_property
    def _falling(self) -> Doubles:
        return -np.sort(-np.concatenate([np.zeros(0), *self._worths[1:]]))


def export_arpa(
    engine: Backend,
    target: OutputFile,
    order: int | None = None,
    max_size: int | None = None,
    valid: Sequence[Source] = (),
    reading: InputConfig = InputConfig(),  # noqa: B008
    keep_rare: bool = False,
    for_nemo: bool = False,
) -> dict[str, Any]:
    """Returns what `export --json` prints."""
    run, path, ids, whole = engine.model.source, target.path, None, engine.model
    order = _checked_order(whole, order)
    names = _nemo_names(run) if for_nemo else {}
    open_compressed(Path(os.devnull), path.suffix).close()  # which may refuse the ending
    with target.writing() as draft:
        engine = (
            engine if keep_rare else make_backend(without_rare(whole, draft.parent), engine.compute)
        )
        _refuse_if_too_large(engine.model, order)
        vocabulary = engine.model.vocabulary
        if valid or run.splits():
            with judging_text(whole, valid, reading) as (text, _):
                ids = vocabulary.replace_oov(sample_for(engine.model, text).ids)
        else:
            log.info(f"{run.path} has no held-out text. With --valid, its network would help.")
        convert = _of_mixture if isinstance(engine, MixtureBackend) else _of_model
        ranked, plain = convert(engine, whole, order, ids, draft.parent)
        with progress_task("Writing"):
            words = [names.get(x, x) for x in vocabulary.words]
            model = _written_within(max_size or math.inf, ranked, words, draft, path.suffix)
    if not (run.tokenizer.has_word_tokens or for_nemo):
        log.info("Its words are the model's subwords, so text for it must be cut into those.")
    counts = [len(keys) + (not level) for level, keys in enumerate(model.index.keys)]
    facts = {"path": str(path), "bytes": path.stat().st_size, "order": order}
    perplexity = (
        None if ids is None else model.perplexity(_ngrams_of(ids, order, vocabulary.end_id))
    )
    figures = {"perplexity": perplexity, "perplexity_kneser_ney": plain}
    return facts | {"ngrams": sum(counts), "ngrams_by_order": counts} | figures


def _of_model(
    engine: Backend, whole: ScoringModel, order: int, ids: Ids | None, folder: Path
) -> tuple[_Ranked, float | None]:
    """And the perplexity that the counts alone would give. `whole` still has the rare n-grams."""
    assert isinstance(engine, NetworkBackend) and isinstance(whole, LanguageModel)
    vocabulary = engine.model.vocabulary
    counts = engine.model.counts or _sampled_counts(engine, order, folder)
    with progress_task("Smoothing"):
        tallies = IndexedCounts.from_trie(counts, order)
        plain = Blender.from_counts(tallies).build_model(Blend())
    ranked = partial(_Ranked, unigram=vocabulary.unigram(), ngrams=plain.index.num_ngrams)
    if ids is None:
        return ranked(plain), None
    before = plain.perplexity(rows := _ngrams_of(ids, order, vocabulary.end_id))
    if not plain.index.num_ngrams:
        return ranked(plain), before
    soft_targets = _taught(engine, whole, tallies)
    with progress_task("Blending"):
        blend = soft_targets.fit_blend(_ngrams_of(ids[:_FITTED_TOKENS], order, vocabulary.end_id))
        improved = ranked(soft_targets.build_model(blend))
        after = improved.best(improved.ngrams).perplexity(rows)
    return improved if after < before else ranked(plain), before


def _taught(engine: NetworkBackend, whole: LanguageModel, tallies: IndexedCounts) -> Blender:
    counted = tallies.index
    teacher, levels = Teacher(engine, tallies), range(1, counted.order)
    with progress_task("Finding new bigrams", 1) as update:
        rows = [[counted.ngram_words(level)] for level in levels]
        new = teacher.new_bigrams(update)
        if counts := whole.counts:  # none that was left out may come back
            own = engine.model.vocabulary.map_ids_to(whole.vocabulary)[new].T.ravel()
            times = (
                counts.look_up(x).ngram_count[0, 1::2]
                for x in np.split(own, range(_IDS, len(own), _IDS))
            )
            new = new[:, np.concatenate([*times]) == 0]
        rows[0].append(new)
        listing = NgramIndex.build(counted.vocabulary_size, counted.end_id, rows)
        tallies, taught = tallies.reindexed(listing), [np.zeros(counted.vocabulary_size)]
    for level in levels:
        with progress_task(f"Asking the network about {level + 1}-grams", 1) as update:
            taught.append(teacher.chances(listing, level, update))
        engine.refuse_non_finite(float(taught[-1].sum()))
    return Blender.from_counts(tallies, taught)


def _sampled_counts(engine: NetworkBackend, order: int, folder: Path) -> Trie:
    vocabulary, (fewest, most) = engine.model.vocabulary, _SAMPLED_TOKENS
    tokens = min(max(2 * engine.model.source.manifest["corpus_tokens"], fewest), most)
    with progress_task("Sampling text", tokens) as update:
        ids = sample_text(engine, tokens, update)
    shape = max(order, 2), vocabulary.end_id, len(vocabulary)
    return count_ngrams(ids, *shape, threads=engine.compute.threads, folder=folder)


def _of_mixture(
    engine: Backend, whole: ScoringModel, order: int, ids: Ids | None, folder: Path
) -> tuple[_Ranked, None]:
    """Any n-gram that a part lists gets the mixture of the parts' probabilities."""
    assert isinstance(engine, MixtureBackend) and isinstance(whole, Mixture)
    joint, parts = engine.model.vocabulary, engine.members
    models, rows = [], [list[NgramWords]() for _ in range(1, order)]
    for uncut, part in zip(exportable_members(whole), parts, strict=True):
        member = part.backend
        assert isinstance(member, NetworkBackend)
        own = min(order, member.model.config.model.ngrams or order)
        ranked, _ = _of_model(
            member, uncut, own, None if ids is None else part.member_ids[ids], folder
        )
        models.append(model := ranked.best(ranked.ngrams))
        for level in range(1, own):
            rows[level - 1].append(
                member.model.vocabulary.map_ids_to(joint)[model.index.ngram_words(level)]
            )
    with progress_task("Mixing"):
        listing, chances = NgramIndex.build(len(joint), joint.end_id, rows), []
        for ngrams in map(listing.ngram_words, range(order)):
            chances.append(np.zeros(ngrams.shape[1]))
            for (_, weight), part, model in zip(whole.members, parts, models, strict=True):
                shares = weight * np.exp(part.log_fractions)[ngrams[-1]]
                chances[-1] += shares * model.predict(part.member_ids[ngrams])
    return _Ranked(BackoffModel(listing, chances), joint.unigram(), listing.num_ngrams), None


def _written_within(
    size: float, ranked: _Ranked, words: list[str], path: Path, ending: str
) -> BackoffModel:
    """How well it compresses is known only once it is written."""

    def write(count: float) -> tuple[BackoffModel, int]:
        with open_compressed(path, ending) as file:
            file.writelines(format_arpa(model := ranked.best(count), words))
        return model, path.stat().st_size

    if size == math.inf:
        return write(ranked.ngrams)[0]
    if (least := write(0)[1]) > size:
        smallest = units.format_size_rounded_up(least)
        raise ConfigError(
            f"the words alone take {smallest} in this file, and would be a poor model. Raise "
            f"--max-size to at least {smallest}, or train with a lower --max-vocab."
        )
    count, tries = (size - least) / 25, 0
    while True:
        model, written = write(count := min(count, ranked.ngrams))
        is_enough = written > _FULL * size or count == ranked.ngrams or tries >= _TRIES_TO_FILL
        if written <= size and is_enough:
            return model
        count, tries = count * 0.99 * (size - least) / max(written - least, 1), tries + 1


def _nemo_names(run: StoredModel) -> dict[str, str]:
    """NeMo's subword decoders spell each token as one character, by its id."""
    if not isinstance(run.tokenizer, SubwordTokenizer) or run.config.text.tokenizer == "bpe":
        raise ConfigError(
            f"{run.path} lacks the recogniser's tokens, which NeMo goes by. Train with "
            "--tokenizer tokenizer.model, which is in the .nemo archive."
        )
    if max((ids := run.tokenizer.ids).values()) + _NEMO_OFFSET >= 0xD800:
        raise ConfigError(f"{run.path} has more tokens than NeMo's characters can spell.")
    marks = END, run.vocabulary.unk
    return {token: chr(_NEMO_OFFSET + n) for token, n in ids.items() if token not in marks}


def _checked_order(model: ScoringModel, order: int | None) -> int:
    run = model.source
    if run.config.text.reverse:
        raise ConfigError(
            f"{run.path} reads each line from its end, and an ARPA file is read from the start. "
            "Export a model that was trained without --reverse."
        )
    most = max(x.config.model.ngrams or _MOST_ORDER for x in exportable_members(model))
    order = min(_USUAL_ORDER, most) if order is None else order
    if not 1 <= order <= most:
        cause = f", since {run.path} has no longer counts" if most < _MOST_ORDER else ""
        raise ConfigError(f"--order must be from 1 to {most}{cause}.")
    if order not in _KENLM_ORDERS:
        log.warning("KenLM, as it is usually built, reads only orders from 2 to 6.")
    return order


def _refuse_if_too_large(model: ScoringModel, order: int) -> None:
    tries = [x.counts for x in exportable_members(model) if x.counts]
    if (
        needed := _BYTES_PER_NGRAM * sum(sum(x.level_sizes[:order]) for x in tries)
    ) > allowed_memory():
        raise ConfigError(
            f"an ARPA file of order {order} would need about {units.format_size(needed)} of "
            "memory to make, which is more than there is. Lower --order, or first export with a "
            "--max-size and convert that file."
        )


def _ngrams_of(ids: Ids, order: int, end_id: int) -> NgramWords:
    """That end at each token. None reaches back beyond the start of its line."""
    text = np.pad(ids, (order - 1, 0), constant_values=end_id)
    rows = np.array([text[at : at + len(ids)] for at in range(order)])
    for at in range(order - 3, -1, -1):
        rows[at, (rows[at + 1] == end_id) | (rows[at + 1] == NONE)] = NONE
    return rows
