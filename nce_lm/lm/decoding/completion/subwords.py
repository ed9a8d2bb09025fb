"""Completes a word with a model whose tokens are subwords, by a best-first search.

The typed text seldom ends where a token does: "legisla" may go on as `legis` + `lation`. So the
search starts from the beginning of the word. It first takes only tokens that agree with what was
typed, and then any that go on with the word. It drops a prefix that the tokenizer would never make,
or that the corpus never had.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Floats, Indices
from nce_lm.lm.backends.base import State
from nce_lm.lm.decoding.completion.characters import (
    APOSTROPHES,
    INCOMPLETE_CHARACTER,
    continues_word,
    ends_in_unspaced_script,
    is_word,
)
from nce_lm.lm.decoding.completion.forms import OTHER_FORM_COST, Forms, first_token_log_probs
from nce_lm.lm.decoding.completion.lexicon import Continuations, Lexicon
from nce_lm.lm.decoding.completion.token_texts import TokenTexts
from nce_lm.lm.decoding.search import BestFirstSearch, cheapest_first
from nce_lm.lm.decoding.states import Stepper, TokenIds
from nce_lm.text.vocabulary import MAX_WORD_LENGTH, OUT_OF_VOCABULARY

# The search gives up after this many prefixes without a word, since a keyboard cannot wait long.
_PATIENCE = 200
# If pruning has removed most of what followed a prefix, the counts cannot say whether it is a word.
# It is then taken for one if the model gives at least this probability to its ending there. At 0.5,
# an exported model of the State of the Union addresses offered a few non-words.
_MIN_END_PROBABILITY = 0.9


class _Target(NamedTuple):
    """One form of what was typed, and its place in the line. The word's tokens must spell it."""

    space: str  # " " if the word's first token starts with a space, and otherwise "".
    form: str
    attached: str  # The text between the last space and the word, such as an opening bracket.
    opens_line: bool  # Whether no space comes before `attached` in the line.

    @property
    def text(self) -> str:
        return self.space + self.form


