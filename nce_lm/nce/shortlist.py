"""A shortlist is a fixed sample of the vocabulary, which estimates a sum over all the words.

If the word w is on the list with probability π(w), then

    Σ over the listed words of f(w) / π(w)

is an unbiased estimate of Σ f(w) over all words (the Horvitz-Thompson estimator). With f = exp s it
estimates Z. Common words are always listed, and a few rare words stand in for the rest.
"""

import numpy as np

from nce_lm.base.arrays import Doubles, Floats


def inclusion_probabilities(unigram: Doubles, size: int) -> Doubles:
    """Return π(w) = min(1, c · u(w)), with c chosen so that Σ π = size.

    `unigram` is u, and must be in descending order.
    """
    if size >= len(unigram):
        return np.ones_like(unigram)
    # If the first i words have π = 1, the others divide size - i among them, so
    # c = (size - i) / Σ u[i:]. The right i is the first for which that keeps c · u[i] within 1.
    tail_masses = np.cumsum(unigram[::-1])[::-1][:size]
    candidate_scales = (size - np.arange(size)) / tail_masses
    num_certain_words = np.argmax(candidate_scales * unigram[:size] <= 1)
    scale: float = candidate_scales[num_certain_words]
    return np.minimum(1, scale * unigram)


def shortlist_weights(unigram: Doubles, size: int, phase: float = 0.5) -> Floats:
    """Choose a list of `size` words. Return 1 / π(w) for each listed word, and 0 for the others.

    The sample is systematic: the π(w) are laid end to end, starting at `phase`, and a word is
    listed if its interval contains a whole number. So `phase`, in [0, 1), selects the sample.
    """
    inclusion = inclusion_probabilities(unigram, size)
    num_listed_so_far = np.floor(np.cumsum(inclusion) + phase)
    is_listed = np.diff(num_listed_so_far, prepend=0) > 0
    return np.where(is_listed, 1 / inclusion, 0).astype(np.float32)
