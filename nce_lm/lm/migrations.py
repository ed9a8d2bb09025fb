"""Reads the language models that earlier releases stored."""

import math
from typing import Any

from nce_lm.base.errors import log
from nce_lm.base.logarithms import LN_2, perplexity_from_nats
from nce_lm.base.names import command
from nce_lm.lm.ngrams.migrations import convert_hashed_counts
from nce_lm.lm.ngrams.trie import Trie
from nce_lm.storage.layout import REPORT
from nce_lm.storage.stored_model import StoredModel
from nce_lm.storage.tensors import Arrays
from nce_lm.text.file_encoder import encode_sample
from nce_lm.text.spelling import spelling_log_probs

_WHOLE_TEXT = 1  # As the fraction to sample.


def upgrade_counts(arrays: Arrays, order: int, vocabulary_size: int, end_id: int) -> Trie:
    """Return the counts in a file's tensors as a trie. Format 4 stored a hash table."""
    if "keys" not in arrays:
        return Trie(arrays, end_id)
    log.info(
        f"Converting the counts of format 4. {command('export')} makes a file that opens at once."
    )
    return convert_hashed_counts(arrays["keys"], arrays["sums"], order, vocabulary_size, end_id)


def reported_figures(stored: StoredModel, split: str) -> dict[str, Any] | None:
    """Return the report's figures for a held-out text, as today's release would measure them.

    Before format 6 every unknown word cost the same, and now each pays for its spelling. The
    difference can be worked out wherever the model still has the text.
    """
    with stored.reading(REPORT):
        figures: dict[str, Any] | None = stored.report.get(split)
        had_flat_cost = stored.manifest["reports_flat_penalty"] and stored.config.eval.oov_penalty
        if not figures or not figures["oov"]:
            return figures
        if not had_flat_cost or split not in stored.splits():
            return figures
        vocabulary = stored.vocabulary
        with stored.open_text(split) as clean_text:
            text = encode_sample(clean_text, _WHOLE_TEXT, stored.tokenizer, vocabulary)
        # An unknown word was taken to be one of this many words, all equally likely.
        num_unknown_words = max(vocabulary.num_folded_words, len(vocabulary))
        flat_nats = figures["oov"] * math.log(num_unknown_words)
        spelling_nats = -float(spelling_log_probs(text.ids).sum())
        added_nats = spelling_nats - flat_nats
        reported_nats = math.log(figures["perplexity"]) * figures["tokens"]
        return figures | {
            "perplexity": perplexity_from_nats(reported_nats + added_nats, figures["tokens"]),
            "bits_per_byte": figures["bits_per_byte"] + added_nats / LN_2 / text.byte_count,
        }
