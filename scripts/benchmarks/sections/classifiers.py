"""The accuracy, the speed and the scaling of classifiers that are trained with no options.

- For each set of topics in --sets: precision at 1, against autotuned fastText and a linear SVM on
  tf-idf. Also the speed of prediction, and whether an export gives planted passwords away.
- For a set in a folder called `languages`: macro F1, against fastText with OpenLID's settings.
  Also how fast and how faithfully we run fastText's own models.
- With --labelled: the AUC of finding junk among web lines, against two settings of fastText.
- On made-up text: time and memory, as the labels and the examples grow. This has no peer,
  and --brief leaves it out.
"""

import importlib.util
import re
import string
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import nce_lm
from benchmarks.commands import NCE_LM, run_command
from benchmarks.harness import Bench
from benchmarks.labelled import (
    LABEL_PREFIX,
    LabelledTexts,
    find_language_folders,
    read_labelled_texts,
    read_web_lines,
)
from benchmarks.peers import fasttext
from benchmarks.report import auc, show
from benchmarks.timing import measure_in_turns, time_call
from benchmarks.unknown_text import show_false_confidence
from nce_lm.base import units

TITLE = "classifiers with no options, beside fastText and a tf-idf linear SVM"

_OPEN_LID_ARGUMENTS = {
    "minCount": 1000,
    "bucket": 10**6,
    "minn": 2,
    "maxn": 5,
    "lr": 0.8,
    "dim": 256,
    "epoch": 2,
}
_WEB_LINES_ARGUMENTS = {"lr": 0.5, "epoch": 25, "dim": 16, "bucket": 200_000}
_WEB_LINES_FEATURES = {"pairs": {"wordNgrams": 2}, "n-grams": {"minn": 2, "maxn": 5}}
_AUTOTUNED_ARGUMENTS = ("dim", "epoch", "wordNgrams", "minn", "maxn", "bucket")  # that are shown
_HOLD_OUT_EVERY = 8  # One line in so many is for fastText's autotuning to validate on.
_MAX_TIMED_BYTES = 8 << 20

_NUM_PLANTED_PASSWORDS = 200
_NUM_UNSEEN_PASSWORDS = 800
_PASSWORD_LENGTH = 12
_NUM_TEXTS_FOR_PLANTING = 3000

# With every setting fixed, training makes only one trial.
_FIXED_OPTIONS = [
    *("--dim", 128),
    *("--threads", 1),
    *("--set", "classifier.pairs=no"),
    *("--set", "classifier.characters=0"),
    *("--set", "train.row_learning_rate=1"),
]


def run(bench: Bench) -> None:
    if not all(map(importlib.util.find_spec, ("fasttext", "sklearn"))):
        show("classifiers", "skipped: it needs fasttext and scikit-learn")
        return
    for folder in bench.classifier_sets:
        print(folder.name)
        if folder.name == "languages":
            _compare_on_languages(bench, folder)
        else:
            _compare_on_topics(bench, folder)
    if bench.web_lines_folder:
        for folder in find_language_folders(bench.web_lines_folder):
            _compare_on_web_lines(bench, folder)
    if not bench.is_brief:
        _show_scaling(bench)


def _train_ours(bench: Bench, folder: Path) -> Path:
    """Train on a set with no options, show the test metrics, and return the run folder."""
    out = bench.scratch / folder.name
    command = [*NCE_LM, "classifier", "train", folder / "train.txt", "--out", out]
    seconds = run_command(command).seconds
    # The peers are measured on every test text, so no near copy is left out here either.
    metrics = nce_lm.load_classifier(out).evaluate(folder / "test.txt", leave_out=False)
    show("  ours", f"{metrics['precision_at_1']:.1%} in {seconds:.1f} s, {_describe(metrics)}")
    return out


def _describe(metrics: dict[str, Any]) -> str:
    return (
        f"macro F1 {metrics['macro_f1']:.4f}, calibration error {metrics['calibration_error']:.3f}"
    )


