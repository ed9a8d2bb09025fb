"""Scorers, the speed of prediction, and a filter with three conditions.

Each folder of --sets has train.jsonl and test.jsonl, whose records have a "text" and a "score", or
else train.txt and test.txt in fastText's format, of which only the speed is measured. With --lid,
that model is timed on the lines of --unseen, and is the filter's first condition. To time
fasttext-turbo too, install it with `pip install --target FOLDER`, and give that folder to --turbo.
--brief leaves out the filter, and the scorer that starts from text embeddings.
"""

import gzip
import importlib.util
import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

import nce_lm
from benchmarks.commands import NCE_LM, run_command, time_command
from benchmarks.harness import Bench
from benchmarks.labelled import LABEL_PREFIX, read_labelled_texts
from benchmarks.peers import fasttext
from benchmarks.report import show
from benchmarks.timing import measure_in_turns

TITLE = "scorers and language identification beside fastText, and three conditions in one pass"

_TIMING_PROGRAM = Path(__file__).parents[1] / "programs/time_prediction.py"
_NUM_ROUNDS = 7
_SHORT_TEXT_BYTES = 1000  # A set of such texts is also tried with text embeddings.
_CRAWL_BYTES = 200_000_000
_FASTTEXT_ARGUMENTS = {"dim": 16, "lr": 1.0, "epoch": 25}  # It has words alone.
_NUM_FASTTEXT_CLASSES = 6


def run(bench: Bench) -> None:
    if not all(map(importlib.util.find_spec, ("fasttext", "sklearn"))):
        show("curation", "skipped: it needs fasttext and scikit-learn")
        return
    documents = None
    for folder in bench.classifier_sets:
        print(folder.name)
        if (folder / "train.jsonl").exists():
            scorer, texts = _compare_scorers(bench, folder)
            if np.mean(list(map(len, texts))) > _SHORT_TEXT_BYTES:
                documents = scorer, texts
        else:
            _compare_classifier_speeds(bench, folder)
    if bench.lid_model and bench.unseen_text:
        print(bench.lid_model.name)
        lines = bench.unseen_text.read_text("utf-8").split("\n")[:-1]
        _compare_speeds(bench, bench.lid_model, bench.lid_model, lines)
    if bench.lid_model and documents and not bench.is_brief:
        print("three conditions")
        _compare_passes(bench, bench.lid_model, *documents)


def _read_rated(path: Path) -> tuple[list[str], list[float]]:
    records = [json.loads(line) for line in path.read_bytes().splitlines()]
    return [record["text"] for record in records], [record["score"] for record in records]


def _compare_scorers(bench: Bench, folder: Path) -> tuple[Path, list[str]]:
    """Show each scorer's correlation and speed. Return our run folder, and all the texts."""
    from scipy.stats import spearmanr
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import Ridge

    texts, scores = _read_rated(folder / "train.jsonl")
    test_texts, test_scores = _read_rated(folder / "test.jsonl")

    def show_correlation(label: str, predicted: ArrayLike, detail: str = "") -> None:
        show(f"  {label}", f"{spearmanr(predicted, test_scores).statistic:.3f}{detail}")

    def train_and_show(label: str, *options: object) -> Path:
        out = bench.make_folder()
        examples = folder / "train.jsonl", "--field", "text", "--score", "score"
        seconds = time_command([*NCE_LM, "classifier", "train", *examples, *options, "--out", out])
        predicted = nce_lm.load_classifier(out).scores(test_texts)
        show_correlation(label, predicted, f", in {seconds:.0f} s")
        return out

    is_short = np.mean(list(map(len, texts))) <= _SHORT_TEXT_BYTES
    features = {"analyzer": "char_wb", "ngram_range": (2, 5)} if is_short else {"min_df": 2}
    vectorizer = TfidfVectorizer(sublinear_tf=True, **features)
    ridge = Ridge().fit(vectorizer.fit_transform(texts), scores)
    show_correlation("ridge regression on tf-idf", ridge.predict(vectorizer.transform(test_texts)))

    peer_path = _train_fasttext_on_scores(bench, texts, scores)
    show_correlation("fastText's expected class", _expected_classes(peer_path, test_texts))
    ours = train_and_show("nce-lm")
    if is_short and not bench.is_brief and importlib.util.find_spec("sentence_transformers"):
        taught = bench.make_folder()
        corpus = folder / "train.jsonl", "--field", "text"
        run_command(
            [*NCE_LM, "vectors", "train", *corpus, "--teacher", bench.teacher, "--out", taught]
        )
        train_and_show("with --init-from embeddings", "--init-from", taught)
    _compare_speeds(bench, ours, peer_path, test_texts + texts)
    return ours, test_texts + texts


def _as_line(text: str) -> str:
    return " ".join(text.split())


