"""Several ranks, joined by torch.distributed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from nce_lm.base.errors import NceLmError
from nce_lm.base.system import Place
from nce_lm.devices.processor import Ranks, Value

# A process that dies is noticed at once. These limits are for a machine that falls silent.
STEP_TIMEOUT = timedelta(minutes=10)
LEADER_TIMEOUT = timedelta(hours=6)  # it may be preparing a very large corpus


class JoinedRanks(Ranks):
    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self._on_host: Any = None
        self._on_device: Any = None

    @contextmanager
    def connected(self, device: torch.device) -> Iterator[None]:
        try:
            distributed.init_process_group("gloo", timeout=STEP_TIMEOUT)
        except (RuntimeError, ValueError) as error:
            raise NceLmError(
                f"cannot reach the other ranks ({_first_line(error)}). Start the job with "
                "torchrun, and check its --nnodes and --rdzv-endpoint."
            ) from None
        with self._talking():
            self._on_host = distributed.new_group(timeout=LEADER_TIMEOUT)
        if device.type == "cuda":
            self._join_devices(device)
        yield
        self.gather(None)  # so that no rank hangs up on one that is still listening
        distributed.destroy_process_group()

    def _join_devices(self, device: torch.device) -> None:
        """NCCL connects at its first message, and gives the cause of a failure in its last line."""
        try:
            self._on_device = distributed.new_group(timeout=STEP_TIMEOUT, backend="nccl")
            distributed.all_reduce(one := torch.ones(1, device=device), group=self._on_device)
            one.item()
        except RuntimeError as error:
            raise NceLmError(
                "the GPUs cannot reach each other. In Docker, raise --shm-size or give --ipc=host. "
                f"NCCL_DEBUG=INFO shows more. NCCL says: {error}"
            ) from None

    def lead(self, work: Callable[[], Value]) -> Value:
        result: list[Any] = [work() if self.is_leader else None]
        with self._talking():
            distributed.broadcast_object_list(result, 0, self._on_host)
        value: Value = result[0]
        return value

    def gather(self, value: Value) -> list[Value]:
        values = [value] * self.count
        with self._talking():
            distributed.all_gather_object(values, value, self._on_host)
        return values

    def most(self, *numbers: float) -> list[float]:
        largest = torch.tensor(numbers, dtype=torch.float64)
        with self._talking():
            distributed.all_reduce(largest, distributed.ReduceOp.MAX)
        return largest.tolist()

    def average(self, tensors: list[Tensor]) -> None:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        with self._talking():
            distributed.all_reduce(flat, group=self._on_device)
        means = flat.div_(self.count).split([tensor.numel() for tensor in tensors])
        for tensor, mean in zip(tensors, means, strict=True):
            tensor.copy_(mean.view_as(tensor))

    def gather_tensor(self, tensor: Tensor) -> tuple[Tensor, ...]:
        parts = tensor.new_empty(self.count, *tensor.shape).unbind()
        with self._talking():
            distributed.all_gather(list(parts), tensor, self._on_device)
        return parts

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            if self._on_device is None:  # gloo's threads would abort an interpreter that is ending
                self._on_host = None
                distributed.destroy_process_group()
            raise NceLmError(
                f"another rank has stopped, and its output says why ({_first_line(error)}). "
                "Any checkpoint that was saved is whole."
            ) from None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rpartition("] ")[2].partition(". ")[0]
