"""Finds the strings of a text that are spelt at random, as keys and passwords are.

A model of the corpus's spelling gives each character its evidence of being random. A string is a
span whose evidence adds up to enough. Below, `sums[i]` is the total evidence of the first i
characters, so a span's evidence is `sums[end] - sums[start]`.
"""

import re
from collections.abc import Iterator

import numpy as np

from nce_lm.base.arrays import Booleans, Doubles, Ids
from nce_lm.text.secrets import characters
from nce_lm.text.secrets.characters import CharacterModel
from nce_lm.text.secrets.spans import Excerpt, ScoredSpans, Spans, find_line_starts, find_runs
from nce_lm.text.secrets.words import KnownWords, SplitText

# These were tuned on English books and Japanese Wikipedia, with planted secrets. With these, a
# random string of eight letters, eight kana or six kanji is found about 95 times in 100.
_MIN_EVIDENCE = 8.0  # bits
_MIN_WIDENING_EVIDENCE = -5.0  # the rest of a word is left alone if it is spelt more usually
_LENGTH_PENALTY = 1.0  # bits a character, so that a long span does not win by length alone
_MIN_CHARACTERS = 4
_SHORT_WORD_BYTES = 2

# A number or a key that is written in groups can have a group that other lines have too.
_GROUP = re.compile(rb"(?=.*\d)[0-9a-fA-F]{1,6}|[^\w\x80-\xff]{1,6}")


class StringFinder:
    """Searches the *suspect* words: those that are unknown, or could be a group of a number or key.

    Threads may share one instance, since it never changes.
    """

    def __init__(
        self, known_words: KnownWords, model: CharacterModel, extra_allowance: float = 0.0
    ) -> None:
        """`extra_allowance` is added to every character's allowance, so that less is found."""
        self._model = model
        self._extra_allowance = extra_allowance
        is_group = [bool(_GROUP.fullmatch(word)) for word in known_words.spellings]
        # It has an entry for each word id. The last one is for the unknown words.
        self._is_suspect = np.array([*is_group, True]) & known_words.is_uncommon

    def find(self, words: SplitText) -> ScoredSpans:
        """Return the random strings, with a score that is higher the more random they seem."""
        is_suspect = self._is_suspect.take(words.ids)
        # A short word between two suspects may be part of the same string.
        is_short = words.spans.lengths <= _SHORT_WORD_BYTES
        is_suspect[1:-1] |= is_short[1:-1] & is_suspect[:-2] & is_suspect[2:]
        runs = find_runs(is_suspect)
        starts, ends = words.spans
        suspects = Excerpt(words.data, Spans(starts[runs.starts], ends[runs.ends - 1]))
        return suspects.map_to_whole_text(self._find_random_spans(suspects.text))

    def _find_random_spans(self, text: bytes) -> ScoredSpans:
        """Search the text character by character, and return its random strings in bytes."""
        code_points = characters.decode_code_points(text)
        evidence = self._model.evidence(code_points, self._extra_allowance)
        sums = np.append(0, evidence.cumsum(dtype=np.float64))
        has_evidence = _find_maximal_spans(sums).mask(len(code_points))
        strings = _split_by_script(_widen(has_evidence, code_points, sums), code_points, sums)
        strings = strings.select(strings.lengths >= _MIN_CHARACTERS)
        positions = strings.offsets()
        # The characters that only the widening took in do not count towards the score.
        scores = strings.totals((evidence[positions] - _LENGTH_PENALTY) * has_evidence[positions])
        (byte_offsets,) = np.nonzero(characters.starts_character(np.frombuffer(text, np.uint8)))
        return ScoredSpans(byte_offsets[strings.starts], byte_offsets[strings.ends], scores)


def fit_character_model(sample: bytes, left_out: Spans | None = None) -> CharacterModel:
    """Fit a model to the sample's distinct words, without the spans that are left out."""
    words = SplitText(sample)
    # Ids are given in order of appearance, so a word is new where the highest id so far rises.
    is_first = np.diff(np.maximum.accumulate(words.ids), prepend=-1) > 0
    spans = words.spans.select(is_first)
    is_used = Spans(spans.starts, spans.ends + 1).mask(len(sample))
    if left_out:
        is_used &= ~left_out.mask(len(sample))
    (character_starts,) = np.nonzero(is_used & characters.starts_character(words.data))
    code_points = characters.decode_code_points(words.data[is_used].tobytes())
    return CharacterModel(code_points, find_line_starts(sample, character_starts))


