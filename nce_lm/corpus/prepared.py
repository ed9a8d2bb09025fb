"""A corpus that is ready to train on, as the cache holds it."""

import json
import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nce_lm.config.schema import Config
from nce_lm.corpus import cache
from nce_lm.corpus.coverage import HIGH_OOV_RATE
from nce_lm.corpus.encoding import EncodedText
from nce_lm.corpus.tokenizers import Tokenizer, make_tokenizer
from nce_lm.corpus.vocabulary import MAX_WORD_LENGTH, Vocabulary, unigram_of
from nce_lm.errors import NceLmError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    text: EncodedText
    tokenizer: Tokenizer
    vocabulary: Vocabulary
    held_out: Path | None  # clean text
    held_out_lengths: list[int]
    has_own_vocabulary: bool
    key: str  # names the text and the settings that it was prepared with

    @cached_property
    def counts(self) -> NDArray[np.int64]:
        """In this text. A vocabulary from another run has that run's counts."""
        if self.has_own_vocabulary:
            return self.vocabulary.counts
        size = len(self.vocabulary)
        return sum(
            (np.bincount(ids, minlength=size) for ids in self.text.blocks()),
            np.zeros(size, np.int64),
        )

    @property
    def unigram(self) -> NDArray[np.float64]:
        return unigram_of(self.counts)


def open_prepared(key: str, config: Config) -> Corpus:
    """What another rank has prepared."""
    if not (entry := cache.find_entry(key)):
        raise NceLmError(
            f"the corpus that rank 0 prepared is not in this machine's {cache.cache_folder()}. "
            "Set NCE_LM_CACHE to a folder that all the machines share."
        )
    return load_prepared(entry, config)


def load_prepared(folder: Path, config: Config) -> Corpus:
    facts = json.loads((folder / "facts.json").read_bytes())
    if count := facts["long_words"]:
        log.warning(
            f"{count:,} of the corpus's words are over {MAX_WORD_LENGTH} characters long (URLs, "
            "base64, or a script without spaces?) and count as unknown words. "
            "--tokenizer bpe or char would split them."
        )
    definition, held_out = folder / "tokenizer.json", folder / "held-out.txt"
    tokenizer = make_tokenizer(
        config.text, definition.read_bytes().decode() if definition.exists() else None
    )
    table = (folder / "vocabulary.tsv").read_bytes().decode()
    ids = np.memmap(folder / "ids.int32", np.int32, "r")
    if (share := facts.get("oov", 0) / len(ids)) > HIGH_OOV_RATE:
        log.warning(
            f"{share:.0%} of the corpus is outside the vocabulary of --init-from, and is learnt "
            f"only as {tokenizer.unk}. If the text is tokenised alike, a new model may do better."
        )
    return Corpus(
        EncodedText(ids, np.load(folder / "documents.npy"), facts["bytes"]),
        tokenizer,
        Vocabulary.from_table(table, tokenizer.unk, facts["folded"]),
        held_out if held_out.exists() else None,
        facts["held_out_lengths"],
        "oov" not in facts,
        folder.name,
    )
