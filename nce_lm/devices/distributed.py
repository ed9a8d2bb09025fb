"""Connects the ranks of a job by torch.distributed.

There are up to three process groups. The default one uses gloo, and carries each step's numbers.
A second, also gloo, has a much longer timeout, and carries Python objects: the other ranks wait
there while the leader works. On GPUs, a third uses NCCL, and carries the tensors.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from nce_lm.base.errors import NceLmError
from nce_lm.devices.ranks import RankInfo, Ranks, Value

# A process that dies is noticed at once. These limits are for a machine that falls silent.
STEP_TIMEOUT = timedelta(minutes=10)
LEADER_TIMEOUT = timedelta(hours=6)  # The leader may be preparing a very large corpus.


class DistributedRanks(Ranks):
    """The collective operations of several ranks. They work only within `connected`."""

    def __init__(self, rank_info: RankInfo) -> None:
        super().__init__(rank_info)
        self._object_group: Any = None
        self._nccl_group: Any = None  # On CPUs this stays None, which means the default group.

    @contextmanager
    def connected(self, device: torch.device) -> Iterator[None]:
        """Connect to the other ranks for the length of the block."""
        try:
            distributed.init_process_group("gloo", timeout=STEP_TIMEOUT)
        except (RuntimeError, ValueError) as error:
            raise NceLmError(
                f"cannot reach the other ranks ({_first_sentence(error)}). Start the job with "
                "torchrun, and check its --nnodes and --rdzv-endpoint."
            ) from None
        with self._explaining_lost_rank():
            self._object_group = distributed.new_group(timeout=LEADER_TIMEOUT)
        if device.type == "cuda":
            self._connect_gpus(device)
        yield
        self.gather(None)  # This is a barrier, so no rank hangs up on one that is still listening.
        distributed.destroy_process_group()

    def run_on_leader(self, work: Callable[[], Value]) -> Value:
        message: list[Any] = [work() if self.is_leader else None]
        with self._explaining_lost_rank():
            distributed.broadcast_object_list(message, src=0, group=self._object_group)
        result: Value = message[0]
        return result

    def gather(self, value: Value) -> list[Value]:
        values = [value] * self.count
        with self._explaining_lost_rank():
            distributed.all_gather_object(values, value, group=self._object_group)
        return values

    def maximum(self, *numbers: float) -> list[float]:
        largest = torch.tensor(numbers, dtype=torch.float64)
        with self._explaining_lost_rank():
            distributed.all_reduce(largest, distributed.ReduceOp.MAX)
        return largest.tolist()

    def average(self, tensors: list[Tensor]) -> None:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        with self._explaining_lost_rank():
            distributed.all_reduce(flat, group=self._nccl_group)
        means = flat.div_(self.count).split([tensor.numel() for tensor in tensors])
        for tensor, mean in zip(tensors, means, strict=True):
            tensor.copy_(mean.view_as(tensor))

    def gather_tensor(self, tensor: Tensor) -> tuple[Tensor, ...]:
        gathered = tensor.new_empty(self.count, *tensor.shape).unbind()
        with self._explaining_lost_rank():
            distributed.all_gather(list(gathered), tensor, group=self._nccl_group)
        return gathered

    def _connect_gpus(self, device: torch.device) -> None:
        """Make the NCCL group, and send it a message, since NCCL only connects at its first one."""
        try:
            self._nccl_group = distributed.new_group(timeout=STEP_TIMEOUT, backend="nccl")
            probe = torch.ones(1, device=device)
            distributed.all_reduce(probe, group=self._nccl_group)
            probe.item()  # Reading the result waits for it.
        except RuntimeError as error:
            # The whole error is quoted, because NCCL gives the cause in its last line.
            raise NceLmError(
                "the GPUs cannot reach each other. In Docker, raise --shm-size or give --ipc=host. "
                f"NCCL_DEBUG=INFO shows more. NCCL says: {error}"
            ) from None

    @contextmanager
    def _explaining_lost_rank(self) -> Iterator[None]:
        """Turn the failure of a collective operation into a message that blames another rank."""
        try:
            yield
        except torch.OutOfMemoryError:  # This is a RuntimeError too, but it is this rank's failure.
            raise
        except RuntimeError as error:
            if self._nccl_group is None:
                # Stop gloo's threads now, or they would abort the interpreter as it exits.
                self._object_group = None
                distributed.destroy_process_group()
            raise NceLmError(
                f"another rank has stopped, and its output says why ({_first_sentence(error)}). "
                "Any checkpoint that was saved is whole."
            ) from None


def _first_sentence(error: Exception) -> str:
    """Return the first sentence of one of gloo's errors, without its "[file:line] " prefix."""
    first_line = str(error).partition("\n")[0]
    without_prefix = first_line.rpartition("] ")[2]
    return without_prefix.partition(". ")[0]
