"""A *destination* is where a pipeline's results go: to streams, or to folders (folders.py).

It divides the input into *shards*. With streams, all the sources together are one shard, and with
folders each file is one. A command says what to do with one shard, and the destination calls that
for each, with a pipeline that reads only that shard.

`filter --keep` must see every record's value before it can write any. So there are two passes,
`save_values` and then `write`. The other commands need only the second.
"""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nce_lm.base.arrays import Doubles
from nce_lm.io.files import make_rereadable
from nce_lm.pipelines.output.writers import Write, refuse_unlike_sources
from nce_lm.pipelines.pipeline import BasePipeline

# A function that takes a shard's pipeline, and yields its records' values a batch at a time.
ComputeValues = Callable[[Any], Iterable[Doubles]]

# A function that writes one shard. It takes the shard's pipeline, the shard's index, and a `Write`
# for each output, or None for one that is not wanted. It returns the counts for its receipt.
WriteShard = Callable[[Any, int, Sequence[Write | None]], list[int]]


class Destination(ABC):
    """One or more outputs, such as the kept and the rejected records, for a pipeline's results."""

    pipeline: BasePipeline

    @abstractmethod
    def save_values(self, compute_values: ComputeValues) -> list[Path]:
        """Return a file for each shard, with the float64 values of its records.

        The shards can be read again afterwards, even if they came from a pipe.
        """

    @abstractmethod
    def write(self, write_shard: WriteShard, cuts: Sequence[object] = ()) -> list[list[int]]:
        """Write every shard, and return the counts of each.

        If the shards were ranked together, `cuts` has an entry for each, which says where the
        ranking cut it. A shard's earlier output is out of date if that entry has changed.
        """


@dataclass
class StreamDestination(Destination):
    """Outputs that are open already, such as standard output. All the sources are one shard."""

    pipeline: BasePipeline
    writes: Sequence[Write | None]  # There is one for each output, and none for a preview.
    stack: ExitStack  # When this closes, the temporary files are removed.

    def save_values(self, compute_values: ComputeValues) -> list[Path]:
        sources = [
            self.stack.enter_context(make_rereadable(source)) for source in self.pipeline.sources
        ]
        self.pipeline = replace(self.pipeline, sources=sources)
        if self.writes and len(sources) > 1:
            # Writing would find this out too, but only after everything had been scored.
            refuse_unlike_sources(sources, self.pipeline.input_config)
        folder = self.stack.enter_context(tempfile.TemporaryDirectory())
        path = Path(folder, "values")
        write_values(compute_values(self.pipeline), path)
        return [path]

    def write(self, write_shard: WriteShard, cuts: Sequence[object] = ()) -> list[list[int]]:
        return [write_shard(self.pipeline, 0, self.writes)]


def write_values(blocks: Iterable[Doubles], path: Path) -> None:
    """Write the values to a file as raw float64, with no header."""
    with path.open("wb") as file:
        file.writelines(block.data for block in blocks)