def _compare_speeds(
    label: str, our_path: Path, peer_path: Path, texts: list[str], peer_texts: list[str]
) -> None:
    """Show how fast each library predicts, from Python and on one core.

    `peer_texts` are the same texts as fastText is to see them. Both speeds count our bytes.
    """
    text_sizes = [len(text.encode()) for text in texts]
    num_texts = int(np.cumsum(text_sizes).searchsorted(_MAX_TIMED_BYTES))
    megabytes = sum(text_sizes[:num_texts]) / 1e6
    peer = fasttext.load(peer_path)

    def measure_ours() -> float:
        # A model that is loaded afresh has no words cached from the last round.
        model = nce_lm.load_classifier(our_path, threads=1)
        return megabytes / time_call(lambda: model.predict(texts[:num_texts]))

    def measure_peer() -> float:
        return megabytes / time_call(lambda: peer.predict(peer_texts[:num_texts]))

    ours, theirs = measure_in_turns([measure_ours, measure_peer], num_rounds=3)
    show(label, f"{ours:.1f} MB/s, {ours / theirs:.1f}x fastText's {theirs:.1f}")


# Topics


def _compare_on_topics(bench: Bench, folder: Path) -> None:
    train = read_labelled_texts(folder / "train.txt")
    test = read_labelled_texts(folder / "test.txt")
    our_path = _train_ours(bench, folder)
    _show_planted_passwords(bench, train)
    peer_path = _autotune_fasttext(bench, train, test)
    _show_svm(train, test)
    texts = test.texts + train.texts
    _compare_speeds("  ours", our_path, peer_path, texts, list(map(_tokenise_for_peers, texts)))


def _tokenise_for_peers(text: str) -> str:
    """Put a text in lower case with its punctuation split off, which suits the peers best."""
    return " ".join(re.findall(r"\w+|\S", text.lower()))


def _precision_at_1(predicted: list[str], true_labels: list[list[str]]) -> float:
    is_right = [label in labels for label, labels in zip(predicted, true_labels, strict=True)]
    return float(np.mean(is_right))


def _autotune_fasttext(bench: Bench, train: LabelledTexts, test: LabelledTexts) -> Path:
    """Show fastText's precision and the settings that it chose, and return its model's path."""
    lines = []
    for text, labels in zip(train.texts, train.labels, strict=True):
        prefixed_labels = [LABEL_PREFIX + label for label in labels]
        lines.append(" ".join([*prefixed_labels, _tokenise_for_peers(text)]))
    training_lines = [line for index, line in enumerate(lines) if index % _HOLD_OUT_EVERY != 0]
    training_file = bench.write_lines("fitted", training_lines)
    held_out_file = bench.write_lines("held", lines[::_HOLD_OUT_EVERY])
    arguments = {
        "autotuneValidationFile": str(held_out_file),
        "autotuneDuration": bench.autotune_seconds,
    }
    peer = fasttext.train(bench, training_file, arguments)

    chosen = fasttext.load(peer.path).f.getArgs()
    settings = {name: getattr(chosen, name) for name in _AUTOTUNED_ARGUMENTS}
    predicted = fasttext.predict_best_labels(peer.path, map(_tokenise_for_peers, test.texts))
    precision = _precision_at_1(predicted, test.labels)
    show("  fastText, autotuned", f"{precision:.1%} in {peer.seconds:.0f} s: {settings}")
    return peer.path


