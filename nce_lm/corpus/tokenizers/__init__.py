"""Clean text to tokens."""

from functools import lru_cache
from pathlib import Path

from nce_lm.config.schema import TextConfig, VocabularyConfig
from nce_lm.corpus.clean_text import CleanText
from nce_lm.corpus.marks import END, START
from nce_lm.corpus.tokenizers import subword
from nce_lm.corpus.tokenizers.base import Tokenizer
from nce_lm.corpus.tokenizers.plain import Characters, Whitespace, Words
from nce_lm.errors import ConfigError, suggest
from nce_lm.progress import Progress

__all__ = [
    "BUILT_IN",
    "Tokenizer",
    "find_definition",
    "learn_definition",
    "make_tokenizer",
    "needs_definition",
]

_PLAIN: dict[str, type[Whitespace | Words | Characters]] = {
    "whitespace": Whitespace,
    "words": Words,
    "char": Characters,
}
_BPE = "bpe"
BUILT_IN = *_PLAIN, _BPE
# The trainer's memory grows with its text, so it gets a sample.
_BPE_SAMPLE_BYTES = 16 << 20


@lru_cache(maxsize=1)  # a large definition takes seconds to load
def make_tokenizer(config: TextConfig, definition: str | None) -> Tokenizer:
    if definition is None:
        return _PLAIN[config.tokenizer](config)
    return subword.Subwords(config, definition)


def needs_definition(config: TextConfig) -> bool:
    return config.tokenizer not in _PLAIN


def find_definition(config: TextConfig, vocabulary: VocabularyConfig) -> str | None:
    """The `tokenizer.json` that the settings name, if any. Refuses settings that cannot work."""
    name = config.tokenizer
    if name == _BPE and (vocabulary.max_size or subword.MIN_BPE_SIZE) < subword.MIN_BPE_SIZE:
        raise ConfigError(f"--tokenizer bpe needs a --max-vocab of {subword.MIN_BPE_SIZE} or more.")
    if name in BUILT_IN:
        return None
    if name.startswith("hf:"):
        definition = subword.download_definition(name.removeprefix("hf:"))
    elif (path := Path(name)).is_dir():
        definition = subword.read_definition(path / "tokenizer.json")
    elif path.exists() or path.suffix:
        definition = subword.read_definition(path)
    else:
        choices = [*BUILT_IN, "hf:NAME", "tokenizer.json"]
        raise ConfigError(f"--tokenizer {name}: no such kind or file. {suggest(name, choices)}")
    make_tokenizer(config, definition)
    return definition


def learn_definition(
    config: TextConfig, vocabulary: VocabularyConfig, text: CleanText, progress: Progress
) -> str | None:
    """The `tokenizer.json` learnt from the text, if the settings ask for that."""
    if config.tokenizer != _BPE:
        return None
    plain = Whitespace(config)
    sample = plain.fold_case(b"".join(text.sample(_BPE_SAMPLE_BYTES, 1024).blocks()).decode())
    for mark in (plain.unk, START, END):
        sample = sample.replace(f" {mark}", "").replace(f"\n{mark}", "\n")
    # Scripts with thousands of characters need room for merges too.
    size = vocabulary.max_size or min(max(text.size // 500, 2 * len(set(sample)), 2000), 32000)
    with progress.task("Learning subwords", None):
        return subword.learn_bpe(sample.split("\n"), size - 2, vocabulary.min_count)
