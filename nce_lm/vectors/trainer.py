"""TEMPORARY: delete this module once its importers have been redirected."""

from nce_lm.vectors.training.trainer import train_vectors as train_vectors  # TEMPORARY
