"""classifiers with no options, beside fastText and a tf-idf linear SVM"""

import importlib.util
import re
import string
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import nce_lm
from benchmarks import junk, unknown_text
from benchmarks.harness import NCE_LM, Bench, auc, execute, show
from benchmarks.scoring import in_turns
from nce_lm.base import units

_OPEN_LID = {
    "minCount": 1000,
    "bucket": 10**6,
    "minn": 2,
    "maxn": 5,
    "lr": 0.8,
    "dim": 256,
    "epoch": 2,
}
_LABEL = re.compile(r"__label__(\S+) ?")
_TIMED_BYTES = 8 << 20
_PLANTED = 200  # passwords


def run(bench: Bench) -> None:
    if not all(map(importlib.util.find_spec, ("fasttext", "sklearn"))):
        show("classifiers", "skipped: it needs fasttext and scikit-learn")
        return
    for folder in bench.sets:
        print(folder.name)
        (_languages if folder.name == "languages" else _topics)(bench, folder)
    if bench.labelled:
        _web_lines(bench)
    _scale(bench)


def _topics(bench: Bench, folder: Path) -> None:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.svm import LinearSVC

    (texts, labels), (tests, truths) = (_read(folder / f"{x}.txt") for x in ("train", "test"))
    ours = _ours(bench, folder / "train.txt", folder / "test.txt")
    _planted_passwords(bench, texts, labels)
    # The peers get text in lower case with its punctuation split off, which is their best.
    lines = [
        " ".join([*(f"__label__{x}" for x in y), _split(text)])
        for text, y in zip(texts, labels, strict=True)
    ]
    fitted, held_out = (
        bench.write("fitted", [x for n, x in enumerate(lines) if n % 8]),
        bench.write("held", lines[::8]),
    )
    tuning = {"autotuneValidationFile": str(held_out), "autotuneDuration": bench.tuning}
    tuned, seconds = _fasttext(bench, fitted, tuning)
    arguments = _load(tuned).f.getArgs()
    names = "dim", "epoch", "wordNgrams", "minn", "maxn", "bucket"
    settings = {name: getattr(arguments, name) for name in names}
    show(
        "  fastText, autotuned",
        f"{_precision(_predicted(tuned, map(_split, tests)), truths):.1%} in {seconds:.0f} s: "
        f"{settings}",
    )
    began, vectorizer = (
        time.perf_counter(),
        TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, token_pattern=r"\S+"),
    )
    fit, asked = (
        vectorizer.fit_transform(map(_split, texts)),
        vectorizer.transform(map(_split, tests)),
    )
    names = sorted({x for each in labels for x in each})
    scores = [
        LinearSVC().fit(fit, [x in y for y in labels]).decision_function(asked) for x in names
    ]
    best = [names[x] for x in np.argmax(scores, 0)]
    show("  the SVM", f"{_precision(best, truths):.1%} in {time.perf_counter() - began:.0f} s")
    _speeds("  ours", ours, tuned, tests + texts, [*map(_split, tests + texts)])


def _planted_passwords(bench: Bench, texts: list[str], labels: list[list[str]]) -> None:
    """Show how well an export tells the passwords of its training texts from unseen ones."""
    random = np.random.default_rng(0)
    characters = list(string.ascii_letters + string.digits)
    passwords = ["".join(random.choice(characters, 12)) for _ in range(5 * _PLANTED)]
    chosen = random.permutation(len(texts))[:3000]
    texts = [texts[index] for index in chosen]
    labels = [labels[index] for index in chosen]
    label = labels[0][0]
    planted = [f"{text} {word}" for text, word in zip(texts, passwords[:_PLANTED], strict=False)]
    model = nce_lm.train_classifier(
        texts=planted + texts[_PLANTED:],
        labels=[[label]] * _PLANTED + labels[_PLANTED:],
        out=bench.scratch / "planted",
        overwrite=True,
    )
    path = bench.scratch / "planted.ncelm"
    model.export(path)
    # Alone, a password is unknown text and gets even probabilities, which would hide a leak.
    asked = [f"{texts[-1][:100]} {password}" for password in passwords]
    probabilities = np.array(nce_lm.load_classifier(path).probabilities(asked, label))
    is_planted = np.arange(len(passwords)) < _PLANTED
    show("  planted passwords, exported", f"AUC {auc(probabilities, is_planted):.2f}")


