"""TEMPORARY: delete this module once its importers have been redirected."""

from nce_lm.vectors.python_api import Vectors as Vectors  # TEMPORARY
