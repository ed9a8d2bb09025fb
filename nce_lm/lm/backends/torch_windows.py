"""Lays a text out for torch, which scores many histories side by side.

The text is taken a stretch at a time. A stretch's histories are packed end to end into a few
hundred sequences of nearly equal length. Those are then cut across into windows, which are the
batches, and the recurrent state is carried from each window to the next.
"""

import heapq
from collections.abc import Iterator

import numpy as np

from nce_lm.base.arrays import Booleans, Indices
from nce_lm.config.schema import Context
from nce_lm.text.encoded_text import EncodedText, TargetTokens

STRETCH_TOKENS = 1 << 17
BATCH_TOKENS = 4096
# The position of a cell that only fills up a sequence.
PADDING = -1

_MAX_SEQUENCES = 256


def cut_into_windows(
    text: EncodedText, end_id: int, context: Context
) -> Iterator[tuple[TargetTokens, bool]]:
    """Yield [steps, sequences] windows, each with whether it continues the one before."""
    stretch_start = 0
    while stretch_start < len(text.ids):
        # One more token shows whether a history ends exactly where the stretch does.
        tokens = text.target_tokens(
            stretch_start, stretch_start + STRETCH_TOKENS + 1, end_id, context
        )
        history_ends = _history_ends(tokens.resets_history)
        layout = _pack_histories(history_ends)
        steps_per_window = max(BATCH_TOKENS // layout.shape[1], 1)
        for first_step in range(0, len(layout), steps_per_window):
            cells = layout[first_step : first_step + steps_per_window]
            window = TargetTokens._make(array[cells] for array in tokens)
            window.positions[cells == PADDING] = PADDING
            continues = first_step > 0 or not tokens.resets_history[0]
            yield window, continues
        stretch_start += int(history_ends[-1])


def _history_ends(starts_history: Booleans) -> Indices:
    """Return where each history of a stretch ends. What follows the last is left for later."""
    ends = np.flatnonzero(starts_history[1:]) + 1
    is_end_of_text = len(starts_history) <= STRETCH_TOKENS
    if is_end_of_text or len(ends) == 0:
        ends = np.append(ends, min(len(starts_history), STRETCH_TOKENS))
    if not starts_history[0]:
        # This history was too long for one stretch. It goes on alone, to keep its recurrent state.
        return ends[:1]
    return ends


def _pack_histories(history_ends: Indices) -> Indices:
    """Return [steps, sequences] indices of the stretch's tokens, with PADDING in unused cells.

    The longest history goes first, and each goes at the end of the shortest sequence so far. That
    leaves almost no padding.
    """
    num_tokens = history_ends[-1]
    lengths = np.diff(history_ends, prepend=0)
    num_sequences = int(min(_MAX_SEQUENCES, num_tokens // lengths.max()))
    sequences_by_length = [(0, sequence) for sequence in range(num_sequences)]  # A heap.
    first_cells = np.empty_like(lengths)  # Where each history starts in the flattened layout.
    longest_first = np.argsort(-lengths, kind="stable")
    for history, length in zip(
        longest_first.tolist(), lengths[longest_first].tolist(), strict=True
    ):
        step, sequence = sequences_by_length[0]
        heapq.heapreplace(sequences_by_length, (step + length, sequence))
        first_cells[history] = step * num_sequences + sequence

    token_indices = np.arange(num_tokens)
    steps_into_history = token_indices - np.repeat(history_ends - lengths, lengths)
    cells = np.repeat(first_cells, lengths) + steps_into_history * num_sequences
    num_steps, _ = max(sequences_by_length)
    layout = np.full(num_steps * num_sequences, PADDING)
    layout[cells] = token_indices
    return layout.reshape(num_steps, num_sequences)
