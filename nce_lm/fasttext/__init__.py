"""The calls of fastText's Python module for supervised models, so that a script need only change to

    from nce_lm import fasttext

docs/switching.md lists what differs.
"""

from nce_lm.fasttext import FastText
from nce_lm.fasttext.FastText import load_model, tokenize, train_supervised

__all__ = ["FastText", "load_model", "tokenize", "train_supervised"]
