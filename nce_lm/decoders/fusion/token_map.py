"""Maps a decoder's tokens to those that a model should read in their place.

The two have the same tokenizer, but the model's corpus may be written differently: in one letter
case, with curly apostrophes, or without commas. So each of the decoder's tokens is first rewritten
as the corpus would have it. It may then be one of the model's tokens, several, or none.

A token's name is its entry in the tokenizer's vocabulary, such as "Ġthe", and its text is what it
stands for, such as " the".
"""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import regex

from nce_lm.base.errors import NceLmError
from nce_lm.lm.model import ScoringModel

# Two tokenizers count as the same if each has at least this fraction of the other's tokens.
_MIN_SHARED_FRACTION = 0.99
# A mark that makes up no more than this fraction of the corpus's tokens is there only by accident.
_STRAY_MARK_FRACTION = 1e-5

# Decoding gives this for the bytes of a character that is not complete.
_INCOMPLETE_CHARACTER = "\ufffd"
_CONTROL_TOKEN = regex.compile(r"<\|.*\|>")
_TIMESTAMP = regex.compile(r"<\|[\d.]+\|>")
_SENTENCE_END = regex.compile(r"\p{Sentence_Terminal}")
_MARK = regex.compile(r"[[\p{P}\p{S}]--\ufffd]", regex.V1)  # Punctuation, or a symbol.


class ModelIds(NamedTuple):
    """The ids that the model reads for one of the decoder's tokens."""

    usual: list[int]
    # The ids when the token before was dropped but had a space, as " (" has. This token takes it.
    after_dropped_space: list[int]


class _TextToken(NamedTuple):
    """One of the decoder's tokens that stands for text."""

    decoder_id: int
    model_id: int  # It is <unk>'s if the model lacks the token.
    text: str  # With a leading space if the token starts a word.
    corpus_count: int


class TokenMap:
    """What each of a decoder's tokens means to a model. The keys and sets hold the decoder's ids.

    The constructor raises NceLmError unless the model was trained with the decoder's tokenizer.

    Attributes:
        is_whisper: Whether the tokenizer is Whisper's.
        timestamps: Whisper's timestamps, which the model passes over.
        control_tokens: The other special tokens, such as those of a prompt or the end of the text.
        text_tokens: All the tokens that are not special.
        lengths: The length of each text token, in characters.
        punctuation: The text tokens that have only marks and spaces.
        model_ids: The model's ids for each token that it reads.
        line_breaks: The tokens after which the model starts a new line.
        dropped_spaces: The tokens that are a space and a mark that the corpus lacks.
    """

    def __init__(self, model: ScoringModel, tokenizer: Any) -> None:
        ids_by_name = tokenizer.get_vocab()
        special_tokens, self.timestamps = _find_special_tokens(tokenizer)
        text_names = {
            token: name
            for name, token in ids_by_name.items()
            if name and token not in special_tokens
        }
        if not _has_same_tokens(model, ids_by_name, text_names):
            raise _other_tokenizer_error(model, tokenizer)
        tokens = _describe_text_tokens(model, text_names)

        self.is_whisper = "<|startoftranscript|>" in ids_by_name
        self.control_tokens = special_tokens - self.timestamps
        self.text_tokens = set(text_names)
        self.lengths = {token.decoder_id: _length_in_characters(token.text) for token in tokens}
        self.punctuation = {
            token.decoder_id for token in tokens if not _MARK.sub("", token.text).strip()
        }
        self.model_ids: dict[int, ModelIds] = {}
        self.line_breaks = set(self.control_tokens)
        self.dropped_spaces: set[int] = set()
        style = _CorpusStyle(model, tokens)
        for token in tokens:
            self._add_text_token(token, style)

    def _add_text_token(self, token: _TextToken, style: "_CorpusStyle") -> None:
        """Record what the model does when it meets the token.

        A token that fits none of these cases, such as a comma that the corpus lacks, is skipped.
        """
        rewritten = style.rewrite(token.text)
        if "\n" in token.text:
            self.line_breaks.add(token.decoder_id)
        elif rewritten.strip():
            usual = [token.model_id] if rewritten == token.text else style.encode(rewritten)
            can_take_space = rewritten[0] != " " and _INCOMPLETE_CHARACTER not in rewritten
            with_space = style.encode(f" {rewritten}") if can_take_space else usual
            self.model_ids[token.decoder_id] = ModelIds(usual, with_space)
        elif _SENTENCE_END.search(token.text):
            # A corpus without full stops has a sentence on each line.
            self.line_breaks.add(token.decoder_id)
        elif token.text == " ":  # Some tokenizers have a space by itself before a digit.
            self.model_ids[token.decoder_id] = ModelIds([token.model_id], [token.model_id])
        elif rewritten == " ":
            self.dropped_spaces.add(token.decoder_id)


