"""Text embeddings, beside tf-idf, model2vec's distillation of the same teacher, and that teacher.

Each folder of --sets is one task, of a kind that its files show:

    train.txt, test.txt                labelled lines, classified from five examples of each label
    train.tsv, test.tsv                two sentences and a score, for Spearman's correlation
    documents.jsonl, queries.jsonl     "id", "title" and "text"; "text" and the "relevant" ids

Our tables learn from a task's own training texts, without their labels or scores, and without any
text that is also in its test set. The speeds are measured on --unseen. --brief does not
time the teacher's own reading.
"""

import importlib.util
import json
import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import nce_lm
from benchmarks.commands import NCE_LM, run_command, run_for_json, time_command
from benchmarks.harness import Bench
from benchmarks.peers import embedders
from benchmarks.peers.embedders import Embed
from benchmarks.report import show
from benchmarks.timing import measure_in_turns

TITLE = "text embeddings, beside tf-idf, model2vec and their teacher"

# model2vec needs skeletoken to distil.
_NEEDED_MODULES = ("model2vec", "skeletoken", "sentence_transformers", "sklearn")
_EXAMPLES_PER_LABEL = 5
_NUM_SAMPLES = 3
_RANKS = 10  # of nDCG
_TIMED_BYTES = 12_000_000
_TIMING_PROGRAM = Path(__file__).parents[1] / "programs/time_embedding.py"


class Peers:
    """The teacher and its distillation, which all the tasks share."""

    def __init__(self, bench: Bench) -> None:
        self.teacher = embedders.Teacher(bench.teacher)
        self.model2vec_folder = bench.make_folder()
        self.model2vec = embedders.distil_by_model2vec(bench.teacher, self.model2vec_folder)

    def for_corpus(self, corpus: list[str]) -> dict[str, Embed]:
        return {
            "tf-idf": embedders.fit_tf_idf(corpus),
            "model2vec": self.model2vec,
            "the teacher": self.teacher.embed,
        }


def run(bench: Bench) -> None:
    if not all(map(importlib.util.find_spec, _NEEDED_MODULES)):
        show(
            "embeddings",
            "skipped: it needs model2vec[distill], sentence-transformers and scikit-learn",
        )
        return
    peers = Peers(bench)
    taught = None
    for folder in bench.classifier_sets:
        print(folder.name)
        if (folder / "queries.jsonl").exists():
            taught = _compare_on_search(bench, peers, folder)
        elif (folder / "test.tsv").exists():
            taught = _compare_on_similarity(bench, peers, folder)
        else:
            taught = _compare_on_labels(bench, peers, folder)
    if taught and bench.unseen_text:
        print("speed, on one core")
        _compare_speeds(bench, taught, peers.model2vec_folder)


def _train(bench: Bench, *arguments: object) -> tuple[Path, float]:
    """Run `vectors train`, and return its folder and the seconds that the whole command took."""
    folder = bench.make_folder()
    seconds = time_command([*NCE_LM, "vectors", "train", *arguments, "--out", folder])
    return folder, seconds


def _write_corpus(bench: Bench, train: list[str], test: list[str]) -> tuple[Path, list[str]]:
    test_texts = set(test)
    corpus = [text for text in train if text not in test_texts]
    return bench.write_lines("corpus", corpus), corpus


def _compare_on_labels(bench: Bench, peers: Peers, folder: Path) -> Path:
    from sklearn.linear_model import LogisticRegression

    lines = (folder / "train.txt").read_text("utf-8").splitlines()
    _, train_texts = _split_labels(lines)
    test_labels, test_texts = _split_labels((folder / "test.txt").read_text("utf-8").splitlines())
    corpus_file, corpus = _write_corpus(bench, train_texts, test_texts)
    taught, seconds = _train(bench, corpus_file, "--teacher", bench.teacher)
    timing = f"{seconds:.0f} s"
    if not bench.is_brief:
        ratio = seconds / peers.teacher.seconds_to_read(corpus)
        timing += f"; {ratio:.2f} times the teacher's own reading"
    show("  --teacher", timing)

    samples = [_sample_examples(lines, seed) for seed in range(_NUM_SAMPLES)]
    ours = {"our table": nce_lm.load_vectors(taught).embed}
    for name, embed in (peers.for_corpus(corpus) | ours).items():
        test_vectors = embed(test_texts)
        precisions = []
        for labels, texts in map(_split_labels, samples):
            regression = LogisticRegression(C=100, max_iter=1000).fit(embed(texts), labels)
            precisions.append(regression.score(test_vectors, test_labels))
        show(f"  {name}, by regression", f"{statistics.mean(precisions):.1%}")

    for options in ([], ["--init-from", taught]):
        measure = partial(_measure_classifier, bench, folder / "test.txt", options)
        few = statistics.mean(map(measure, samples))
        label = "  classifier train" + (" --init-from" if options else "")
        show(label, f"{few:.1%}; with all the examples, {measure(lines):.1%}")
    return taught


