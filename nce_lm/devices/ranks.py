"""Says which process of a distributed job this is, and what its processes exchange.

torchrun starts the same command several times, and each process is a *rank*. Rank 0 is the leader,
which alone reads the user's files, writes the run and prints. Code is written once for any number
of ranks, in terms of `Ranks`. A job that was started without torchrun is one rank.
"""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from nce_lm.base.errors import ConfigError

if TYPE_CHECKING:
    from torch import Tensor

Value = TypeVar("Value")

# torchrun sets these. They are in the order of the fields of `RankInfo`.
_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


class RankInfo(NamedTuple):
    """A process's number among the ranks of the whole job, and among those on its machine."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1


NOT_DISTRIBUTED = RankInfo()


def read_rank_info() -> RankInfo:
    """Return this process's rank as torchrun gave it, or `NOT_DISTRIBUTED` without torchrun."""
    if not all(name in os.environ for name in _VARIABLES):
        return NOT_DISTRIBUTED
    values = [os.environ[name] for name in _VARIABLES]
    if all(value.isdecimal() for value in values):
        info = RankInfo(*map(int, values))
        if info.rank < info.world_size and info.local_rank < info.local_world_size:
            return info
    given = ", ".join(f"{name}={os.environ[name]}" for name in _VARIABLES)
    raise ConfigError(
        f"{given} do not describe a valid rank. Unset them, or start the job with torchrun."
    )


class Ranks:
    """The collective operations of a job. Every rank must make the same calls in the same order.

    This class is for a job of one rank, so each operation just hands back what it was given.
    `DistributedRanks` overrides them for several.
    """

    def __init__(self, rank_info: RankInfo = NOT_DISTRIBUTED) -> None:
        self.rank = rank_info.rank
        self.count = rank_info.world_size
        self.local_rank = rank_info.local_rank
        self.local_count = rank_info.local_world_size
        self.is_leader = self.rank == 0

    def run_on_leader(self, work: Callable[[], Value]) -> Value:
        """Call `work` on rank 0 while the others wait, and return its result on every rank."""
        return work()

    def gather(self, value: Value) -> list[Value]:
        """Return every rank's value, in the order of the ranks."""
        return [value]

    def maximum(self, *numbers: float) -> list[float]:
        """Return the largest value that any rank has for each of the numbers.

        This is quick enough to call at every step, and does not wait for the device.
        """
        return list(numbers)

    def average(self, tensors: list["Tensor"]) -> None:
        """Replace each tensor in place by its mean over the ranks. All travel in one message."""

    def gather_tensor(self, tensor: "Tensor") -> tuple["Tensor", ...]:
        """Return every rank's tensor, in the order of the ranks. They must have the same shape."""
        return (tensor,)


ONE_RANK = Ranks()
