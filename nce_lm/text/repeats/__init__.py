"""Thins out a corpus that repeats itself.

A copy of a line teaches a model that long contexts never fail, and a held-out line whose copy is
trained on measures nothing. A line that differs from an earlier one by a word or two does the same
harm. Both kinds are dropped, but not the lines that recur naturally, such as "yes".

Start with `thinning.py`, which runs `exact_copies.py` and then `near_copies.py`. Both of those
measure text in bits, by the model in `byte_model.py`.
"""
