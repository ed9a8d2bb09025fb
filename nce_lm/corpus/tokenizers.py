"""Clean text to tokens: by a rule, or by subwords from the `tokenizers` library."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any

import regex
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from nce_lm.config.schema import TextConfig, VocabularyConfig
from nce_lm.errors import ConfigError, NceLmError, suggest
from nce_lm.progress import Progress
from nce_lm.sources.clean import END, LINE_END, SPACE, START, CleanText
from nce_lm.sources.normalising import lowered, plain_spelling, visible, with_straight_apostrophes
from nce_lm.workers import cached_property

MIN_BPE_SIZE = 300
MAX_DEFINITION_BYTES = 256 << 20
# The trainer's memory grows with its text, so it gets a sample.
_BPE_SAMPLE_BYTES = 16 << 20

# Marks and joiners belong to a word: Hindi, Tamil and Persian words would fall apart without them.
_WORD = r"[\p{L}\p{M}\p{N}\p{Pc}\u200c\u200d\u2060\u00ad]+"
_SYMBOL = r"[^ \n](?:\p{M}|\p{Emoji_Modifier}|\u200d\p{So}?)*"
_BLANK = re.compile(r"\s")  # what str.split takes for white space
_REMOVING = re.compile('"Removed"|"CharDelimiterSplit"')  # pre-tokenizers that drop text
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
# No merge crosses these units. Their length is bounded for scripts that have no spaces.
_BPE_UNIT = (
    rf"{SPACE}?(?:[\p{{L}}\p{{M}}\u200c\u200d]{{1,32}}|\p{{N}}{{1,3}}"
    rf"|[^{SPACE}\p{{L}}\p{{M}}\p{{N}}]{{1,32}})"
)


class Tokenizer:
    """Splits clean text into tokens, none of which holds white space but `LINE_END`."""

    # Tokens that belong in the vocabulary whether or not the corpus has them.
    inventory: Sequence[str] = ()
    # The subwords or the phrases that are needed, beside the configuration, to make it again.
    definition: str | None = None
    gives_words = True  # or else parts of words

    def __init__(self, config: TextConfig) -> None:
        self.config = config
        self.unk = self.fold_case(config.unk)
        # `--unk UNK` must not cut SUNK in two.
        unk = regex.escape(self.unk)
        unk = rf"(?<!\w){unk}(?!\w)" if self.unk.isalnum() else unk
        self._marks_pattern = f"{unk}|{START}|{END}"

    def fold_case(self, text: str) -> str:
        if not self.config.lowercase:
            return text
        return lowered(text) if self.config.normalise else text.lower()

    def spelling_of(self, word: str) -> str:
        """As the vocabulary would have it."""
        is_lax = self.config.normalise
        return self.fold_case(
            plain_spelling(word) if is_lax else unicodedata.normalize("NFC", word)
        )

    def folded(self, text: str) -> str:
        """As it is cut. Where an apostrophe is a token by itself, the vocabulary cannot tell which
        word it was in, so there is only one kind.
        """
        if self.config.normalise and self.config.tokenizer in ("words", "char", _BPE):
            text = with_straight_apostrophes(text)
        return self.fold_case(text)

    def visible(self, text: bytes) -> bytes:
        """Clean text, by this model's rules."""
        return visible(text) if self.config.normalise else text

    def split(self, text: str) -> list[str]:
        return self._split(self.folded(text))

    def split_word(self, word: str, opens_line: bool) -> list[str]:
        """The tokens that it has in a line. They may differ at the line's start."""
        return self.split(word) if opens_line else self.split(f"a {word}")[self._tokens_in_a :]

    def join(self, tokens: list[str]) -> str:
        """One line of text. Subwords can spell any byte, even a line break."""
        return " ".join(self._join(tokens).replace("\0", " ").split())

    def puts_space_between(self, first: str, second: str) -> bool:
        return self._join([first, second]).startswith(self._join([first]).rstrip() + " ")

    @cached_property
    def _tokens_in_a(self) -> int:
        return len(self.split("a"))

    def _join(self, tokens: list[str]) -> str:
        return " ".join(tokens)

    def _split(self, text: str) -> list[str]:
        # The pieces of a long line, and only they, have spaces at their ends.
        text = text.replace("\n", " \n ").strip(" ")
        if "  " in text:  # blank lines
            text = text.replace("  ", " ")
        return text.split(" ") if text else []


class Whitespace(Tokenizer):
    """What stands between spaces."""


class Words(Tokenizer):
    def _split(self, text: str) -> list[str]:
        return regex.findall(rf"{self._marks_pattern}|{_WORD}|{_SYMBOL}|\n", text)


class Phrased(Tokenizer):
    """Words, with each pair that the definition lists joined into one, from left to right."""

    def __init__(self, config: TextConfig, definition: str) -> None:
        super().__init__(config)
        self.definition = definition
        self._words = make_tokenizer(replace(config, phrases=False), None)
        self._followers: dict[str, set[str]] = {}
        for first, second in json.loads(definition)["phrases"]:
            self._followers.setdefault(first, set()).add(second)

    def split(self, text: str) -> list[str]:
        return self.joined(self._words.split(text))

    def joined(self, words: Iterable[str]) -> list[str]:
        tokens: list[str] = []
        followers: Container[str] = ()
        for word in words:
            if word in followers:
                tokens[-1], followers = f"{tokens[-1]}_{word}", ()
            else:
                tokens.append(word)
                followers = self._followers.get(word, ())
        return tokens


