"""TEMPORARY: delete this module once its importers have been redirected."""

from nce_lm.vectors.evaluation import measure as measure  # TEMPORARY
