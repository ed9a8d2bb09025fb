"""Finds the strings of a text that are spelt at random, as keys and passwords are."""

import re
from collections.abc import Iterator

import numpy as np

from nce_lm.base.arrays import Booleans, Doubles, Ids
from nce_lm.text.secrets import characters
from nce_lm.text.secrets.characters import CharacterModel
from nce_lm.text.secrets.stretches import Excerpt, Found, Stretches, lines_at, runs_of
from nce_lm.text.secrets.words import KnownWords, Words

# These were tuned on English books and Japanese Wikipedia, with planted secrets.
_LEAST_EVIDENCE = 8.0  # bits
_LEAST_WIDENING_EVIDENCE = -5.0  # the rest of a word is left alone if it is spelt more usually
_SCORE_ALLOWANCE = 1.0  # bits a character, so that a long stretch does not win by length alone
_FEWEST_CHARACTERS = 4
_SHORT_WORD_BYTES = 2

# A number or a key that is written in groups can have a group that other lines have too.
_GROUP = re.compile(rb"(?=.*\d)[0-9a-fA-F]{1,6}|[^\w\x80-\xff]{1,6}")


class StringFinder:
    """It is only read once it is made, so threads share it."""

    def __init__(self, known: KnownWords, model: CharacterModel, allowance: float = 0.0) -> None:
        """With an `allowance`, each character must be that many bits more surprising."""
        self._model = model
        self._allowance = allowance
        is_group = [bool(_GROUP.fullmatch(word)) for word in known.spellings]
        self._is_suspect = np.array([*is_group, True]) & known.is_uncommon

    def find(self, words: Words) -> Found:
        """Return the random strings, with a score that is higher the more random they seem."""
        is_suspect = self._is_suspect.take(words.ids)
        is_short = words.spans.lengths <= _SHORT_WORD_BYTES
        is_suspect[1:-1] |= is_short[1:-1] & is_suspect[:-2] & is_suspect[2:]
        runs = runs_of(is_suspect)
        starts, ends = words.spans
        suspects = Excerpt(words.data, Stretches(starts[runs.starts], ends[runs.ends - 1]))
        return suspects.in_whole_text(self._random_stretches(suspects.text))

    def _random_stretches(self, text: bytes) -> Found:
        code_points = characters.code_points_of(text)
        evidence = self._model.evidence(code_points, self._allowance)
        sums = np.append(0, evidence.cumsum(dtype=np.float64))
        is_core = _maximal_stretches(sums).mask(len(code_points))
        found = _by_script(_widened(is_core, code_points, sums), code_points, sums)
        found = found.only(found.lengths >= _FEWEST_CHARACTERS)
        places = found.offsets()
        scores = found.totals((evidence[places] - _SCORE_ALLOWANCE) * is_core[places])
        (byte_offsets,) = np.nonzero(characters.starts_character(np.frombuffer(text, np.uint8)))
        return Found(byte_offsets[found.starts], byte_offsets[found.ends], scores)


def learn_spelling(sample: bytes, left_out: Stretches | None = None) -> CharacterModel:
    """Fit a model to the sample's distinct words, without the stretches that are left out."""
    words = Words(sample)
    is_first = np.diff(np.maximum.accumulate(words.ids), prepend=-1) > 0
    spans = words.spans.only(is_first)
    is_used = Stretches(spans.starts, spans.ends + 1).mask(len(sample))
    if left_out:
        is_used &= ~left_out.mask(len(sample))
    (character_starts,) = np.nonzero(is_used & characters.starts_character(words.data))
    code_points = characters.code_points_of(words.data[is_used].tobytes())
    return CharacterModel(code_points, lines_at(sample, character_starts))


def _maximal_stretches(sums: Doubles) -> Stretches:
    """Return the stretches with enough evidence, given the evidence's running sums.

    A character is in a stretch if the evidence up to it is positive from some earlier place, and
    the evidence from it is positive up to some later place.
    """
    rises_to_it = sums[1:] > np.minimum.accumulate(sums)[1:]
    rises_from_it = sums[:-1] < np.maximum.accumulate(sums[::-1])[::-1][:-1]
    found = runs_of(rises_to_it & rises_from_it)
    if len(found.starts) == 0:
        return found

    # Next to a stronger stretch, such a run also takes in the ordinary text between the two, which
    # cancels its evidence. It then does not start at its lowest sum or end at its highest.
    bounds = np.column_stack([found.starts, found.ends + 1]).ravel()
    padded_sums = np.append(sums, 0)
    lowest = np.minimum.reduceat(padded_sums, bounds)[::2]
    highest = np.maximum.reduceat(padded_sums, bounds)[::2]
    has_enough = highest - lowest >= _LEAST_EVIDENCE
    is_whole = (sums[found.starts] == lowest) & (sums[found.ends] == highest)
    whole = found.only(has_enough & is_whole)
    diluted = found.only(has_enough & ~is_whole)
    parts = [
        part
        for start, end in zip(diluted.starts.tolist(), diluted.ends.tolist(), strict=True)
        for part in _best_parts(sums, start, end)
    ]
    starts, ends = np.hstack([whole, np.array(parts, np.int64).reshape(-1, 2).T])
    return Stretches(np.sort(starts), np.sort(ends))


def _best_parts(sums: Doubles, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yield the part of a stretch with the most evidence, and then the best parts of what is left.

    Parts without enough evidence are passed over.
    """
    remaining = [(start, end)]
    while remaining:
        start, end = remaining.pop()
        part = sums[start : end + 1]
        gains = part - np.minimum.accumulate(part)
        best_end = int(gains.argmax())
        if gains[best_end] >= _LEAST_EVIDENCE:
            best_start = int(part[:best_end].argmin())
            yield start + best_start, start + best_end
            remaining += [(start, start + best_start), (start + best_end, end)]


def _widened(is_found: Booleans, code_points: Ids, sums: Doubles) -> Booleans:
    """Take in the ends of a secret, which may look ordinary by chance.

    A stretch grows to the ends of its words, unless those are clearly ordinary, as in `summer4821`.
    In a script without spaces, it grows by one character of the same class at each end.
    """
    classes = characters.classes_of(code_points)
    is_unspaced = classes >= characters.FIRST_UNSPACED_CLASS

    rests = runs_of((classes != characters.SEPARATOR) & ~is_unspaced & ~is_found)
    touches = is_found[rests.starts - 1] | is_found[rests.ends]
    is_odd = sums[rests.ends] - sums[rests.starts] >= _LEAST_WIDENING_EVIDENCE
    is_widened = is_found | rests.only(touches & is_odd).mask(len(code_points))

    grows = is_unspaced[1:] & (classes[1:] == classes[:-1]) & (is_found[1:] | is_found[:-1])
    is_widened[1:] |= grows
    is_widened[:-1] |= grows
    return is_widened


def _by_script(is_found: Booleans, code_points: Ids, sums: Doubles) -> Stretches:
    """Return the runs of found characters. A random ASCII string in one stands by itself."""
    latin = runs_of(is_found & (code_points < 0x80))
    latin = latin.only(sums[latin.ends] - sums[latin.starts] >= _LEAST_EVIDENCE)
    others = runs_of(is_found & ~latin.mask(len(code_points)))
    starts, ends = np.hstack([latin, others])
    return Stretches(np.sort(starts), np.sort(ends))