def _train_fasttext_on_scores(bench: Bench, texts: list[str], scores: list[float]) -> Path:
    """Train on classes that are numbered in the order of their scores."""
    if len(set(scores)) <= _NUM_FASTTEXT_CLASSES:
        edges = np.unique(scores)
    else:
        edges = np.quantile(scores, np.linspace(0, 1, _NUM_FASTTEXT_CLASSES + 1)[1:])
    classes = edges.searchsorted(scores)
    lines = [
        f"{LABEL_PREFIX}{number} {_as_line(text).lower()}"
        for number, text in zip(classes, texts, strict=True)
    ]
    return fasttext.train(bench, bench.write_lines("classes", lines), _FASTTEXT_ARGUMENTS).path


def _expected_classes(path: Path, texts: list[str]) -> list[float]:
    predictions = fasttext.load(path).predict([_as_line(text).lower() for text in texts], k=-1)
    return [
        float(np.dot([int(label.removeprefix(LABEL_PREFIX)) for label in labels], probabilities))
        for labels, probabilities in zip(*predictions, strict=True)
    ]


def _compare_classifier_speeds(bench: Bench, folder: Path) -> None:
    ours = bench.make_folder()
    run_command([*NCE_LM, "classifier", "train", folder / "train.txt", "--out", ours])
    figures = nce_lm.load_classifier(ours).evaluate(folder / "test.txt", leave_out=False)
    show("  precision at 1", f"{figures['precision_at_1']:.1%}")
    peer = fasttext.train(bench, folder / "train.txt", _FASTTEXT_ARGUMENTS)
    _compare_speeds(bench, ours, peer.path, read_labelled_texts(folder / "test.txt").texts)


def _compare_speeds(bench: Bench, ours: Path, peer: Path, texts: list[str]) -> None:
    """Show the speeds from Python's strings to the answers, each in a new process on one core."""
    file = bench.scratch / "texts.json"
    lines = list(map(_as_line, texts))  # fastText refuses a line break.
    file.write_text(json.dumps(lines))
    megabytes = sum(len(line.encode()) for line in lines) / 1e6

    def measure_speed(library: str, model: Path, *environment: str) -> float:
        command = ["env", *environment, sys.executable, _TIMING_PROGRAM, library, model, file]
        return megabytes / float(run_command(command).output)

    peers = {"fastText": partial(measure_speed, "fasttext", peer)}
    if bench.turbo_folder and ours == peer:
        peers["fasttext-turbo"] = partial(peers["fastText"], f"PYTHONPATH={bench.turbo_folder}")
    measurements = [partial(measure_speed, "nce-lm", ours), *peers.values()]
    our_speed, *speeds = measure_in_turns(measurements, bench.limit_rounds(_NUM_ROUNDS))
    ratios = [
        f"{our_speed / speed:.1f}x {name}'s {speed:.1f}"
        for name, speed in zip(peers, speeds, strict=True)
    ]
    show("  speed", f"{our_speed:.0f} MB/s, {', '.join(ratios)}")


def _compare_passes(bench: Bench, lid_model: Path, scorer: Path, texts: list[str]) -> None:
    """Filter gzipped JSON Lines by language, score and bits per byte: at once, and in turn."""
    language_model = bench.make_folder()
    corpus = bench.write_lines("trusted", list(map(_as_line, texts[::2])))
    run_command(
        [*NCE_LM, "train", corpus, "--config", "fast", "--time", 10, "--out", language_model]
    )
    records = "".join(json.dumps({"text": text}) + "\n" for text in texts[1::2]).encode()
    crawl = bench.make_folder()
    (crawl / "0.jsonl.gz").write_bytes(gzip.compress(records) * (_CRAWL_BYTES // len(records)))

    # The last two conditions each keep about half of what reaches them.
    score = np.median(nce_lm.load_classifier(scorer).scores(texts[1::2]))
    bits = np.median(nce_lm.load(language_model).judge(texts[1::2], by="bits-per-byte"))
    steps = [
        ["-m", lid_model, "--where", "en>=0.8"],
        ["-m", scorer, "--where", f"score>={score:.2f}"],
        ["-m", language_model, "--where", f"bits-per-byte<={bits:.2f}"],
    ]
    outputs = set()

    def time_passes(passes: list[list[object]]) -> float:
        folder = crawl
        seconds = 0.0
        for options in passes:
            out = bench.make_folder()
            seconds += time_command(
                [*NCE_LM, "filter", folder, "--field", "text", *options, "--out", out]
            )
            folder = out
        outputs.add(gzip.decompress((folder / "0.jsonl.gz").read_bytes()))
        return seconds

    all_at_once = [option for step in steps for option in step]
    both = [partial(time_passes, [all_at_once]), partial(time_passes, steps)]
    one_pass, three_passes = measure_in_turns(both, num_rounds=3)
    sameness = "the same bytes" if len(outputs) == 1 else "OTHER BYTES"
    show(
        "  one pass",
        f"{one_pass:.1f} s, {one_pass / three_passes:.0%} of three passes' time, with {sameness}",
    )
