"""Counts the n-grams that a run needs from its corpus. `lm/ngrams/` has the algorithms."""

from pathlib import Path

from nce_lm.base import units
from nce_lm.base.errors import log
from nce_lm.base.names import option, setting_name
from nce_lm.base.progress import progress_task
from nce_lm.config.schema import Config
from nce_lm.devices.limits import allowed_memory
from nce_lm.lm.loading import load_counts, load_single_line_ngrams
from nce_lm.lm.ngrams.counting import count_ngrams
from nce_lm.lm.ngrams.counts import Ngrams
from nce_lm.lm.ngrams.hash_index import MIN_INDEXED_NGRAMS, build_index, count_index_bytes
from nce_lm.lm.ngrams.merging import merge_tries
from nce_lm.lm.ngrams.pruning import find_single_line_repeats, prune_by_count
from nce_lm.lm.ngrams.trie import Trie
from nce_lm.nce.bigrams import BigramCounts
from nce_lm.storage.stored_model import StoredModel
from nce_lm.storage.tensors import Arrays
from nce_lm.text.cache import open_cache_folder
from nce_lm.text.corpus import Corpus

_MAX_MEMORY_FRACTION = 0.5  # Counts that would take more of the memory are pruned.
_MAX_INDEX_MEMORY_FRACTION = 0.25  # An index that would take more is not made.
# NCE is correct with any noise that is positive everywhere, so a part of a long corpus will do.
_MAX_TOKENS_FOR_NOISE = 1 << 24


def count_corpus(
    corpus: Corpus, config: Config, threads: int, parent: StoredModel | None = None
) -> Trie:
    """Return the model's n-gram counts: those of the corpus, added to any that its parent has."""
    order = config.model.ngrams
    max_tokens = config.train.counted_tokens
    assert order and max_tokens
    ids, vocabulary = corpus.text.ids, corpus.vocabulary
    if max_tokens < len(ids):
        log.info(
            f"Counting {max_tokens / len(ids):.0%} of the corpus, in stretches from all over it. "
            f"A longer {option('--time')} or a higher {setting_name('train.counted_tokens')} "
            "would count more."
        )
    with open_cache_folder() as folder:
        with progress_task("Counting", 1) as update:
            counts = count_ngrams(
                ids, order, vocabulary.end_id, len(vocabulary), max_tokens, threads, folder, update
            )
        if parent and (inherited := load_counts(parent)):
            with progress_task("Merging the counts"):
                new_ids = parent.vocabulary.map_ids_to(vocabulary)
                counts = merge_tries(inherited, counts, new_ids, folder)
        return _prune_if_too_large(counts, folder)


def _prune_if_too_large(counts: Trie, folder: Path | None) -> Trie:
    max_bytes = _MAX_MEMORY_FRACTION * allowed_memory()
    if counts.num_bytes <= max_bytes:
        return counts
    with progress_task("Pruning"):
        pruned = prune_by_count(counts, max_bytes, folder)
    min_counts = enumerate(pruned.min_counts.tolist())
    thresholds = [f"{length}-grams {count}" for length, count in min_counts if count > 1]
    log.warning(
        f"the counts would take {units.format_size(counts.num_bytes)}, over half of the memory, so "
        f"the rarest n-grams are pruned. The lowest counts that are kept: {', '.join(thresholds)}."
    )
    return pruned


def index_counts(counts: Trie, config: Config) -> Arrays:
    """Return the index of the counts, or no arrays for a run that is to have none.

    Any export gets one, but only a narrow model's run does. A wider one spends most of its time in
    the network, so it gains too little for the time that this takes from training.
    """
    if not config.model.narrow or counts.num_ngrams < MIN_INDEXED_NGRAMS:
        return {}
    if count_index_bytes(counts.level_sizes) > _MAX_INDEX_MEMORY_FRACTION * allowed_memory():
        return {}
    with progress_task("Indexing the counts"):
        return build_index(counts.core, counts.level_sizes)


def find_single_line_ngrams(
    corpus: Corpus, counts: Trie | None, threads: int, parent: StoredModel | None
) -> Ngrams:
    """Return the n-grams that occur several times but in one line only, with those of any parent.

    An export drops whatever only one line has, and could not tell these from their counts.
    """
    vocabulary = corpus.vocabulary
    in_corpus = find_single_line_repeats(
        corpus.text.ids, vocabulary.end_id, vocabulary.counts, counts, threads
    )
    if not parent:
        return in_corpus
    inherited = load_single_line_ngrams(parent).renumbered(parent.vocabulary.map_ids_to(vocabulary))
    return Ngrams.concatenate([inherited, in_corpus])


def bigrams_for_noise(corpus: Corpus, counts: Trie | None, threads: int) -> BigramCounts:
    """Return each bigram's key and its count, from the model's own counts if it has any."""
    if counts:
        return counts.bigram_counts()
    vocabulary = corpus.vocabulary
    with open_cache_folder() as folder:
        bigrams = count_ngrams(
            corpus.text.ids,
            order=2,
            end_id=vocabulary.end_id,
            vocabulary_size=len(vocabulary),
            max_tokens=_MAX_TOKENS_FOR_NOISE,
            threads=threads,
            folder=folder,
        )
        return bigrams.bigram_counts()
