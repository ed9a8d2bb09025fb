"""Chooses where, and in what precision, tensors are computed."""

import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from nce_lm.config.schema import RuntimeConfig
from nce_lm.errors import ConfigError, NceLmError
from nce_lm.runtime import hardware
from nce_lm.runtime.place import Place
from nce_lm.runtime.ranks import Ranks
from nce_lm.runtime.workers import ahead

Batch = TypeVar("Batch")

ONE_RANK = Ranks()
_PREFETCHED_BATCHES = 32

log = logging.getLogger(__name__)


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


class ContentionAlarm:
    """Warns, once, if other work has the cores: threads that wait for each other crawl."""

    def __init__(self, runtime: Runtime) -> None:
        self._armed = runtime.is_cpu and runtime.threads > 1
        self._began, self._waited = time.monotonic(), hardware.seconds_kept_waiting()

    def check(self) -> None:
        if self._armed and (elapsed := time.monotonic() - self._began) > 10:
            waited = hardware.seconds_kept_waiting()
            if waited - self._waited > 0.15 * elapsed:
                log.warning("other work is using these cores. Fewer --threads may be much faster.")
                self._armed = False
            self._began, self._waited = time.monotonic(), waited


@contextmanager
def running(config: RuntimeConfig, place: Place, *, training: bool) -> Iterator[Runtime]:
    """Sets up, together with the job's other ranks."""
    runtime = set_up(config, training=training, ranks=Ranks(place))
    with runtime.ranks.connected(runtime.device):
        if len(kinds := set(runtime.ranks.gather(runtime.arithmetic))) > 1:
            raise NceLmError(
                f"the ranks must compute alike, and some use {' and some '.join(sorted(kinds))}. "
                "Give --device and --precision."
            )
        yield runtime


def set_up(config: RuntimeConfig, *, training: bool, ranks: Ranks = ONE_RANK) -> Runtime:
    """Resolves `auto`, and readies torch. Only training trades exactness for speed unasked."""
    device = _choose_device(config.device, ranks)
    threads = config.threads or max(hardware.allowed_cores() // ranks.local_count, 1)
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # saturated gates make denormals, which are very slow
    os.environ.setdefault("RAYON_NUM_THREADS", str(threads))  # the tokenizers library's pool
    hardware.keep_freed_memory()
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = False  # or an "fp32" LSTM has a 10-bit mantissa
    if config.precision == "auto":
        bf16 = training and _is_fast_at_bf16(device)
    else:
        bf16 = config.precision == "bf16"
        if bf16 and not _is_fast_at_bf16(device):
            log.warning("this device has no fast bf16: --precision fp32 will be much quicker.")
    return Runtime(device, torch.bfloat16 if bf16 else torch.float32, threads, ranks)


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


def _choose_device(name: str, ranks: Ranks) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto" and not count:
        if _has_nvidia_gpu():
            log.warning(f"this machine has a GPU, but {_why_no_cuda()} Running on the CPU.")
        return torch.device("cpu")
    if not count:
        raise NceLmError(f"--device {name}: {_why_no_cuda()} Or use --device cpu.")
    index = int(name.partition(":")[2] or ranks.local_rank)
    if ranks.local_count > 1 and ":" in name:
        raise ConfigError(
            f"--device {name} would put every rank on one GPU. Use --device cuda, and choose the "
            "GPUs with CUDA_VISIBLE_DEVICES."
        )
    if ranks.local_count > 1 and index >= count:
        raise NceLmError(
            f"each rank needs a GPU, and this machine has {count} for {ranks.local_count} ranks. "
            "Lower torchrun's --nproc-per-node, or use --device cpu."
        )
    if index >= count:
        raise NceLmError(f"--device {name}: there are only cuda:0 to cuda:{count - 1}.")
    return torch.device("cuda", index)


def _has_nvidia_gpu() -> bool:
    hidden_on_purpose = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden_on_purpose and any(Path("/dev").glob("nvidia[0-9]*"))


def _why_no_cuda() -> str:
    if torch.version.cuda is None:
        return (
            f"torch {torch.__version__} was built without CUDA. "
            "Install a CUDA build (https://pytorch.org/get-started)."
        )
    return (
        f"torch {torch.__version__} finds no GPU that it can use. "
        f"Check CUDA_VISIBLE_DEVICES, and that the driver supports CUDA {torch.version.cuda}."
    )


def _is_fast_at_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    # AMX machines have AVX512-BF16 too. Without it bf16 is emulated, many times slower than fp32.
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
