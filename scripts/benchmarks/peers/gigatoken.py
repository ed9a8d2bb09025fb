"""gigatoken, a tokenizer that is written for speed, as the peer of nce-lm's subwords."""

import importlib
import importlib.util
import json
from collections.abc import Callable


def is_installed() -> bool:
    return importlib.util.find_spec("gigatoken") is not None


def load_encoder(definition_json: str) -> Callable[[bytes], object]:
    """Return a function that tokenises text in the calling thread, with a cache that is empty.

    gigatoken cannot apply the rule by which nce-lm cuts words into units, so that rule is left out.
    The tokens are nearly the same, since no merge was learnt across those cuts.
    """
    definition = json.loads(definition_json)
    pre_tokenizer = definition["pre_tokenizer"]
    if pre_tokenizer["type"] == "Sequence":
        definition["pre_tokenizer"] = pre_tokenizer["pretokenizers"][0]
    tokenizer = importlib.import_module("gigatoken").Tokenizer.from_json(json.dumps(definition))
    encode: Callable[[bytes], object] = tokenizer.encode
    return encode
