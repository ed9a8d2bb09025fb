"""From the settings to a tokenizer: choosing it, and finding or learning its definition."""

import base64
import json
from collections import Counter
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import regex

from nce_lm.base.errors import ConfigError, NceLmError, suggest
from nce_lm.config.schema import Config, TextConfig, VocabularyConfig, seconds_in
from nce_lm.io.clean import END, SPACE, START, CleanText
from nce_lm.text.bpe import learn_bpe
from nce_lm.text.secrets.stretches import with_long_lines_cut
from nce_lm.text.subwords import SENTENCEPIECE, Pieces
from nce_lm.text.tokenizers import BY_RULE, UNSPACED, Phrased, Tokenizer, Whitespace

BUILT_IN = "auto", *BY_RULE, "bpe"
MIN_BPE_SIZE = 300
MAX_DEFINITION_BYTES = 256 << 20

_BYTES_PER_SECOND = 2e6  # of a time limit, that a model is taken to see
_JUDGED_BYTES = 1 << 18
# What the words of tokenised text are not like. Moses writes &quot;, and BPE tools un@@.
_PUNCTUATED = r"^(?!&).*\p{L}\p{M}*(?!\.)[\p{Term}\p{Pe}\p{Pf}\"](?<!’)\W*$"
_UNSPACED_RUN = rf"(?:{UNSPACED}\p{{M}}*+){{6}}"
_COMPOUND = rf"{_UNSPACED_RUN}|[^\p{{M}}]{{36}}|\w[/=:(\[{{\"\\]+\w|\d[a-zA-Z]+\d"
_MOST_PUNCTUATED, _MOST_COMPOUND = 0.02, 0.2  # of the words, and of the bytes
# Of 40,000 words, 5 to 17% occur only once in English, French and Hindi, and 28 to 39% in Arabic,
# Czech, Turkish, Russian, Finnish and Korean. In less text, all those shares rise by this power.
_SINGLETON_SHARE = 0.25
_SINGLETON_WORDS = 40_000
_SINGLETON_EXPONENT = -0.2
_HIGHEST_SINGLETON_SHARE = 0.9
_PREPARED_UNK_SHARE = 0.001  # of the words
_FEWEST_JUDGED_BYTES = 1000


@lru_cache(maxsize=1)  # a large definition is slow to load
def make_tokenizer(config: TextConfig, definition: str | None) -> Tokenizer:
    if definition is None:
        return BY_RULE[config.tokenizer](config)
    return (Phrased if config.phrases else Pieces)(config, definition)


def needs_definition(config: TextConfig) -> bool:
    return config.phrases or config.tokenizer not in BY_RULE


def chosen(config: Config, text: CleanText, for_vectors: bool) -> TextConfig:
    """With `auto` settled for that text."""
    if config.text.tokenizer != "auto":
        return config.text
    sample = b"".join(text.sample(_JUDGED_BYTES, 256).blocks()).decode()
    name, words = "unicode" if for_vectors else "whitespace", config.vocabulary
    if not (words.file or config.text.phrases or (words.max_size or MIN_BPE_SIZE) < MIN_BPE_SIZE):
        if for_vectors:
            needs_subwords = is_unspaced(sample)
        else:
            needs_subwords = is_raw(sample) or words_rarely_recur(sample, config.text.unk)
        if needs_subwords:
            name = "bpe"
    return replace(config.text, tokenizer=name)


def is_raw(text: str) -> bool:
    """Whether punctuation clings to its words, or what stands between spaces is too long or too
    mixed to come again: a clause of Chinese, a line of code, a field of a log.
    """
    counts = Counter(text.split())
    # An abbreviation's stop is part of it, so it does not come without.
    stopped = (x for x in counts if x[-1] == "." and x[-3:-1].isalpha() and x[:-1] in counts)
    punctuated = sum(
        counts[x] for x in {*stopped, *filter(regex.compile(_PUNCTUATED).match, counts)}
    )
    single = (word for word, count in counts.items() if count == 1)
    compound = sum(len(word.encode()) for word in filter(regex.compile(_COMPOUND).search, single))
    return (
        punctuated > _MOST_PUNCTUATED * counts.total()
        or compound > _MOST_COMPOUND * len(text.encode())
        or is_unspaced(text)
    )


