"""What every model of one run is trained from: the trials, the folds, and the final model."""

from dataclasses import dataclass

import numpy as np

from nce_lm.classifier.coverage import TypicalTexts
from nce_lm.classifier.features import alphabet
from nce_lm.classifier.training.examples import Examples
from nce_lm.classifier.training.secrets import MarkedTexts
from nce_lm.classifier.weights import Weights
from nce_lm.embedding.table import TextEmbeddings

# The reference length is this quantile of the training texts' lengths. On validation text, a lower
# one suits the identification of languages, and a higher one suits `20news`.
_LENGTH_QUANTILE = 0.6
_MIN_REFERENCE_LENGTH = 32
_LENGTH_SAMPLE_TEXTS = 2000


@dataclass(frozen=True)
class TrainingSet:
    """The examples, with all that is worked out from them just once."""

    examples: Examples
    marked: MarkedTexts  # The texts that training reads.
    typical: TypicalTexts
    reference_length: int
    copies_per_text: int  # How many near copies a text usually has, counting itself.
    parent: Weights | None
    embeddings: TextEmbeddings | None = None  # For the model to use beside its own features.


def choose_reference_length(examples: Examples, parent: Weights | None) -> int:
    """Return the number of words above which a text's terms are weighted by their frequency."""
    lengths = alphabet().count_words(examples.texts, examples.evenly_spaced(_LENGTH_SAMPLE_TEXTS))
    usual_length = int(np.quantile(lengths, _LENGTH_QUANTILE))
    parent_length = parent.reference_length if parent else 0
    return max(usual_length, _MIN_REFERENCE_LENGTH, parent_length)


def are_labels_exclusive(examples: Examples, parent: Weights | None) -> bool:
    """Return whether texts have just one label each, both here and for the parent."""
    if parent and not parent.calibration.are_exclusive:
        return False
    return not (examples.have_several_labels or examples.may_lack_labels)
