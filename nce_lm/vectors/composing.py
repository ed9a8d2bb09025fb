"""TEMPORARY: delete this module once its importers have been redirected."""

from nce_lm.vectors.loading import vectors_of as vectors_of  # TEMPORARY
