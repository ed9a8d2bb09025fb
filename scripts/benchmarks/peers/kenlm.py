"""KenLM's modified Kneser-Ney n-gram models, through its programs lmplz, build_binary and query."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.commands import Command, run_command

MISSING_MESSAGE = "skipped: lmplz, build_binary and query are not on PATH"

_QUANTISATION_OPTIONS = ("-a", "64", "-q", "8", "-b", "8")  # compressed pointers and 8-bit values
_BYTES_PER_UNIT = {"B": 1, "kB": 1 << 10, "MB": 1 << 20, "GB": 1 << 30}
_LARGE_CORPUS_BYTES = 200_000_000
_ARPA_HEADER_BYTES = 200  # enough for the number of n-grams of each order


def is_installed() -> bool:
    return all(map(shutil.which, ("lmplz", "build_binary", "query")))


class KenLm:
    """A model that is built from a text on construction.

    `prune` holds lmplz's count thresholds, from unigrams up. The binary file is a probing hash
    table unless `quantised_trie` is set.
    """

    binary: Path
    seconds: float  # that lmplz and build_binary took
    num_ngrams: int
    quantised_trie_bytes: int  # what the model would take in that layout, whichever it has

    def __init__(
        self,
        text: Path,
        scratch: Path,
        *,
        order: int = 5,
        prune: Sequence[int] = (),
        quantised_trie: bool = False,
    ) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        arpa = self._folder / "model.arpa"
        self.binary = self._folder / "model.binary"

        # More memory only slows lmplz down on a small corpus.
        memory = "50%" if text.stat().st_size > _LARGE_CORPUS_BYTES else "20%"
        lmplz = ["lmplz", "-o", order, "-S", memory, "-T", self._folder, "--discount_fallback"]
        lmplz += ["--arpa", arpa, *pruning_options(prune)]
        self.seconds = run_command(lmplz, self._copy_without_special_tokens(text)).seconds
        layout = (*_QUANTISATION_OPTIONS, "trie") if quantised_trie else ()
        self.seconds += run_command(["build_binary", *layout, arpa, self.binary]).seconds

        with arpa.open("rb") as file:
            header = file.read(_ARPA_HEADER_BYTES)
        self.num_ngrams = sum(map(int, re.findall(rb"ngram \d=(\d+)", header)))
        self.quantised_trie_bytes = _estimate_quantised_trie_bytes(arpa)
        arpa.unlink()

    @property
    def scoring_command(self) -> Command:
        """The command that prints a total for each line of its standard input."""
        return ["query", "-v", "sentence", self.binary]

    def perplexity(self, text: Path) -> float:
        return query_perplexity(self.binary, self._copy_without_special_tokens(text))

    def log10_probs(self, text: Path) -> list[float]:
        """Return the log10 probability of each line."""
        output = run_command(self.scoring_command, self._copy_without_special_tokens(text)).output
        return [float(total) for total in re.findall(r"Total: (\S+)", output)]

    def _copy_without_special_tokens(self, text: Path) -> Path:
        """Copy a text with <rare> for each literal <unk>, <s> or </s>, which lmplz refuses."""
        copy = self._folder / "kenlm.txt"
        with text.open("rb") as source, copy.open("wb") as file:
            file.writelines(re.sub(rb"<(?:unk|/?s)>", b"<rare>", line) for line in source)
        return copy


def pruning_options(thresholds: Sequence[int]) -> list[object]:
    """Return lmplz's options for those count thresholds, if there are any."""
    return ["--prune", *thresholds] if thresholds else []


def query_perplexity(model: Path, text: Path) -> float:
    """Return a text's perplexity under an ARPA or a binary file, including unknown words."""
    summary = run_command(["query", "-v", "summary", model], text).output
    return float(re.findall(r"including OOVs:\s*(\S+)", summary)[0])


def _estimate_quantised_trie_bytes(arpa: Path) -> int:
    """Return the size of a model as a quantised trie, less the spellings of its words.

    Given no output file, build_binary prints a table of each layout's size. Its heading has the
    unit, and its last row is the trie with both quantisation and compressed pointers.
    """
    command = ["build_binary", *_QUANTISATION_OPTIONS, str(arpa)]
    table = subprocess.run(command, capture_output=True, text=True).stderr
    unit = re.findall(r"type +(\w+)", table)[0]
    size = re.findall(r"trie +(\d+)", table)[-1]
    return int(size) * _BYTES_PER_UNIT[unit]
