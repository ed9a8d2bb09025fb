"""Finishes a word that is partly typed. Here a word ends at a space or at punctuation."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Iterator
from itertools import count

import numpy as np
import regex

from nce_lm.arrays import Floats, Places
from nce_lm.corpus.tokenizers import UNSPACED
from nce_lm.corpus.vocabulary import MAX_WORD_LENGTH
from nce_lm.inference.backend import State
from nce_lm.inference.states import Stepper
from nce_lm.inference.words import Choices, choices_of
from nce_lm.sources.cleaning import clean_string

_MOST_TRIED = 200  # beginnings of a word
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
        state = self._stepper.advance(self._stepper.start, before)[1]
        search = self._whole_words if tokenizer.gives_words else self._from_subwords
        words = dict[str, tuple[str, float]]()
        for word, chance in search(state, before, folded) if most else ():
            words.setdefault(word.replace("’", "'"), (typed + word[len(folded) :], chance))
            if len(words) == most:
                break
        return [*words.values()]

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
        """From the likeliest, by a best-first search."""
        stepper, ties, seen = self._stepper, count(), set[str]()
        is_spaced = before[-1:] == " " or (
            not before and self._texts[stepper.ids_of("a", True)[0]][:1] == " "
        )
        wanted, last = " " * is_spaced + typed, before.rpartition(" ")[2]
        skipped, opens = len(stepper.ids_of(last, last == before)), last == before
        # A cost, a tie-break, and either a word or the way to the next-best token of a beginning.
        queue: list[tuple[float, int, str | tuple[State, tuple[int, ...], Choices]]] = []

        def spelling_of(word: str) -> tuple[int, ...]:
            return stepper.ids_of(last + word, opens)[skipped:]

        def offer(before: State, ids: tuple[int, ...], choices: Choices) -> None:
            if choice := next(choices, None):
                heapq.heappush(queue, (choice[0], next(ties), (before, (*ids, choice[1]), choices)))

        def extend(cost: float, state: State, ids: tuple[int, ...], text: str) -> Floats:
            log_probs: Floats = stepper.next_log_probs([state])[0]
            usual = spelling_of(typed)
            allowed = self._inside if ids else self._beginning("")
            if rest := wanted[len(text) :]:
                parts = (self._ids[rest[:n]] for n in range(1, len(rest)) if rest[:n] in self._ids)
                allowed = np.append(self._beginning(rest), [*parts]).astype(np.intp)
                if usual[: len(ids)] == ids:  # it may be a part of a character
                    allowed = np.union1d(
                        allowed, [x for x in usual[len(ids) :][:1] if x >= 0]
                    ).astype(np.intp)
            offer(state, ids, choices_of(cost, log_probs, allowed))
            return log_probs

        extend(0, state, (), "")
        tried = 0
        while queue and (tried := tried + 1) < _MOST_TRIED:
            cost, _, entry = heapq.heappop(queue)
            if isinstance(entry, str):
                if entry not in seen:
                    yield entry, math.exp(-cost)
                tried, seen = 0, seen | {entry}
                continue
            state, ids, choices = entry
            offer(state, ids[:-1], choices)
            text = "".join(self._texts[x] for x in ids)
            if "\ufffd" in text:
                text = " " * (text[0] == " ") + self._tokenizer.join(
                    [self._vocabulary.words[x] for x in ids]
                )
            word, is_partial = (
                (whole := text.rstrip("\ufffd")).lstrip(),
                text != text.rstrip("\ufffd"),
            )
            if (
                not (wanted.startswith(whole) or whole.startswith(wanted))
                or len(ids) > MAX_WORD_LENGTH
            ):
                continue
            # Text never has another spelling of it.
            if word and not (_WORD(word.rstrip("'’")) and (is_partial or spelling_of(word) == ids)):
                continue
            ending = 1.0
            if is_partial or not _IS_WHOLE(word):
                ending = float(
                    np.exp(extend(cost, stepper.step(state, ids[-1])[1], ids, whole)) @ self._ends
                )
            if _WORD(word) and word.startswith(typed) and not is_partial:
                heapq.heappush(queue, (cost - math.log(ending), next(ties), word))
