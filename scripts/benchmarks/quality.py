"""exact perplexity, and the time from raw text to a saved model"""

import json
import re
import shutil

from benchmarks.harness import NCE_LM, Bench, execute, show
from nce_lm import units


def run(bench: Bench) -> None:
    bench.empty_the_cache()
    texts = [bench.train, "--valid", bench.valid, "--test", bench.test]
    settings = ["--min-count", 1, "--epochs", bench.epochs, "--out", bench.scratch / "quality"]
    finished = execute([*NCE_LM, "train", *texts, *settings, "--json"])
    report = json.loads(finished.output)
    valid, test = (report[split]["perplexity"] for split in ("valid", "test"))
    show(
        f"nce-lm --epochs {bench.epochs:g}",
        f"valid {valid:.1f}, test {test:.1f}, {report['seconds']:.0f} s, "
        f"{report['tokens_per_second']:,.0f} tokens/s, peak {units.size(finished.memory)}",
    )
    if not all(map(shutil.which, ("lmplz", "build_binary", "query"))):
        show("KenLM 5-gram", "skipped: lmplz, build_binary and query are not on PATH")
        return
    peer_valid, peer_test, seconds = _kenlm(bench)
    show("KenLM 5-gram", f"valid {peer_valid:.1f}, test {peer_test:.1f}, {seconds:.0f} s")
    show(
        "nce-lm / KenLM",
        f"{test / peer_test:.2f}x the perplexity, {report['seconds'] / seconds:.1f}x the time",
    )


def _kenlm(bench: Bench) -> tuple[float, float, float]:
    copies = []
    for path in (bench.train, bench.valid, bench.test):  # lmplz refuses a literal <unk>
        copies.append(bench.scratch / f"kenlm-{path.name}")
        with path.open("rb") as source, copies[-1].open("wb") as copy:
            copy.writelines(line.replace(b"<unk>", b"<rare>") for line in source)
    arpa, binary = bench.scratch / "model.arpa", bench.scratch / "model.binary"
    options = ["-o", 5, "-S", "20%", "-T", bench.scratch, "--discount_fallback", "--arpa", arpa]
    seconds = execute(["lmplz", *options], copies[0]).seconds
    seconds += execute(["build_binary", arpa, binary]).seconds
    summaries = (execute(["query", "-v", "summary", binary], copy).output for copy in copies[1:])
    valid, test = (float(re.findall(r"including OOVs:\s*(\S+)", text)[0]) for text in summaries)
    arpa.unlink()
    binary.unlink()
    return valid, test, seconds
