"""Clean text to ids, by a hash table over the bytes of `vocabulary.tsv`.

A slot holds where a word is spelt, and its id plus one. The commonest words go in first, so they
are found at the first try.
"""

from typing import Any

from nce_lm.native.lanes import array, floats, ints, longs, matches, octets
from nce_lm.native.layout import CHUNK
from nce_lm.ngrams.packing import bit_length, eight_bytes, prefetch_fixed
from nce_lm.text.unknown import LONGEST_SPELT, PLAIN_BYTE
from nce_lm.text.vocabulary import OUT_OF_VOCABULARY
from nce_lm.workers import inlined, outlined

_TAB, _NEWLINE, _SPACE = b"\t\n "
_MULTIPLIER = 0x9E3779B97F4A7C15 - 2**64


@outlined()
def index(weights: Any) -> None:
    slots, at = longs(weights.slots), 0
    for line in range(weights.size + weights.respelling_count):
        spelling = weights.spellings + at
        word = line if line < weights.size else longs(weights.respellings)[line - weights.size]
        if word != weights.end_id:  # spelt out in a line, it is just an unknown word
            slot = _slot_of(weights, spelling, _distance(spelling, _TAB, _NEWLINE))
            while slots[slot]:
                slot = slot + 1 if slot + 1 < weights.slot_count else 0
            slots[slot] = at << 32 | word + 1
        at += _distance(spelling, _NEWLINE, _NEWLINE) + 1


@outlined()
def number(weights: Any, job: Any, text: int, length: int) -> None:
    """Of whole lines. Writes `job.ids`, and counts the tokens."""
    ids, end, tokens, oov = ints(job.ids), text + length, 0, 0
    # For each word of a batch: its token, its address, its size and its slot.
    batch, slots = array(longs(job.searches), (CHUNK, 4)), longs(weights.slots)
    while text < end:
        count = 0
        while text < end and count < CHUNK:
            size = _distance(text, _SPACE, _NEWLINE)
            word, slot = batch[count], _slot_of(weights, text, size)
            word[0], word[1], word[2], word[3] = tokens, text, size, slot
            prefetch_fixed(4 * weights.slots, 64, slot)
            count, tokens = count + (size > 0), tokens + (size > 0)
            ids[tokens] = weights.end_id  # which a next word overwrites
            tokens += octets(text)[size] == _NEWLINE
            text += size + 1
        for at in range(count):
            prefetch_fixed(weights.spellings, 8, slots[batch[at, 3]] >> 32)
        for at in range(count):
            ids[batch[at, 0]] = found = _id_of(weights, batch[at, 1], batch[at, 2], batch[at, 3])
            if found == OUT_OF_VOCABULARY:
                floats(job.ids)[batch[at, 0]] = _spelt(weights, batch[at, 1], batch[at, 2])
                oov += 1
    job.tokens, job.oov = tokens, oov


@inlined
def _spelt(weights: Any, word: int, size: int) -> float:
    """As `Spelling.ids_of`."""
    if size > LONGEST_SPELT:
        return PLAIN_BYTE * (size + 1)
    pair, log_prob = _NEWLINE << 8 | _NEWLINE, 0.0
    for at in range(size + 1):
        byte = int(octets(word)[at]) if at < size else _NEWLINE
        log_prob += floats(weights.byte_log_probs)[ints(weights.byte_rows)[pair] << 8 | byte]
        pair = (pair & 255) << 8 | byte
    return log_prob


@inlined
def _id_of(weights: Any, word: int, size: int, slot: int) -> int:
    slots = longs(weights.slots)
    while slots[slot]:
        at = slots[slot] >> 32
        if at + size < weights.spellings_length and _is_spelt(weights.spellings + at, word, size):
            return int(slots[slot] & 0xFFFFFFFF) - 1
        slot = slot + 1 if slot + 1 < weights.slot_count else 0
    return OUT_OF_VOCABULARY


@inlined
def _is_spelt(spelling: int, word: int, size: int) -> bool:
    last = max(size - 8, 0)
    differences = eight_bytes(spelling) ^ eight_bytes(word)
    differences |= eight_bytes(spelling + last) ^ eight_bytes(word + last)
    for at in range(8, last, 8):
        differences |= eight_bytes(spelling + at) ^ eight_bytes(word + at)
    is_same: bool = _kept(differences, size) | octets(spelling)[size] ^ _TAB == 0
    return is_same


@inlined
def _slot_of(weights: Any, word: int, size: int) -> int:
    """A word's first and last eight bytes are read with no branch, as most have no others."""
    last = max(size - 8, 0)
    hashed = _mixed(_kept(eight_bytes(word), size) + size)
    for at in range(8, last, 8):
        hashed = _mixed(hashed + eight_bytes(word + at))
    hashed = _mixed(hashed + _kept(eight_bytes(word + last), size))
    slot: int = (hashed >> 33 & 0x7FFFFFFF) * weights.slot_count >> 31
    return slot


@inlined
def _kept(eight: int, size: int) -> int:
    """Without the bytes that lie beyond a short word."""
    return eight << 8 * (8 - min(max(size, 1), 8))


@inlined
def _mixed(number: int) -> int:
    return (number ^ number >> 32) * _MULTIPLIER


@inlined
def _distance(text: int, one: int, other: int) -> int:
    """To the first of those two bytes."""
    at, found = -16, 0
    while not found:
        at += 16
        found = matches(text + at, one) | matches(text + at, other)
    distance: int = at + bit_length(found & -found) - 1
    return distance
