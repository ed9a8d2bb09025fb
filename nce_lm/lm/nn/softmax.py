from nce_lm.lm.nn.normalisers import Constant as Constant  # TEMPORARY
from nce_lm.lm.nn.normalisers import Exact as Exact  # TEMPORARY
from nce_lm.lm.nn.normalisers import Learnt as Learnt  # TEMPORARY
from nce_lm.lm.nn.normalisers import Normaliser as Normaliser  # TEMPORARY
from nce_lm.lm.nn.normalisers import Shortlist as Shortlist  # TEMPORARY
from nce_lm.nce.softmax import _CPU_BLOCK as _CPU_BLOCK  # TEMPORARY
from nce_lm.nce.softmax import Softmax as Softmax  # TEMPORARY
