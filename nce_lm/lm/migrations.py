"""Reads the language models that earlier releases stored."""

from nce_lm.base.errors import log
from nce_lm.base.names import command
from nce_lm.lm.ngrams.migrations import trie_of
from nce_lm.lm.ngrams.trie import Trie
from nce_lm.storage.tensors import Arrays


def upgrade_counts(arrays: Arrays, order: int, vocabulary_size: int, end_id: int) -> Trie:
    """Return the counts in a file's tensors as a trie. Format 4 stored a hash table."""
    if "keys" not in arrays:
        return Trie(arrays, end_id)
    log.info(
        f"Converting the counts of format 4. {command('export')} makes a file that opens at once."
    )
    return trie_of(arrays["keys"], arrays["sums"], order, vocabulary_size, end_id)