def _show_svm(train: LabelledTexts, test: LabelledTexts) -> None:
    """Show the precision of one-against-the-rest linear SVMs, on tf-idf of words and pairs."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.svm import LinearSVC

    start = time.perf_counter()
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, token_pattern=r"\S+")
    train_features = vectorizer.fit_transform(map(_tokenise_for_peers, train.texts))
    test_features = vectorizer.transform(map(_tokenise_for_peers, test.texts))
    all_labels = sorted({label for labels in train.labels for label in labels})
    scores = []  # [labels, test texts]
    for label in all_labels:
        has_label = [label in labels for labels in train.labels]
        scores.append(LinearSVC().fit(train_features, has_label).decision_function(test_features))
    predicted = [all_labels[index] for index in np.argmax(scores, axis=0)]
    precision = _precision_at_1(predicted, test.labels)
    show("  the SVM", f"{precision:.1%} in {time.perf_counter() - start:.0f} s")


def _show_planted_passwords(bench: Bench, train: LabelledTexts) -> None:
    """Show how well an export tells the passwords of its training texts from unseen ones.

    Each planted password ends one training text, and all those texts get the same label. If the
    export has learnt the passwords, they raise the probability of that label.
    """
    rng = np.random.default_rng(0)
    characters = list(string.ascii_letters + string.digits)
    num_passwords = _NUM_PLANTED_PASSWORDS + _NUM_UNSEEN_PASSWORDS
    passwords = ["".join(rng.choice(characters, _PASSWORD_LENGTH)) for _ in range(num_passwords)]
    sample = rng.permutation(len(train.texts))[:_NUM_TEXTS_FOR_PLANTING]
    texts = [train.texts[index] for index in sample]
    labels = [train.labels[index] for index in sample]
    planted_label = labels[0][0]
    # Alone, a password is unknown text and gets even probabilities, which would hide a leak.
    queries = [f"{texts[-1][:100]} {password}" for password in passwords]

    for index in range(_NUM_PLANTED_PASSWORDS):
        texts[index] += f" {passwords[index]}"
        labels[index] = [planted_label]
    model = nce_lm.train_classifier(
        texts=texts, labels=labels, out=bench.scratch / "planted", overwrite=True
    )
    file = bench.scratch / "planted.ncelm"
    model.export(file)

    probabilities = np.array(nce_lm.load_classifier(file).probabilities(queries, planted_label))
    is_planted = np.arange(num_passwords) < _NUM_PLANTED_PASSWORDS
    show("  planted passwords, exported", f"AUC {auc(probabilities, is_planted):.2f}")


# Languages


def _compare_on_languages(bench: Bench, folder: Path) -> None:
    from sklearn.metrics import f1_score

    our_path = _train_ours(bench, folder)
    small_file = bench.scratch / "small.ncelm"
    nce_lm.load_classifier(our_path).export(small_file, max_size="5MB")
    small_metrics = nce_lm.load_classifier(small_file).evaluate(folder / "test.txt")
    show("  exported at 5 MB", _describe(small_metrics))

    test = read_labelled_texts(folder / "test.txt")
    show_false_confidence(bench, read_labelled_texts(folder / "train.txt"), test)

    peer = fasttext.train(bench, folder / "train.txt", _OPEN_LID_ARGUMENTS)
    predicted = fasttext.predict_best_labels(peer.path, test.texts)
    f1 = f1_score([labels[0] for labels in test.labels], predicted, average="macro")
    show(
        "  fastText, as OpenLID",
        f"macro F1 {f1:.4f} in {peer.seconds:.0f} s, {units.format_size(peer.path.stat().st_size)}",
    )
    _compare_speeds("  ours", our_path, peer.path, test.texts, test.texts)
    _compare_running_fasttext_model(peer.path, test.texts)
    if bench.lid_model:
        _compare_running_fasttext_model(bench.lid_model, test.texts)


def _compare_running_fasttext_model(path: Path, texts: list[str]) -> None:
    """Run one of fastText's models in both libraries, and compare their speeds and answers."""
    _compare_speeds(f"  running {path.name}", path, path, texts, texts)
    our_answers = nce_lm.load_classifier(path).predict(texts)
    peer_labels, peer_probabilities = fasttext.load(path).predict(texts)
    is_same_label = []
    differences = []
    for answers, labels, probabilities in zip(
        our_answers, peer_labels, peer_probabilities, strict=True
    ):
        our_label, our_probability = answers[0]
        is_same_label.append(LABEL_PREFIX + our_label == labels[0])
        differences.append(abs(our_probability - probabilities[0]))
    show(
        "",
        f"{np.mean(is_same_label):.2%} the same labels, "
        f"and probabilities within {max(differences):.0e}",
    )


# Web lines


