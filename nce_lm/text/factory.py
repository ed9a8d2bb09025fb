"""Makes the tokenizer that a model's settings and definition describe. See `definitions.py`."""

from functools import lru_cache

from nce_lm.config.schema import TextConfig
from nce_lm.text.tokenizers import RULE_BASED_TOKENIZERS, PhraseTokenizer, Tokenizer


@lru_cache(maxsize=1)  # a large definition is slow to load
def make_tokenizer(config: TextConfig, definition: str | None) -> Tokenizer:
    """Return the tokenizer for those settings, in which `auto` must have been resolved."""
    if definition is None:
        return RULE_BASED_TOKENIZERS[config.tokenizer](config)
    if config.phrases:
        return PhraseTokenizer(config, definition)
    # Its libraries are slow to import, and a model of whole words does not need them.
    from nce_lm.text.subwords import SubwordTokenizer

    return SubwordTokenizer(config, definition)


def needs_definition(config: TextConfig) -> bool:
    return config.phrases or config.tokenizer not in RULE_BASED_TOKENIZERS
