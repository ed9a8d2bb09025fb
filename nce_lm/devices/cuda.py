"""Chooses the torch device that `runtime.device` asks for, and says what a GPU can do."""

import torch

from nce_lm.base.errors import ConfigError, NceLmError, log
from nce_lm.base.names import option
from nce_lm.devices.gpus import has_nvidia_gpu
from nce_lm.devices.ranks import Ranks

_CPU = torch.device("cpu")
_FIRST_CUDNN_WITH_BF16_RNN = 91300  # version 9.13
_FIRST_CAPABILITY_WITH_BF16 = (8, 0)  # NVIDIA's Ampere


def choose_device(name: str, ranks: Ranks) -> torch.device:
    """Return this rank's device, for a name that is "auto", "cpu", "cuda" or "cuda:N".

    If no GPU works, "auto" falls back to the CPU, and a GPU that was asked for raises an error.
    """
    if name == "cpu":
        return _CPU
    num_gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if num_gpus == 0:
        if name != "auto":
            raise NceLmError(
                f"{option('--device', name)}: {_why_no_cuda()} Or use {option('--device', 'cpu')}."
            )
        if has_nvidia_gpu():
            log.warning(f"this machine has a GPU, but {_why_no_cuda()} Running on the CPU.")
        return _CPU

    device = torch.device("cuda", _choose_gpu_index(name, ranks, num_gpus))
    fault = _find_fault(device)
    if fault is None:
        return device
    if name != "auto" or ranks.count > 1:  # All ranks must use the same type of device.
        raise NceLmError(f"{fault} Or use {option('--device', 'cpu')}.")
    log.warning(f"{fault} Running on the CPU.")
    return _CPU


def has_fast_bf16(gpu: torch.device) -> bool:
    return torch.cuda.get_device_capability(gpu) >= _FIRST_CAPABILITY_WITH_BF16


def recurrent_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """Return the precision for an LSTM or a GRU, in a run whose other products are in `dtype`.

    In a precision that the GPU's library lacks, torch would silently loop over the time steps, with
    several kernels for each. Only a recent cuDNN has bf16, and AMD's MIOpen has none. Those get
    fp32, for which a bf16 run lets the tensor cores use tf32.
    """
    if device.type != "cuda" or dtype != torch.bfloat16:
        return dtype
    cudnn_version = torch.backends.cudnn.version() or 0
    is_recent_cudnn = torch.version.hip is None and cudnn_version >= _FIRST_CUDNN_WITH_BF16_RNN
    return dtype if is_recent_cudnn and has_fast_bf16(device) else torch.float32


def is_cuda_lost_by_fork() -> bool:
    """Return whether CUDA cannot be used, since this process was forked from one that uses it."""
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # The second is from a build without CUDA.
        return "forked" in str(error)
    return False


def _choose_gpu_index(name: str, ranks: Ranks, num_gpus: int) -> int:
    """Return the N of "cuda:N", or else the rank's number on its machine."""
    given_index = name.partition(":")[2]
    index = int(given_index) if given_index else ranks.local_rank
    shares_machine = ranks.local_count > 1
    if shares_machine and given_index:
        raise ConfigError(
            f"{option('--device', name)} would put every rank on one GPU. Use "
            f"{option('--device', 'cuda')}, and choose the GPUs with CUDA_VISIBLE_DEVICES.",
            setting="runtime.device",
        )
    if shares_machine and index >= num_gpus:
        raise NceLmError(
            f"each rank needs a GPU, and this machine has {num_gpus} for {ranks.local_count} "
            f"ranks. Lower torchrun's --nproc-per-node, or use {option('--device', 'cpu')}."
        )
    if index >= num_gpus:
        raise NceLmError(
            f"{option('--device', name)}: there are only cuda:0 to cuda:{num_gpus - 1}."
        )
    return index


def _find_fault(device: torch.device) -> str | None:
    """Try one operation on a GPU. If it fails, return sentences that give the cause and a remedy.

    torch lists a GPU even if it has no kernels for it, or if this process cannot reach it.
    """
    try:
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        if "kernel image" in cause:
            advice = (
                "Install a build of torch for this GPU. For an older one, such as a V100 or a "
                "P100, that is the build for CUDA 12.6 (https://pytorch.org/get-started)."
            )
        else:
            advice = "See `nvidia-smi`."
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
