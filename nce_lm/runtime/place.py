"""Which of a job's processes this one is, found without importing torch."""

import os
from typing import NamedTuple

from nce_lm.errors import ConfigError

_VARIABLES = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"


class Place(NamedTuple):
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0  # on this machine
    local_ranks: int = 1


ALONE = Place()


def find_place() -> Place:
    """As torchrun gave it."""
    if not all(name in os.environ for name in _VARIABLES):
        return ALONE
    values = [os.environ[name] for name in _VARIABLES]
    if all(map(str.isdecimal, values)):
        place = Place(*map(int, values))
        if place.rank < place.ranks and place.local_rank < place.local_ranks:
            return place
    given = ", ".join(map("{}={}".format, _VARIABLES, values))
    raise ConfigError(f"{given} describe no rank. Unset them, or start the job with torchrun.")
