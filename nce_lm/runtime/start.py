"""Chooses the device, the precision and the threads, and joins the other ranks."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from nce_lm.config.schema import RuntimeConfig
from nce_lm.errors import ConfigError, NceLmError
from nce_lm.runtime import hardware
from nce_lm.runtime.device import ONE_RANK, Runtime
from nce_lm.runtime.place import Place
from nce_lm.runtime.ranks import Ranks

log = logging.getLogger(__name__)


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
