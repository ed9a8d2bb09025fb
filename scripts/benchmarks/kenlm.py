"""The peer n-gram model, through KenLM's own programs."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import Finished, execute

MISSING = "skipped: lmplz, build_binary and query are not on PATH"


def is_installed() -> bool:
    return all(map(shutil.which, ("lmplz", "build_binary", "query")))


class KenLm:
    def __init__(
        self,
        corpus: Path,
        scratch: Path,
        pruning: Sequence[object] = (),
        layout: Sequence[object] = (),
        order: int = 5,
    ) -> None:
        self._scratch = scratch = Path(tempfile.mkdtemp(dir=scratch))
        arpa, self.binary = scratch / "model.arpa", scratch / "model.binary"
        memory = "50%" if corpus.stat().st_size > 2e8 else "20%"  # more only slows a small one
        options = ["-o", order, "-S", memory, "-T", scratch, "--discount_fallback", "--arpa", arpa]
        self.seconds = execute(["lmplz", *options, *pruning], self._renamed(corpus)).seconds
        self.seconds += execute(["build_binary", *layout, arpa, self.binary]).seconds
        with arpa.open("rb") as file:
            self.ngrams = sum(map(int, re.findall(rb"ngram \d=(\d+)", file.read(200))))
        self.trie_bytes = _quantised_size(arpa)
        arpa.unlink()

    def query(self, text: Path, verbosity: str = "sentence") -> Finished:
        return execute(["query", "-v", verbosity, self.binary], self._renamed(text))

    def perplexity(self, text: Path) -> float:
        return float(re.findall(r"including OOVs:\s*(\S+)", self.query(text, "summary").output)[0])

    def log10_probs(self, text: Path) -> list[float]:
        return [float(total) for total in re.findall(r"Total: (\S+)", self.query(text).output)]

    def _renamed(self, text: Path) -> Path:
        """lmplz refuses a literal <unk>, <s> or </s>."""
        with text.open("rb") as source, (copy := self._scratch / "kenlm.txt").open("wb") as file:
            file.writelines(re.sub(rb"<(?:unk|/?s)>", b"<rare>", line) for line in source)
        return copy


def _quantised_size(arpa: Path) -> int:
    """With no output, build_binary works out each layout's size, less the words' spellings."""
    command = "build_binary", "-a", "64", "-q", "8", "-b", "8", arpa
    table = subprocess.run(command, capture_output=True, text=True).stderr
    unit, size = re.findall(r"type +(\w+)", table)[0], re.findall(r"trie +(\d+)", table)[-1]
    return int(size) << 10 * ["B", "kB", "MB", "GB"].index(unit)
