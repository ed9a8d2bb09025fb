"""Training and using a model from Python, as the command line does."""

from nce_lm.api.model import Advance, Model, load, load_vectors
from nce_lm.api.scores import Score
from nce_lm.api.training import train, train_vectors

__all__ = ["Advance", "Model", "Score", "load", "load_vectors", "train", "train_vectors"]
