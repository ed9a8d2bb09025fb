"""A cuda:0 whose tensors lie in the CPU's memory, and which keeps CUDA's rules on where a tensor
may be. It shows that the code places its tensors rightly. It says nothing of CUDA or of speed.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU, MEMORY = torch.device("cuda", 0), 16 << 30
_MAY_MIX = "copy_", "__set__", "_has_compatible_shallow_copy_type", "_parse_to"


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.is_on_gpu = torch.device(device).type == "cuda"


def is_on_gpu(tensor):
    return hasattr((tensor._values() if tensor.is_sparse else tensor).untyped_storage(), "on_gpu")


def pinned(tensor):
    assert tensor.device.type == "cpu", "only host memory can be pinned"
    return tensor


class PretendCuda(TorchFunctionMode):
    def __init__(self, monkeypatch):
        super().__init__()
        self.calls, self.fault = 0, None  # on the GPU, and what each of them raises
        facts = SimpleNamespace(name="Pretend", total_memory=MEMORY)
        answers = {"is_available": True, "device_count": 1, "device": nullcontext()}
        answers |= {"get_device_name": facts.name, "get_device_properties": facts}
        answers |= {"mem_get_info": (MEMORY, MEMORY), "get_device_capability": (7, 5)}
        for name, answer in (answers | {"synchronize": None, "is_bf16_supported": True}).items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
        monkeypatch.setattr(torch, "Generator", Generator)
        monkeypatch.setattr(Tensor, "pin_memory", pinned)
        monkeypatch.setattr("nce_lm.base.system.has_nvidia_gpu", lambda: True)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = {**(kwargs or {})}, function.__name__
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        ends_on_gpu = any(map(is_on_gpu, tensors))
        if function == Tensor.device.__get__ and ends_on_gpu:
            return GPU
        if name in ("to", "cpu"):
            return self._moved(*args, **kwargs) if name == "to" else self._moved(args[0], "cpu")
        if ends_on_gpu and name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in ("__getitem__", "__setitem__") and is_on_gpu(args[0]):
            tensors = [x for x in args[2:] if isinstance(x, Tensor)]  # indices may be anywhere
        if (
            ends_on_gpu
            and name not in _MAY_MIX
            and any(x.dim() and not is_on_gpu(x) for x in tensors)
        ):
            raise RuntimeError(f"{name} expected all tensors to be on the same device")
        if kwargs.get("device") is not None:
            ends_on_gpu = torch.device(kwargs["device"]).type == "cuda"
            kwargs["device"] = "cpu" if ends_on_gpu else kwargs["device"]
        if generator := kwargs.get("generator"):
            assert getattr(generator, "is_on_gpu", False) == ends_on_gpu, f"the generator of {name}"
        result = function(*args, **kwargs)
        return self._placed(result) if ends_on_gpu and name != "copy_" else result

    def _moved(self, tensor, *args, copy=False, **kwargs):
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        to_gpu = device.type == "cuda" if device else is_on_gpu(tensor)
        to_gpu = is_on_gpu(args[0]) if args and isinstance(args[0], Tensor) else to_gpu
        result = tensor.to(dtype or tensor.dtype, copy=copy or to_gpu != is_on_gpu(tensor))
        return self._placed(result) if to_gpu else result

    def _placed(self, result):
        if self.fault:
            raise RuntimeError(self.fault)
        self.calls += 1
        for x in (x for x in tree_leaves(result) if isinstance(x, Tensor)):
            (x._values() if x.is_sparse else x).untyped_storage().on_gpu = True
        return result
