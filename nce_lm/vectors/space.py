"""TEMPORARY: delete this module once its importers have been redirected."""

from nce_lm.vectors.queries import describe_query as describe_query  # TEMPORARY
from nce_lm.vectors.queries import nearest as nearest  # TEMPORARY
from nce_lm.vectors.queries import parse_queries as parse_queries  # TEMPORARY
from nce_lm.vectors.word_vectors import WordVectors as WordVectors  # TEMPORARY
