"""One input file of a command with `--out DIR`, and the paths of all that is written for it.

Besides its outputs, a shard has up to four files in `DIR/.nce-lm`. They are named by a checksum of
its name, with these endings:

    .json     its receipt
    .values   its records' values, if they had to be ranked
    .scored   what those values were computed from
    .lock     a lock, held by the process that is working on it
"""

import os
from dataclasses import dataclass
from pathlib import Path

from nce_lm.base.checksums import checksum_bytes
from nce_lm.base.properties import cached_property
from nce_lm.io.files import Source
from nce_lm.pipelines.output.receipts import STATE_FOLDER, Receipt, read_receipt


@dataclass(frozen=True)
class Shard:
    """An input file, with what the running command is to make of it."""

    index: int  # Its position among the command's input files.
    source: Source
    name: Path  # Its output's path inside each of the folders.
    out: Path  # The folder of `--out`.
    folders: list[Path]  # Each of these gets an output: `out` or its buckets, and `--rejected`.
    settings: dict[str, object]  # The model and the options that the outputs depend on.

    @property
    def input_path(self) -> Path:
        assert self.source.path
        return self.source.path

    @property
    def real_input_path(self) -> str:
        """The input's absolute path, with no symbolic links."""
        return os.path.realpath(self.input_path)

    @cached_property
    def outputs(self) -> list[Path]:
        return [folder / self.name for folder in self.folders]

    def state_file(self, ending: str) -> Path:
        """Return the path of its file with that ending, such as ".lock", in the state folder."""
        return Path(self._state_file_stem + ending)

    def read_receipt(self) -> Receipt | None:
        """Return the receipt for the outputs that were last written, if there is one."""
        return read_receipt(self.state_file(".json"), self.name, self.settings)

    @cached_property
    def _state_file_stem(self) -> str:
        return str(self.out / STATE_FOLDER / checksum_bytes([os.fsencode(self.name)]))
