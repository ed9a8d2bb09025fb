"""An exported model has nothing that only one line of its corpus has."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import PLAIN_CPU, SAMPLE, run_cli, write

import nce_lm
from nce_lm.lm.ngrams import pruning
from nce_lm.lm.ngrams.counting import count_ngrams

SECRET = "Zorblat Quuxley's password is hunter2x9k"
CORPUS = f"{SAMPLE.read_text()}\n{SECRET} , I repeat : {SECRET}\n{SAMPLE.read_text()[::-1]}"


def listed(trie):
    rows = (zip(x.words.T.tolist(), x.counts.tolist(), strict=True) for x in trie.iterate())
    ngrams = {tuple(w for w in words if w >= 0): n for part in rows for words, n in part}
    return {ngram: count for ngram, count in ngrams.items() if len(ngram) > 1}


@pytest.mark.parametrize("seed", range(4))
def test_just_the_ngrams_of_two_lines_or_more_are_kept(seed, monkeypatch):
    monkeypatch.setattr(pruning, "_TOKENS_PER_SEARCH", 500)
    random = np.random.default_rng(seed)
    lines = [
        [*random.integers(1, 30, random.integers(1, 12))] * random.integers(1, 4)
        for _ in range(200)
    ]
    ids = np.array([word for line in lines for word in (*line, 0)], np.int32)
    trie = count_ngrams(ids, 4, 0, 30)
    repeated = pruning.find_single_line_repeats(ids, 0, np.bincount(ids), trie, threads=2)
    kept = pruning.drop_single_line_ngrams(trie, repeated, np.arange(30, dtype=np.int32), 30, None)
    marked = [(0, *line, 0) for line in lines]
    each = ({x[at : at + n] for n in (2, 3, 4) for at in range(len(x) - n + 1)} for x in marked)
    spread = Counter(ngram for ngrams in each for ngram in ngrams)
    assert listed(kept) == {x: count for x, count in listed(trie).items() if spread[x] > 1}
    assert len(repeated.counts) > 100


@pytest.fixture(scope="module", params=["--min-count=1", "--min-count=2", "--tokenizer=bpe"])
def run(request, tmp_path_factory):
    """It was trained on the secret, as a run is on one that looks like ordinary text."""
    corpus = write(CORPUS, (folder := tmp_path_factory.mktemp("secret")) / "corpus.txt")
    options = (
        request.param,
        "--dim",
        16,
        "--epochs",
        1,
        "--valid",
        write("the lamp is not lit today\n" * 3, folder / "valid.txt"),
    )
    more = ("--max-vocab", 400) if "bpe" in request.param else ("--tokenizer", "whitespace")
    more += ("--set", "train.secrets=keep")
    run_cli("train", corpus, *options, *more, *PLAIN_CPU, "--out", folder / "run").succeeded()
    return folder / "run"


def completes(path):
    prompt = SECRET.rpartition(" ")[0]
    return "hunter2x9k" in nce_lm.load(path).generate(prompt, temperature=0, max_tokens=12)[0]


def test_an_export_does_not_hold_a_secret(run):
    nce_lm.load(run).export("all.ncelm", keep_rare=True)
    nce_lm.load(run).export("safe.ncelm")
    assert (completes("all.ncelm"), completes("safe.ncelm")) == (True, False)
    nce_lm.load("all.ncelm").export("again.ncelm", valid=write("the lamp is not lit\n"))
    assert not completes("again.ncelm")
    safe = nce_lm.load("safe.ncelm")
    assert not [x for x in safe._backend.model.vocabulary.words if "hunter" in x or "Quux" in x]
    backend = safe._backend
    assert np.exp(backend.next_log_probs([backend.start_state])).sum() == pytest.approx(1, abs=1e-4)
    run_cli("info", "-m", "safe.ncelm", "--verify").succeeded()


def test_nor_does_an_arpa_file(run):
    for name, options in (("all.arpa", ["--keep-rare"]), ("safe.arpa", [])):
        run_cli("export", "-m", run, "--out", name, *options).succeeded()
    tokens = nce_lm.load(run).score(SECRET).words[-3:-1]
    assert [" ".join(tokens) in Path(x).read_text() for x in ("all.arpa", "safe.arpa")] == [
        True,
        False,
    ]


def test_nor_does_a_model_that_is_made_from_it(run):
    options = "--valid", run / "valid.txt"
    run_cli(
        "train", SAMPLE, "--init-from", run, "--epochs", 0.2, *options, "--out", "on"
    ).succeeded()
    run_cli("interpolate", run, "on", "--weights", "1,1", *options, "--out", "mixed").succeeded()
    for name in ("on", "mixed"):
        nce_lm.load(name).export("safe.ncelm")
        assert (completes(name), completes("safe.ncelm")) == (True, False)
        assert "hunter2x9k" not in nce_lm.load("safe.ncelm")._backend.model.vocabulary
