"""CCNet's recipe for raw text: sentencepiece's BPE, and then KenLM on the pieces."""

import importlib.util
import math
import sys
import time
from itertools import islice
from pathlib import Path

from benchmarks.commands import run_command
from benchmarks.harness import Bench
from benchmarks.peers import kenlm
from nce_lm.io.cleaning import clean_string

# The ways to score JSON Lines from Python, each as the loop of `_SCORING_PROGRAM`.
SCORING_LOOPS = {
    "a line at a time": """
for text in texts:
    print(model.score(" ".join(tokenizer.encode_as_pieces(text))))
""",
    "in one batch": """
for pieces in tokenizer.encode(list(texts), out_type=str, num_threads=1):
    print(model.score(" ".join(pieces)))
""",
}
_SCORING_PROGRAM = """
import json, sys, time
import kenlm, sentencepiece
tokenizer = sentencepiece.SentencePieceProcessor(sys.argv[1])
model = kenlm.Model(sys.argv[2])
texts = (json.loads(line)["text"] for line in sys.stdin)
print(flush=True)
start = time.perf_counter()
{loop}
print(time.perf_counter() - start)
"""

_TOKENIZER_TRAINING_LINES = 100_000
_LINES_PER_BATCH = 10_000


def is_installed() -> bool:
    has_modules = all(map(importlib.util.find_spec, ("kenlm", "sentencepiece")))
    return kenlm.is_installed() and has_modules


class CcNet:
    """A tokenizer and a KenLM model, which are trained on the bench's corpus on construction."""

    model: kenlm.KenLm
    seconds: float  # from raw text to KenLM's binary file
    bits_per_byte: float  # of the test text

    def __init__(self, bench: Bench, vocabulary_size: int = 32_000, order: int = 5) -> None:
        import sentencepiece

        start = time.perf_counter()
        folder = bench.make_folder()
        sentencepiece.SentencePieceTrainer.train(
            input=bench.train,
            model_prefix=folder / "pieces",
            model_type="bpe",
            vocab_size=vocabulary_size,
            hard_vocab_limit=False,
            byte_fallback=True,
            normalization_rule_name="identity",
            input_sentence_size=_TOKENIZER_TRAINING_LINES,
            num_threads=bench.runtime.threads,
            minloglevel=2,
        )
        self._tokenizer_path = folder / "pieces.model"
        self._tokenizer = sentencepiece.SentencePieceProcessor(str(self._tokenizer_path))
        tokenised_train = self._tokenise(bench.train)
        tokenizer_seconds = time.perf_counter() - start

        self.model = kenlm.KenLm(tokenised_train, folder, order=order)
        self.seconds = tokenizer_seconds + self.model.seconds
        log10_prob = sum(self.model.log10_probs(self._tokenise(bench.test)))
        self.bits_per_byte = -log10_prob / math.log10(2) / len(read_clean_text(bench.test))

    def seconds_to_score(self, records: Path, loop: str) -> float:
        """Return the time to score JSON Lines by one of `SCORING_LOOPS`, without start-up."""
        program = _SCORING_PROGRAM.format(loop=loop)
        command = [sys.executable, "-c", program, self._tokenizer_path, self.model.binary]
        return float(run_command(command, records).output.split()[-1])

    def describe(self) -> str:
        probing_megabytes = self.model.binary.stat().st_size / 1e6
        trie_megabytes = self.model.quantised_trie_bytes / 1e6
        return (
            f"{self.bits_per_byte:.3f} bits a byte, {self.seconds:.0f} s, "
            f"{probing_megabytes:,.0f} MB, or {trie_megabytes:,.0f} as a quantised trie"
        )

    def delete_binary(self) -> None:
        """Free the disk of KenLM's file, which can take gigabytes."""
        self.model.binary.unlink()

    def _tokenise(self, text: Path) -> Path:
        """Write a text as pieces with spaces between them, over the last such file.

        Its white space is collapsed and its empty lines are dropped, as nce-lm does.
        """
        path = self._tokenizer_path.with_name("tokenised.txt")
        with text.open(encoding="utf-8") as source, path.open("w", encoding="utf-8") as file:
            lines = filter(None, (" ".join(line.split()) for line in source))
            while batch := list(islice(lines, _LINES_PER_BATCH)):
                encoded = self._tokenizer.encode(batch, out_type=str)
                file.writelines(" ".join(pieces) + "\n" for pieces in encoded)
        return path


def read_clean_text(path: Path, max_characters: int | None = None) -> bytes:
    """Return a text as nce-lm cleans it. These are the bytes that bits per byte divides by."""
    with path.open(encoding="utf-8") as file:
        return clean_string(file.read(max_characters), str(path))
