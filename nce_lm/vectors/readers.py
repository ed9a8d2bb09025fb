"""TEMPORARY: delete this module once its importers have been redirected."""

from nce_lm.vectors.loading import open_vectors as open_vectors  # TEMPORARY
