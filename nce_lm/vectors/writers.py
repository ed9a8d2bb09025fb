"""TEMPORARY: delete this module once its importers have been redirected."""

from nce_lm.vectors.export import LAYOUTS as LAYOUTS  # TEMPORARY
from nce_lm.vectors.export import encoded as encoded  # TEMPORARY
from nce_lm.vectors.export import layout_for as layout_for  # TEMPORARY
from nce_lm.vectors.export import only as only  # TEMPORARY
from nce_lm.vectors.export import save as save  # TEMPORARY
