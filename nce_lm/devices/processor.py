"""What a job needs to know of where it runs. It needs no torch, as the core does not."""

import re
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from nce_lm import core
from nce_lm.base import units
from nce_lm.base.errors import NceLmError
from nce_lm.base.system import ALONE, Place, allowed_memory

if TYPE_CHECKING:
    from torch import Tensor

Value = TypeVar("Value")


class Ranks:
    """What the processes of one job tell each other. Every rank must make the same calls in turn.

    This is one rank alone, so each call just hands back what it was given.
    """

    def __init__(self, place: Place = ALONE) -> None:
        self.rank, self.count, self.local_rank, self.local_count = place
        self.is_leader = self.rank == 0

    def lead(self, work: Callable[[], Value]) -> Value:
        """Rank 0 does the work while the others wait, and all get its result."""
        return work()

    def gather(self, value: Value) -> list[Value]:
        """Each rank's value."""
        return [value]

    def most(self, *numbers: float) -> list[float]:
        """The largest of each over the ranks. It is quick, and does not wait for the device."""
        return list(numbers)

    def average(self, tensors: list["Tensor"]) -> None:
        """Replaces each tensor by its mean over the ranks, in one message."""

    def gather_tensor(self, tensor: "Tensor") -> tuple["Tensor", ...]:
        """Each rank's tensor. They must have one shape."""
        return (tensor,)


ONE_RANK = Ranks()


class Processor:
    """The CPU in fp32, unless a subclass says otherwise."""

    threads: int  # of this rank
    ranks: Ranks

    @property
    def name(self) -> str:
        return "cpu"

    @property
    def precision(self) -> str:
        return "fp32"

    @property
    def is_cpu(self) -> bool:
        return self.name == "cpu"

    @property
    def suits_core(self) -> bool:
        return self.is_cpu and self.ranks.count == 1

    @property
    def arithmetic(self) -> str:
        """What random and recurrent states depend on."""
        return f"{self.name.partition(':')[0]} in {self.precision}"

    def describe(self) -> str:
        return f"cpu, {self.threads} thread{'s' * (self.threads > 1)}, {self.precision}"

    def memory(self) -> int:
        return allowed_memory() // self.ranks.local_count

    def free_memory(self) -> int:
        return self.memory()

    def measure_flops(self) -> float:
        """The FLOP/s of a matrix product of about the size that training uses."""
        rows = np.ones((1024, 256), np.float32)
        seconds = least_seconds(lambda: core.log_partition(rows, rows[:256], rows[0]))
        return self.threads * 2 * rows.size * 256 / seconds

    def refuse_if_over_memory(self, needed: float, what: str, settings: str) -> None:
        if needed > (memory := self.free_memory()):
            raise NceLmError(
                f"training would need about {units.size(needed)} of memory for {what}, and there "
                f"is {units.size(memory)}. Lower {settings}."
            )


@dataclass(frozen=True)
class Cores(Processor):
    threads: int = 1
    in_bf16: bool = False
    ranks: Ranks = ONE_RANK

    @property
    def precision(self) -> str:
        return "bf16" if self.in_bf16 else "fp32"


def least_seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, number=1, repeat=8))


@contextmanager
def explaining_lack_of_memory(settings: str = "--dim or --max-vocab") -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # On a CPU, and in cuBLAS and cuDNN, torch raises a plain RuntimeError.
        if isinstance(error, MemoryError) or re.search("(?i)alloc|out of memory", str(error)):
            raise NceLmError(
                "out of memory. Free some, choose another --device, or train with a lower "
                f"{settings}."
            ) from None
        raise
