"""From a user's files to a corpus that is ready to train on, by way of the cache."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from nce_lm.base import units
from nce_lm.base.arrays import Doubles, Integers
from nce_lm.base.errors import NceLmError, log
from nce_lm.base.progress import task
from nce_lm.base.system import as_json, cache_folder
from nce_lm.base.workers import cached_property
from nce_lm.config.schema import Config, Context
from nce_lm.io.clean import LINE_END, CleanText
from nce_lm.io.cleaning import Damage
from nce_lm.io.files import Source, name_of, total_size
from nce_lm.io.lines import read_text
from nce_lm.io.records import Opened
from nce_lm.text import cache
from nce_lm.text.coverage import HIGH_OOV_RATE
from nce_lm.text.definitions import (
    as_decoded,
    bpe_size,
    chosen,
    find_definition,
    learn_definition,
    make_tokenizer,
)
from nce_lm.text.encoding import EncodedText, WordCounter, encode
from nce_lm.text.phrases import find_phrases
from nce_lm.text.repeats import thinned
from nce_lm.text.secrets.replacing import replace_secrets
from nce_lm.text.tokenizers import Tokenizer
from nce_lm.text.vocabulary import (
    LONG_WORD,
    MAX_WORD_LENGTH,
    OUT_OF_VOCABULARY,
    Vocabulary,
    read_word_list,
    unigram_of,
)

# Held-out text is measured in bytes, so that it is the same text for every tokenizer.
HELD_OUT_SHARE = 0.05
MAX_HELD_OUT_BYTES = 200_000
MIN_BYTES_TO_HOLD_OUT = 1000

_LONG_WORD_BYTES = 30

Thinning = Literal["exact", "near"] | None  # which copies of lines are dropped


@dataclass(frozen=True)
class Corpus:
    text: EncodedText
    tokenizer: Tokenizer
    vocabulary: Vocabulary
    held_out: Path | None  # clean text
    held_out_lengths: list[int]
    has_own_vocabulary: bool
    repeats: float | None  # the share of the text as it was given that repeats an earlier line
    replaced: float | None  # the share that looked like secrets, if those were replaced
    key: str  # names the text and the settings that it was prepared with
    identity: str  # the same, as a run that is resumed would name them

    @cached_property
    def counts(self) -> Integers:
        """In this text. A vocabulary from another run has that run's counts."""
        if self.has_own_vocabulary:
            return self.vocabulary.counts
        size = len(self.vocabulary)
        return sum(
            (np.bincount(ids, minlength=size) for ids in self.text.blocks()),
            np.zeros(size, np.int64),
        )

    @property
    def unigram(self) -> Doubles:
        return unigram_of(self.counts)


@dataclass(frozen=True)
class _Recipe:
    """All that decides the result, besides the text."""

    config: Config
    hold_out: bool
    thins: Thinning
    definition: str | None
    word_list: list[str] | None
    vocabulary: Vocabulary | None = None
    adds_words: bool = False
    # These two shape the subwords. A resumed run brings its own, so they do not name its corpus.
    own_definition: str | None = None
    bpe_size: int = 0
    replaces_secrets: bool = False

    def key(self) -> str:
        text, vocabulary = self.config.text, self.config.vocabulary
        return cache.key_of(
            [self.definition or text.tokenizer, text.lowercase, text.unk],
            [vocabulary.min_count, vocabulary.max_size, self.word_list],
            self.hold_out,
            *([self.vocabulary.table.decode(), self.vocabulary.folded] if self.vocabulary else []),
            *(["thinned"] if self.thins else []),
            *(["of near copies"] if self.thins == "near" else []),
            *(["reversed"] if text.reverse else []),
            *(["normalised"] if text.normalise else []),
            *(["phrases"] if text.phrases else []),
            *(["grown"] if self.adds_words else []),
            *(["without secrets"] if self.replaces_secrets else []),
        )


