"""Counts each hypothesis's errors: its edit distance from its utterance's reference.

The *unit* of an error is "word" or "char". A space is not counted as a character.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

import numpy as np
import regex

from nce_lm.base.arrays import Integers
from nce_lm.base.errors import log
from nce_lm.io.normalising import comparison_key
from nce_lm.pipelines.rescore.hypotheses import Hypothesis
from nce_lm.text.tokenizers import UNSPACED_CHARACTER

_CHARACTER = r"<[^<> ]+>|\S"  # A mark such as <unk> counts as one.


def choose_unit(references: Iterable[list[str]]) -> str:
    """Return "char" if most of the references' characters are of scripts without spaces."""
    characters = "".join(chain.from_iterable(references))
    num_unspaced = len(regex.findall(UNSPACED_CHARACTER, characters))
    return "char" if 2 * num_unspaced > len(characters) else "word"


def count_errors(
    hypotheses: Sequence[Hypothesis], references: Mapping[str, list[str]], unit: str
) -> tuple[Integers, int]:
    """Return each hypothesis's number of errors, and the number of units in all the references.

    `references` has the words of each utterance.
    """
    from rapidfuzz.distance.Levenshtein import distance

    list_case = _letter_case(hypothesis.words for hypothesis in hypotheses)
    reference_case = _letter_case(references.values())
    ignore_case = None not in (list_case, reference_case) and list_case != reference_case
    if ignore_case:
        log.warning("the list and the references differ in letter case, so errors ignore it.")

    reference_units = {
        utterance: _split_units(words, unit, ignore_case) for utterance, words in references.items()
    }
    errors = []
    for hypothesis in hypotheses:
        units = _split_units(hypothesis.words, unit, ignore_case)
        errors.append(distance(units, reference_units[hypothesis.utterance]))
    return np.array(errors), sum(map(len, reference_units.values()))


def _letter_case(sentences: Iterable[list[str]]) -> str | None:
    """Return "lower", "upper" or "mixed", or None if no letter has a case.

    Marks such as <unk> and [noise] have a case of their own, and do not count.
    """
    text = " ".join([word for word in chain.from_iterable(sentences) if word[0] not in "<["])
    if text.lower() == text.upper():
        return None
    if text.islower():
        return "lower"
    return "upper" if text.isupper() else "mixed"


def _split_units(words: list[str], unit: str, ignore_case: bool) -> list[str]:
    """Return the words or the characters, in the form in which they are compared."""
    text = comparison_key(" ".join(words))
    if ignore_case:
        text = text.casefold()
    if unit == "word":
        return text.split()
    return regex.findall(_CHARACTER, " ".join(text.split()))
