"""The alias method, which draws from any distribution over V words in constant time.

The probability mass is rearranged into V cells of equal size. Cell w holds some of word w's mass,
and is filled up from one other word, its *alias*. To draw a word, pick a cell uniformly. Then keep
the cell's own word with the cell's *keep probability*, and otherwise take the alias.
"""

import numpy as np

from nce_lm.base.arrays import Doubles, Integers


def alias_table(probabilities: Doubles) -> tuple[Doubles, Integers]:
    """Return the keep probability and the alias of each of the V cells.

    A *light* word has less mass than a cell holds, so its cell has a deficit. A *heavy* word has a
    surplus. Vose's algorithm pairs them off in a loop, which is replaced here by cumulative sums:

    - Lay the deficits end to end along a line, and the surpluses along another of the same length.
    - Each deficit is filled whole by the heavy word within whose surplus it starts.
    - The last deficit that a heavy word fills may run past the end of its surplus. That overpayment
      comes out of the heavy word's own cell, which the next heavy word then fills.
    """
    keep_probs = probabilities * len(probabilities)  # each word's mass, in units of one cell
    aliases = np.arange(len(keep_probs))
    light = np.flatnonzero(keep_probs < 1)
    heavy = np.flatnonzero(keep_probs >= 1)
    if len(light) == 0 or len(heavy) == 0:  # the distribution is uniform, up to rounding
        return keep_probs, aliases

    deficit_boundaries = np.concatenate([[0], np.cumsum(1 - keep_probs[light])])
    surplus_ends = np.cumsum(keep_probs[heavy] - 1)
    # Rounding can make one line slightly longer than the other, so both searches are clipped.
    donors = surplus_ends.searchsorted(deficit_boundaries[:-1], "right").clip(max=len(heavy) - 1)
    aliases[light] = heavy[donors]

    num_deficits_filled = deficit_boundaries.searchsorted(surplus_ends).clip(max=len(light))
    overpayments = deficit_boundaries[num_deficits_filled] - surplus_ends
    keep_probs[heavy] = 1 - overpayments
    aliases[heavy[:-1]] = heavy[1:]
    return keep_probs, aliases
