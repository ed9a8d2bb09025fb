"""The runtime of torch. It hides the differences between a CPU and a GPU from the code above it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

from nce_lm.base.arrays import Array
from nce_lm.base.workers import map_in_threads, read_ahead
from nce_lm.devices.ranks import ONE_RANK, Ranks
from nce_lm.devices.runtime import CPU_PROBE_ROWS, CPU_PROBE_WIDTH, Runtime, best_time

Item = TypeVar("Item")
Batch = TypeVar("Batch")

# These sizes for a GPU are reasoned, and have not been tuned on one.
_PREFETCHED_BATCHES = 32
_GPU_PROBE_ROWS = 8192
_GPU_PROBE_WIDTH = 1024

_THREADS_BESIDE_PREFETCHING = 2  # One reads the items, and one gives the GPU its work.


@dataclass(frozen=True)
class TorchRuntime(Runtime):
    """A torch device, with the precision, the threads and the ranks to use it with."""

    device: torch.device
    dtype: torch.dtype = torch.float32  # of matrix products; weights and sums stay in fp32
    threads: int = 1
    ranks: Ranks = ONE_RANK

    @property
    def name(self) -> str:
        return str(self.device)

    @property
    def precision(self) -> str:
        return "bf16" if self.dtype == torch.bfloat16 else "fp32"

    def describe(self) -> str:
        if self.is_cpu:
            this_rank = super().describe()
        else:
            gpu_name = torch.cuda.get_device_name(self.device)
            this_rank = f"{self.device} ({gpu_name}), {self.precision}"
        if self.ranks.count == 1:
            return this_rank
        return f"{self.ranks.count} ranks like {this_rank}"

    def generator(self, *seeds: int) -> torch.Generator | None:
        """Return a random generator on the device, whose draws differ from rank to rank.

        Return None on torch's `meta` device, which computes only shapes.
        """
        if self.device.type == "meta":
            return None
        (seed,) = np.random.SeedSequence([self.ranks.rank, *seeds]).generate_state(1).tolist()
        return torch.Generator(self.device).manual_seed(seed)

    def to_device(self, array: Array | torch.Tensor) -> torch.Tensor:
        """Return the array as a tensor on the device, without waiting for the copy."""
        return self.pinned(array).to(self.device, non_blocking=True)

    def pinned(self, array: Array | torch.Tensor) -> torch.Tensor:
        """Return the array as a tensor in RAM. For a GPU it is pinned, so the GPU can fetch it."""
        tensor = array if isinstance(array, torch.Tensor) else torch.from_numpy(array)
        if self.device.type != "cuda":
            return tensor
        # Each thread has its own current device, so a prefetching one would take memory on cuda:0.
        with torch.cuda.device(self.device):
            return tensor.pin_memory()

    def prefetched(self, make: Callable[[Item], Batch], items: Iterator[Item]) -> Iterator[Batch]:
        """Yield `make(item)` for each of the items, which must be endless.

        For a GPU, one thread reads the items and others make the batches, while the device works.
        A CPU has no core to spare for that.
        """
        if self.is_cpu:
            return map(make, items)
        items = read_ahead(items, _PREFETCHED_BATCHES)
        threads = max(self.threads - _THREADS_BESIDE_PREFETCHING, 1)
        return map_in_threads(make, items, threads, ahead=_PREFETCHED_BATCHES)

    def memory(self) -> int:
        if self.is_cpu:
            return super().memory()
        return int(torch.cuda.get_device_properties(self.device).total_memory)

    def free_memory(self) -> int:
        if self.is_cpu:
            return self.memory()
        free, _total = torch.cuda.mem_get_info(self.device)  # Other programs may share the GPU.
        return free

    def synchronize(self) -> None:
        """Wait until the device has done all the work that is queued for it."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def measure_flops(self) -> float:
        if self.is_cpu:
            rows, width = CPU_PROBE_ROWS, CPU_PROBE_WIDTH
        else:
            rows, width = _GPU_PROBE_ROWS, _GPU_PROBE_WIDTH
        left = torch.ones(rows, width, device=self.device, dtype=self.dtype)
        right = torch.ones(width, width, device=self.device, dtype=self.dtype)
        # Reading a number of the result waits for the device.
        seconds = best_time(lambda: (left @ right)[0, 0].item())
        return 2 * rows * width * width / seconds
