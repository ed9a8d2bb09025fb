"""The hot loops, in C++. `__init__.pyi` lists what Python can call, and `bindings.cpp` exposes it.

Each folder includes only from those above it here, and every file includes `common.h`.

    simd/        vectors of floats and bytes, matrices, and their products in fp32, bf16 and int8
    tables/      stored tables of vectors, which may be quantised
    training/    the NCE losses, the optimizers, and a pool of threads
    text/        cleaning UTF-8, word tables, byte-pair encoding, repeats, and formatting scores
    ngrams/      counting n-grams, the trie that stores them, its hash index, pruning, and ARPA
    lm/          the language model. Start with `scorer.h` or `trainer.h`
    vectors/     training and reading word vectors. Start with `word_learner.cpp`
    classifier/  the classifier. Start with `classifier.h` or `label_learner.h`

The last three do not include each other. The core is built once for each instruction set. This
module loads the best build that the processor can run, and takes on all its names.
"""

import os
from importlib import import_module
from importlib.util import find_spec

from numpy._core._multiarray_umath import __cpu_features__

from nce_lm.base.errors import ConfigError

# The processor features that each build needs, from the fastest build to the slowest.
_REQUIRED_FEATURES = {
    "avx512": ["AVX512F", "AVX512VL", "AVX512BW", "AVX512DQ"],
    "avx2": ["AVX2", "FMA3"],
    "neon": ["ASIMDDP"],
    "plain": [],
}


def _is_usable(instruction_set: str) -> bool:
    """Return whether the processor can run that build, and the build is installed."""
    if not all(__cpu_features__.get(feature) for feature in _REQUIRED_FEATURES[instruction_set]):
        return False
    return find_spec(f"{__name__}._{instruction_set}") is not None


USABLE_INSTRUCTION_SETS = [name for name in _REQUIRED_FEATURES if _is_usable(name)]
if not USABLE_INSTRUCTION_SETS:
    raise ImportError("nce-lm's core has not been built. Run `pip install .` in its clone.")
INSTRUCTION_SET = os.environ.get("NCE_LM_ISA") or USABLE_INSTRUCTION_SETS[0]
if INSTRUCTION_SET not in USABLE_INSTRUCTION_SETS:
    _choices = " or ".join(USABLE_INSTRUCTION_SETS)
    raise ConfigError(f"NCE_LM_ISA cannot be {INSTRUCTION_SET!r} here: use {_choices}.")

_module = import_module(f"{__name__}._{INSTRUCTION_SET}")
globals().update({name: value for name, value in vars(_module).items() if not name.startswith("_")})
