"""Print the benchmark's rows, and compute the statistics that several sections show."""

import platform
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import nce_lm
from nce_lm.base import units
from nce_lm.devices.limits import allowed_memory
from nce_lm.devices.torch_runtime import TorchRuntime
from nce_lm.devices.torch_setup import describe_cpu


def show(label: str, results: str) -> None:
    """Print one row of a table."""
    print(f"{label:<33} {results}", flush=True)


def describe_machine(runtime: TorchRuntime) -> str:
    """Return the two lines that head the output: the hardware, and the versions of the software."""
    return (
        f"{describe_cpu()}, "
        f"{units.format_size(allowed_memory())}; {runtime.describe()}, "
        f"{runtime.measure_flops() / 1e9:,.0f} GFLOP/s\n"
        f"nce-lm {nce_lm.__version__}, torch {torch.__version__}, "
        f"Python {platform.python_version()}"
    )


def auc(values: NDArray[Any], is_positive: NDArray[np.bool_]) -> float:
    """Return the probability that a positive example has a higher value than a negative one.

    This is the area under the ROC curve. A tie counts as a half.
    """
    negatives = np.sort(values[~is_positive])
    positives = values[is_positive]
    num_below = negatives.searchsorted(positives, "left")
    num_below_or_tied = negatives.searchsorted(positives, "right")
    return float(np.mean([num_below, num_below_or_tied]) / len(negatives))
