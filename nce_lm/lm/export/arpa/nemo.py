"""NeMo's subword decoders read an ARPA file in which each token is one character, chr(100 + id)."""

from nce_lm.base.errors import ConfigError
from nce_lm.base.names import option
from nce_lm.io.symbols import END
from nce_lm.lm.model import ScoringModel
from nce_lm.text.subwords import SubwordTokenizer

_FIRST_CODE_POINT = 100
_FIRST_SURROGATE = 0xD800  # UTF-8 cannot encode the code points that start here.


def nemo_spellings(model: ScoringModel) -> dict[str, str]:
    """Return the character for each token, except </s> and <unk>, which keep their spellings."""
    tokenizer = model.tokenizer
    path = model.source.path
    # The subwords of "bpe" were learnt in training, so the recogniser does not know their ids.
    if not isinstance(tokenizer, SubwordTokenizer) or model.config.text.tokenizer == "bpe":
        raise ConfigError(
            f"{path} was not trained on the recogniser's tokens, which NeMo needs. Train with "
            f"{option('--tokenizer', 'tokenizer.model')}, which is in the .nemo archive."
        )
    token_ids = tokenizer.ids
    if _FIRST_CODE_POINT + max(token_ids.values()) >= _FIRST_SURROGATE:
        raise ConfigError(f"{path} has more tokens than NeMo's characters can spell.")
    return {
        token: chr(_FIRST_CODE_POINT + token_id)
        for token, token_id in token_ids.items()
        if token not in (END, model.vocabulary.unk)
    }