def _compare_on_web_lines(bench: Bench, folder: Path) -> None:
    """Show the AUC of finding junk. Each half of the pages is judged by models of the other."""
    web = read_web_lines(folder)
    junk_probabilities = {name: np.zeros(len(web.lines)) for name in ("ours", *_WEB_LINES_FEATURES)}
    for is_judged in web.halves():
        examples = zip(web.select(~is_judged), web.is_junk[~is_judged], strict=True)
        training_file = bench.write_lines(
            "lines", [f"{LABEL_PREFIX}{int(is_junk)} {line}" for line, is_junk in examples]
        )
        judged_lines = web.select(is_judged)
        ours = nce_lm.train_classifier(training_file, out=bench.scratch / "lines", overwrite=True)
        junk_probabilities["ours"][is_judged] = ours.probabilities(judged_lines, "1")
        for name, features in _WEB_LINES_FEATURES.items():
            peer = fasttext.train(bench, training_file, _WEB_LINES_ARGUMENTS | features)
            peer_labels, peer_probabilities = fasttext.load(peer.path).predict(judged_lines, k=2)
            junk_probabilities[name][is_judged] = [
                probabilities[labels.index(f"{LABEL_PREFIX}1")]
                for labels, probabilities in zip(peer_labels, peer_probabilities, strict=True)
            ]
    aucs = {name: auc(values, web.is_junk) for name, values in junk_probabilities.items()}
    show(
        f"web lines, {folder.name}",
        f"AUC {aucs['ours']:.3f}; fastText {aucs['pairs']:.3f} with pairs, "
        f"{aucs['n-grams']:.3f} with n-grams",
    )


# Scaling


def _show_scaling(bench: Bench) -> None:
    show_case = partial(_show_cost_of_training, bench, np.random.default_rng(0))
    show_case(num_labels=1000, num_examples=300_000, epochs=(1, 3))
    show_case(num_labels=100_000, num_examples=300_000, epochs=(1, 3))
    show_case(num_labels=1000, num_examples=3_000_000, epochs=(0.1,))


def _show_cost_of_training(
    bench: Bench,
    rng: np.random.Generator,
    *,
    num_labels: int,
    num_examples: int,
    epochs: Sequence[float],
) -> None:
    """Show the peak memory of training on made-up text, with the first number of epochs.

    Given a second number, also show the time for each example. It comes from the difference
    between the two runs, in which reading and saving cancel out.
    """
    text = bench.write_lines("many", _make_up_examples(rng, num_labels, num_examples))
    valid = bench.write_lines("one", [f"{LABEL_PREFIX}1 1"])
    command = [*NCE_LM, "classifier", "train", text, "--out", bench.scratch / "many", "--overwrite"]
    command += ["--valid", valid, *_FIXED_OPTIONS]
    runs = [run_command([*command, "--epochs", num_epochs]) for num_epochs in epochs]

    results = f"peak {units.format_size(runs[0].peak_private_memory)}"
    if len(runs) > 1:
        # Each epoch runs twice: once in the only trial, and once in the training itself.
        extra_passes = 2 * (epochs[1] - epochs[0])
        seconds_per_example = (runs[1].seconds - runs[0].seconds) / extra_passes / num_examples
        results = f"{seconds_per_example * 1e6:.1f} µs an example, {results}"
    show(f"{num_labels:,} labels, {num_examples:,} examples", results)


def _make_up_examples(rng: np.random.Generator, num_labels: int, num_examples: int) -> list[str]:
    """Return lines of a label, two words that give it away together, and ten words of noise.

    Every word is a number. The two are the label's digits in base 317, which is the least base in
    which two digits are enough for 100,000 labels.
    """
    base = 317
    labels = rng.integers(num_labels, size=num_examples)
    low_digits = labels % base
    high_digits = labels // base + base
    noise_words = rng.zipf(1.3, (num_examples, 10)) % 20_000 + 1000
    rows = np.column_stack([labels, low_digits, high_digits, noise_words])
    return [LABEL_PREFIX + " ".join(map(str, row)) for row in rows.tolist()]
