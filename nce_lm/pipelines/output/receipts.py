"""A *receipt* records how one shard's output files were made, and what they looked like.

It is written just before the files appear. So a file that matches a receipt is a whole output of
ours, and a file that has no receipt is somebody else's. Receipts are JSON files in the hidden
folder `DIR/.nce-lm`.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

from nce_lm.base.checksums import checksum_file
from nce_lm.io.file_identity import file_stamp
from nce_lm.pipelines.output.migrations import FORMAT_VERSION, upgrade_receipt

STATE_FOLDER = ".nce-lm"


@dataclass(frozen=True)
class Provenance:
    """Everything that a shard's output depends on. The fields' names are keys in the receipt."""

    format_version: int
    name: str  # The output's path inside each of the folders.
    settings: dict[str, Any]  # The model and the options, under the names that messages use.
    folders: list[str]  # The folders that have an output of this shard, relative to `--out`.
    input: list[int]  # The input file's size and time of modification.
    decided: str  # Where the ranking of all shards cut this one, as the `repr` of its cuts.


class WrittenFile(NamedTuple):
    """What an output looked like when it was written. An upgraded receipt has only the size."""

    size: int
    modified_ns: int | None
    checksum: str | None

    @classmethod
    def from_path(cls, path: Path) -> "WrittenFile":
        size, modified_ns = file_stamp(path)
        return cls(size, modified_ns, checksum_file(path))


@dataclass(frozen=True)
class Receipt:
    """The record of one shard's outputs."""

    provenance: Provenance
    source: str  # The input file's absolute path. Moving the file does not undo the work.
    counts: list[int]  # A filter's `Tally` of where the records went.
    written: list[WrittenFile]

    def still_holds(self, provenance: Provenance, outputs: Sequence[Path]) -> bool:
        """Return whether the outputs are intact, and are what that provenance would give again."""
        return provenance == self.provenance and all(map(self.matches_file, outputs))

    def matches_file(self, path: Path) -> bool:
        """Return whether the file is one of the outputs, unchanged since it was written."""
        if not path.is_file():
            return False
        size, modified_ns = file_stamp(path)
        candidates = [file for file in self.written if file.size == size]
        if any(file.modified_ns == modified_ns for file in candidates):
            return True
        # A copy has another time of modification, so its bytes have to tell.
        return any(
            file.checksum is None or file.checksum == checksum_file(path) for file in candidates
        )

    def outputs_inside(self, out: Path) -> list[Path]:
        """Return the outputs' paths in `out` and its buckets, but not that for `--rejected`."""
        return [
            out / folder / self.provenance.name
            for folder in self.provenance.folders
            if folder == "." or folder.isdecimal()
        ]

    def to_json(self) -> bytes:
        """Return the contents of its file."""
        results = {"source": self.source, "counts": self.counts, "written": self.written}
        return json.dumps(vars(self.provenance) | results, allow_nan=False).encode() + b"\n"


def read_receipt(path: Path, name: Path, settings: Mapping[str, object]) -> Receipt | None:
    """Return the receipt for the output `name`, or None if it is missing, damaged or too new.

    `settings` are those of the command that is running. Where one of the receipt's differs from
    them in a way that cannot matter, the receipt that is returned has the new value.
    """
    try:
        stored = dict(json.loads(path.read_bytes()))
        if stored["format_version"] > FORMAT_VERSION or stored["name"] != str(name):
            return None
        upgrade_receipt(stored, settings)
        if stored["settings"]["--errors"] == "strict":
            # The shard had no bad records, so any way to handle them gives the same output.
            stored["settings"]["--errors"] = settings["--errors"]
        provenance = Provenance(**{field.name: stored[field.name] for field in fields(Provenance)})
        written = [WrittenFile(*entry) for entry in stored["written"]]
        return Receipt(provenance, stored["source"], list(stored["counts"]), written)
    except (OSError, ValueError, TypeError, LookupError):
        return None