def words_rarely_recur(text: str, unk: str) -> bool:
    """Whether so many words occur only once that a model of whole words would know too few.

    That is so of names and identifiers, and of languages with many forms of each word. A text that
    has the unknown word in it was prepared for a model of words, whatever its language.
    """
    counts = Counter(text.split())
    total = counts.total()
    is_prepared = counts[unk] + counts[unk.upper()] > _PREPARED_UNK_SHARE * total
    if is_prepared or len(text.encode()) < _FEWEST_JUDGED_BYTES:
        return False
    singletons = sum(count == 1 for count in counts.values())
    most_share = _SINGLETON_SHARE * (total / _SINGLETON_WORDS) ** _SINGLETON_EXPONENT
    return singletons > min(most_share, _HIGHEST_SINGLETON_SHARE) * total


def is_unspaced(text: str) -> bool:
    """Whether most of it is in a script that has no spaces, and nobody has put them in."""
    runs = filter(regex.compile(_UNSPACED_RUN).search, text.split())
    return 2 * sum(len(run.encode()) for run in runs) > len(text.encode())


def find_definition(config: TextConfig, vocabulary: VocabularyConfig) -> str | None:
    """That of the file that the settings name, if any. Refuses settings that cannot work."""
    name = config.tokenizer
    if name == "bpe" and (vocabulary.max_size or MIN_BPE_SIZE) < MIN_BPE_SIZE:
        raise ConfigError(f"--tokenizer bpe needs a --max-vocab of {MIN_BPE_SIZE} or more.")
    if name in BUILT_IN:
        return None
    if name.startswith("hf:"):
        definition = _download_definition(name.removeprefix("hf:"))
    elif (path := Path(name)).is_dir():
        definition = _read_definition(path / "tokenizer.json")
    elif path.exists() or path.suffix:
        definition = _read_definition(path)
    else:
        choices = [*BUILT_IN, "hf:NAME", "tokenizer.json"]
        raise ConfigError(f"--tokenizer {name}: no such kind or file. {suggest(name, choices)}")
    _ = make_tokenizer(config, definition).inventory  # which its library must be able to list
    return definition


def as_decoded(definition: str) -> str:
    """Whisper begins a line with a space, though its tokenizer adds none."""
    if "<|startoftranscript|>" not in definition:
        return definition
    return regex.sub(r'("add_prefix_space":\s*)false', r"\1true", definition)


def bpe_size(config: Config, byte_count: int) -> int:
    """A step costs the same at any size, but each token needs enough text to be learnt from."""
    if config.train.time:
        byte_count = min(byte_count, int(seconds_in(config.train.time) * _BYTES_PER_SECOND))
    size = round(int(4800 * (byte_count / 1e6) ** 0.45), -3)
    return config.vocabulary.max_size or min(max(size, 2000), 64000)


def learn_definition(config: Config, text: CleanText, size: int) -> str:
    plain, byte_count = Whitespace(config.text), min(max(size**2 // 64, 4 << 20), 32 << 20)
    sample = plain.folded_bytes(b"".join(text.sample(byte_count, 1024).blocks()))
    for mark in (plain.unk, START, END, SPACE):
        sample = sample.replace(mark.encode(), b" ")
    # A piece that only one line has would give that line away in every export.
    return learn_bpe(with_long_lines_cut(sample), size - 2, max(config.vocabulary.min_count, 2))


def _read_definition(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_DEFINITION_BYTES + 1)
        if len(data) > MAX_DEFINITION_BYTES:
            raise NceLmError(f"{path} is over the 256 MiB limit for a tokenizer.")
        if path.suffix == ".model":
            return f"{SENTENCEPIECE}{json.dumps(base64.b64encode(data).decode())}}}"
        return data.decode("utf-8-sig")
    except OSError as error:
        raise NceLmError(f"cannot read the tokenizer {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise NceLmError(
            f"{path} is not UTF-8 text, so it is not a tokenizer.json. The name of a sentencepiece "
            "model must end in .model."
        ) from None


def _download_definition(name: str) -> str:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HFValidationError

    try:
        path = hf_hub_download(name, "tokenizer.json")
    except HFValidationError:
        raise ConfigError(f"hf:{name} is not a model's name, as hf:owner/model is.") from None
    except Exception as error:  # its HTTP client, and so its errors, differ between versions
        cause = " ".join(str(error).split())[:600]
        raise NceLmError(
            f"cannot get the tokenizer.json of {name} from Hugging Face ({cause}). Check the name "
            "and the connection. For a gated or private model, get access on its page, and log in "
            "with `hf auth login` or HF_TOKEN. Or download that file, and give its path to "
            "--tokenizer."
        ) from None
    return _read_definition(Path(path))
