"""Finishes a word that is partly typed. Here a word ends at a space or at punctuation."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

import numpy as np
import regex

from nce_lm.arrays import Places
from nce_lm.corpus.tokenizers import UNSPACED
from nce_lm.corpus.vocabulary import MAX_WORD_LENGTH
from nce_lm.inference.backend import State
from nce_lm.inference.search import Search, choices_of
from nce_lm.inference.states import Stepper
from nce_lm.sources.cleaning import clean_string

_MOST_TRIED = 200  # beginnings of a word
_MOST_HEALED = 6  # tokens
_LETTER = rf"(?:(?!{UNSPACED}|_)\w)"
_TYPED = regex.compile(rf"(?r)(?:{_LETTER}(?:{_LETTER}|['’])*)?\Z").search
_WORD = regex.compile(r"[^\W_]+(?:['’][^\W_]+)*").fullmatch
_GOES_ON = regex.compile(rf"{_LETTER}|['’\ufffd]").match
_IS_WHOLE = regex.compile(rf"{UNSPACED}\Z").search
_AFTER_WORD = regex.compile(r"(?r)[,.;:!?)\]”]\Z").search
_CLINGING = regex.compile(r"[\p{Term}\p{Pe}\p{Pf}\"]+\Z")


class Completer:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper, run = stepper, stepper.engine.run
        self._tokenizer, self._vocabulary = tokenizer, vocabulary = run.tokenizer, run.vocabulary
        texts = (
            [*vocabulary.words] if tokenizer.gives_words else tokenizer.tails_of(vocabulary.words)
        )
        texts[vocabulary.end_id] = texts[vocabulary.unk_id] = ""
        if tokenizer.gives_words:  # `door,` counts for `door`, and a mark by itself for nothing
            bare = (_CLINGING.sub("", x) for x in texts)
            texts = [y if y in vocabulary else x for x, y in zip(texts, bare, strict=True)]
            texts = [x if any(map(str.isalnum, x)) else "" for x in texts]
        self._texts, self._order = texts, np.array(sorted(range(len(texts)), key=texts.__getitem__))
        self._sorted = [texts[x] for x in self._order.tolist()]
        self._ids = {text: n for n, text in reversed([*enumerate(texts)])}  # the commonest for each
        self._firsts = np.array([self._ids[x] for x in texts])
        counted = [*zip(texts, vocabulary.counts.tolist(), strict=True)]
        self._apostrophe = max("'’", key=lambda mark: sum(n for x, n in counted if mark in x))
        goes_on = np.array([bool(_GOES_ON(x)) for x in texts])
        self._inside, self._ends = np.flatnonzero(goes_on), (~goes_on).astype(np.float32)
        self._splits_at_marks = stepper.ids_of("a'a", False) == stepper.ids_of("a ' a", False)

    def likeliest(self, text: str, most: int) -> list[tuple[str, float]]:
        line = text.rpartition("\n")[2]
        # A letter after it keeps a space at its end.
        line = self._tokenizer.visible(clean_string(f"{line}a", "the text")).decode()[:-2]
        typed, tokenizer = line.rpartition(" ")[2], self._tokenizer
        if tokenizer.config.tokenizer != "whitespace" or not len(self._beginning(typed)):
            typed = found[0] if (found := _TYPED(line)) else ""
        before, folded = line.removesuffix(typed), tokenizer.folded(f"{typed}a")[:-1]
        if not typed and _AFTER_WORD(before):
            before += " "
        if case := self._stepper.engine.run.case:  # a keyboard begins a sentence with a capital
            before, folded = getattr(str, case)(before), getattr(str, case)(folded)
        before, folded = (regex.sub("['’]", self._apostrophe, x) for x in (before, folded))
        if self._splits_at_marks:
            stem, mark, folded = folded.rpartition(self._apostrophe)
            before += stem + mark
        state = self._stepper.advance(self._stepper.start, before)[1]
        search = self._whole_words if tokenizer.gives_words else self._from_subwords
        matches, words = search(state, before, folded), dict[str, tuple[str, float]]()
        if not (typed or tokenizer.gives_words) and _IS_WHOLE(before):
            matches = self._with_rests(before, islice(matches, most))
        for word, chance in matches if most else ():
            words.setdefault(word.replace("’", "'"), (typed + word[len(folded) :], chance))
            if len(words) == most:
                break
        return [*words.values()]

    def _with_rests(
        self, line: str, pieces: Iterator[tuple[str, float]]
    ) -> Iterator[tuple[str, float]]:
        """In a script without spaces, the last tokens may be the beginning of a longer one."""
        stepper, odds = self._stepper, defaultdict[str, float](float, pieces)
        ids, state, total = stepper.ids_of(line, True), stepper.start, 1.0
        steps = []
        for index in ids:
            log_prob, after, _ = stepper.step(state, index)
            steps.append((state, log_prob))
            state = after
        for at in range(max(len(ids) - _MOST_HEALED, 0), len(ids)):
            if min(ids[at:]) >= 0 and len(own := self._beginning(tail := self._text_of(ids[at:]))):
                log_probs = stepper.next_log_probs([steps[at][0]])[0, own]
                for index, log_prob in zip(own.tolist(), log_probs.tolist(), strict=True):
                    if _WORD(rest := self._texts[index][len(tail) :]):
                        odds[rest] += (share := math.exp(log_prob - sum(x for _, x in steps[at:])))
                        total += share
        return iter(sorted(((x, y / total) for x, y in odds.items()), key=lambda x: -x[1]))

    def _beginning(self, text: str) -> Places:
        """The tokens that begin so."""
        return self._order[
            bisect_left(self._sorted, text or "\0") : bisect_left(self._sorted, text + "\U0010ffff")
        ]

    def _whole_words(self, state: State, before: str, typed: str) -> Iterator[tuple[str, float]]:
        ids = self._beginning(typed)
        chances = np.bincount(
            self._firsts[ids], np.exp(self._stepper.next_log_probs([state])[0, ids])
        )
        for cost, word in choices_of(0, chances.astype(float), np.flatnonzero(chances)):
            yield self._texts[word], -cost

    def _from_subwords(self, state: State, before: str, typed: str) -> Iterator[tuple[str, float]]:
        stepper, search, last = self._stepper, Search(), before.rpartition(" ")[2]
        opening = before[-1:] or self._texts[max(stepper.ids_of("a", True)[0], 0)][:1]
        wanted, opens = " " * (opening == " " or self._splits_at_marks) + typed, last == before
        skipped = len(stepper.ids_of(last, opens))

        def spelling_of(word: str) -> tuple[int, ...]:
            return stepper.ids_of(last + word, opens)[skipped:]

        def extend(cost: float, state: State, ids: tuple[int, ...], text: str) -> float:
            """Returns the probability that the word ends here instead, once it is long enough."""
            log_probs = stepper.next_log_probs([state])[0]
            allowed = self._inside if ids else self._beginning("")
            if rest := wanted[len(text) :]:
                parts = [self._ids.get(rest[:n], -1) for n in range(1, len(rest))]
                if (usual := spelling_of(typed))[: len(ids)] == ids:  # perhaps half a character
                    parts += usual[len(ids) :][:1]
                shorter = {x for x in parts if x >= 0 and not self._texts[x].startswith(rest)}
                allowed = np.append(self._beginning(rest), np.array(sorted(shorter), np.intp))
            search.offer(state, ids, choices_of(cost, log_probs, allowed))
            return 1.0 if rest else float(np.exp(log_probs) @ self._ends)

        def visit(cost: float, state: State, ids: tuple[int, ...]) -> None:
            whole = (text := self._text_of(ids)).rstrip("\ufffd")
            word, is_partial = whole.lstrip(), whole != text
            fits = wanted.startswith(whole) or whole.startswith(wanted)
            if not fits or len(ids) > MAX_WORD_LENGTH:
                return
            # Text never has another spelling of it.
            if word and not (_WORD(word.rstrip("'’")) and (is_partial or spelling_of(word) == ids)):
                return
            ending = 1.0
            if is_partial or not _IS_WHOLE(word):
                ending = extend(cost, stepper.step(state, ids[-1])[1], ids, whole)
            if _WORD(word) and word.startswith(typed) and not is_partial:
                search.found(cost - math.log(ending), word)

        extend(0, state, (), "")
        return search.words(visit, _MOST_TRIED)

    def _text_of(self, ids: tuple[int, ...]) -> str:
        """Bytes make a character only together."""
        if "\ufffd" not in (text := "".join(self._texts[x] for x in ids)):
            return text
        return " " * (text[0] == " ") + self._tokenizer.join(
            [self._vocabulary.words[x] for x in ids]
        )
