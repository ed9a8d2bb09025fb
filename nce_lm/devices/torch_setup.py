"""Chooses torch's runtime from the settings, and sets torch up to compute with it.

torch's options are global, and this package may be running inside someone else's program. So each
option is set only for the length of a block, and is then put back as it was.
"""

import platform
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from nce_lm.base.errors import NceLmError, log
from nce_lm.base.names import option
from nce_lm.config.schema import RuntimeConfig
from nce_lm.devices.cuda import choose_device, has_fast_bf16
from nce_lm.devices.distributed import DistributedRanks
from nce_lm.devices.limits import allowed_cores
from nce_lm.devices.ranks import NOT_DISTRIBUTED, ONE_RANK, RankInfo, Ranks
from nce_lm.devices.runtime import explaining_lack_of_memory
from nce_lm.devices.torch_runtime import TorchRuntime
from nce_lm.devices.tuning import tuned_for


@contextmanager
def start_torch_runtime(
    config: RuntimeConfig, rank_info: RankInfo = NOT_DISTRIBUTED, *, training: bool = False
) -> Iterator[TorchRuntime]:
    """Yield the runtime for a whole command, with the process tuned and the ranks connected."""
    ranks = DistributedRanks(rank_info) if rank_info.world_size > 1 else ONE_RANK
    runtime = choose_runtime(config, ranks, training=training)
    with ExitStack() as stack:
        stack.enter_context(tuned_for(runtime.threads))
        stack.enter_context(computing_on(runtime.device, runtime.threads, runtime.dtype))
        stack.enter_context(_flushing_denormals())
        if isinstance(ranks, DistributedRanks):
            stack.enter_context(ranks.connected(runtime.device))
        _refuse_unlike_ranks(runtime)
        yield runtime


def choose_runtime(
    config: RuntimeConfig, ranks: Ranks = ONE_RANK, *, training: bool = False
) -> TorchRuntime:
    """Return the runtime that the settings ask for, deciding whatever they leave open."""
    device = choose_device(config.device, ranks)
    threads = config.threads or max(allowed_cores() // ranks.local_count, 1)
    if config.precision == "auto":
        # Only training trades exactness for speed without being asked to.
        uses_bf16 = training and _is_fast_at_bf16(device)
    else:
        uses_bf16 = config.precision == "bf16"
        if uses_bf16 and not _is_fast_at_bf16(device):
            log.warning(
                f"this device has no fast bf16: {option('--precision', 'fp32')} will be much "
                "quicker."
            )
    return TorchRuntime(device, torch.bfloat16 if uses_bf16 else torch.float32, threads, ranks)


@contextmanager
def computing_on(
    device: torch.device, threads: int | None, dtype: torch.dtype = torch.float32
) -> Iterator[None]:
    """Set torch's global options for that device, within the block.

    `dtype` is the precision of matrix products. If `threads` is None, torch keeps its own number.
    """
    with ExitStack() as stack, explaining_lack_of_memory():
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if threads:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            _set_cudnn_options(dtype, stack)
        yield


def describe_cpu() -> str:
    """Return the CPU's model, and the instruction set that torch uses on it."""
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            name = match[1]
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def _set_cudnn_options(dtype: torch.dtype, stack: ExitStack) -> None:
    """Set cuDNN's options, and have the stack put them back."""
    # By default, cuDNN runs an fp32 LSTM in tf32, which has only a 10-bit mantissa. In a bf16 run
    # tf32 must stay on, or the recurrent layers would lose the tensor cores.
    rnn: Any = torch.backends.cudnn.rnn
    stack.callback(setattr, rnn, "fp32_precision", rnn.fp32_precision)
    rnn.fp32_precision = "ieee" if dtype == torch.float32 else "tf32"

    # cuDNN's attention kernel plans again for each new shape, so torch's others are used.
    cuda = torch.backends.cuda
    stack.callback(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled())
    cuda.enable_cudnn_sdp(False)


@contextmanager
def _flushing_denormals() -> Iterator[None]:
    """Have the CPU treat denormal numbers as zero. Saturated gates make them, and they are slow."""
    # torch cannot report this option, so test it: half of the least normal number is denormal.
    was_flushing = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


def _refuse_unlike_ranks(runtime: TorchRuntime) -> None:
    """Raise NceLmError if the ranks have chosen different types of device or precisions."""
    in_use = set(runtime.ranks.gather(runtime.arithmetic))
    if len(in_use) > 1:
        raise NceLmError(
            f"the ranks must compute alike, and some use {' and some '.join(sorted(in_use))}. "
            f"Give {option('--device')} and {option('--precision')}."
        )


def _is_fast_at_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return has_fast_bf16(device)
    # AMX machines have AVX512-BF16 too. Without it bf16 is emulated, many times slower than fp32.
    has_instructions = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return has_instructions and torch.backends.mkldnn.is_available()
