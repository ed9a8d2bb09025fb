"""Read labelled text: sets in fastText's format, and web lines that people marked as junk."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

LABEL_PREFIX = "__label__"

_LABEL = re.compile(rf"{LABEL_PREFIX}(\S+) ?")
_JUNK_LABEL = "0"  # in the files of web pages


class LabelledTexts(NamedTuple):
    texts: list[str]
    labels: list[list[str]]  # one or more for each text


def read_labelled_texts(path: Path) -> LabelledTexts:
    """Read a file in fastText's format, whose lines are like "__label__yes good food"."""
    lines = path.read_bytes().decode().split("\n")[:-1]
    return LabelledTexts(
        texts=[_LABEL.sub("", line) for line in lines],
        labels=[_LABEL.findall(line) for line in lines],
    )


@dataclass(frozen=True)
class WebLines:
    """The distinct lines of some web pages, in order. Each array has an entry for each line."""

    lines: list[str]
    is_junk: NDArray[np.bool_]
    page_numbers: NDArray[np.int64]  # of the first page that has the line
    counts: NDArray[np.int64]  # how often the line occurs in all the pages

    def halves(self) -> list[NDArray[np.bool_]]:
        """Return masks of the lines of even and of odd pages, for two-fold cross-validation."""
        return [self.page_numbers % 2 == 0, self.page_numbers % 2 == 1]

    def select(self, mask: NDArray[np.bool_]) -> list[str]:
        return list(compress(self.lines, mask))


def find_language_folders(root: Path) -> list[Path]:
    """Return the folders of web pages under --labelled, such as en/ and fi/."""
    return sorted(folder for folder in root.iterdir() if any(folder.glob("*.json")))


def read_web_lines(folder: Path) -> WebLines:
    """Read the pages that were labelled for Laippala et al. (2022), from all of their splits.

    A page that is repeated counts once. A line that is repeated keeps its first label.
    """
    labels_by_page = {}
    for split in ("train", "dev", "test"):
        file = folder / f"{split}.json"
        if file.exists():
            for page in json.loads(file.read_bytes()):
                labels_by_page[tuple(page["text"])] = page["labels"]

    counts = Counter[str]()
    is_junk = []
    page_numbers = []
    for page_number, (texts, labels) in enumerate(labels_by_page.items()):
        for text, label in zip(texts, labels, strict=True):
            line = " ".join(text.split())
            if not line:
                continue
            if line not in counts:
                is_junk.append(label == _JUNK_LABEL)
                page_numbers.append(page_number)
            counts[line] += 1
    return WebLines(
        lines=list(counts),
        is_junk=np.array(is_junk),
        page_numbers=np.array(page_numbers),
        counts=np.array(list(counts.values())),
    )
