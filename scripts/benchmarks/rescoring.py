"""word error rates of rescored n-best lists, beside KenLM's and in its time to train"""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from rapidfuzz.distance.Levenshtein import distance

from benchmarks import kenlm, quality
from benchmarks.harness import NCE_LM, Bench, execute, show
from nce_lm.base.units import LN_10
from nce_lm.io.lines import read_list
from nce_lm.pipelines.tuning import Lists

_FITTED, _MEASURED = "dev-clean", "dev-other"
_EACH_WAY = "30m"


def run(bench: Bench) -> None:
    if not (bench.speech and kenlm.is_installed()):
        show("rescoring", kenlm.MISSING if bench.speech else "skipped: it needs --speech")
        return
    peer = quality.peer_model(bench)
    gain = kenlms_gain(bench, peer)
    limit = f"{int(peer.seconds)}s"
    ours(bench, f"--time {limit}", gain, bench.train_model("--time", limit).report["run"])
    ours(bench, f"{_EACH_WAY} each way", gain, *both_ways(bench))


def both_ways(bench: Bench) -> list[str]:
    """Side by side, each on half of the cores."""
    options = "--time", _EACH_WAY, "--threads", max(bench.runtime.threads // 2, 1)
    with ThreadPoolExecutor(2) as pool:
        trained = pool.map(lambda more: bench.train_model(*options, *more), ([], ["--reverse"]))
        return [x.report["run"] for x in trained]


def ours(bench: Bench, label: str, peers_gain: float, *runs: object) -> None:
    def rescore(name: str, *options: object) -> dict:
        nbest, scores, references = _files(bench, name)
        files = nbest, "--scores", scores, "--references", references
        models = (x for run in runs for x in ("-m", run))
        command = [*NCE_LM, "rescore", "--format", "kaldi", *files, *models, *options, "--json"]
        return json.loads(execute(command).output)

    fitted = rescore(_FITTED)
    weights = (x for weight in np.ravel(fitted["weight"]) for x in ("--weight", weight))
    measured = rescore(_MEASURED, *weights, f"--word-bonus={fitted['word_bonus']}")
    ratio = (measured["wer_before"] - measured["wer"]) / peers_gain
    show(f"nce-lm {label}", f"{_rates(fitted['wer'], measured['wer'])}: {ratio:.2f}x KenLM's gain")


def kenlms_gain(bench: Bench, peer: kenlm.KenLm) -> float:
    """Its weights are fitted by the same search as ours."""
    sets = []
    for name in (_FITTED, _MEASURED):
        nbest, scores, truths = (
            {key: words for key, *words in filter(None, map(str.split, read_list(str(path), name)))}
            for path in _files(bench, name)
        )
        utterances = [key.rpartition("-")[0] for key in nbest]
        log_probs = peer.log10_probs(bench.write("hypotheses", [*map(" ".join, nbest.values())]))
        lists = Lists(
            np.unique(utterances, return_inverse=True)[1],
            np.array([scores[key][0] for key in nbest], float),
            np.array([LN_10 * np.array(log_probs), [*map(len, nbest.values())]]).T,
        )
        errors = np.array([*map(distance, nbest.values(), map(truths.get, utterances))])
        sets.append((lists, errors, sum(map(len, truths.values()))))
    weights = sets[0][0].fit(sets[0][1], [None, None])
    before, after = (
        [errors[lists.best(x)].sum() / words for lists, errors, words in sets]
        for x in (0 * weights, weights)
    )
    show("the recogniser alone", _rates(*before))
    show(f"KenLM 5-gram, {peer.seconds:.0f} s", _rates(*after))
    return before[1] - after[1]


def _files(bench: Bench, name: str) -> list[Path]:
    return [next(bench.speech.glob(f"{name}.{kind}*")) for kind in ("nbest", "scores", "ref")]


def _rates(fitted: float, measured: float) -> str:
    return f"{_FITTED} {fitted:.2%}, {_MEASURED} {measured:.2%}"