class Characters(Tokenizer):
    gives_words = False

    def _join(self, tokens: list[str]) -> str:
        return "".join(tokens).replace(SPACE, " ")

    def _split(self, text: str) -> list[str]:
        return regex.findall(rf"(?s){self._marks_pattern}|.", text.replace(" ", SPACE))


# A normaliser merges these into the letter before them, but leaves them out of its offsets.
_MARKS = regex.compile(r"[\p{M}\uff9e\uff9f]{1,3}")


class Pieces(Tokenizer):
    """Subwords, as a `tokenizer.json` defines them."""

    gives_words = False

    def __init__(self, config: TextConfig, definition: str) -> None:
        super().__init__(config)
        self.definition = definition
        try:
            self._backend = backend = tokenizers.Tokenizer.from_str(definition)
            parsed = json.loads(definition)
            if _drops_unknown_characters(parsed["model"]):
                self._backend = backend = _with_unknown_token(parsed, backend)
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
        name = getattr(backend.model, "unk_token", None)
        self._unknown_id = backend.token_to_id(name) if name else parsed["model"].get("unk_id")
        unused |= self._names.keys() & {self._unknown_id}
        self.inventory = [name for i, name in self._names.items() if name and i not in unused]
        self._may_remove = bool(
            parsed.get("normalizer") or _REMOVING.search(json.dumps(parsed.get("pre_tokenizer")))
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Pieces, (self.config, self.definition)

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
        backend, name_of = self._backend, self._names.__getitem__
        encode = backend.encode_batch if self._may_remove else backend.encode_batch_fast
        try:
            encodings = encode(parts[::2], add_special_tokens=False)
        except Exception as error:
            raise NceLmError(f"the tokenizer {self.config.tokenizer} failed: {error}") from None
        tokens: list[str] = []
        for index, encoding in enumerate(encodings):
            part, ids = parts[2 * index], encoding.ids
            if self._may_remove:
                tokens += self._with_lost_text(part, encoding)
            elif self._unknown_id is not None and self._unknown_id in ids:
                tokens += self._with_lost_text(part, backend.encode(part, None, False, False))
            else:
                tokens += map(name_of, ids)
            tokens += parts[2 * index + 1 : 2 * index + 2]
        return tokens

    def _with_lost_text(self, text: str, encoding: tokenizers.Encoding) -> list[str]:
        """What the tokenizer drops or does not know stays as it is written: an unknown word."""
        tokens, done, lost_until = list[str](), 0, 0
        for index, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if index == self._unknown_id:
                done, lost_until = min(done, start), end
                continue
            if done < (lost_until := max(lost_until, start)):
                tokens += text[done:lost_until].split()
            tokens.append(self._names[index])
            done = max(done, end, lost_until)
            done += len(marks[0]) if (marks := _MARKS.match(text, done)) else 0
        return tokens + text[done:].split()


_PLAIN: dict[str, type[Whitespace | Words | Characters]] = {
    "whitespace": Whitespace,
    "words": Words,
    "char": Characters,
}
_BPE = "bpe"
BUILT_IN = *_PLAIN, _BPE


@lru_cache(maxsize=1)  # a large definition takes seconds to load
def make_tokenizer(config: TextConfig, definition: str | None) -> Tokenizer:
    if definition is None:
        return _PLAIN[config.tokenizer](config)
    return (Phrased if config.phrases else Pieces)(config, definition)


def needs_definition(config: TextConfig) -> bool:
    return config.phrases or config.tokenizer not in _PLAIN


def find_definition(config: TextConfig, vocabulary: VocabularyConfig) -> str | None:
    """The `tokenizer.json` that the settings name, if any. Refuses settings that cannot work."""
    name = config.tokenizer
    if name == _BPE and (vocabulary.max_size or MIN_BPE_SIZE) < MIN_BPE_SIZE:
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
    make_tokenizer(config, definition)
    return definition


def learn_definition(
    config: TextConfig, vocabulary: VocabularyConfig, text: CleanText, progress: Progress
) -> str | None:
    """The `tokenizer.json` learnt from the text, if the settings ask for that."""
    if config.tokenizer != _BPE:
        return None
    plain = Whitespace(config)
    sample = plain.folded(b"".join(text.sample(_BPE_SAMPLE_BYTES, 1024).blocks()).decode())
    for mark in (plain.unk, START, END):
        sample = sample.replace(f" {mark}", "").replace(f"\n{mark}", "\n")
    # Scripts with thousands of characters need room for merges too.
    size = vocabulary.max_size or min(max(text.size // 500, 2 * len(set(sample)), 2000), 32000)
    with progress.task("Learning subwords", None):
        return _learn_bpe(sample.split("\n"), size - 2, vocabulary.min_count)


def _learn_bpe(lines: Iterable[str], size: int, min_count: int) -> str:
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


def _read_definition(path: Path) -> str:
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


def _drops_unknown_characters(model: dict[str, Any]) -> bool:
    if "merges" not in model or model.get("unk_token"):
        return False
    return not (model.get("byte_fallback") and model["vocab"].keys() >= {*_BYTE_TOKENS})


def _with_unknown_token(
    definition: dict[str, Any], backend: tokenizers.Tokenizer
) -> tokenizers.Tokenizer:
    """Without one, such a tokenizer would not even say where the characters were."""
    model, free = definition["model"], max(backend.get_vocab().values(), default=0) + 1
    added = {token["content"]: token["id"] for token in definition.get("added_tokens", ())}
    more = {"unk_token": "\0", "vocab": added | model["vocab"] | {"\0": free}}
    return tokenizers.Tokenizer.from_str(json.dumps(definition | {"model": model | more}))
