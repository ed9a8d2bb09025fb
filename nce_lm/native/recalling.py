"""Counts a document's recent words, pairs and triples, and reads each token's counts off first.

The n-grams are the nodes of a trie. Counts do not shrink as they age: each new one is larger.
"""

import math
from typing import Any

from nce_lm.native.lanes import doubles, floats, ints, longs
from nce_lm.native.recent import NODE_CELLS, PARTS, WINDOW
from nce_lm.workers import inlined, outlined

_FAST, _SLOW = (math.exp(1 / fading) for _, fading in PARTS[:2])
_FAST_AGO, _SLOW_AGO = _FAST**-WINDOW, _SLOW**-WINDOW
_COUNT, _TOTAL, _FAST_COUNT = 1, 2, 3
_MULTIPLIER = 0x9E3779B97F4A7C15 - 2**64
_ROOT = 1  # node 0 stands for a context that the document is too young to have


def run(text: Any, recalled: Any) -> None:
    column, stretches = 0, longs(text.stretches)
    for at in range(0, 3 * text.stretch_count, 3):
        _recall(text, recalled, stretches[at], stretches[at + 1], stretches[at + 2], column)
        column += stretches[at + 2] - stretches[at + 1]


@outlined()
def _recall(text: Any, recalled: Any, start: int, first: int, end: int, column: int) -> None:
    mask = 15
    while mask < 4 * (end - start):
        mask = 2 * mask + 1
    for at in range(mask + 1):
        ints(recalled.slots)[at] = 0
    for at in range(NODE_CELLS):
        longs(recalled.nodes)[at] = 0
    trail, nodes = ints(recalled.trail), _ROOT + 1  # the trail has each token's three nodes
    trail[0] = trail[1] = trail[2] = 0
    fast, slow, helped, copied = 1.0, 1.0, 0.0, 0.0
    for place in range(start, end):
        own, out = 3 * (place - start + 1), column + place - first
        for length in range(3):
            context, node = trail[own + length - 4] if length else _ROOT, 0
            if context:
                node = _child(recalled, context << 32 | ints(text.ids)[place], mask, nodes)
                nodes += node == nodes
            trail[own + length] = node
        word, root = _node(recalled, trail[own]), _node(recalled, _ROOT)
        if place >= first:
            floats(recalled.helps)[out] = helped
            floats(recalled.helps)[out + recalled.columns] = copied
            _note(recalled, out, word[_FAST_COUNT], root[_FAST_COUNT], fast)
            for length in range(3):
                count = _node(recalled, trail[own + length])[_COUNT]
                total = _node(recalled, trail[own + length - 4] if length else _ROOT)[_TOTAL]
                _note(recalled, out + (1 + length) * recalled.columns, count, total, slow)
        # How much of the token a tenth of the slowly fading words would have explained.
        offered = 0.1 * word[_COUNT] / (root[_TOTAL] + 1e-9)
        helped += 0.02 * (offered / (offered + floats(text.chances)[place] + 1e-30) - helped)
        is_copy = trail[own + 2] and _node(recalled, trail[own + 2])[_COUNT] > 1e-4 * slow
        copied += 0.15 * ((1 if is_copy else 0) - copied)
        _count(recalled, own, fast, slow)
        if place - WINDOW >= start:
            _count(recalled, own - 3 * WINDOW, -fast * _FAST_AGO, -slow * _SLOW_AGO)
        fast, slow = fast * _FAST, slow * _SLOW


@inlined
def _node(recalled: Any, node: int) -> Any:
    return doubles(recalled.nodes + node * NODE_CELLS)


@inlined
def _child(recalled: Any, key: int, mask: int, new: int) -> int:
    slots, slot = ints(recalled.slots), key * _MULTIPLIER >> 40 & mask
    while slots[slot] and longs(recalled.nodes + slots[slot] * NODE_CELLS)[0] != key:
        slot = slot + 1 & mask
    if not slots[slot]:
        slots[slot], fields = new, longs(recalled.nodes + new * NODE_CELLS)
        fields[0], fields[_COUNT], fields[_TOTAL], fields[_FAST_COUNT] = key, 0, 0, 0
    node: int = slots[slot]
    return node


@inlined
def _count(recalled: Any, own: int, fast: float, slow: float) -> None:
    trail = ints(recalled.trail)
    _node(recalled, trail[own])[_FAST_COUNT] += fast
    _node(recalled, _ROOT)[_FAST_COUNT] += fast
    for length in range(3):
        if trail[own + length]:
            _node(recalled, trail[own + length])[_COUNT] += slow
            _node(recalled, trail[own + length - 4] if length else _ROOT)[_TOTAL] += slow


@inlined
def _note(recalled: Any, at: int, count: float, total: float, scale: float) -> None:
    exists = total > 1e-4 * scale  # less is what rounding has left of forgotten tokens
    floats(recalled.probabilities)[at] = max(count, 0) / total if exists else 0
    floats(recalled.totals)[at] = total / scale if exists else 0
