"""From a user's files to a corpus that is ready to train on, by way of the cache."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nce_lm import units
from nce_lm.config.schema import Config
from nce_lm.corpus import cache
from nce_lm.corpus.clean_text import CleanText
from nce_lm.corpus.counting import Census
from nce_lm.corpus.encoding import encode, is_long_word
from nce_lm.corpus.prepared import Corpus, load_prepared
from nce_lm.corpus.reading.cleaning import Damage
from nce_lm.corpus.reading.reader import name_of, read, warn_of_damage
from nce_lm.corpus.reading.sources import Source
from nce_lm.corpus.tokenizers import Tokenizer, find_definition, learn_definition, make_tokenizer
from nce_lm.corpus.vocabulary import OUT_OF_VOCABULARY, Vocabulary
from nce_lm.corpus.word_list import read_word_list
from nce_lm.errors import NceLmError
from nce_lm.files import write_json, write_text
from nce_lm.progress import SILENT, Progress

# Held-out text is measured in bytes, so that it is the same text for every tokenizer.
HELD_OUT_SHARE = 0.05
MAX_HELD_OUT_BYTES = 200_000
MIN_BYTES_TO_HOLD_OUT = 1000

log = logging.getLogger(__name__)


class Lexicon(NamedTuple):
    """How another run reads text."""

    tokenizer: Tokenizer
    vocabulary: Vocabulary


@dataclass(frozen=True)
class _Recipe:
    """All that decides the result, besides the text."""

    config: Config
    hold_out: bool
    definition: str | None
    word_list: list[str] | None
    vocabulary: Vocabulary | None = None

    def key(self) -> str:
        text, vocabulary = self.config.text, self.config.vocabulary
        return cache.key_of(
            [self.definition or text.tokenizer, text.lowercase, text.unk],
            [vocabulary.min_count, vocabulary.max_size, self.word_list],
            self.hold_out,
            *([self.vocabulary.table(), self.vocabulary.folded] if self.vocabulary else []),
        )


def prepare(
    sources: Sequence[Source],
    config: Config,
    *,
    hold_out: bool,
    lexicon: Lexicon | None = None,
    workers: int = 1,
    progress: Progress = SILENT,
) -> Corpus:
    if lexicon:
        recipe = _Recipe(config, hold_out, lexicon.tokenizer.definition, None, lexicon.vocabulary)
    else:
        words = read_word_list(config.vocabulary.file) if config.vocabulary.file else None
        recipe = _Recipe(config, hold_out, find_definition(config.text, config.vocabulary), words)
    with cache.using_cache() as folder:
        fingerprint = cache.fingerprint(sources)
        shortcut_key = cache.key_of(fingerprint, asdict(config.input), recipe.key())
        match fingerprint and cache.read_shortcut(shortcut_key):
            case {"entry": str(key), "damage": [int(replaced), int(skipped)]} if (
                entry := cache.find_entry(key)
            ):
                warn_of_damage(Damage(replaced, skipped), sources)
                log.info(f"Found the prepared corpus in the cache, {folder}")
                return load_prepared(entry, config)
        with read(sources, config.input, workers, progress, folder) as (text, damage):
            _refuse_too_small(text, sources, hold_out)
            key = cache.key_of(text.digest(), recipe.key())
            if not cache.find_entry(key):
                with cache.new_entry(key) as draft:
                    _build(text, recipe, draft, workers, progress)
        if fingerprint and fingerprint == cache.fingerprint(sources):
            counts = [damage.replaced_bytes, damage.skipped_lines]
            cache.write_shortcut(shortcut_key, {"entry": key, "damage": counts})
        log.info(f"Cached the prepared corpus in {folder} (safe to delete)")
        return load_prepared(folder / key, config)


def _refuse_too_small(text: CleanText, sources: Sequence[Source], hold_out: bool) -> None:
    needed = MIN_BYTES_TO_HOLD_OUT if hold_out else 1
    if not text.size:
        least = f"{needed:,} bytes of text, or one word with --valid" if hold_out else "some text"
        raise NceLmError(
            f"{name_of(sources)} is empty: found 0 words. Training needs at least {least}."
        )
    if text.size < needed:
        words = len(b"".join(text.blocks()).split())
        raise NceLmError(
            f"{name_of(sources)} is too small to train on and hold text out: found {words:,} "
            f"words in {units.size(text.size)}, and at least {needed:,} bytes are needed. "
            "Add text, or give held-out text with --valid."
        )


def _build(
    text: CleanText, recipe: _Recipe, folder: Path, workers: int, progress: Progress
) -> None:
    config = recipe.config
    lengths = []
    if recipe.hold_out:
        budget = min(int(HELD_OUT_SHARE * text.size), MAX_HELD_OUT_BYTES)
        held_out = text.sample(budget, parts=min(100, 1 + budget // 500))
        lengths = held_out.save(folder / "held-out.txt")
        text = text.without(held_out)
    definition = recipe.definition or learn_definition(
        config.text, config.vocabulary, text, progress
    )
    tokenizer = make_tokenizer(config.text, definition)
    census = Census()
    with (folder / "ids.int32").open("wb+") as file:
        encoded = encode(text, tokenizer, census.number, file, workers, progress)
        with progress.task("Building the vocabulary", None):
            counts = census.counts(file)
            vocabulary = recipe.vocabulary or _build_vocabulary(counts, tokenizer, recipe)
            census.renumber(file, vocabulary)
    np.save(folder / "documents.npy", encoded.documents)
    write_text(folder / "vocabulary.tsv", vocabulary.table())
    if definition:
        write_text(folder / "tokenizer.json", definition)
    long_words = sum(counts[token] for token in filter(is_long_word, counts))
    facts = {
        "bytes": text.size,
        "folded": vocabulary.folded,
        "long_words": long_words,
        "held_out_lengths": lengths,
    }
    if recipe.vocabulary:
        unknown = np.array([*counts.values()])[vocabulary.ids_of(counts) == OUT_OF_VOCABULARY]
        facts["oov"] = int(unknown.sum())
    write_json(folder / "facts.json", facts)


def _build_vocabulary(counts: dict[str, int], tokenizer: Tokenizer, recipe: _Recipe) -> Vocabulary:
    listed = tokenizer.inventory or None
    if recipe.word_list:
        listed = [tokenizer.fold_case(word) for word in recipe.word_list]
    return Vocabulary.build(counts, tokenizer.unk, recipe.config.vocabulary, listed)
