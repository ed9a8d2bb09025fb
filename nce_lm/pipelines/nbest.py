from nce_lm.pipelines.rescore.formats import Kaldi as Kaldi  # TEMPORARY
from nce_lm.pipelines.rescore.formats import ListFormat as ListFormat  # TEMPORARY
from nce_lm.pipelines.rescore.formats import Moses as Moses  # TEMPORARY
from nce_lm.pipelines.rescore.letter_case import MatchingCase as MatchingCase  # TEMPORARY
from nce_lm.pipelines.rescore.scoring import add_scores as add_scores  # TEMPORARY