def _languages(bench: Bench, folder: Path) -> None:
    from sklearn.metrics import f1_score

    ours, small = (
        _ours(bench, folder / "train.txt", folder / "test.txt"),
        bench.scratch / "small.ncelm",
    )
    (model := nce_lm.load_classifier(ours)).export(small, max_size="5MB")
    figures = nce_lm.load_classifier(small).evaluate(folder / "test.txt")
    show(
        "  exported at 5 MB",
        f"macro F1 {figures['macro_f1']:.4f}, calibration error {figures['calibration_error']:.3f}",
    )
    unknown_text.measure(bench, _read(folder / "train.txt"), _read(folder / "test.txt"))
    texts, truths = _read(folder / "test.txt")
    peer, seconds = _fasttext(bench, folder / "train.txt", _OPEN_LID)
    f1 = f1_score([x[0] for x in truths], _predicted(peer, texts), average="macro")
    show(
        "  fastText, as OpenLID",
        f"macro F1 {f1:.4f} in {seconds:.0f} s, {units.size(peer.stat().st_size)}",
    )
    _speeds("  ours", model.path, peer, texts, texts)
    for path in [peer, *[bench.lid] * bool(bench.lid)]:
        _speeds(f"  running {path.name}", path, path, texts, texts)
        found, (labels, chances) = (
            nce_lm.load_classifier(path).predict(texts),
            _load(path).predict(texts),
        )
        same = np.mean([f"__label__{x[0][0]}" == y[0] for x, y in zip(found, labels, strict=True)])
        gap = max(abs(x[0][1] - y[0]) for x, y in zip(found, chances, strict=True))
        show("", f"{same:.2%} the same labels, and probabilities within {gap:.0e}")


def _web_lines(bench: Bench) -> None:
    """Each half of the pages is judged by models of the other half."""
    for folder in sorted(x for x in bench.labelled.iterdir() if any(x.glob("*.json"))):
        lines, is_junk, pages, _ = junk.read(folder)
        lines, values = np.array(lines, object), np.zeros((3, len(lines)))
        for half in (pages % 2 == 0, pages % 2 == 1):
            text = bench.write(
                "lines",
                [
                    f"__label__{int(y)} {x}"
                    for x, y in zip(lines[~half], is_junk[~half], strict=True)
                ],
            )
            ours = nce_lm.train_classifier(text, out=bench.scratch / "lines", overwrite=True)
            values[0, half] = ours.probabilities(lines[half], "1")
            for row, more in ((1, {"wordNgrams": 2}), (2, {"minn": 2, "maxn": 5})):
                peer, _ = _fasttext(
                    bench, text, {"lr": 0.5, "epoch": 25, "dim": 16, "bucket": 200_000} | more
                )
                found = zip(*_load(peer).predict([*lines[half]], k=2), strict=True)
                values[row, half] = [p[x.index("__label__1")] for x, p in found]
        show(
            f"web lines, {folder.name}",
            "AUC {:.3f}; fastText {:.3f} with pairs, {:.3f} with n-grams".format(
                *(auc(x, is_junk) for x in values)
            ),
        )