class SubwordCompleter:
    """Finds the real words that begin with what was typed.

    `splits_at_marks` says whether the tokenizer starts a new word after a punctuation mark.
    """

    def __init__(self, stepper: Stepper, tokens: TokenTexts, splits_at_marks: bool) -> None:
        self._stepper = stepper
        self._tokens = tokens
        self._splits_at_marks = splits_at_marks
        is_continuation = np.array([bool(continues_word(text)) for text in tokens.texts])
        self._continuation_ids = np.flatnonzero(is_continuation)
        # It is 1 for each token that shows that the word before it has ended, and otherwise 0.
        self._end_mask = (~is_continuation).astype(np.float32)
        self._lexicon = Lexicon(stepper.model, is_continuation)

    def words(self, state: State, context: str, forms: Forms) -> Iterator[tuple[str, float]]:
        """Yield the words that begin in one of the forms, likeliest first, with probabilities.

        `context` is the line before the word, and `state` is the model's state after that.
        """
        search = BestFirstSearch()
        log_probs = self._stepper.next_log_probs([state])[0]
        for target, form_cost in self._targets(context, forms):
            if target.text:
                first_ids = self._tokens_towards(target, (), "")
            else:  # There is nothing to agree with, so any token that has a text may come.
                first_ids = self._tokens.starting_with("")
            first_log_probs = first_token_log_probs(log_probs, self._tokens.log_unigram, form_cost)
            visit = partial(self._visit, search, target)
            search.add_extensions(visit, state, (), cheapest_first(0, first_log_probs, first_ids))
        return search.words(_PATIENCE)

    def _targets(self, context: str, forms: Forms) -> Iterator[tuple[_Target, float]]:
        """Yield each way in which the word's tokens may begin, with its cost."""
        attached = context.rpartition(" ")[2]
        opens_line = attached == context
        has_space = self._has_leading_space(context)
        space = " " if has_space else ""
        for form, cost in forms.items():
            yield _Target(space, form, attached, opens_line), cost
            if form and not has_space:
                # After a bracket, say, a word has other tokens, which the counts may lack. So it is
                # also looked for as it would be after a space.
                yield _Target(" ", form, attached="", opens_line=False), cost + OTHER_FORM_COST

    def _has_leading_space(self, context: str) -> bool:
        """Return whether the first token of a word that follows the context starts with a space."""
        if self._splits_at_marks:
            return True
        if context:
            return context.endswith(" ")
        # Some tokenizers put a space before the first word of a line. A dummy word shows which.
        first_id = self._stepper.token_ids("a", True)[0]
        return self._tokens.texts[_known_or_commonest(first_id)].startswith(" ")

    def _visit(
        self, search: BestFirstSearch, target: _Target, cost: float, state: State, ids: TokenIds
    ) -> None:
        """Add to the search the word that a prefix spells, and the tokens that may continue it.

        `state` is the model's state before the last of the prefix's tokens.
        """
        text = self._tokens.join(ids)
        decoded = text.rstrip(INCOMPLETE_CHARACTER)
        is_mid_character = decoded != text
        if not self._can_lead_to_word(target, ids, decoded, is_mid_character):
            return
        word = decoded.lstrip()
        is_candidate = not is_mid_character and is_word(word) and word.startswith(target.form)
        if not is_mid_character and ends_in_unspaced_script(word):
            if is_candidate:  # In such a script, each token ends a word.
                search.add_word(cost, word)
            return

        continuations = None  # It stays so if there are no counts, or the prefix is only a space.
        if word and self._lexicon.has_counts:
            continuations = self._lexicon.continuations(self._token_before(target, text) + ids)
            if continuations is None:  # The corpus never had this prefix.
                return
        state = self._stepper.step(state, ids[-1])[1]
        log_probs = self._stepper.next_log_probs([state])[0]
        if len(decoded) < len(target.text):
            next_ids = self._tokens_towards(target, ids, decoded)
        elif continuations is not None:
            next_ids = continuations.token_ids
        else:
            next_ids = self._continuation_ids
        visit = partial(self._visit, search, target)
        search.add_extensions(visit, state, ids, cheapest_first(cost, log_probs, next_ids))
        if is_candidate:
            end_probability = self._end_probability(log_probs)
            if _can_end(continuations, end_probability):
                search.add_word(cost - math.log(end_probability), word)

    def _can_lead_to_word(
        self, target: _Target, ids: TokenIds, decoded: str, is_mid_character: bool
    ) -> bool:
        """Return whether a prefix is worth following. `decoded` is its complete characters."""
        agrees_with_target = target.text.startswith(decoded) or decoded.startswith(target.text)
        if not agrees_with_target or len(ids) > MAX_WORD_LENGTH:
            return False
        word = decoded.lstrip()
        if not word:
            return True
        if not is_word(word.rstrip(APOSTROPHES)):
            return False
        # Many sequences of subwords spell the same text, but the tokenizer only ever makes one.
        return is_mid_character or self._tokenise(target, word) == ids

    def _end_probability(self, next_log_probs: Floats) -> float:
        return float(np.exp(next_log_probs) @ self._end_mask)

    def _tokens_towards(self, target: _Target, ids: TokenIds, decoded: str) -> Indices:
        """Return the tokens that agree with the rest of the target.

        `ids` are the word's tokens so far, and `decoded` is the part of the target that they spell.
        A token agrees if it begins with all of the rest, or if the rest begins with it.
        """
        tokens = self._tokens
        rest = target.text[len(decoded) :]
        beginnings = [rest[:length] for length in range(1, len(rest))]
        candidate_ids = [tokens.ids_by_text.get(text, OUT_OF_VOCABULARY) for text in beginnings]
        # A token that is part of a character cannot be found by its text, so the tokenizer's own
        # next token for what was typed is tried too.
        typed_ids = self._tokenise(target, target.form)
        if len(typed_ids) > len(ids) and typed_ids[: len(ids)] == ids:
            candidate_ids.append(typed_ids[len(ids)])
        shorter_ids = {
            token_id
            for token_id in candidate_ids
            if token_id >= 0 and not tokens.texts[token_id].startswith(rest)
        }
        return np.append(tokens.starting_with(rest), np.array(sorted(shorter_ids), np.intp))

    def _tokenise(self, target: _Target, word: str) -> TokenIds:
        """Return the tokens that the word would have in the target's place in the line."""
        num_attached = len(self._stepper.token_ids(target.attached, target.opens_line))
        return self._stepper.token_ids(target.attached + word, target.opens_line)[num_attached:]

    def _token_before(self, target: _Target, text: str) -> TokenIds:
        """Return the token before a word whose text has no leading space, and otherwise nothing.

        Without it, the lexicon could not tell the start of such a word from the end of another.
        """
        if text.startswith(" "):
            return ()
        attached_ids = self._stepper.token_ids(target.attached, target.opens_line)
        if not attached_ids:
            return (self._stepper.model.vocabulary.end_id,)  # It stands for the start of a line.
        return (_known_or_commonest(attached_ids[-1]),)


def _known_or_commonest(token_id: int) -> int:
    """Return the id, or 0 if it is an unknown token's, which is negative and cannot be looked up.

    Token 0 is the corpus's commonest, and is only a stand-in. It need not be <unk> or </s>.
    """
    return max(token_id, 0)


def _can_end(continuations: Continuations | None, end_probability: float) -> bool:
    """Return whether a prefix is a real word. `continuations` is None if there are no counts."""
    if continuations is None or continuations.was_seen_to_end:
        return True
    return continuations.is_mostly_pruned and end_probability >= _MIN_END_PROBABILITY
