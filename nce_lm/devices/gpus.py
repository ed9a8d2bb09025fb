"""Guesses from the files in /dev whether there is a GPU.

Importing torch to ask it is slow, and the usual command on a CPU never needs torch.
"""

import os
from importlib.util import find_spec
from pathlib import Path

# The device files of AMD's GPUs, of any GPU under WSL, and of NVIDIA's Jetson boards.
_OTHER_GPU_FILES = ("/dev/kfd", "/dev/dxg", "/dev/nvmap")


def may_use_gpu(device: str) -> bool:
    """Return whether that value of `runtime.device` could put the work on a GPU."""
    if device != "auto":
        return device != "cpu"
    has_gpu = has_nvidia_gpu() or _has_other_gpu()
    return has_gpu and find_spec("torch") is not None


def has_nvidia_gpu() -> bool:
    return not _are_gpus_hidden() and any(Path("/dev").glob("nvidia[0-9]*"))


def _has_other_gpu() -> bool:
    return not _are_gpus_hidden() and any(map(os.path.exists, _OTHER_GPU_FILES))


def _are_gpus_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