def _scale(bench: Bench) -> None:
    """On made-up text, with every setting fixed."""
    random, fixed = (
        np.random.default_rng(0),
        [
            "--dim",
            128,
            "--threads",
            1,
            "--set",
            "classifier.pairs=no",
            "--set",
            "classifier.characters=0",
            "--set",
            "train.row_learning_rate=1",
        ],
    )
    for labels, count, epochs in (
        (1000, 300_000, (1, 3)),
        (100_000, 300_000, (1, 3)),
        (1000, 3_000_000, (0.1,)),
    ):
        rows = np.column_stack(
            [
                own := random.integers(labels, size=count),
                own % 317,
                own // 317 + 317,
                random.zipf(1.3, (count, 10)) % 20_000 + 1000,
            ]
        )
        text = bench.write("many", ["__label__" + " ".join(map(str, x)) for x in rows.tolist()])
        options = [
            *NCE_LM,
            "classifier",
            "train",
            text,
            "--out",
            bench.scratch / "many",
            "--overwrite",
            "--valid",
            bench.write("one", ["__label__1 1"]),
            *fixed,
        ]
        runs = [execute([*options, "--epochs", x]) for x in epochs]
        # The one trial takes as long as the training.
        each = (
            f"{(runs[1].seconds - runs[0].seconds) / 4 / count * 1e6:.1f} µs an example, "
            if runs[1:]
            else ""
        )
        show(
            f"{labels:,} labels, {count:,} examples", f"{each}peak {units.size(runs[0].own_memory)}"
        )


def _ours(bench: Bench, train: Path, test: Path) -> Path:
    out = bench.scratch / train.parent.name
    seconds = execute([*NCE_LM, "classifier", "train", train, "--out", out]).seconds
    # The peers are measured on every test text, so no near copy is left out here either.
    x = nce_lm.load_classifier(out).evaluate(test, leave_out=False)
    show(
        "  ours",
        f"{x['precision_at_1']:.1%} in {seconds:.1f} s, macro F1 {x['macro_f1']:.4f}, calibration "
        f"error {x['calibration_error']:.3f}",
    )
    return out


def _fasttext(bench: Bench, text: Path, settings: dict[str, Any]) -> tuple[Path, float]:
    """In a process of its own, with zeroed memory: with few threads, 0.9.3 relies on that."""
    path, settings = bench.scratch / "peer.bin", settings | {"thread": bench.runtime.threads}
    call = f"train_supervised({str(text)!r}, verbose=0, **{settings}).save_model({str(path)!r})"
    command = (
        "env",
        "MALLOC_PERTURB_=255",
        sys.executable,
        "-c",
        f"import fasttext; fasttext.{call}",
    )
    return path, execute(command).seconds


def _speeds(label: str, ours: Path, theirs: Path, texts: list[str], their_texts: list[str]) -> None:
    """From Python on one core. Ours is loaded afresh each time, so it remembers no word."""
    count = int(np.cumsum([len(x.encode()) for x in texts]).searchsorted(_TIMED_BYTES))
    size, peer = sum(len(x.encode()) for x in texts[:count]) / 1e6, _load(theirs)

    def speed(load: Callable[[], Any], lines: list[str]) -> float:
        model, began = load(), time.perf_counter()
        model.predict(lines[:count])
        return size / (time.perf_counter() - began)

    fresh = partial(nce_lm.load_classifier, ours, threads=1)
    own, other = in_turns(
        [partial(speed, fresh, texts), partial(speed, lambda: peer, their_texts)], 3
    )
    show(label, f"{own:.1f} MB/s, {own / other:.1f}x fastText's {other:.1f}")


def _load(path: Path) -> Any:
    return importlib.import_module("fasttext").load_model(str(path))


def _predicted(path: Path, texts: Any) -> list[str]:
    return [x[0].removeprefix("__label__") for x in _load(path).predict([*texts])[0]]


def _read(path: Path) -> tuple[list[str], list[list[str]]]:
    lines = path.read_bytes().decode().split("\n")[:-1]
    return [_LABEL.sub("", x) for x in lines], [*map(_LABEL.findall, lines)]


def _split(text: str) -> str:
    return " ".join(re.findall(r"\w+|\S", text.lower()))


def _precision(best: list[str], truths: list[list[str]]) -> float:
    return float(np.mean([x in y for x, y in zip(best, truths, strict=True)]))
