"""Defines a runtime: the device, the precision, the threads and the ranks that a job works with.

Planning and the training loop need to know these, but not whether the C++ core or torch does the
arithmetic. So they take the base class here, and this module does not import torch.
"""

import re
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from nce_lm import core
from nce_lm.base import units
from nce_lm.base.errors import NceLmError
from nce_lm.base.names import option
from nce_lm.base.strings import pluralise
from nce_lm.devices.limits import allowed_memory
from nce_lm.devices.ranks import ONE_RANK, Ranks

# On a CPU, speed is measured on a product of (rows, width) by (width, width), which is about the
# size that training uses.
CPU_PROBE_ROWS = 1024
CPU_PROBE_WIDTH = 256
_TIMING_REPEATS = 8


class Runtime:
    """Where a job runs. It is the CPU in fp32, unless a subclass says otherwise."""

    threads: int  # of this rank
    ranks: Ranks

    @property
    def name(self) -> str:
        """The device as torch names it, such as "cpu" or "cuda:0"."""
        return "cpu"

    @property
    def precision(self) -> str:
        """The precision of matrix products: "fp32" or "bf16"."""
        return "fp32"

    @property
    def is_cpu(self) -> bool:
        return self.name == "cpu"

    @property
    def suits_core(self) -> bool:
        """Whether the core could do the work. It runs only on a CPU, and in a single process."""
        return self.is_cpu and self.ranks.count == 1

    @property
    def arithmetic(self) -> str:
        """The type of device and the precision, such as "cuda in bf16".

        A saved random state or recurrent state is of use only to a runtime where this is the same.
        """
        device_type = self.name.partition(":")[0]
        return f"{device_type} in {self.precision}"

    def describe(self) -> str:
        """Return a phrase for the log, such as "cpu, 8 threads, fp32"."""
        return f"cpu, {self.threads} {pluralise('thread', self.threads)}, {self.precision}"

    def memory(self) -> int:
        """Return the bytes of memory that this rank's device has for it."""
        return allowed_memory() // self.ranks.local_count

    def free_memory(self) -> int:
        """Return how many of those bytes it can count on now."""
        return self.memory()

    def measure_flops(self) -> float:
        """Time a matrix product, and return the floating-point operations a second."""
        left = np.ones((CPU_PROBE_ROWS, CPU_PROBE_WIDTH), np.float32)
        right = left[:CPU_PROBE_WIDTH]
        biases = left[0]
        # The core's `log_partition` is mostly that product. It uses one thread, so scale it up.
        seconds = best_time(lambda: core.log_partition(left, right, biases))
        return self.threads * 2 * CPU_PROBE_ROWS * CPU_PROBE_WIDTH**2 / seconds

    def refuse_if_over_memory(self, needed: float, what: str, options_to_lower: str) -> None:
        """Raise NceLmError if fewer than `needed` bytes are free.

        For the message, `what` is what needs the memory. `options_to_lower` is a phrase too.
        """
        free = self.free_memory()
        if needed > free:
            raise NceLmError(
                f"training would need about {units.format_size(needed)} of memory for {what}, "
                f"and there is {units.format_size(free)}. Lower {options_to_lower}."
            )


@dataclass(frozen=True)
class CoreRuntime(Runtime):
    """The runtime of the C++ core: some threads on the CPU."""

    threads: int = 1
    uses_bf16: bool = False
    ranks: Ranks = ONE_RANK

    @property
    def precision(self) -> str:
        return "bf16" if self.uses_bf16 else "fp32"


def best_time(work: Callable[[], object]) -> float:
    """Call `work` several times, and return the seconds that the quickest call took."""
    return min(timeit.repeat(work, number=1, repeat=_TIMING_REPEATS))


@contextmanager
def explaining_lack_of_memory(options_to_lower: str | None = None) -> Iterator[None]:
    """Turn a failed allocation in the block into advice on which options to lower."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # On a CPU, and in cuBLAS and cuDNN, torch raises a plain RuntimeError.
        mentions_memory = re.search("alloc|out of memory", str(error), re.IGNORECASE)
        if not isinstance(error, MemoryError) and not mentions_memory:
            raise
        if options_to_lower is None:
            options_to_lower = f"{option('--dim')} or {option('--max-vocab')}"
        raise NceLmError(
            f"out of memory. Free some, choose another {option('--device')}, or train with a lower "
            f"{options_to_lower}."
        ) from None
