"""Training and using a model from Python, as the command line does."""

from nce_lm.api.jobs import train, train_vectors
from nce_lm.api.loaded import Advance, Model, load, load_vectors
from nce_lm.api.scores import Score

__all__ = ["Advance", "Model", "Score", "load", "load_vectors", "train", "train_vectors"]
