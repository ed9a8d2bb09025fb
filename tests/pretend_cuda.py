"""A pretend cuda:0, for testing on a machine with no GPU.

Its tensors really lie in RAM, with a mark on their storage. Every torch function is intercepted,
and fails where CUDA would fail on a tensor that is on the wrong device. So this shows that the code
places its tensors rightly. It says nothing of CUDA's arithmetic or of speed.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda", 0)
MEMORY = 16 << 30

# This is what each function of torch.cuda returns, whatever its arguments.
_CUDA_ANSWERS = {
    "is_available": True,
    "device_count": 1,
    "device": nullcontext(),
    "get_device_name": "Pretend",
    "get_device_properties": SimpleNamespace(name="Pretend", total_memory=MEMORY),
    "get_device_capability": (7, 5),
    "mem_get_info": (MEMORY, MEMORY),
    "synchronize": None,
    "is_bf16_supported": True,
    "_lazy_init": None,
}
# These functions accept tensors on different devices.
_MAY_MIX_DEVICES = ("copy_", "__set__", "_has_compatible_shallow_copy_type", "_parse_to")


class PretendCuda(TorchFunctionMode):
    """Within this context, torch seems to have one GPU."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.calls = 0  # how many operations have run on the GPU
        self.fault = None  # If this is set, each of them raises a RuntimeError with this message.
        for name, answer in _CUDA_ANSWERS.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        monkeypatch.setattr(torch, "Generator", _Generator)
        monkeypatch.setattr(Tensor, "pin_memory", _pin_memory)
        monkeypatch.setattr("nce_lm.devices.gpus.has_nvidia_gpu", lambda: True)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = function.__name__
        if name == "to":
            return self._move(*args, **kwargs)
        if name == "cpu":
            return self._move(args[0], "cpu")

        runs_on_gpu = any(map(_is_on_gpu, _tensors_in(args, kwargs)))
        if runs_on_gpu:
            if function == Tensor.device.__get__:
                return GPU
            _refuse_what_cuda_refuses(name, args, kwargs)
        if kwargs.get("device") is not None:
            runs_on_gpu = torch.device(kwargs["device"]).type == "cuda"
            if runs_on_gpu:
                kwargs["device"] = "cpu"
        if generator := kwargs.get("generator"):
            assert getattr(generator, "is_on_gpu", False) == runs_on_gpu, f"the generator of {name}"

        result = function(*args, **kwargs)
        if runs_on_gpu and name != "copy_":  # The target of a copy stays where it was.
            self._record_gpu_result(result)
        return result

    def _move(self, tensor, *args, copy=False, **kwargs):
        """Stand in for `Tensor.to`."""
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor):  # as in `tensor.to(other_tensor)`
            to_gpu = _is_on_gpu(args[0])
        elif device:
            to_gpu = device.type == "cuda"
        else:
            to_gpu = _is_on_gpu(tensor)
        changes_device = to_gpu != _is_on_gpu(tensor)
        result = tensor.to(dtype or tensor.dtype, copy=copy or changes_device)
        if to_gpu:
            self._record_gpu_result(result)
        return result

    def _record_gpu_result(self, result):
        """Count an operation on the GPU, and mark the tensors that it returned as being there."""
        if self.fault:
            raise RuntimeError(self.fault)
        self.calls += 1
        for tensor in _tensors_in(result):
            _storage(tensor).on_gpu = True


class _Generator(torch.Generator):
    """A generator on the CPU that remembers which device it was asked for."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.is_on_gpu = torch.device(device).type == "cuda"


def _refuse_what_cuda_refuses(name, args, kwargs):
    """Raise CUDA's error, if it has one, for a call in which some tensor is on the GPU."""
    if name in ("numpy", "__array__"):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")
    if name in _MAY_MIX_DEVICES:
        return
    if name in ("__getitem__", "__setitem__") and _is_on_gpu(args[0]):
        operands = [value for value in args[2:] if isinstance(value, Tensor)]  # but not the indices
    else:
        operands = _tensors_in(args, kwargs)
    for tensor in operands:
        is_scalar = tensor.dim() == 0
        if not is_scalar and not _is_on_gpu(tensor):
            raise RuntimeError(f"{name} expected all tensors to be on the same device")


def _pin_memory(tensor):
    assert tensor.device.type == "cpu", "only host memory can be pinned"
    return tensor


def _tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _is_on_gpu(tensor):
    return hasattr(_storage(tensor), "on_gpu")


def _storage(tensor):
    """Return a tensor's storage. Its views share that, so they are on the same device."""
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()
