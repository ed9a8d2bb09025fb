"""Read the recordings that --audio names, for `decoding` and `fusion`."""

import wave
from pathlib import Path
from typing import NamedTuple

import numpy as np

SAMPLE_RATE = 16_000  # samples a second


class Recording(NamedTuple):
    name: str  # SPEAKER-N
    samples: np.ndarray  # from -1 to 1
    text: str  # the true words

    @property
    def speaker(self) -> str:
        return self.name.split("-")[0]


def read_recordings(folder: Path) -> list[Recording]:
    """Read the 16-bit WAV files that the file `text` lists, with a name and words on each line."""
    recordings = []
    for line in (folder / "text").read_text("utf-8").splitlines():
        name, text = line.split(maxsplit=1)
        with wave.open(str(folder / f"{name}.wav")) as file:
            samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
        recordings.append(Recording(name, samples, text))
    return recordings
