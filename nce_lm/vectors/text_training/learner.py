"""Takes steps on a table of tokens' vectors, by Adagrad. docs/mathematics.md has the losses."""

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Booleans, Floats, Integers
from nce_lm.embedding.bags import Bags

BATCH_TEXTS = 256

# A cosine is divided by this, to give a score.
_TEMPERATURE = 0.2
# Ranking decides which texts are near each other. The distance to the teacher's vector, at this
# weight, keeps the rows that are trained comparable with those that are not.
_DISTANCE_WEIGHT = 8.0
_MIN_LENGTH = 1e-6  # A shorter sum has no direction, and gets no gradient.


class TableLearner:
    """Changes a table in place. Its rows should have lengths of about 1."""

    def __init__(self, table: Floats, is_trainable: Booleans, inertia: float = 0) -> None:
        """A row moves little until the squares of its gradients add up to more than `inertia`."""
        self.table = np.ascontiguousarray(table, np.float32)
        self.gradient_squares = np.where(is_trainable, inertia, np.inf).astype(np.float32)

    def learn_pairs(self, firsts: Bags, seconds: Bags, rate: float) -> float:
        """Rank each text's partner above the others' partners, both ways. Return the mean loss."""
        bags = Bags.concatenate([firsts, seconds])
        vectors, lengths = self._embed(bags)
        first_vectors, second_vectors = np.split(vectors, 2)
        scores = first_vectors @ second_vectors.T / _TEMPERATURE
        forward_loss, forward_gradients = _rank(scores)
        backward_loss, backward_gradients = _rank(scores.T)

        cosine_gradients = (forward_gradients + backward_gradients.T) / _TEMPERATURE
        gradients = [cosine_gradients @ second_vectors, cosine_gradients.T @ first_vectors]
        self._update(bags, vectors, lengths, np.vstack(gradients), rate)
        return (forward_loss + backward_loss) / 2

    def learn_targets(self, texts: Bags, targets: Floats, rate: float) -> float:
        """Move the texts towards their targets, which have length 1. Return the mean ranking loss.

        Another text's target counts as right to the degree that it is like the text's own. So the
        loss is the cross-entropy with the targets' own ranking, whose gradient is the difference
        between the two rankings' gradients.
        """
        vectors, lengths = self._embed(texts)
        loss, score_gradients = _rank(vectors @ targets.T / _TEMPERATURE)
        _, targets_own_gradients = _rank(targets @ targets.T / _TEMPERATURE)
        cosine_gradients = (score_gradients - targets_own_gradients) / _TEMPERATURE
        gradients = cosine_gradients @ targets - _DISTANCE_WEIGHT * targets
        self._update(texts, vectors, lengths, gradients, rate)
        return loss

    def _embed(self, bags: Bags) -> tuple[Floats, Floats]:
        """Return each bag's sum scaled to length 1, and the length that it had, as [bags, 1]."""
        sums = bags.sums(self.table)
        lengths = np.sqrt(np.vecdot(sums, sums))[:, None]
        lengths[lengths < _MIN_LENGTH] = np.inf
        return sums / lengths, lengths

    def _update(
        self, bags: Bags, vectors: Floats, lengths: Floats, gradients: Floats, rate: float
    ) -> None:
        """Pass the vectors' gradients back through their scaling, and update the bags' rows."""
        along_vectors = np.vecdot(gradients, vectors)[:, None] * vectors
        sum_gradients = (gradients - along_vectors) / lengths
        core.update_rows(self.table, self.gradient_squares, *bags, sum_gradients, rate)


def count_texts_with_row(texts: Bags, num_rows: int) -> Integers:
    """Return, for each row of a table, how many of the texts have it."""
    pairs = np.unique(texts.bag_ids() * num_rows + texts.rows)
    return np.bincount(pairs % num_rows, minlength=num_rows)


def _rank(scores: Floats) -> tuple[float, Floats]:
    """Return the mean loss of ranking each row's diagonal score first, and the rows' gradients."""
    gradients = np.array(scores, np.float32, order="C")
    return core.rank_within_batch(gradients, len(gradients)), gradients
