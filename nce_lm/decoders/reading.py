"""A decoder's tokens as a model reads them: with its corpus's letter case and apostrophe, and
without the marks that the corpus lacks. One may become several of the model's tokens, or none.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import regex

from nce_lm.base.errors import NceLmError
from nce_lm.lm.model import ScoringModel

_SHARED_TOKENS = 0.99
_RARE_MARK = 1e-5  # of the corpus's tokens. A mark that comes less often is a stray one
_CONTROL, _TIMESTAMP = (
    regex.compile(r"<\|.*\|>").fullmatch,
    regex.compile(r"<\|[\d.]+\|>").fullmatch,
)
_ENDS_SENTENCE = regex.compile(r"\p{Sentence_Terminal}").search
_MARKS = regex.compile(r"[[\p{P}\p{S}]--\ufffd]", regex.V1)


class Reading:
    """Raises NceLmError unless the model has the decoder's tokenizer."""

    def __init__(self, run: ScoringModel, tokenizer: Any) -> None:
        ids, added, vocabulary = (
            tokenizer.get_vocab(),
            tokenizer.added_tokens_decoder,
            run.vocabulary,
        )
        special = {n for n, x in added.items() if x.special or _CONTROL(x.content)}
        special |= {*tokenizer.all_special_ids}
        names = {n: name for name, n in ids.items() if name and n not in special}
        inventory = {*run.tokenizer.fixed_tokens}
        shares = (
            len(inventory & {*names.values()}) / len(names),
            len(inventory & ids.keys()) / max(len(inventory), 1),
        )
        if min(shares) < _SHARED_TOKENS:
            source = tokenizer.name_or_path
            source = source if Path(source).is_dir() else f"hf:{source}"
            raise NceLmError(
                f"{run.source.path} has other tokens than this decoder. Train a model with its "
                f"tokenizer: nce-lm train CORPUS --tokenizer {source or 'tokenizer.json'}"
            )
        own = vocabulary.replace_oov(vocabulary.encode(names.values()))
        counts = (vocabulary.counts[own] * (own != vocabulary.unk_id)).tolist()
        texts = run.tokenizer.appended_texts([*names.values()])
        seen = {x: n for x, n, count in zip(texts, own.tolist(), counts, strict=True) if count}
        self._ids = dict(zip(texts, own.tolist(), strict=True)) | seen
        self._longest, self._unk_id = max(map(len, texts)), vocabulary.unk_id
        self.timestamps = {n for n, token in added.items() if _TIMESTAMP(token.content)}
        # The tokens after which a line begins. A timestamp is passed over.
        self.restarts = special - self.timestamps
        self.restarts |= {n for n, text in zip(names, texts, strict=True) if "\n" in text}
        # Each token's length in characters. A stray byte is about a third of one.
        self.lengths = {
            n: max(len(text), 1) - text.count("\ufffd") * 2 / 3
            for n, text in zip(names, texts, strict=True)
        }
        self.marks = {
            n for n, text in zip(names, texts, strict=True) if not _MARKS.sub("", text).strip()
        }
        self.is_whisper = "<|startoftranscript|>" in ids
        self.ordinary, split = {*names}, run.tokenizer.split_word
        # Its bytes may be several tokens.
        curly = vocabulary.replace_oov(
            vocabulary.encode(split("1’", False)[len(split("1", False)) :])
        )
        self._curly = curly.tolist()
        curls = min((vocabulary.counts[curly] * (curly != self._unk_id)).tolist(), default=0)
        # For each token: its ids as it stands, and its ids after a space that came with a mark.
        self.spellings: dict[int, tuple[list[int], list[int]]] = {}
        self.spaces = set[int]()  # the tokens that leave such a space
        for n, index, text, spelt in zip(
            names,
            own.tolist(),
            texts,
            _as_in_corpus(texts, counts, curls, run.letter_case),
            strict=True,
        ):
            if spelt.strip() and n not in self.restarts:
                plain = [index] if spelt == text else self._cut(spelt)
                is_as_it_stands = spelt[0] == " " or "\ufffd" in spelt
                self.spellings[n] = plain, plain if is_as_it_stands else self._cut(f" {spelt}")
            elif _ENDS_SENTENCE(text):  # A corpus without full stops has a sentence on each line.
                self.restarts.add(n)
            elif spelt == " " and text != " ":
                self.spaces.add(n)
            elif text == " ":  # as before a digit, in some tokenizers
                self.spellings[n] = [index], [index]

    def _cut(self, text: str) -> list[int]:
        """Into the longest tokens. A library would treat a part of a word as a whole one."""
        ids = list[int]()
        while text:
            size = next(
                (n for n in range(min(len(text), self._longest), 1, -1) if text[:n] in self._ids), 1
            )
            ids += self._curly if text[:size] == "’" else [self._ids.get(text[:size], self._unk_id)]
            text = text[size:]
        return ids


def _as_in_corpus(
    texts: Sequence[str], counts: Sequence[int], curls: int, case: str | None
) -> list[str]:
    """`curls` counts the corpus's curly apostrophes."""
    marks = Counter[str]()
    for text, count in zip(texts, counts, strict=True):
        for mark in _MARKS.findall(text):
            marks[mark] += count
    least = _RARE_MARK * sum(counts)
    changes = {ord(x): "" for x, count in marks.items() if count <= least}
    if max(curls, marks["'"]) > least:
        changes |= dict.fromkeys(map(ord, "'’"), "’" if curls > marks["'"] else "'")
    fold = getattr(str, case) if case else str
    return [fold(x.translate(changes)) for x in texts]
