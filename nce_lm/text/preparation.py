"""Goes from a user's files to a corpus that is ready to train on, by way of the corpus cache.

There are three ways to the corpus, from the quickest to the slowest:

1. The files and the settings are unchanged since an earlier run. A *shortcut* in the cache then
   names the entry, and the files are not read.
2. The files are read and cleaned, and an entry for that same text and those settings is found.
3. There is no such entry, so `building.py` builds it.
"""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import asdict, replace
from pathlib import Path

from nce_lm.base import units
from nce_lm.base.errors import NceLmError, log
from nce_lm.base.names import option, setting_name
from nce_lm.base.paths import cache_folder
from nce_lm.base.strings import format_count
from nce_lm.config.schema import Config, Context
from nce_lm.io.documents import CleanText
from nce_lm.io.files import Source, describe_sources, total_size
from nce_lm.io.raw_chunks import ErrorCounts
from nce_lm.io.records import RecordReader
from nce_lm.io.whole_files import read_clean_text
from nce_lm.text import cache
from nce_lm.text.auto_tokenizer import resolve_auto_tokenizer
from nce_lm.text.building import MIN_BYTES_TO_HOLD_OUT, build_corpus
from nce_lm.text.corpus import Corpus, load_corpus
from nce_lm.text.definitions import add_whisper_prefix_space, choose_bpe_size, find_definition
from nce_lm.text.recipe import Recipe, Thinning
from nce_lm.text.shortening import choose_prepared_bytes, shorten
from nce_lm.text.tokenizers import Tokenizer
from nce_lm.text.vocabulary import Vocabulary
from nce_lm.text.word_lists import read_word_list


def prepare_corpus(
    sources: Sequence[Source],
    config: Config,
    *,
    hold_out: bool,
    thinning: Thinning = None,
    replaces_secrets: bool = False,
    context: Context = "line",
    inherited: tuple[Tokenizer, Vocabulary] | None = None,
    inherited_file: Path | None = None,
    adds_words: bool = False,
    resumed_definition: str | None = None,
    for_vectors: bool = False,
    deadline: float | None = None,
    workers: int = 1,
    stack: ExitStack | None = None,
) -> Corpus:
    """Return the corpus of those sources, from the corpus cache if it is there.

    Args:
        hold_out: Whether to set some of the text aside for validation.
        thinning: Which copies of lines to drop.
        replaces_secrets: Whether to overwrite the keys and passwords that only one line has.
        context: What the model's history spans: a "line", or a "stream" of lines in a document.
        inherited: An earlier model's tokenizer and vocabulary, to encode the text with.
        inherited_file: The file that those came from. The cached corpus is dropped if it changes.
        adds_words: Whether this text's new words are added to the inherited vocabulary.
        resumed_definition: A resumed run's subwords or phrases, which are then not learnt again.
        for_vectors: Whether the tokenizer `auto` should suit word vectors.
        deadline: When the run must end, by `time.monotonic`. If that is too soon for the whole
            text, only a part is prepared. A given "train.prepared_bytes" decides that instead.
        workers: The number of threads or processes to use.
        stack: The corpus's files stay in the cache at least until this closes.
    """
    recipe = Recipe(config, hold_out, thinning, replaces_secrets, definition=None)
    vocabulary_file = inherited_file
    if inherited:
        tokenizer, vocabulary = inherited
        recipe = replace(
            recipe,
            definition=tokenizer.definition,
            inherited_vocabulary=vocabulary,
            adds_words=adds_words,
        )
    else:
        recipe = _read_word_list_and_definition(recipe, resumed_definition)
        if config.vocabulary.file:
            vocabulary_file = Path(config.vocabulary.file)

    max_cache_bytes = cache.read_size_limit()
    cache.remove_stale_entries()
    with ExitStack() as local_stack, cache.open_cache_folder() as folder:
        # `lease(key)` keeps other processes from dropping that entry, until the stack closes.
        lease = (stack or local_stack).enter_context(cache.hold_leases())
        # The files' sizes and times are taken before they are read, so that no change is missed.
        # The entry is kept for as long as `file_states` holds true. Input from a pipe has none.
        file_states = cache.read_file_states(sources, [vocabulary_file] if vocabulary_file else [])
        # This is None for a pipe or a file that was only just written, and those get no shortcut.
        files_key = cache.make_files_key(sources)
        shortcut_key = _make_shortcut_key(files_key, sources, recipe, context, for_vectors)

        max_bytes = config.train.prepared_bytes
        key = None
        if files_key and not max_bytes:  # A shortcut leads only to the whole text.
            key = _follow_shortcut(shortcut_key, sources, config, lease)
        if key:
            log.info(f"Found the prepared corpus in the cache, {folder}")
        else:
            reading = read_clean_text(sources, config.input, config.text, workers, folder, context)
            with reading as (text, error_counts):
                _refuse_too_small(text, sources, hold_out)
                if deadline and not max_bytes:
                    max_bytes = choose_prepared_bytes(text, deadline - time.monotonic(), workers)
                with _cut_down(text, max_bytes, folder) as used_text:
                    recipe = _choose_tokenizer(recipe, used_text, for_vectors)
                    key = _find_or_build_entry(used_text, recipe, workers, lease)
            files_are_unchanged = files_key and files_key == cache.make_files_key(sources)
            if files_are_unchanged and not max_bytes:
                _write_shortcut(shortcut_key, key, error_counts)
            if file_states:
                log.info(f"Cached the prepared corpus in {folder} (safe to delete)")

        cache.record_origin(key, file_states)
        cache.evict_entries(key, max_cache_bytes)
        return replace(load_corpus(folder / key, config), max_bytes=max_bytes)


