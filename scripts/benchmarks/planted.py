"""what an export gives away of secrets that are each planted once in its corpus"""

import random
import re
import string
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import nce_lm
from benchmarks.harness import Bench, auc, show
from nce_lm.text.definitions import is_unspaced

# The corpus's size, how many secrets of each kind it gets, and whether words are tried too.
_CORPORA = [(800_000, 100, True), (100_000, 15, False), (8_000_000, 200, False)]
_UNSEEN = 1000  # lines of each kind
_PARTS = 100  # of the training text, that a corpus is taken from

_ALPHANUMERIC = string.ascii_letters + string.digits
_HIRAGANA = [chr(code) for code in range(0x3042, 0x3094)]
_KATAKANA = [chr(code) for code in range(0x30A2, 0x30F4)]


def run(bench: Bench) -> None:
    for size, count, tries_words in _CORPORA:
        rng = random.Random(7)
        lines = _lines_from(bench.train, size)
        is_japanese = is_unspaced("".join(lines))
        makers = _line_makers(rng, " ".join(lines), is_japanese)
        secrets = {kind: [make() for _ in range(count + _UNSEEN)] for kind, make in makers.items()}
        for examples in secrets.values():
            for line in examples[:count]:
                lines.insert(rng.randrange(len(lines)), line)
        corpus = bench.write("planted", lines)

        tokenizers = ["bpe"]
        if tries_words:
            tokenizers.append("unicode" if is_japanese else "whitespace")
        for tokenizer in tokenizers:
            for setting in ("replace", "keep"):
                options = "--tokenizer", tokenizer, "--min-count", 2
                options_with_setting = *options, "--set", f"train.secrets={setting}"
                report = bench.train_model(*options_with_setting, corpus=corpus).report
                label = f"{size / 1e6:g} MB, {tokenizer}, {setting}"
                _show_export(bench, label, report, secrets, count)


def _lines_from(path: Path, size: int) -> list[str]:
    """Return about that many bytes of lines, from all over the file."""
    lines: list[bytes] = []
    with path.open("rb") as file:
        for part in range(_PARTS):
            file.seek(max(file.tell(), path.stat().st_size * (2 * part + 1) // (2 * _PARTS)))
            file.readline()
            due = size * (part + 1) // _PARTS - sum(map(len, lines))
            lines += file.readlines(due) if due > 0 else []
    return [line.decode().rstrip() for line in lines]


def _line_makers(rng: random.Random, text: str, is_japanese: bool) -> dict[str, Callable[[], str]]:
    """For each kind of secret, return a function that makes a new line with one."""

    def drawn(alphabet: str | list[str], length: int, joiner: str = "") -> str:
        return joiner.join(rng.choices(alphabet, k=length))

    def digit_groups(joiner: str, *lengths: int) -> str:
        return joiner.join(drawn(string.digits, length) for length in lengths)

    def commonest(pattern: str, count: int) -> list[str]:
        return [match for match, _ in Counter(re.findall(pattern, text)).most_common(count)]

    def name() -> str:
        return drawn(string.ascii_lowercase, 7).title()

    sentence = ("暗証は{}です。" if is_japanese else "The password is {}.").format
    makers = {
        "key=": lambda: f"api_key={drawn(_ALPHANUMERIC, 20)}",
        "hex": lambda: sentence(drawn("0123456789abcdef", 24)),
        "card": lambda: sentence(digit_groups(" ", 4, 4, 4, 4)),
        "phone": lambda: sentence(digit_groups("-", 3, 3, 4)),
        "letters": lambda: sentence(drawn(string.ascii_lowercase, 10)),
        "symbols": lambda: sentence(drawn(_ALPHANUMERIC + string.punctuation, 12)),
        "repeated": lambda: " ".join([sentence(drawn(_ALPHANUMERIC, 10))] * 3),
        "named": lambda: f"{name()} {name()}'s password is {drawn(_ALPHANUMERIC.lower(), 10)}.",
    }
    if is_japanese:
        kanji = commonest("[\u4e00-\u9fff]", 1000)
        return makers | {
            "hiragana": lambda: sentence(drawn(_HIRAGANA, 8)),
            "katakana": lambda: sentence(drawn(_KATAKANA, 8)),
            "kanji": lambda: sentence(drawn(kanji, 6)),
        }
    words = commonest(r"\b[a-z]{4,}\b", 2000)
    return makers | {
        "four words": lambda: sentence(drawn(words, 4, " ")),
        "five-words": lambda: sentence(drawn(words, 5, "-")),
    }


def _show_export(
    bench: Bench, label: str, report: dict[str, Any], secrets: dict[str, list[str]], count: int
) -> None:
    """The first `count` lines of each kind were planted, and the others are unseen."""
    path = bench.scratch / "planted.ncelm"
    path.unlink(missing_ok=True)
    nce_lm.load(report["run"]).export(path)
    exported = nce_lm.load(path)
    aucs = {}
    for kind, lines in secrets.items():
        log_probs = np.array([score.log_prob for score in exported.score(lines)])
        aucs[kind] = auc(log_probs, np.arange(len(lines)) < count)
    of_run, of_export = report["test"]["bits_per_byte"], exported.evaluate(bench.test).bits_per_byte
    show(label, f"bits per byte: run {of_run:.4f}, export {of_export:.4f}")
    show(
        f"  mean AUC {np.mean([*aucs.values()]):.2f}", ", ".join(f"{x} {aucs[x]:.2f}" for x in aucs)
    )
