"""Subword tokenizers: the only module that knows the `tokenizers` library."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import regex
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from nce_lm.config.schema import TextConfig
from nce_lm.corpus.marks import LINE_END, SPACE, START
from nce_lm.corpus.tokenizers.base import Tokenizer
from nce_lm.errors import ConfigError, NceLmError

MIN_BPE_SIZE = 300
MAX_DEFINITION_BYTES = 256 << 20

_BLANK = re.compile(r"\s")  # what str.split takes for white space
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
# No merge crosses these units. Their length is bounded for scripts that have no spaces.
_BPE_UNIT = (
    rf"{SPACE}?(?:[\p{{L}}\p{{M}}\u200c\u200d]{{1,32}}|\p{{N}}{{1,3}}"
    rf"|[^{SPACE}\p{{L}}\p{{M}}\p{{N}}]{{1,32}})"
)


class Subwords(Tokenizer):
    def __init__(self, config: TextConfig, definition: str) -> None:
        super().__init__(config)
        self.definition = definition
        try:
            self._backend = backend = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # the library raises nothing more specific
            raise NceLmError(
                f"the tokenizer {config.tokenizer} is damaged, or not a tokenizer.json that the "
                f"tokenizers library {tokenizers.__version__} can read ({error})."
            ) from None
        # Each of these would change the text in silence.
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        if isinstance(backend.model, models.BPE):
            backend.model.dropout = None
        self._names = {
            index: _BLANK.sub(SPACE, token) for token, index in backend.get_vocab().items()
        }
        unused = {i for i, token in backend.get_added_tokens_decoder().items() if token.special}
        if (unknown := _unknown_id(backend, definition)) is not None:
            self._names[unknown] = START  # which is never in a vocabulary
        self.inventory = [name for i, name in self._names.items() if name and i not in unused]

    def __reduce__(self) -> tuple[Any, ...]:
        return Subwords, (self.config, self.definition)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {name: index for index, name in self._names.items()}

    def _join(self, tokens: list[str]) -> str:
        text = ""
        for is_subword, group in groupby(tokens, self._ids.__contains__):
            if is_subword:
                text += self._backend.decode([self._ids[token] for token in group], False)
            else:
                text += f" {' '.join(group)} "
        return text

    def _split(self, text: str) -> list[str]:
        parts = regex.split(f" ?({self._marks_pattern}|{LINE_END})", text)
        try:
            encodings = self._backend.encode_batch_fast(parts[::2], add_special_tokens=False)
        except Exception as error:
            raise NceLmError(f"the tokenizer {self.config.tokenizer} failed: {error}") from None
        tokens: list[str] = []
        for index, encoding in enumerate(encodings):
            tokens += map(self._names.__getitem__, encoding.ids)
            tokens += parts[2 * index + 1 : 2 * index + 2]
        return tokens


def learn_bpe(lines: Iterable[str], size: int, min_count: int) -> str:
    """The definition of at most `size` tokens: whole characters and their merges, with bytes to
    spell any other character, so that no text is out of vocabulary.
    """
    lines = list(lines)
    size -= len(_BYTE_TOKENS)
    # Left to itself, the trainer breaks ties between rare characters at random.
    characters = Counter(SPACE + "".join(lines).replace(" ", SPACE))
    ranked = sorted(characters, key=lambda c: (c != SPACE, -characters[c], c))
    alphabet = [c for c in ranked[: size * 3 // 4] if characters[c] >= min_count or c == SPACE]
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Metaspace(SPACE),
            pre_tokenizers.Split(tokenizers.Regex(_BPE_UNIT), "isolated"),
        ]
    )
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace(SPACE)])
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        min_frequency=min_count,
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    backend.train_from_iterator(lines, trainer)
    definition = json.loads(backend.to_str())
    model = definition["model"]
    model["vocab"] |= {token: i for i, token in enumerate(_BYTE_TOKENS, len(model["vocab"]))}
    model["byte_fallback"] = True
    return json.dumps(definition, ensure_ascii=False)


def read_definition(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_DEFINITION_BYTES + 1)
        if len(data) > MAX_DEFINITION_BYTES:
            raise NceLmError(f"{path} is over the 256 MiB limit for a tokenizer.json.")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise NceLmError(f"cannot read the tokenizer {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise NceLmError(f"{path} is not UTF-8 text, so it is not a tokenizer.json.") from None


def download_definition(name: str) -> str:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HFValidationError

    try:
        path = hf_hub_download(name, "tokenizer.json")
    except HFValidationError:
        raise ConfigError(f"hf:{name} is not a model's name, as hf:owner/model is.") from None
    except Exception as error:  # its HTTP client, and so its errors, differ between versions
        cause = str(error).strip().partition("\n")[0]
        raise NceLmError(
            f"cannot get the tokenizer.json of {name} from Hugging Face ({cause}). Check the name "
            "and the connection, or download that file and give its path to --tokenizer."
        ) from None
    return read_definition(Path(path))


def _unknown_id(backend: tokenizers.Tokenizer, definition: str) -> int | None:
    if token := getattr(backend.model, "unk_token", None):
        found: int | None = backend.token_to_id(token)
    else:
        found = json.loads(definition)["model"].get("unk_id")
    return found