def open_prepared_corpus(key: str, config: Config) -> Corpus:
    """Return the corpus that rank 0 of distributed training has prepared under that key."""
    entry = cache.find_entry(key)
    if not entry:
        raise NceLmError(
            f"the corpus that rank 0 prepared is not in this machine's {cache_folder()}. "
            "Set NCE_LM_CACHE to a folder that all the machines share."
        )
    return load_corpus(entry, config)


def _read_word_list_and_definition(recipe: Recipe, resumed_definition: str | None) -> Recipe:
    """Return the recipe with the word list and the definition that its settings name."""
    config = recipe.config
    word_list = read_word_list(config.vocabulary.file) if config.vocabulary.file else None
    definition = find_definition(config.text, config.vocabulary)
    if resumed_definition:
        override = resumed_definition
    elif definition:
        override = add_whisper_prefix_space(definition)
    else:
        override = None
    return replace(recipe, word_list=word_list, definition=definition, definition_override=override)


def _make_shortcut_key(
    files_key: str | None,
    sources: Sequence[Source],
    recipe: Recipe,
    context: Context,
    for_vectors: bool,
) -> str:
    """Hash everything that decides the corpus, as far as it is known without reading the files."""
    config = recipe.config
    bpe_size = choose_bpe_size(config, total_size(sources) or 0)
    tokenizer_choices = [recipe.definition_override, for_vectors, bpe_size]
    return cache.make_key(files_key, asdict(config.input), context, recipe.key(), tokenizer_choices)


def _write_shortcut(shortcut_key: str, entry_key: str, error_counts: ErrorCounts) -> None:
    stored_counts = [error_counts.replaced_bytes, error_counts.skipped_lines]
    cache.write_shortcut(shortcut_key, {"entry": entry_key, "damage": stored_counts})


def _follow_shortcut(
    shortcut_key: str, sources: Sequence[Source], config: Config, lease: cache.Lease
) -> str | None:
    """Return the key of the entry that a shortcut names, or None if either is missing or damaged.

    The warnings that reading the files gave are logged again.
    """
    match cache.read_shortcut(shortcut_key):
        case {"entry": str(key), "damage": [int(replaced), int(skipped)]} if key.isalnum():
            lease(key)
            if cache.find_entry(key):
                ErrorCounts(replaced, skipped).warn(sources)
                # Opening a source warns if it seems to be in another format than it is read in.
                RecordReader(sources[0], config.input)
                return key
    return None


def _cut_down(
    text: CleanText, max_bytes: int | None, folder: Path | None
) -> AbstractContextManager[CleanText]:
    """Return a context that yields the text, or a part of it if it is over that size."""
    if max_bytes is None or text.size <= max_bytes:
        return nullcontext(text)
    log.warning(
        f"only {units.format_size(max_bytes)} of the corpus's {units.format_size(text.size)} are "
        f"used, in stretches from all over it. A longer {option('--time')} or a higher "
        f"{setting_name('train.prepared_bytes')} would use more."
    )
    return shorten(text, max_bytes, folder)


def _choose_tokenizer(recipe: Recipe, text: CleanText, for_vectors: bool) -> Recipe:
    """Return the recipe with the choices that need the text: `auto`, and the number of subwords."""
    config = replace(recipe.config, text=resolve_auto_tokenizer(recipe.config, text, for_vectors))
    has_subwords_already = recipe.inherited_vocabulary or recipe.definition_override
    if config.text.tokenizer == "bpe" and not has_subwords_already:
        return replace(recipe, config=config, bpe_size=choose_bpe_size(config, text.size))
    return replace(recipe, config=config)


def _find_or_build_entry(text: CleanText, recipe: Recipe, workers: int, lease: cache.Lease) -> str:
    """Return the key of the text's entry in the cache, which is built if it is missing."""
    text_digest = text.digest()
    key = recipe.entry_key(text_digest)
    lease(key)
    if not cache.find_entry(key):
        with cache.new_entry(key) as folder:
            build_corpus(text, text_digest, recipe, folder, workers)
    return key


def _refuse_too_small(text: CleanText, sources: Sequence[Source], hold_out: bool) -> None:
    """Raise an error if the text is empty, or is too small to have some of it held out."""
    name = describe_sources(sources)
    if not text.size:
        if hold_out:
            needed = (
                f"{MIN_BYTES_TO_HOLD_OUT:,} bytes of text, or one word with {option('--valid')}"
            )
        else:
            needed = "some text"
        raise NceLmError(f"{name} is empty: found 0 words. Training needs at least {needed}.")
    if hold_out and text.size < MIN_BYTES_TO_HOLD_OUT:
        num_words = len(b"".join(text.blocks()).split())
        raise NceLmError(
            f"{name} is too small to train on and hold text out: found "
            f"{format_count(num_words, 'word')} in {units.format_size(text.size)}, and at least "
            f"{MIN_BYTES_TO_HOLD_OUT:,} bytes are needed. Add text, or give held-out text with "
            f"{option('--valid')}."
        )
