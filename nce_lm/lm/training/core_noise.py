"""Describes a run's noise to the core, which draws it. See `core/lm/noise_sampler.h`."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
import xxhash

from nce_lm.base.arrays import Doubles, Floats, Ids, Integers
from nce_lm.config.schema import NoiseConfig
from nce_lm.nce.alias import alias_table
from nce_lm.nce.bigrams import BigramCounts, compute_bigram_masses
from nce_lm.nce.distributions import DISTRIBUTIONS

# The values of `noise.name` that the core can train with. torch trains with any other.
CORE_NOISES = (*DISTRIBUTIONS, "bigram", "batch")


class NoiseSource(IntEnum):
    """Where the noise words come from, as in `core/lm/training_setup.h`."""

    DRAWN_FOR_BATCH = 0
    DRAWN_FOR_TOKEN = 1
    IN_BATCH = 2


class NoiseSampler(NamedTuple):
    """The core reads these fields in this order, into its struct of the same name."""

    base_probs: Floats
    keep_probs: Floats
    aliases: Ids
    # Only bigram noise has the rest.
    first_bigrams: Integers | tuple[()] = ()
    second_words: Ids | tuple[()] = ()
    masses_before: Doubles | tuple[()] = ()


def choose_noise_source(noise: NoiseConfig) -> NoiseSource:
    if noise.name == "batch":
        return NoiseSource.IN_BATCH
    return NoiseSource.DRAWN_FOR_BATCH if noise.shared else NoiseSource.DRAWN_FOR_TOKEN


def build_sampler(
    noise: NoiseConfig, unigram: Doubles, bigram_counts: BigramCounts | None
) -> NoiseSampler:
    """Return the tables of the noise distribution. Only bigram noise needs `bigram_counts`."""
    base_probs = unigram  # Batch noise follows this, and bigram noise falls back on it.
    if noise.name in DISTRIBUTIONS:
        base_probs = DISTRIBUTIONS[noise.name](unigram, noise.power)
    keep_probs, aliases = alias_table(base_probs)
    sampler = NoiseSampler(
        base_probs.astype(np.float32), keep_probs.astype(np.float32), aliases.astype(np.int32)
    )
    if noise.name != "bigram":
        return sampler
    assert bigram_counts is not None
    bigrams = compute_bigram_masses(bigram_counts, len(unigram))
    return sampler._replace(
        first_bigrams=bigrams.first_bigrams,
        second_words=(bigrams.keys % len(unigram)).astype(np.int32),
        masses_before=bigrams.masses_before,
    )


def step_seed(run_seed: int, step_number: int) -> int:
    """Return the 64 random bits from which the core makes a step's noise and dropout masks.

    They depend only on the step's number, so a checkpoint needs no random state.
    """
    return xxhash.xxh3_64_intdigest(step_number.to_bytes(8, "little"), seed=run_seed)
