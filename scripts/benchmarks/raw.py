"""raw text with no options, beside sentencepiece and then KenLM, as CCNet uses them"""

import importlib.util
import json
import math
import os
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

from benchmarks import kenlm, scoring
from benchmarks.harness import NCE_LM, Bench, execute, limit_of, seconds_of, show
from nce_lm.io.cleaning import clean_string
from nce_lm.storage.finding import find_model
from nce_lm.text.encoding import cut_segments
from nce_lm.text.subwords import Pieces

_SCORED_BYTES = 12_000_000
_OPENING = """
import json, sys, kenlm, sentencepiece
pieces, model = sentencepiece.SentencePieceProcessor(sys.argv[1]), kenlm.Model(sys.argv[2])
texts = (json.loads(line)["text"] for line in sys.stdin)
print(flush=True)
import time; began = time.perf_counter()
"""
_PEER_CALLS = {
    "a line at a time": 'for x in texts: print(model.score(" ".join(pieces.encode_as_pieces(x))))',
    "in one batch": "for x in pieces.encode([*texts], out_type=str, num_threads=1):\n"
    ' print(model.score(" ".join(x)))',
}


class Peer:
    def __init__(self, bench: Bench, size: int = 32000, order: int = 5) -> None:
        import sentencepiece

        began, folder = time.perf_counter(), Path(tempfile.mkdtemp(dir=bench.scratch))
        sentencepiece.SentencePieceTrainer.train(
            input=bench.train,
            model_prefix=folder / "pieces",
            model_type="bpe",
            vocab_size=size,
            hard_vocab_limit=False,
            byte_fallback=True,
            normalization_rule_name="identity",
            input_sentence_size=100_000,
            num_threads=bench.runtime.threads,
            minloglevel=2,
        )
        self._path = folder / "pieces.model"
        self._pieces = sentencepiece.SentencePieceProcessor(str(self._path))
        train = self._cut(bench.train)
        self.seconds = time.perf_counter() - began
        self.model = kenlm.KenLm(train, folder, order=order)
        self.seconds += self.model.seconds
        log10 = sum(self.model.log10_probs(self._cut(bench.test)))
        self.bits_per_byte = -log10 / math.log10(2) / len(_cleaned(bench.test))

    def seconds_to_score(self, records: Path, call: str) -> float:
        """Without its start-up."""
        program = f"{_OPENING}{call}\nprint(time.perf_counter() - began)"
        command = sys.executable, "-c", program, self._path, self.model.binary
        return float(execute(command, records).output.split()[-1])

    def describe(self) -> str:
        sizes = self.model.binary.stat().st_size / 1e6, self.model.trie_bytes / 1e6
        size = "{:,.0f} MB, or {:,.0f} as a quantised trie".format(*sizes)
        return f"{self.bits_per_byte:.3f} bits a byte, {self.seconds:.0f} s, {size}"

    def _cut(self, text: Path) -> Path:
        """Its white space is made plain, as ours is."""
        path = self._path.with_name("cut.txt")
        with text.open(encoding="utf-8") as source, path.open("w", encoding="utf-8") as file:
            lines = filter(None, (" ".join(line.split()) for line in source))
            while some := [*islice(lines, 10_000)]:
                file.writelines(" ".join(x) + "\n" for x in self._pieces.encode(some, out_type=str))
        return path


def run(bench: Bench) -> None:
    if not (
        kenlm.is_installed() and all(map(importlib.util.find_spec, ("kenlm", "sentencepiece")))
    ):
        show("the peer", "skipped: it needs KenLM's programs, its module and sentencepiece")
        return
    show("the peer", (peer := Peer(bench)).describe())
    first, *others = bench.times or ("1x", "0.2x")
    files = {
        "default": _exported(bench, peer, *_trained(bench, peer, first)),
        "fast": _exported(bench, peer, *_trained(bench, peer, "0.5x", "--config", "fast")),
    }
    _speeds(bench, peer, files)
    _tokenizer_alone(bench, files["fast"])
    peer.model.binary.unlink()
    for each in others:
        _trained(bench, peer, each)
    for size, order in (map(int, x.split(",")) for x in bench.peers):
        show(
            f"the peer, {size:,} pieces, order {order}",
            (peer := Peer(bench, size, order)).describe(),
        )
        peer.model.binary.unlink()


def _trained(bench: Bench, peer: Peer, time: str, *options: str) -> tuple[Path, float]:
    """Its folder and its seconds."""
    is_earlier, folder = time.startswith("earlier:"), bench.empty_the_cache() / "run"
    options += "--time", f"{limit_of(time, peer.seconds):g}s"
    command = bench.earlier_command if is_earlier else NCE_LM
    train = "train", bench.train, *options, "--out", folder, "--json"
    report = json.loads(execute([*command, *train]).output)
    shape = f"{report['vocabulary_size']:,} pieces, width {report['config']['model']['dim']}"
    show(
        " ".join([f"{bench.earlier if is_earlier else 'nce-lm'}", *options]),
        f"{_figures(bench, folder, report['seconds'], peer)}, {shape}",
    )
    return folder, report["seconds"]


def _exported(bench: Bench, peer: Peer, folder: Path, seconds: float) -> Path:
    file = folder.with_suffix(".ncelm")
    seconds += seconds_of([*NCE_LM, "export", "-m", folder, "--out", file], Path(os.devnull))
    megabytes = file.stat().st_size / 1e6
    show("  exported", f"{_figures(bench, file, seconds, peer)}, {megabytes:,.0f} MB")
    return file


def _figures(bench: Bench, model: Path, seconds: float, peer: Peer) -> str:
    bits = json.loads(execute([*NCE_LM, "eval", "-m", model, bench.test, "--json"]).output)
    share = bits["bits_per_byte"] / peer.bits_per_byte - 1
    return f"{bits['bits_per_byte']:.3f} bits a byte ({share:+.1%}), {seconds:.0f} s"


def _speeds(bench: Bench, peer: Peer, files: dict[str, Path]) -> None:
    """On one core, from JSON Lines to printed scores."""
    lines, size = [], 0
    for line in cycle(_cleaned(bench.unseen or bench.test).splitlines()):
        lines.append(json.dumps({"text": line.decode()}, ensure_ascii=False))
        if (size := size + len(line) + 1) > _SCORED_BYTES:
            break
    records, one = bench.write("records", lines), bench.write("one", lines[:1])
    timers = {
        f"the peer, {name}": lambda call=call: peer.seconds_to_score(records, call)
        for name, call in _PEER_CALLS.items()
    }
    for name, file in files.items():
        score = [*NCE_LM, "score", "-m", file, "--field", "text", "--threads", 1]
        timers[name] = lambda x=score: seconds_of(x, records) - seconds_of(x, one)
    seconds = scoring.in_turns([*timers.values()], 3)
    for name, own in zip(timers, seconds, strict=True):
        show(name, f"{size / own / 1e6:.1f} MB/s, {seconds[0] / own:.1f}x")


def _tokenizer_alone(bench: Bench, file: Path) -> None:
    own = find_model(file).tokenizer
    if own.quick_tokens and own.definition:
        tokenizer, text = Pieces(own.config, own.definition), _cleaned(bench.train, 100_000_000)
        began = time.perf_counter()
        for segment, _ in cut_segments([text], tokenizer):
            tokenizer.quick_ids(segment)
        show("the tokenizer alone", f"{len(text) / (time.perf_counter() - began) / 1e6:.0f} MB/s")


def _cleaned(path: Path, most: int = -1) -> bytes:
    with path.open(encoding="utf-8") as file:
        return clean_string(file.read(most), str(path))