def _split_labels(lines: list[str]) -> tuple[list[str], list[str]]:
    """Return the label and the text of lines that each start with their one label."""
    labels, texts = zip(*(line.split(" ", 1) for line in lines), strict=True)
    return list(labels), list(texts)


def _sample_examples(lines: list[str], seed: int) -> list[str]:
    lines_by_label = defaultdict(list)
    for label, line in zip(_split_labels(lines)[0], lines, strict=True):
        lines_by_label[label].append(line)
    random = np.random.default_rng(seed)
    return [
        examples[index]
        for examples in lines_by_label.values()
        for index in random.permutation(len(examples))[:_EXAMPLES_PER_LABEL]
    ]


def _measure_classifier(bench: Bench, test: Path, options: list[Any], lines: list[str]) -> float:
    folder = bench.make_folder()
    examples = bench.write_lines("examples", lines)
    run_command([*NCE_LM, "classifier", "train", examples, "--out", folder, *options])
    figures = run_for_json([*NCE_LM, "classifier", "eval", "-m", folder, test, "--no-leave-out"])
    return figures["precision_at_1"]


def _compare_on_similarity(bench: Bench, peers: Peers, folder: Path) -> Path:
    from scipy.stats import spearmanr

    train_firsts, train_seconds, _ = _read_columns(folder / "train.tsv")
    firsts, seconds, scores = _read_columns(folder / "test.tsv")
    corpus_file, corpus = _write_corpus(bench, train_firsts + train_seconds, firsts + seconds)
    for name, embed in peers.for_corpus(corpus).items():
        cosines = np.vecdot(embed(firsts), embed(seconds))
        show(f"  {name}", f"{spearmanr(cosines, list(map(float, scores))).statistic:.3f}")

    for label, options in (("no teacher", []), ("--teacher", ["--teacher", bench.teacher])):
        run_folder, _ = _train(bench, corpus_file, *options)
        result = run_for_json([*NCE_LM, "vectors", "eval", "-m", run_folder, folder / "test.tsv"])
        show(f"  nce-lm, {label}", f"{result['spearman']:.3f}")
    return run_folder


def _read_columns(path: Path) -> list[list[str]]:
    rows = [line.split("\t") for line in path.read_text("utf-8").splitlines()]
    return list(map(list, zip(*rows, strict=True)))


def _compare_on_search(bench: Bench, peers: Peers, folder: Path) -> Path:
    file = folder / "documents.jsonl"
    documents = list(map(json.loads, file.read_text("utf-8").splitlines()))
    queries = list(map(json.loads, (folder / "queries.jsonl").read_text("utf-8").splitlines()))
    texts = [document["text"] for document in documents]
    ids = np.array([document["id"] for document in documents])

    def measure(embed: Callable[[list[str]], NDArray[Any]]) -> float:
        cosines = embed([query["text"] for query in queries]) @ embed(texts).T
        rankings = ids[np.argsort(-cosines, axis=1)[:, :_RANKS]]
        return statistics.mean(map(_ndcg, rankings, (query["relevant"] for query in queries)))

    def train_and_show(label: str, *options: object) -> Path:
        run_folder, seconds = _train(bench, file, "--field", "text", *options)
        ndcg = measure(nce_lm.load_vectors(run_folder).embed)
        show(f"  nce-lm, {label}", f"{ndcg:.3f}, in {seconds:.0f} s")
        return run_folder

    for name, embed in peers.for_corpus(texts).items():
        show(f"  {name}", f"{measure(embed):.3f}")
    train_and_show("no teacher")
    train_and_show("--paired-with", "--paired-with", "title")
    taught = train_and_show("--teacher", "--teacher", bench.teacher)
    train_and_show("and then pairs", "--paired-with", "title", "--init-from", taught)
    return taught


def _ndcg(ranking: NDArray[Any], relevant: list[object]) -> float:
    discounts = 1 / np.log2(np.arange(2, len(ranking) + 2))
    return float(np.isin(ranking, relevant) @ discounts / discounts[: len(relevant)].sum())


def _compare_speeds(bench: Bench, ours: Path, model2vec_folder: Path) -> None:
    """Show the speeds from Python's strings to a matrix, each in a new process on one core."""
    assert bench.unseen_text
    with bench.unseen_text.open(encoding="utf-8") as file:
        lines = [line.strip() for line in file.readlines(_TIMED_BYTES)]
    short_lines = [sentence for line in lines for sentence in line.split(". ")]
    for label, texts in (("paragraphs", lines), ("sentences", short_lines)):
        path = bench.write_lines(label, texts)

        def measure_speed(library: str, folder: Path, path: Path = path) -> float:
            seconds = run_command([NCE_LM[0], _TIMING_PROGRAM, library, folder, path]).output
            return path.stat().st_size / float(seconds) / 1e6

        both = [
            partial(measure_speed, "nce-lm", ours),
            partial(measure_speed, "model2vec", model2vec_folder),
        ]
        our_speed, peers_speed = measure_in_turns(both, bench.limit_rounds(5))
        show(
            f"  {label}",
            f"{our_speed:.0f} MB/s; model2vec {peers_speed:.0f}; {our_speed / peers_speed:.1f}x",
        )
