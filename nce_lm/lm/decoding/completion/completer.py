"""From the text that has been typed to a list of suggestions.

The last line is split into its context and the word that is being typed. The model reads the
context, and ranks the words that begin as that word does. Each suggestion then keeps exactly the
characters that were typed, and takes only its remainder from the corpus's word.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from nce_lm.io.cleaning import clean_string
from nce_lm.lm.backends.base import State
from nce_lm.lm.decoding.completion.characters import (
    ends_in_closing_mark,
    ends_in_unspaced_script,
    unfinished_word,
    with_apostrophe,
)
from nce_lm.lm.decoding.completion.forms import (
    Forms,
    first_token_log_probs,
    in_corpus_case,
    letter_case_forms,
    rest_in_typed_case,
)
from nce_lm.lm.decoding.completion.subwords import SubwordCompleter
from nce_lm.lm.decoding.completion.token_texts import TokenTexts
from nce_lm.lm.decoding.completion.unspaced import with_token_rests
from nce_lm.lm.decoding.search import cheapest_first
from nce_lm.lm.decoding.states import Stepper


class _Query(NamedTuple):
    """A line that is being typed, split where the model is to start predicting."""

    context: str  # What the model reads first, in its corpus's letter case and apostrophe.
    typed: str  # The unfinished word as it was typed. It is "" between words.
    # What the model's word must begin with. It is `typed` as the tokenizer would normalise it,
    # without any part that has moved to the context.
    prefix: str


class Completer:
    """Does the work of `Model.complete`."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._model = stepper.model
        self._tokens = TokenTexts(stepper.model)
        # Whether the tokenizer starts a new word after a punctuation mark, as if there were spaces.
        self._splits_at_marks = stepper.token_ids("a'a", False) == stepper.token_ids("a ' a", False)
        self._subwords = None
        if not self._model.tokenizer.has_word_tokens:
            self._subwords = SubwordCompleter(stepper, self._tokens, self._splits_at_marks)

    def likeliest(self, text: str, count: int) -> list[tuple[str, float]]:
        """Return up to `count` completions of the text's last word, with their probabilities."""
        query = self._make_query(self._clean_last_line(text))
        if count == 0:
            return []
        # Two words that differ only in their apostrophes make one suggestion.
        suggestions: dict[str, tuple[str, float]] = {}
        for word, probability in self._matching_words(query, count):
            suggestion = query.typed + rest_in_typed_case(word, len(query.prefix), query.typed)
            suggestions.setdefault(with_apostrophe(suggestion, "'"), (suggestion, probability))
            if len(suggestions) == count:
                break
        return list(suggestions.values())

    def _clean_last_line(self, text: str) -> str:
        # Cleaning would drop a space from the end, so a dummy letter follows it for the time being.
        line = text.rpartition("\n")[2]
        clean_text = self._model.tokenizer.remove_invisibles(clean_string(f"{line}a", "the text"))
        return clean_text.decode()[: -len("a\n")]

    def _make_query(self, line: str) -> _Query:
        typed = self._typed_word(line)
        context = line.removesuffix(typed)
        if not typed and ends_in_closing_mark(context):
            context += " "  # No word is joined to a comma or the like.
        # With a dummy letter after it, the text is normalised as it would be inside a word.
        prefix = self._model.tokenizer.normalise(f"{typed}a")[:-1]

        apostrophe = self._tokens.apostrophe
        context = with_apostrophe(context, apostrophe)
        prefix = with_apostrophe(prefix, apostrophe)
        if self._splits_at_marks:  # To such a model, the "don'" of "don't" is context.
            stem, mark, prefix = prefix.rpartition(apostrophe)
            context += stem + mark
        return _Query(in_corpus_case(context, self._model.letter_case), typed, prefix)

    def _typed_word(self, line: str) -> str:
        """Return the unfinished word at the end of the line, or "" if there is none."""
        if self._model.tokenizer.config.tokenizer == "whitespace":
            # This tokenizer's words may have punctuation inside, as "well-known" has.
            since_space = line.rpartition(" ")[2]
            if len(self._tokens.starting_with(since_space)) > 0:
                return since_space
        return unfinished_word(line)

    def _matching_words(self, query: _Query, count: int) -> Iterable[tuple[str, float]]:
        """Return the model's words for the query, with their probabilities, likeliest first."""
        forms = letter_case_forms(query.prefix, self._model.letter_case)
        state = self._stepper.state_after(query.context)
        if self._subwords is None:
            return self._vocabulary_words(state, forms)
        words = self._subwords.words(state, query.context, forms)
        if not query.typed and ends_in_unspaced_script(query.context):
            next_words = islice(words, count)
            return with_token_rests(next_words, query.context, self._stepper, self._tokens)
        return words

    def _vocabulary_words(self, state: State, forms: Forms) -> Iterator[tuple[str, float]]:
        """Yield the words that begin in one of the forms, for a model whose tokens are words."""
        tokens = self._tokens
        log_probs = self._stepper.next_log_probs([state])[0]
        probs = np.zeros(len(log_probs))
        for form, cost in forms.items():
            ids = tokens.starting_with(form)
            form_probs = np.exp(first_token_log_probs(log_probs, tokens.log_unigram, cost)[ids])
            # Tokens with the same text, such as "door" and "door,", pool their probabilities.
            probs += np.bincount(tokens.canonical_ids[ids], form_probs, minlength=len(probs))
        # `cheapest_first` only sorts and negates here, so it serves for plain probabilities too.
        for negated_prob, word_id in cheapest_first(0, probs, np.flatnonzero(probs)):
            yield tokens.texts[word_id], -negated_prob
