"""Reads, downloads or learns the definition of the tokenizer that the settings name.

A *definition* is the JSON that a tokenizer needs beside its settings: a `tokenizer.json`, a wrapped
sentencepiece model, or a list of phrases. It is stored with the model.
"""

from pathlib import Path

import regex

from nce_lm.base.errors import ConfigError, NceLmError, suggest_name
from nce_lm.base.names import option
from nce_lm.base.units import parse_duration
from nce_lm.config.schema import Config, TextConfig, VocabularyConfig
from nce_lm.io.documents import CleanText
from nce_lm.io.symbols import END, SPACE_MARK, START
from nce_lm.text.bpe import MIN_BPE_SIZE, learn_bpe
from nce_lm.text.factory import make_tokenizer
from nce_lm.text.secrets.spans import cut_long_lines
from nce_lm.text.subword_libraries import wrap_sentencepiece_model
from nce_lm.text.tokenizers import (
    RULE_BASED_TOKENIZERS,
    WhitespaceTokenizer,
)

# The values of `text.tokenizer` that name no file.
BUILT_IN_TOKENIZERS = ("auto", *RULE_BASED_TOKENIZERS, "bpe")
MAX_DEFINITION_BYTES = 256 << 20

# The default number of subwords is a power law in the size of the text, within these limits.
_SUBWORDS_FOR_ONE_MEGABYTE = 4800
_SUBWORDS_EXPONENT = 0.45
_MIN_DEFAULT_SUBWORDS = 2000
_MAX_DEFAULT_SUBWORDS = 64000
# Under a time limit, a model is assumed to train on this much text a second.
_TRAINED_BYTES_PER_SECOND = 2e6

# Subwords are learnt from a sample, which grows with the square of their number.
_MIN_SAMPLE_BYTES = 4 << 20
_MAX_SAMPLE_BYTES = 32 << 20
_SAMPLE_BLOCKS = 1024

_MAX_QUOTED_ERROR_LENGTH = 600


def find_definition(config: TextConfig, vocabulary: VocabularyConfig) -> str | None:
    """Read or download the definition that the settings name. A built-in tokenizer gives None.

    Raise an error if the settings cannot work, or the definition cannot be loaded.
    """
    name = config.tokenizer
    if name == "bpe" and vocabulary.max_size and vocabulary.max_size < MIN_BPE_SIZE:
        raise ConfigError(
            f"{option('--tokenizer', 'bpe')} needs a {option('--max-vocab')} of {MIN_BPE_SIZE} "
            "or more.",
            setting="vocabulary.max_size",
        )
    if name in BUILT_IN_TOKENIZERS:
        return None

    path = Path(name)
    if name.startswith("hf:"):
        definition = _download_definition(name.removeprefix("hf:"))
    elif path.is_dir():
        definition = _read_definition(path / "tokenizer.json")
    elif path.exists() or path.suffix:
        definition = _read_definition(path)
    else:
        choices = [*BUILT_IN_TOKENIZERS, "hf:NAME", "tokenizer.json"]
        raise ConfigError(
            f"{option('--tokenizer')} {name}: no such kind or file. {suggest_name(name, choices)}",
            setting="text.tokenizer",
        )
    # Listing the tokens makes the library load the definition, so damage is reported now.
    _ = make_tokenizer(config, definition).fixed_tokens
    return definition


def add_whisper_prefix_space(definition: str) -> str:
    """Make Whisper's tokenizer put a space before each line, and leave any other unchanged.

    Whisper's decoder starts a line with a space, though its tokenizer adds none. A language model
    that guides the decoder must have seen the same tokens.
    """
    if "<|startoftranscript|>" not in definition:
        return definition
    return regex.sub(r'("add_prefix_space":\s*)false', r"\1true", definition)


def choose_bpe_size(config: Config, byte_count: int) -> int:
    """Return the size of the subword vocabulary to learn for a text of that many bytes.

    A training step costs the same at any size, but each token needs enough text to be learnt from.
    """
    if config.train.time:
        bytes_in_time_limit = int(parse_duration(config.train.time) * _TRAINED_BYTES_PER_SECOND)
        byte_count = min(byte_count, bytes_in_time_limit)
    size = int(_SUBWORDS_FOR_ONE_MEGABYTE * (byte_count / 1e6) ** _SUBWORDS_EXPONENT)
    default_size = min(max(round(size, -3), _MIN_DEFAULT_SUBWORDS), _MAX_DEFAULT_SUBWORDS)
    return config.vocabulary.max_size or default_size


def learn_subwords(config: Config, text: CleanText, vocabulary_size: int) -> str:
    """Learn subwords from a sample of the text, and return them as a `tokenizer.json`."""
    sample_bytes = min(max(vocabulary_size**2 // 64, _MIN_SAMPLE_BYTES), _MAX_SAMPLE_BYTES)
    sample = b"".join(text.sample(sample_bytes, _SAMPLE_BLOCKS).blocks())
    normaliser = WhitespaceTokenizer(config.text)
    sample = normaliser.normalise_bytes(sample)
    for special in (normaliser.unk, START, END, SPACE_MARK):
        sample = sample.replace(special.encode(), b" ")

    num_subwords = vocabulary_size - 2  # the vocabulary also has </s> and <unk>
    # A subword that only one line has would give that line away in every export.
    min_count = max(config.vocabulary.min_count, 2)
    return learn_bpe(cut_long_lines(sample), num_subwords, min_count)


def _read_definition(path: Path) -> str:
    """Read a `tokenizer.json`, or a sentencepiece model if the name ends in `.model`."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_DEFINITION_BYTES + 1)
    except OSError as error:
        raise NceLmError(f"cannot read the tokenizer {path}: {error.strerror}.") from None
    if len(data) > MAX_DEFINITION_BYTES:
        raise NceLmError(f"{path} is over the 256 MiB limit for a tokenizer.")
    if path.suffix == ".model":
        return wrap_sentencepiece_model(data)
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise NceLmError(
            f"{path} is not UTF-8 text, so it is not a tokenizer.json. The name of a sentencepiece "
            "model must end in .model."
        ) from None


def _download_definition(model_name: str) -> str:
    """Return the `tokenizer.json` of a model on the Hugging Face hub."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HFValidationError

    try:
        path = hf_hub_download(model_name, "tokenizer.json")
    except HFValidationError:
        raise ConfigError(
            f"hf:{model_name} is not a model's name, as hf:owner/model is.",
            setting="text.tokenizer",
        ) from None
    except Exception as error:  # its HTTP client, and so its errors, differ between versions
        cause = " ".join(str(error).split())[:_MAX_QUOTED_ERROR_LENGTH]
        raise NceLmError(
            f"cannot get the tokenizer.json of {model_name} from Hugging Face ({cause}). Check the "
            "name and the connection. For a gated or private model, get access on its page, and "
            "log in with `hf auth login` or HF_TOKEN. Or download that file, and give its path to "
            f"{option('--tokenizer')}."
        ) from None
    return _read_definition(Path(path))