class _CorpusStyle:
    """Rewrites a token's text as the model's corpus would have it, and encodes the result."""

    def __init__(self, model: ScoringModel, tokens: list[_TextToken]) -> None:
        self._letter_case = model.letter_case
        self._unk_id = model.vocabulary.unk_id
        self._max_token_length = max(len(token.text) for token in tokens)
        # Of several tokens with the same text, one that the corpus had is preferred.
        self._ids_by_text = {token.text: token.model_id for token in tokens}
        self._ids_by_text |= {token.text: token.model_id for token in tokens if token.corpus_count}

        # A curly apostrophe may be several byte tokens, so it is not found by its text. The digit
        # keeps it from being the start of a word.
        split_word = model.tokenizer.split_word
        curly_names = split_word("1’", False)[len(split_word("1", False)) :]
        self._curly_ids, curly_counts = _look_up(model, curly_names)
        self._replacements = _mark_replacements(tokens, num_curly=min(curly_counts, default=0))

    def rewrite(self, text: str) -> str:
        """Return the text with the corpus's letter case and apostrophe, and only its marks."""
        text = text.translate(self._replacements)
        if self._letter_case == "lower":
            return text.lower()
        if self._letter_case == "upper":
            return text.upper()
        return text

    def encode(self, text: str) -> list[int]:
        """Return the model's ids for the text, taking the longest token that fits each time.

        The tokenizer itself cannot do this, since it would treat part of a word as a whole word.
        """
        ids: list[int] = []
        while text:
            length = min(len(text), self._max_token_length)
            while length > 1 and text[:length] not in self._ids_by_text:
                length -= 1
            if text[:length] == "’":
                ids += self._curly_ids
            else:
                ids.append(self._ids_by_text.get(text[:length], self._unk_id))
            text = text[length:]
        return ids


def _find_special_tokens(tokenizer: Any) -> tuple[set[int], set[int]]:
    """Return all the tokens that do not stand for text, and the timestamps among them."""
    special_tokens = set(tokenizer.all_special_ids)
    timestamps = set()
    for token, added in tokenizer.added_tokens_decoder.items():
        if added.special or _CONTROL_TOKEN.fullmatch(added.content):
            special_tokens.add(token)
        if _TIMESTAMP.fullmatch(added.content):
            timestamps.add(token)
    return special_tokens, timestamps


def _has_same_tokens(
    model: ScoringModel, ids_by_name: Mapping[str, int], text_names: Mapping[int, str]
) -> bool:
    """Return whether the model has the decoder's text tokens, and the decoder has the model's."""
    model_names = set(model.tokenizer.fixed_tokens)
    fraction_in_model = len(model_names & set(text_names.values())) / len(text_names)
    fraction_in_decoder = len(model_names & ids_by_name.keys()) / max(len(model_names), 1)
    return min(fraction_in_model, fraction_in_decoder) >= _MIN_SHARED_FRACTION


def _other_tokenizer_error(model: ScoringModel, tokenizer: Any) -> NceLmError:
    source = tokenizer.name_or_path
    if not Path(source).is_dir():
        source = f"hf:{source}"
    # This is a whole command to paste into a shell, so it keeps that form in Python too.
    return NceLmError(
        f"{model.source.path} does not have the same tokens as this decoder. Train a model with "
        f"the decoder's tokenizer: nce-lm train CORPUS --tokenizer {source or 'tokenizer.json'}"
    )


def _describe_text_tokens(model: ScoringModel, text_names: Mapping[int, str]) -> list[_TextToken]:
    names = list(text_names.values())
    model_ids, counts = _look_up(model, names)
    texts = model.tokenizer.appended_texts(names)
    rows = zip(text_names.keys(), model_ids, texts, counts, strict=True)
    return [_TextToken(*row) for row in rows]


def _look_up(model: ScoringModel, names: list[str]) -> tuple[list[int], list[int]]:
    """Return the tokens' ids and corpus counts. One that the model lacks has <unk>'s id and 0."""
    vocabulary = model.vocabulary
    ids = vocabulary.replace_oov(vocabulary.encode(names))
    counts = np.where(ids == vocabulary.unk_id, 0, vocabulary.counts[ids])
    return ids.tolist(), counts.tolist()


def _length_in_characters(text: str) -> float:
    """Return a token's length. A byte that is only part of a character counts as a third of one."""
    return max(len(text), 1) - text.count(_INCOMPLETE_CHARACTER) * 2 / 3


def _mark_replacements(tokens: list[_TextToken], num_curly: int) -> dict[int, str]:
    """Return a table for `str.translate` that drops the marks that the corpus lacks.

    It also turns both apostrophes into the commoner one. `num_curly` counts the curly one.
    """
    mark_counts = Counter[str]()
    for token in tokens:
        for mark in _MARK.findall(token.text):
            mark_counts[mark] += token.corpus_count
    max_stray_count = _STRAY_MARK_FRACTION * sum(token.corpus_count for token in tokens)
    table = {ord(mark): "" for mark, count in mark_counts.items() if count <= max_stray_count}

    num_straight = mark_counts["'"]
    if max(num_curly, num_straight) > max_stray_count:
        apostrophe = "’" if num_curly > num_straight else "'"
        table[ord("'")] = apostrophe
        table[ord("’")] = apostrophe
    return table
