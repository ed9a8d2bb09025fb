"""Print the benchmark's rows, and compute the statistics that several sections show."""

import platform
import re
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import nce_lm
from benchmarks.commands import REPOSITORY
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
        f"{describe_processor()}, "
        f"{units.format_size(allowed_memory())}; {runtime.describe()}, "
        f"{runtime.measure_flops() / 1e9:,.0f} GFLOP/s\n"
        f"nce-lm {nce_lm.__version__} at {describe_commit()}, torch {torch.__version__}, "
        f"Python {platform.python_version()}"
    )


def describe_processor() -> str:
    """Name the processor, with its family and model numbers where Linux gives them.

    A virtual machine often has one name, such as "AMD EPYC", for several generations.
    """
    cpuinfo = Path("/proc/cpuinfo")
    details = cpuinfo.read_text() if cpuinfo.exists() else ""
    numbers = re.search(r"cpu family\s*: (\d+)\nmodel\s*: (\d+)", details)
    if not numbers:
        return describe_cpu()
    return f"{describe_cpu()}, family {numbers[1]}, model {numbers[2]}"


def describe_commit() -> str:
    """Name the commit that is checked out, and say whether any tracked file differs from it."""
    command = ["git", "describe", "--always", "--exclude=*", "--dirty= with uncommitted changes"]
    try:
        name = subprocess.check_output(
            command, cwd=REPOSITORY, stderr=subprocess.DEVNULL, text=True
        )
    except (OSError, subprocess.CalledProcessError):
        return "an unknown commit"
    return f"commit {name.strip()}"


def auc(values: NDArray[Any], is_positive: NDArray[np.bool_]) -> float:
    """Return the probability that a positive example has a higher value than a negative one.

    This is the area under the ROC curve. A tie counts as a half.
    """
    negatives = np.sort(values[~is_positive])
    positives = values[is_positive]
    num_below = negatives.searchsorted(positives, "left")
    num_below_or_tied = negatives.searchsorted(positives, "right")
    return float(np.mean([num_below, num_below_or_tied]) / len(negatives))
