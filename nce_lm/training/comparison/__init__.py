"""What `nce-lm compare` and `nce-lm plot` need to know to set several runs side by side.

    opening.py        opens the runs, without reading their weights
    differences.py    the settings that tell the runs apart, and labels made of them
    comparability.py  which runs' losses and held-out figures mean the same thing

Nothing here needs torch or matplotlib.
"""
