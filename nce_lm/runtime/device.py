"""Where, and in what precision, tensors are computed."""

import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from nce_lm import units
from nce_lm.errors import NceLmError
from nce_lm.runtime import hardware
from nce_lm.runtime.ranks import Ranks
from nce_lm.runtime.workers import ahead

Batch = TypeVar("Batch")

ONE_RANK = Ranks()
_PREFETCHED_BATCHES = 32


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    dtype: torch.dtype = torch.float32  # of matrix products; weights and sums stay fp32
    threads: int = 1  # of this rank
    ranks: Ranks = ONE_RANK

    @property
    def precision(self) -> str:
        return "bf16" if self.dtype == torch.bfloat16 else "fp32"

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def arithmetic(self) -> str:
        """What random and recurrent states depend on."""
        return f"{self.device.type} in {self.precision}"

    def describe(self) -> str:
        if self.is_cpu:
            one = f"cpu, {self.threads} thread{'s' * (self.threads > 1)}, {self.precision}"
        else:
            one = f"{self.device} ({torch.cuda.get_device_name(self.device)}), {self.precision}"
        return one if self.ranks.count == 1 else f"{self.ranks.count} ranks like {one}"

    def autocast(self) -> AbstractContextManager[Any]:
        if self.dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self.device.type, self.dtype)

    def generator(self, *seeds: int) -> torch.Generator | None:
        """Each rank's is its own."""
        if self.device.type == "meta":
            return None
        (seed,) = np.random.SeedSequence([self.ranks.rank, *seeds]).generate_state(1).tolist()
        return torch.Generator(self.device).manual_seed(seed)

    def tensor(self, array: NDArray[Any] | torch.Tensor) -> torch.Tensor:
        """The array on the device, without waiting for the copy."""
        return self.pinned(array).to(self.device, non_blocking=True)

    def pinned(self, array: NDArray[Any] | torch.Tensor) -> torch.Tensor:
        """The array in host memory that the device can read by itself."""
        tensor = array if isinstance(array, torch.Tensor) else torch.from_numpy(array)
        if self.device.type != "cuda":
            return tensor
        with torch.cuda.device(self.device):  # or another thread would take memory on cuda:0
            return tensor.pin_memory()

    def prefetched(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Made while an accelerator works. A CPU has no core to spare for that."""
        return batches if self.is_cpu else ahead(batches, _PREFETCHED_BATCHES)

    def memory(self) -> int:
        if self.is_cpu:
            return hardware.allowed_memory() // self.ranks.local_count
        return int(torch.cuda.get_device_properties(self.device).total_memory)

    def free_memory(self) -> int:
        """Other programs may be sharing a GPU."""
        return self.memory() if self.is_cpu else torch.cuda.mem_get_info(self.device)[0]

    def refuse_if_over_memory(self, needed: float, what: str, settings: str) -> None:
        if needed > (memory := self.free_memory()):
            raise NceLmError(
                f"training would need about {units.size(needed)} of memory for {what}, and there "
                f"is {units.size(memory)}. Lower {settings}."
            )

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def measure_flops(self) -> float:
        """The FLOP/s of a matrix product of about the size that training uses."""
        rows, width = (1024, 256) if self.is_cpu else (8192, 1024)
        left = torch.ones(rows, width, device=self.device, dtype=self.dtype)
        right = torch.ones(width, width, device=self.device, dtype=self.dtype)
        seconds = []
        for _ in range(8):
            start = time.perf_counter()
            left @ right
            self.synchronize()
            seconds.append(time.perf_counter() - start)
        return 2 * rows * width * width / min(seconds)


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