def prepare(
    sources: Sequence[Source],
    config: Config,
    *,
    hold_out: bool,
    thins: Thinning = None,
    replaces_secrets: bool = False,
    context: Context = "line",
    lexicon: tuple[Tokenizer, Vocabulary] | None = None,
    lexicon_file: Path | None = None,
    adds_words: bool = False,
    own_definition: str | None = None,
    for_vectors: bool = False,
    workers: int = 1,
    stack: ExitStack | None = None,
) -> Corpus:
    """Return the corpus of those sources, from the cache if it is there.

    `lexicon` is another run's, to read the text with, and `lexicon_file` is where it came from.
    `adds_words` lets it grow. The corpus's files stay in the cache at least until `stack` closes.
    """
    if lexicon:
        recipe = _Recipe(
            config, hold_out, thins, lexicon[0].definition, None, lexicon[1], adds_words
        )
    else:
        words = None
        if config.vocabulary.file:
            words = read_word_list(config.vocabulary.file)
            lexicon_file = Path(config.vocabulary.file)
        found = find_definition(config.text, config.vocabulary)
        own = own_definition or (found and as_decoded(found))
        recipe = _Recipe(config, hold_out, thins, found, words, own_definition=own)
    recipe = replace(recipe, replaces_secrets=replaces_secrets)

    room = cache.most_bytes()
    cache.forget_stale_text()
    with ExitStack() as own_stack, cache.using_cache() as folder:
        lease = (stack or own_stack).enter_context(cache.leasing())
        origin = cache.file_states(sources, [lexicon_file] if lexicon_file else [])
        fingerprint = cache.fingerprint(sources)
        budget = recipe.own_definition, for_vectors, bpe_size(config, total_size(sources) or 0)
        shortcut_key = cache.key_of(
            fingerprint, asdict(config.input), context, recipe.key(), budget
        )
        key = _follow_shortcut(shortcut_key, sources, config, lease) if fingerprint else None
        if key:
            log.info(f"Found the prepared corpus in the cache, {folder}")
        else:
            reading = read_text(sources, config.input, config.text, workers, folder, context)
            with reading as (text, damage):
                _refuse_too_small(text, sources, hold_out)
                key = _make_entry(text, recipe, for_vectors, workers, lease)
            if fingerprint and fingerprint == cache.fingerprint(sources):
                counts = [damage.replaced_bytes, damage.skipped_lines]
                cache.write_shortcut(shortcut_key, {"entry": key, "damage": counts})
            if origin:
                log.info(f"Cached the prepared corpus in {folder} (safe to delete)")
        cache.record_origin(key, origin)
        cache.tidy(key, room)
        return _load(folder / key, config)


def _follow_shortcut(
    shortcut_key: str, sources: Sequence[Source], config: Config, lease: Callable[[str], None]
) -> str | None:
    """Return the key of the entry that it leads to, and warn as reading the files did."""
    match cache.read_shortcut(shortcut_key):
        case {"entry": str(key), "damage": [int(replaced), int(skipped)]} if key.isalnum():
            lease(key)
            if cache.find_entry(key):
                Damage(replaced, skipped).warn(sources)
                Opened(sources[0], config.input)  # for any warning of what it seems to be
                return key
    return None


def _make_entry(
    text: CleanText, recipe: _Recipe, for_vectors: bool, workers: int, lease: Callable[[str], None]
) -> str:
    """Return the key of the text's entry in the cache, which is built unless it is there."""
    config = replace(recipe.config, text=chosen(recipe.config, text, for_vectors))
    recipe = replace(recipe, config=config)
    if config.text.tokenizer == "bpe" and not (recipe.vocabulary or recipe.own_definition):
        recipe = replace(recipe, bpe_size=bpe_size(config, text.size))
    digest = text.digest()
    identity = cache.key_of(digest, recipe.key())
    key = cache.key_of(identity, recipe.own_definition, recipe.bpe_size)
    lease(key)
    if cache.find_entry(key):
        return key
    with cache.new_entry(key) as draft, ExitStack() as stack:
        facts: dict[str, object] = {"identity": identity}
        if recipe.thins:
            thinning = thinned(text, draft, near=recipe.thins == "near")
            kept, facts["repeats"] = stack.enter_context(thinning)
            facts["dropped"] = 1 - kept.size / text.size
            text = kept
        _build(text, digest, recipe, facts, draft, workers)
    return key


def open_prepared(key: str, config: Config) -> Corpus:
    """What another rank has prepared."""
    if not (entry := cache.find_entry(key)):
        raise NceLmError(
            f"the corpus that rank 0 prepared is not in this machine's {cache_folder()}. "
            "Set NCE_LM_CACHE to a folder that all the machines share."
        )
    return _load(entry, config)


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


def _refuse_unspaced(counts: dict[str, int], vocabulary: Vocabulary, size: int) -> None:
    """Where a line is one word, or words are very long, and they never recur."""
    words = sum(counts.values()) - (lines := counts[LINE_END])
    if size < MIN_BYTES_TO_HOLD_OUT or 1.1 * lines < words > size / _LONG_WORD_BYTES:
        return
    rows = zip(vocabulary.words, vocabulary.counts.tolist(), strict=True)
    unusable = (n for x, n in rows if x == vocabulary.unk or (n == 1 and len(x) > _LONG_WORD_BYTES))
    if sum(unusable) > 0.9 * words:
        raise NceLmError(
            f"the corpus seems to have no spaces: its {words:,} word{'s' * (words > 1)} in "
            f"{units.size(size)} hardly recur, or are too long, so there is nothing to learn. For "
            "DNA, or a script without spaces, use --tokenizer char or --tokenizer bpe."
        )