def _find_maximal_spans(sums: Doubles) -> Spans:
    """Return the spans with enough evidence, given the evidence's running sums.

    A character is a candidate if some span that ends with it has positive evidence, and so does
    some span that starts with it. Each run of candidates with enough evidence is returned.
    """
    rises_to_it = sums[1:] > np.minimum.accumulate(sums)[1:]
    rises_from_it = sums[:-1] < np.maximum.accumulate(sums[::-1])[::-1][:-1]
    runs = find_runs(rises_to_it & rises_from_it)
    if len(runs.starts) == 0:
        return runs

    # Next to a stronger span, such a run also takes in the ordinary text between the two, which
    # cancels its evidence. It then does not start at its lowest sum or end at its highest.
    # `reduceat` also reduces the gaps between the runs, which [::2] leaves out.
    bounds = np.column_stack([runs.starts, runs.ends + 1]).ravel()
    padded_sums = np.append(sums, 0)
    lowest = np.minimum.reduceat(padded_sums, bounds)[::2]
    highest = np.maximum.reduceat(padded_sums, bounds)[::2]
    has_enough = highest - lowest >= _MIN_EVIDENCE
    is_whole = (sums[runs.starts] == lowest) & (sums[runs.ends] == highest)
    whole = runs.select(has_enough & is_whole)
    diluted = runs.select(has_enough & ~is_whole)
    subspans = [
        subspan
        for start, end in zip(diluted.starts.tolist(), diluted.ends.tolist(), strict=True)
        for subspan in _find_best_subspans(sums, start, end)
    ]
    starts, ends = np.hstack([whole, np.array(subspans, np.int64).reshape(-1, 2).T])
    return Spans(np.sort(starts), np.sort(ends))


def _find_best_subspans(sums: Doubles, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yield the subspan with the most evidence, and then the best subspans of what is left.

    Those without enough evidence are passed over.
    """
    remaining = [(start, end)]
    while remaining:
        start, end = remaining.pop()
        span_sums = sums[start : end + 1]
        # For each position, the most evidence that a subspan which ends there can have.
        gains = span_sums - np.minimum.accumulate(span_sums)
        best_end = int(gains.argmax())
        if gains[best_end] >= _MIN_EVIDENCE:
            best_start = int(span_sums[:best_end].argmin())
            yield start + best_start, start + best_end
            remaining += [(start, start + best_start), (start + best_end, end)]


def _widen(is_random: Booleans, code_points: Ids, sums: Doubles) -> Booleans:
    """Take in the ends of a secret, which may look ordinary by chance.

    A span grows to the ends of its words, unless those are clearly ordinary, as in `summer4821`.
    In a script without spaces, it grows by one character of the same class at each end.
    """
    classes = characters.classify(code_points)
    is_unspaced = classes >= characters.FIRST_UNSPACED_CLASS

    # These are the runs of letters, digits and symbols that are not yet marked as random.
    remainders = find_runs((classes != characters.SEPARATOR) & ~is_unspaced & ~is_random)
    touches_random = is_random[remainders.starts - 1] | is_random[remainders.ends]
    is_odd = sums[remainders.ends] - sums[remainders.starts] >= _MIN_WIDENING_EVIDENCE
    is_widened = is_random | remainders.select(touches_random & is_odd).mask(len(code_points))

    grows = is_unspaced[1:] & (classes[1:] == classes[:-1]) & (is_random[1:] | is_random[:-1])
    is_widened[1:] |= grows
    is_widened[:-1] |= grows
    return is_widened


def _split_by_script(is_random: Booleans, code_points: Ids, sums: Doubles) -> Spans:
    """Return the runs of random characters. A random ASCII string in one stands by itself."""
    ascii_spans = find_runs(is_random & (code_points < 0x80))
    ascii_spans = ascii_spans.select(
        sums[ascii_spans.ends] - sums[ascii_spans.starts] >= _MIN_EVIDENCE
    )
    others = find_runs(is_random & ~ascii_spans.mask(len(code_points)))
    starts, ends = np.hstack([ascii_spans, others])
    return Spans(np.sort(starts), np.sort(ends))
