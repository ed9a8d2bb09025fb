"""The word error rate of rescored n-best lists, against rescoring with KenLM's 5-gram.

The lists of --speech are in Kaldi's format. Weights are fitted on dev-clean, and then used on
dev-other. Our first model gets the time that KenLM took to build. The last row is a forward and a
reversed model together, with half an hour each.
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rapidfuzz.distance.Levenshtein import distance as edit_distance

from benchmarks import models
from benchmarks.commands import NCE_LM, run_for_json
from benchmarks.harness import Bench
from benchmarks.peers import kenlm
from benchmarks.report import show
from nce_lm.base.logarithms import LN_10
from nce_lm.io.whole_files import read_list
from nce_lm.pipelines.rescore.tuning import NbestLists

TITLE = "word error rates of rescored n-best lists, beside KenLM's and in its time to train"

_TUNING_SET = "dev-clean"
_TEST_SET = "dev-other"
_LONG_TRAINING_TIME = "30m"


class NbestFiles(NamedTuple):
    """One set's files. Each line starts with UTTERANCE-N, or in `references` with UTTERANCE."""

    hypotheses: Path
    scores: Path  # the recogniser's
    references: Path


class ScoredLists(NamedTuple):
    """One set's hypotheses, whose features are KenLM's log-probability and the number of words."""

    lists: NbestLists
    errors: np.ndarray  # in each hypothesis
    num_reference_words: int

    def word_error_rate(self, weights: np.ndarray) -> float:
        return self.errors[self.lists.best(weights)].sum() / self.num_reference_words


def run(bench: Bench) -> None:
    if not bench.nbest_folder:
        show("rescoring", "skipped: it needs --speech")
        return
    if not kenlm.is_installed():
        show("rescoring", kenlm.MISSING_MESSAGE)
        return
    peer = models.kenlm_model(bench)
    peer_gain = _rescore_with_kenlm(bench, peer)
    limit = f"{int(peer.seconds)}s"
    model = bench.train_model("--time", limit)
    _rescore_with_ours(bench, f"--time {limit}", [model.folder], peer_gain)
    both_directions = _train_both_directions(bench)
    _rescore_with_ours(bench, f"{_LONG_TRAINING_TIME} each way", both_directions, peer_gain)


def _train_both_directions(bench: Bench) -> list[Path]:
    """Train a forward and a reversed model side by side, each on half of the cores."""
    options = ["--time", _LONG_TRAINING_TIME, "--threads", max(bench.runtime.threads // 2, 1)]
    with ThreadPoolExecutor(2) as pool:
        forward = pool.submit(bench.train_model, *options)
        backward = pool.submit(bench.train_model, *options, "--reverse")
        return [forward.result().folder, backward.result().folder]


def _rescore_with_ours(bench: Bench, label: str, folders: list[Path], peer_gain: float) -> None:
    """Show the error rates with those models together, and their gain relative to KenLM's."""

    def rescore(set_name: str, *options: object) -> dict[str, Any]:
        files = _find_files(bench, set_name)
        command = [*NCE_LM, "rescore", "--format", "kaldi", files.hypotheses]
        command += ["--scores", files.scores, "--references", files.references]
        for folder in folders:
            command += ["-m", folder]
        return run_for_json([*command, *options])

    tuning = rescore(_TUNING_SET)
    weight_options = []
    for weight in np.ravel(tuning["weight"]):  # It is a number for one model, and else a list.
        weight_options += ["--weight", weight]
    test = rescore(_TEST_SET, *weight_options, f"--word-bonus={tuning['word_bonus']}")
    relative_gain = (test["wer_before"] - test["wer"]) / peer_gain
    rates = _describe_rates(tuning["wer"], test["wer"])
    show(f"nce-lm {label}", f"{rates}: {relative_gain:.2f}x KenLM's gain")


def _rescore_with_kenlm(bench: Bench, peer: kenlm.KenLm) -> float:
    """Show the error rates without and with KenLM, and return how far it lowers the test set's.

    Its weights are fitted by the same search as ours.
    """
    tuning = _score_with_kenlm(bench, peer, _TUNING_SET)
    test = _score_with_kenlm(bench, peer, _TEST_SET)
    weights = tuning.lists.fit(tuning.errors, [None, None])  # Neither weight is given.
    no_weights = np.zeros_like(weights)

    rate_before = test.word_error_rate(no_weights)
    rate_after = test.word_error_rate(weights)
    show("the recogniser alone", _describe_rates(tuning.word_error_rate(no_weights), rate_before))
    show(
        f"KenLM 5-gram, {peer.seconds:.0f} s",
        _describe_rates(tuning.word_error_rate(weights), rate_after),
    )
    return rate_before - rate_after


def _score_with_kenlm(bench: Bench, peer: kenlm.KenLm, set_name: str) -> ScoredLists:
    files = _find_files(bench, set_name)
    hypotheses = _read_kaldi_table(files.hypotheses, set_name)
    scores = _read_kaldi_table(files.scores, set_name)
    references = _read_kaldi_table(files.references, set_name)

    utterances = [key.rpartition("-")[0] for key in hypotheses]
    _, utterance_indices = np.unique(utterances, return_inverse=True)
    recogniser_scores = np.array([scores[key][0] for key in hypotheses], float)
    text = bench.write_lines("hypotheses", [" ".join(words) for words in hypotheses.values()])
    log_probs = LN_10 * np.array(peer.log10_probs(text))
    lengths = [len(words) for words in hypotheses.values()]
    features = np.array([log_probs, lengths]).T
    errors = [
        edit_distance(words, references[utterance])
        for words, utterance in zip(hypotheses.values(), utterances, strict=True)
    ]
    return ScoredLists(
        lists=NbestLists(utterance_indices, recogniser_scores, features),
        errors=np.array(errors),
        num_reference_words=sum(map(len, references.values())),
    )


def _find_files(bench: Bench, set_name: str) -> NbestFiles:
    """Find a set's files, whose names may go on with a suffix such as .gz."""
    folder = bench.nbest_folder
    assert folder
    return NbestFiles(
        hypotheses=next(folder.glob(f"{set_name}.nbest*")),
        scores=next(folder.glob(f"{set_name}.scores*")),
        references=next(folder.glob(f"{set_name}.ref*")),
    )


def _read_kaldi_table(path: Path, set_name: str) -> dict[str, list[str]]:
    """Map the first field of each line to the others."""
    rows = (line.split() for line in read_list(str(path), set_name))
    return {fields[0]: fields[1:] for fields in rows if fields}


def _describe_rates(tuning_rate: float, test_rate: float) -> str:
    return f"{_TUNING_SET} {tuning_rate:.2%}, {_TEST_SET} {test_rate:.2%}"
