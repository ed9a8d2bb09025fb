"""A prepared corpus, and how it is loaded from its entry in the corpus cache."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypedDict

import numpy as np

from nce_lm.base.arrays import Doubles, Integers
from nce_lm.base.errors import log
from nce_lm.base.names import option, setting_name
from nce_lm.base.properties import cached_property
from nce_lm.base.strings import format_count
from nce_lm.config.schema import Config, TextConfig
from nce_lm.text.cache import IDS_FILE
from nce_lm.text.coverage import HIGH_OOV_RATE
from nce_lm.text.encoded_text import EncodedText
from nce_lm.text.factory import make_tokenizer
from nce_lm.text.tokenizers import Tokenizer
from nce_lm.text.vocabulary import MAX_WORD_LENGTH, Vocabulary, smoothed_unigram

# The files of an entry, beside `IDS_FILE`. The last two are there only if they are needed.
DOCUMENTS_FILE = "documents.npy"
VOCABULARY_FILE = "vocabulary.tsv"
FACTS_FILE = "facts.json"
DEFINITION_FILE = "tokenizer.json"
HELD_OUT_FILE = "held-out.txt"

# If thinning drops more of the text than this, it is a warning and not just a note.
_SURPRISING_DROPPED_FRACTION = 0.1


class Facts(TypedDict, total=False):
    """The contents of `facts.json`: what was found out while the corpus was built."""

    identity: str  # as `Recipe.resume_key` gives it
    tokenizer: str  # its name, with `auto` resolved
    bytes: int  # the size of the training text
    folded: int  # the number of distinct words that were left out, and counted as <unk>
    long_words: int  # the number of tokens that were too long to be words
    held_out_lengths: list[int]  # the size in bytes of each held-out document
    # Only if repeats were looked for:
    repeats: float  # the fraction of the given text that repeats an earlier line
    dropped: float  # the fraction that was dropped for that reason
    # Only if secrets were looked for:
    replaced: float  # the fraction of the training text that was replaced
    # Only if the vocabulary is inherited from an earlier model:
    oov: int  # the number of tokens that it lacks
    has_grown: bool  # present if new words were added to it


@dataclass(frozen=True)
class Corpus:
    """A text that is ready to train on, with the tokenizer and the vocabulary that encoded it."""

    text: EncodedText  # without the held-out text
    tokenizer: Tokenizer
    vocabulary: Vocabulary
    held_out_path: Path | None  # a file of clean text, if any was held out
    held_out_lengths: list[int]  # the size in bytes of each document in that file
    has_fresh_vocabulary: bool  # false if the vocabulary is inherited from an earlier model
    repeated_fraction: float | None  # the fraction of the given text that repeats an earlier line
    replaced_fraction: float | None  # the fraction that looked like secrets, if those were replaced
    entry_key: str  # the name of its entry in the corpus cache
    resume_key: str  # a hash of the text and the settings, by which a resumed run knows them
    max_bytes: int | None = None  # the size that the given text was cut down to, if it was

    @cached_property
    def counts(self) -> Integers:
        """How often each id occurs in this text. An inherited vocabulary has other counts."""
        if self.has_fresh_vocabulary:
            return self.vocabulary.counts
        counts = np.zeros(len(self.vocabulary), np.int64)
        for ids in self.text.blocks():
            counts += np.bincount(ids, minlength=len(counts))
        return counts

    @property
    def unigram(self) -> Doubles:
        """Each id's unigram probability in this text, which is never zero."""
        return smoothed_unigram(self.counts)


def load_corpus(entry: Path, config: Config) -> Corpus:
    """Load the corpus in an entry's folder, and tell the user how its text was changed.

    The messages are logged here, so that they also appear when the corpus comes from the cache.
    """
    facts: Facts = json.loads((entry / FACTS_FILE).read_bytes())
    _report_changes(facts, config)
    tokenizer = _load_tokenizer(entry, config.text, facts)
    table = (entry / VOCABULARY_FILE).read_bytes()
    ids = np.memmap(entry / IDS_FILE, np.int32, "r")
    _warn_of_inherited_vocabulary(facts, len(ids), tokenizer.unk)
    held_out_path = entry / HELD_OUT_FILE
    return Corpus(
        text=EncodedText(ids, np.load(entry / DOCUMENTS_FILE), facts["bytes"]),
        tokenizer=tokenizer,
        vocabulary=Vocabulary(table, tokenizer.unk, facts["folded"], config.text.normalise),
        held_out_path=held_out_path if held_out_path.exists() else None,
        held_out_lengths=facts["held_out_lengths"],
        has_fresh_vocabulary="oov" not in facts,
        repeated_fraction=facts.get("repeats"),
        replaced_fraction=facts.get("replaced"),
        entry_key=entry.name,
        resume_key=facts["identity"],
    )


def _load_tokenizer(entry: Path, config: TextConfig, facts: Facts) -> Tokenizer:
    if config.tokenizer == "auto":
        config = replace(config, tokenizer=facts["tokenizer"])
    path = entry / DEFINITION_FILE
    definition = path.read_bytes().decode() if path.exists() else None
    return make_tokenizer(config, definition)


def _report_changes(facts: Facts, config: Config) -> None:
    """Log the long words that became unknown, the repeats dropped and the secrets replaced."""
    if facts["long_words"]:
        advice = f" {option('--tokenizer', 'bpe')} or char would split them."
        is_inherited = "oov" in facts
        if is_inherited or config.vocabulary.file:  # Another tokenizer would be refused.
            advice = ""
        log.warning(
            f"the corpus has {format_count(facts['long_words'], 'word')} of over {MAX_WORD_LENGTH} "
            "characters (URLs, base64, or a script without spaces?). Such words count as "
            f"unknown.{advice}"
        )
    if facts.get("dropped"):
        message = (
            f"{facts['repeats']:.0%} of the corpus repeats earlier lines, exactly or nearly. "
            f"{_describe_thinning(facts)} To train on all of it, set "
            f"{setting_name('train.repeats')} to keep."
        )
        if facts["dropped"] > _SURPRISING_DROPPED_FRACTION:
            log.warning(message)
        else:
            log.info(message)
    if facts.get("replaced"):
        amount = f"{facts['replaced']:.2%}"
        if amount == "0.00%":
            amount = "Under 0.01%"
        log.info(
            f"{amount} of the corpus looks like secrets that only one line has, and is replaced "
            f"with made-up text. To train on it unchanged, set {setting_name('train.secrets')} to "
            "keep."
        )


def _describe_thinning(facts: Facts) -> str:
    """Say how much of the corpus was dropped as repeats, and why that may not be all of them."""
    dropped = f"{facts['dropped']:.0%}"
    if dropped == f"{facts['repeats']:.0%}":
        return "Those repeats are dropped."
    return (
        f"Only {dropped} of the corpus is dropped, because lines that recur naturally, such as "
        "short or very common ones, keep some copies."
    )


def _warn_of_inherited_vocabulary(facts: Facts, num_tokens: int, unk: str) -> None:
    """Warn if an earlier model's vocabulary lacks much of this text."""
    oov_rate = facts.get("oov", 0) / num_tokens
    if oov_rate <= HIGH_OOV_RATE:
        return
    if "has_grown" in facts:
        cure = f"lower {option('--min-count')} or raise {option('--max-vocab')}"
    else:
        cure = f"give {option('--add-words')}"
    log.warning(
        f"{oov_rate:.0%} of the corpus is outside the vocabulary of {option('--init-from')}, and "
        f"is read only as {unk}. If the text is tokenised alike, {cure}."
    )
