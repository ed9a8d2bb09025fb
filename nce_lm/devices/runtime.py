"""Where, in what precision and with how many threads tensors are computed."""

import platform
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from nce_lm.base.arrays import Array
from nce_lm.base.errors import ConfigError, NceLmError, log
from nce_lm.base.system import ALONE, Place, allowed_cores, has_nvidia_gpu, tuned_for
from nce_lm.base.workers import threaded_map
from nce_lm.config.schema import RuntimeConfig
from nce_lm.devices.processor import (
    ONE_RANK,
    Processor,
    Ranks,
    explaining_lack_of_memory,
    least_seconds,
)
from nce_lm.devices.ranks import JoinedRanks

Item = TypeVar("Item")
Made = TypeVar("Made")

_AHEAD, _MAKERS = 32, 4  # batches, and the threads that make them


@dataclass(frozen=True)
class Runtime(Processor):
    device: torch.device
    dtype: torch.dtype = torch.float32  # of matrix products; weights and sums stay fp32
    threads: int = 1  # of this rank
    ranks: Ranks = ONE_RANK

    @property
    def precision(self) -> str:
        return "bf16" if self.dtype == torch.bfloat16 else "fp32"

    @property
    def name(self) -> str:
        return str(self.device)

    def describe(self) -> str:
        if self.is_cpu:
            one = super().describe()
        else:
            one = f"{self.device} ({torch.cuda.get_device_name(self.device)}), {self.precision}"
        return one if self.ranks.count == 1 else f"{self.ranks.count} ranks like {one}"

    def generator(self, *seeds: int) -> torch.Generator | None:
        """Each rank's is its own."""
        if self.device.type == "meta":
            return None
        (seed,) = np.random.SeedSequence([self.ranks.rank, *seeds]).generate_state(1).tolist()
        return torch.Generator(self.device).manual_seed(seed)

    def tensor(self, array: Array | torch.Tensor) -> torch.Tensor:
        """The array on the device, without waiting for the copy."""
        return self.pinned(array).to(self.device, non_blocking=True)

    def pinned(self, array: Array | torch.Tensor) -> torch.Tensor:
        """The array in host memory that the device can read by itself."""
        tensor = array if isinstance(array, torch.Tensor) else torch.from_numpy(array)
        if self.device.type != "cuda":
            return tensor
        with torch.cuda.device(self.device):  # or another thread would take memory on cuda:0
            return tensor.pin_memory()

    def prefetched(self, make: Callable[[Item], Made], items: Iterator[Item]) -> Iterator[Made]:
        """Made while an accelerator works. A CPU has no core to spare for that."""
        if self.is_cpu:
            return map(make, items)
        ahead = threaded_map(next, repeat(items), 1, _AHEAD)
        return threaded_map(make, ahead, min(self.threads, _MAKERS), _AHEAD)

    def memory(self) -> int:
        if self.is_cpu:
            return super().memory()
        return int(torch.cuda.get_device_properties(self.device).total_memory)

    def free_memory(self) -> int:
        """Other programs may be sharing a GPU."""
        return self.memory() if self.is_cpu else torch.cuda.mem_get_info(self.device)[0]

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def measure_flops(self) -> float:
        rows, width = (1024, 256) if self.is_cpu else (8192, 1024)
        left = torch.ones(rows, width, device=self.device, dtype=self.dtype)
        right = torch.ones(width, width, device=self.device, dtype=self.dtype)
        # Reading a number waits for the device.
        return 2 * rows * width * width / least_seconds(lambda: (left @ right)[0, 0].item())


@contextmanager
def running(
    config: RuntimeConfig, place: Place = ALONE, *, training: bool = False
) -> Iterator[Runtime]:
    """For a whole command or run: tunes the process, and joins the job's other ranks."""
    ranks = JoinedRanks(place) if place.ranks > 1 else ONE_RANK
    runtime = choose_runtime(config, ranks, training=training)
    with (
        tuned_for(runtime.threads),
        computing_on(runtime.device, runtime.threads, runtime.dtype),
        ExitStack() as stack,
    ):
        stack.callback(torch.set_flush_denormal, sys.float_info.min / 2 == 0)
        torch.set_flush_denormal(True)  # saturated gates make denormals, which are very slow
        if isinstance(ranks, JoinedRanks):
            stack.enter_context(ranks.connected(runtime.device))
        if len(kinds := set(runtime.ranks.gather(runtime.arithmetic))) > 1:
            raise NceLmError(
                f"the ranks must compute alike, and some use {' and some '.join(sorted(kinds))}. "
                "Give --device and --precision."
            )
        yield runtime


@contextmanager
def computing_on(
    device: torch.device, threads: int | None, dtype: torch.dtype = torch.float32
) -> Iterator[None]:
    """Sets torch up meanwhile, and then puts back what it found."""
    with ExitStack() as stack, explaining_lack_of_memory():
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if threads:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        if device.type == "cuda":
            cuda = torch.backends.cuda
            rnn: Any = torch.backends.cudnn.rnn
            stack.enter_context(torch.cuda.device(device))
            stack.callback(setattr, rnn, "fp32_precision", rnn.fp32_precision)
            # In tf32, an "fp32" LSTM has a 10-bit mantissa. Without, bf16 loses the tensor cores.
            rnn.fp32_precision = "ieee" if dtype == torch.float32 else "tf32"
            # cuDNN's attention plans again for each new shape.
            stack.callback(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled())
            cuda.enable_cudnn_sdp(False)
        yield


def processor_name() -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def choose_runtime(
    config: RuntimeConfig, ranks: Ranks = ONE_RANK, *, training: bool = False
) -> Runtime:
    """Resolves `auto`. Only training trades exactness for speed unasked."""
    device = _choose_device(config.device, ranks)
    threads = config.threads or max(allowed_cores() // ranks.local_count, 1)
    if config.precision == "auto":
        bf16 = training and _is_fast_at_bf16(device)
    else:
        bf16 = config.precision == "bf16"
        if bf16 and not _is_fast_at_bf16(device):
            log.warning("this device has no fast bf16: --precision fp32 will be much quicker.")
    return Runtime(device, torch.bfloat16 if bf16 else torch.float32, threads, ranks)


def _choose_device(name: str, ranks: Ranks) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto" and not count:
        if has_nvidia_gpu():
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
    device = torch.device("cuda", index)
    if not (fault := _fault_of(device)):
        return device
    if name != "auto" or ranks.count > 1:
        raise NceLmError(f"{fault} Or use --device cpu.")
    log.warning(f"{fault} Running on the CPU.")
    return torch.device("cpu")


def _fault_of(device: torch.device) -> str | None:
    """torch lists a GPU even if it has no kernels for it, or if this process cannot reach it."""
    try:
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        cause, advice = str(error).partition("\n")[0].rstrip("."), "See `nvidia-smi`."
        if "kernel image" in cause:
            advice = (
                "Install a build of torch for this GPU. For an older one, such as a V100 or a "
                "P100, that is the build for CUDA 12.6 (https://pytorch.org/get-started)."
            )
        return f"torch {torch.__version__} cannot run on {device} ({cause}). {advice}"
    return None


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
