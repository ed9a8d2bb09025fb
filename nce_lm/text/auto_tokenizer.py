"""Chooses the tokenizer for the setting `auto`, by looking at a sample of the text.

A language model gets `whitespace` if the text has already been split into words that recur, and
`bpe` otherwise. Word vectors need whole words, so they get `unicode` unless the text has no spaces.
"""

from collections import Counter
from dataclasses import replace

import regex

from nce_lm.config.schema import Config, TextConfig
from nce_lm.io.documents import CleanText
from nce_lm.text.bpe import MIN_BPE_SIZE
from nce_lm.text.tokenizers import UNSPACED_CHARACTER

_SAMPLE_BYTES = 1 << 18
_SAMPLE_BLOCKS = 256

# A word that ends in a letter and then punctuation, which a tokenizer would have split off. A full
# stop is judged separately. Tokenised text may still have &quot; from Moses, un@@ from BPE tools,
# or a French article with its apostrophe, so those forms do not count.
_PUNCTUATED_WORD = r"^(?!&).*\p{L}\p{M}*(?!\.)[\p{Term}\p{Pe}\p{Pf}\"](?<!’)\W*$"
# Six characters in a row of a script that has no spaces, which is more than a usual word has.
_UNSPACED_RUN = rf"(?:{UNSPACED_CHARACTER}\p{{M}}*+){{6}}"
# Something between two spaces that is several words.
_COMPOUND_WORD = (
    rf"{_UNSPACED_RUN}"  # a clause of Chinese
    r"|[^\p{M}]{36}"  # anything very long
    r"|\w[/=:(\[{\"\\]+\w"  # a path, key=value or f(x
    r"|\d[a-zA-Z]+\d"  # a hash or an identifier
)
# Tokenised text stays under both of these limits. They were chosen by judgement.
_MAX_PUNCTUATED_FRACTION = 0.02  # of the words
_MAX_COMPOUND_FRACTION = 0.2  # of the bytes

# A singleton is a word that occurs only once. Of 40,000 words, 5 to 17% are singletons in English,
# French and Hindi, and 28 to 39% in Arabic, Czech, Turkish, Russian, Finnish and Korean. The limit
# lies between the two groups.
_SINGLETON_LIMIT = 0.25
_SINGLETON_LIMIT_WORDS = 40_000
# In less text all those fractions rise, as this power of the number of words. So does the limit.
_SINGLETON_EXPONENT = -0.2
_MAX_SINGLETON_LIMIT = 0.9
# A shorter text says nothing about how often its words recur.
_MIN_BYTES_TO_JUDGE = 1000
# A text in which more of the words are <unk> has been prepared for a model of whole words.
_PREPARED_UNK_FRACTION = 0.001


def resolve_auto_tokenizer(config: Config, text: CleanText, for_vectors: bool) -> TextConfig:
    """Return the text settings, with `auto` replaced by the tokenizer that suits this text."""
    if config.text.tokenizer != "auto":
        return config.text
    sample = b"".join(text.sample(_SAMPLE_BYTES, _SAMPLE_BLOCKS).blocks()).decode()
    if for_vectors:
        name = "bpe" if _allows_bpe(config) and is_unspaced(sample) else "unicode"
    elif _allows_bpe(config) and (
        is_untokenised(sample) or words_rarely_recur(sample, config.text.unk)
    ):
        name = "bpe"
    else:
        name = "whitespace"
    return replace(config.text, tokenizer=name)


def is_untokenised(text: str) -> bool:
    """Return whether a text has not been split into words.

    In raw text, punctuation clings to the words, or what stands between spaces is too long or too
    mixed to come again: a clause of Chinese, a line of code, a field of a log.
    """
    counts = Counter(text.split())
    return (
        _count_punctuated_words(counts) > _MAX_PUNCTUATED_FRACTION * counts.total()
        or _count_compound_bytes(counts) > _MAX_COMPOUND_FRACTION * len(text.encode())
        or is_unspaced(text)
    )


def words_rarely_recur(text: str, unk: str) -> bool:
    """Return whether so many words occur only once that a model of whole words would know too few.

    That is so of names and identifiers, and of languages with many forms of each word. A text that
    has the unknown word in it was prepared for a model of words, whatever its language.
    """
    counts = Counter(text.split())
    num_words = counts.total()
    is_prepared = counts[unk] + counts[unk.upper()] > _PREPARED_UNK_FRACTION * num_words
    if is_prepared or len(text.encode()) < _MIN_BYTES_TO_JUDGE:
        return False
    num_singletons = list(counts.values()).count(1)
    limit = _SINGLETON_LIMIT * (num_words / _SINGLETON_LIMIT_WORDS) ** _SINGLETON_EXPONENT
    return num_singletons > min(limit, _MAX_SINGLETON_LIMIT) * num_words


def is_unspaced(text: str) -> bool:
    """Return whether most of a text is in a script without spaces, and none have been put in."""
    unspaced_words = filter(regex.compile(_UNSPACED_RUN).search, text.split())
    unspaced_bytes = sum(len(word.encode()) for word in unspaced_words)
    return 2 * unspaced_bytes > len(text.encode())


def _allows_bpe(config: Config) -> bool:
    """Return whether the other settings can be used with learnt subwords."""
    max_size = config.vocabulary.max_size
    if max_size and max_size < MIN_BPE_SIZE:
        return False
    return not (config.vocabulary.file or config.text.phrases)


def _count_punctuated_words(counts: Counter[str]) -> int:
    """Return how many occurrences of words have punctuation attached to their ends."""
    punctuated = set(filter(regex.compile(_PUNCTUATED_WORD).match, counts))
    for word in counts:
        # An abbreviation's full stop is part of it, so the word does not also occur without one.
        if word.endswith(".") and word[-3:-1].isalpha() and word[:-1] in counts:
            punctuated.add(word)
    return sum(counts[word] for word in punctuated)


def _count_compound_bytes(counts: Counter[str]) -> int:
    """Return the size of the words that occur once, and look like several words run together."""
    singletons = (word for word, count in counts.items() if count == 1)
    compounds = filter(regex.compile(_COMPOUND_WORD).search, singletons)
    return sum(len(word.encode()) for word in compounds)