def _build(
    text: CleanText,
    digest: str,
    recipe: _Recipe,
    facts: dict[str, object],
    folder: Path,
    workers: int,
) -> None:
    config = recipe.config
    lengths = []
    if recipe.hold_out:
        budget = min(int(HELD_OUT_SHARE * text.size), MAX_HELD_OUT_BYTES)
        held_out = text.sample(budget, parts=min(100, 1 + budget // 500))
        lengths = held_out.save(folder / "held-out.txt")
        text = text.without(held_out)
    if recipe.replaces_secrets:
        facts = facts | {"replaced": round(replace_secrets(text, workers), 6)}
    definition = recipe.own_definition or recipe.definition
    if recipe.bpe_size:
        with task("Learning subwords"):
            definition = learn_definition(config, text, recipe.bpe_size)
    if config.text.phrases and not definition:
        definition = find_phrases(config.text, config.vocabulary.min_count, text, workers)
    tokenizer = make_tokenizer(config.text, definition)
    counter = WordCounter()
    with (folder / cache.IDS).open("wb+") as file:
        encoded = encode(text, tokenizer, counter.number, file, workers)
        with task("Building the vocabulary"):
            counts = counter.counts(file)
            vocabulary = _build_vocabulary(counts, tokenizer, recipe)
            if tokenizer.gives_words and not (recipe.vocabulary or recipe.word_list):
                _refuse_unspaced(counts, vocabulary, text.size)
            counter.renumber(file, vocabulary)
    np.save(folder / "documents.npy", encoded.documents)
    (folder / "vocabulary.tsv").write_bytes(vocabulary.table)
    if definition:
        (folder / "tokenizer.json").write_bytes(definition.encode())
    long_words = sum(count for token, count in counts.items() if token.startswith(LONG_WORD))
    facts = facts | {
        "tokenizer": config.text.tokenizer,
        "bytes": text.size,
        "folded": vocabulary.folded,
        "long_words": long_words,
        "held_out_lengths": lengths,
    }
    if recipe.vocabulary:
        unknown = np.array([*counts.values()])[vocabulary.ids_of(counts) == OUT_OF_VOCABULARY]
        facts["oov"] = int(unknown.sum())
    if recipe.adds_words:
        given = replace(recipe, vocabulary=vocabulary, definition=definition, adds_words=False)
        facts |= {"identity": cache.key_of(digest, given.key()), "has_grown": True}
    (folder / "facts.json").write_text(as_json(facts))


def _build_vocabulary(counts: dict[str, int], tokenizer: Tokenizer, recipe: _Recipe) -> Vocabulary:
    if inherited := recipe.vocabulary:
        if not recipe.adds_words:
            return inherited
        config = recipe.config.vocabulary
        own = Vocabulary.build(counts, tokenizer.unk, replace(config, max_size=None))
        return inherited.with_words_of(own, config.max_size)
    listed = tokenizer.inventory or None
    if recipe.word_list:
        listed = [tokenizer.spelling_of(word) for word in recipe.word_list]
    build = partial(Vocabulary.build, unk=tokenizer.unk, config=recipe.config.vocabulary)
    if not (recipe.word_list and tokenizer.config.normalise):
        return build(counts, listed=listed)
    # The list may spell with another apostrophe than the corpus does.
    first, merged = replace(build(counts, listed=listed), takes_respellings=True), Counter[str]()
    for word, count in counts.items():
        merged[first.words[first.respellings[word]] if word in first.respellings else word] += count
    return replace(build(merged, listed=listed), takes_respellings=True)


def _load(folder: Path, config: Config) -> Corpus:
    facts = json.loads((folder / "facts.json").read_bytes())
    if count := facts["long_words"]:
        log.warning(
            f"{count:,} of the corpus's words are over {MAX_WORD_LENGTH} characters long (URLs, "
            "base64, or a script without spaces?) and count as unknown words. "
            "--tokenizer bpe or char would split them."
        )
    if facts.get("dropped"):
        (log.warning if facts["dropped"] > 0.1 else log.info)(
            f"{facts['repeats']:.0%} of the corpus repeats earlier lines, exactly or nearly. "
            f"Thinning them out leaves {1 - facts['dropped']:.0%} of the text. To train on all of "
            "it, set train.repeats to keep."
        )
    if facts.get("replaced"):
        log.info(
            f"{facts['replaced']:.2%} of the corpus looks like secrets that only one line has, and "
            "is replaced with made-up text (train.secrets)"
        )
    definition, held_out = folder / "tokenizer.json", folder / "held-out.txt"
    rules = config.text
    rules = replace(rules, tokenizer=facts["tokenizer"]) if rules.tokenizer == "auto" else rules
    tokenizer = make_tokenizer(
        rules, definition.read_bytes().decode() if definition.exists() else None
    )
    table = (folder / "vocabulary.tsv").read_bytes().decode()
    ids = np.memmap(folder / cache.IDS, np.int32, "r")
    if (share := facts.get("oov", 0) / len(ids)) > HIGH_OOV_RATE:
        cure = (
            "lower --min-count or raise --max-vocab" if "has_grown" in facts else "give --add-words"
        )
        log.warning(
            f"{share:.0%} of the corpus is outside the vocabulary of --init-from, and is read "
            f"only as {tokenizer.unk}. If the text is tokenised alike, {cure}."
        )
    return Corpus(
        EncodedText(ids, np.load(folder / "documents.npy"), facts["bytes"]),
        tokenizer,
        Vocabulary(table.encode(), tokenizer.unk, facts["folded"], config.text.normalise),
        held_out if held_out.exists() else None,
        facts["held_out_lengths"],
        "oov" not in facts,
        facts.get("repeats"),
        facts.get("replaced"),
        folder.name,
        facts["identity"],
    )
