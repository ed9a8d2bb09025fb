"""The forms in which the corpus may have a word whose beginning was typed.

Someone who types "Legis" may want a word that the corpus has only as "legislation". So several
forms are looked up, each at a cost, and a suggestion is then put back into the case that was typed.
"""

import math

import numpy as np

from nce_lm.base.arrays import Floats
from nce_lm.lm.decoding.completion.characters import with_apostrophe

# Maps each form of a word's beginning to its cost, in nats.
Forms = dict[str, float]

# A word that the corpus has only in another letter case, or only after a space, gets a tenth of the
# probability that it has in that form. Tuned on held-out State of the Union addresses, which were
# also typed in capitals.
OTHER_FORM_COST = -math.log(0.1)


def letter_case_forms(typed: str, corpus_case: str | None) -> Forms:
    """Return the letter cases in which the corpus may have a word that begins with that text.

    Typed capitals may come from the start of a sentence or from a heading. Another case is tried
    only if it keeps the text's length, which İ in lower case does not.
    """
    forms = {typed: 0.0}
    if typed != typed.lower():
        for form in (typed.lower(), typed.capitalize()):
            if len(form) == len(typed):
                forms.setdefault(form, OTHER_FORM_COST)
    # If nearly all of the corpus is in one case, that form is free, whatever the keyboard sends.
    corpus_form = in_corpus_case(typed, corpus_case)
    if len(corpus_form) == len(typed):
        forms[corpus_form] = 0.0
    return forms


def in_corpus_case(text: str, corpus_case: str | None) -> str:
    """Return the text in "upper" or "lower" case, or unchanged if the corpus has both (None)."""
    if corpus_case == "upper":
        return text.upper()
    if corpus_case == "lower":
        return text.lower()
    return text


def first_token_log_probs(log_probs: Floats, log_unigram: Floats, form_cost: float) -> Floats:
    """Return each token's log-probability as the first token of a form that has that cost.

    The context may rule out a form that was not typed, as the start of a sentence rules out lower
    case. So a token of such a form is taken to be at least as likely as it is in the whole corpus.
    """
    if form_cost == 0:
        return log_probs
    return np.maximum(log_probs, log_unigram) - np.float32(form_cost)


def rest_in_typed_case(word: str, num_matched: int, typed: str) -> str:
    """Return what follows the first `num_matched` characters of a word of the corpus.

    Those characters stand for the end of `typed`, and the rest is given the same letter case. So
    "legislation" gives "lation" after "Legis" but "LATION" after "LEGIS", and "NATO" gives "to"
    after "Na".
    """
    matched = word[:num_matched]
    rest = word[num_matched:]
    if with_apostrophe(typed, "'").endswith(with_apostrophe(matched, "'")):
        return rest
    num_capitals = sum(map(str.isupper, typed))
    if typed.isupper() and num_capitals > 1:
        return rest.upper()
    if word.isupper():
        return rest.lower()
    return rest
