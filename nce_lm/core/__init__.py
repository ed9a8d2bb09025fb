"""The hot loops, in C++. It is built once for each instruction set, and the best is loaded."""

import os
from importlib import import_module
from importlib.util import find_spec

from numpy._core._multiarray_umath import __cpu_features__

from nce_lm.base.errors import ConfigError

_NEEDS = {
    "avx512": ["AVX512F", "AVX512VL", "AVX512BW", "AVX512DQ"],
    "avx2": ["AVX2", "FMA3"],
    "neon": ["ASIMDDP"],
    "plain": [],
}

USABLE = [
    name
    for name, features in _NEEDS.items()
    if all(map(__cpu_features__.get, features)) and find_spec(f"{__name__}._{name}")
]
if not USABLE:
    raise ImportError("nce-lm's core has not been built. Run `pip install .` in its clone.")
INSTRUCTION_SET = os.environ.get("NCE_LM_ISA") or USABLE[0]
if INSTRUCTION_SET not in USABLE:
    raise ConfigError(f"NCE_LM_ISA cannot be {INSTRUCTION_SET!r} here: use {' or '.join(USABLE)}.")

_module = import_module(f"{__name__}._{INSTRUCTION_SET}")
globals().update({name: x for name, x in vars(_module).items() if not name.startswith("_")})
