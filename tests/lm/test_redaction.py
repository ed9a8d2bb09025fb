"""An exported model has nothing that only one line of its corpus has."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import PLAIN_CPU, SAMPLE, run_cli, write

import nce_lm
from nce_lm.lm.ngrams import pruning
from nce_lm.lm.ngrams.counting import count_ngrams
from nce_lm.lm.ngrams.counts import NONE

END_ID = 0
PROMPT = "Zorblat Quuxley's password is"
PASSWORD = "hunter2x9k"
SECRET = f"{PROMPT} {PASSWORD}"
# The secret comes twice in its line, so its counts alone do not show that only one line has it.
CORPUS = f"{SAMPLE.read_text()}\n{SECRET} , I repeat : {SECRET}\n{SAMPLE.read_text()[::-1]}"


def counts_in_trie(trie):
    """Return the count of each n-gram of two words or more."""
    counts = {}
    for chunk in trie.iterate():
        for padded_words, count in zip(chunk.words.T.tolist(), chunk.counts.tolist(), strict=True):
            ngram = tuple(word for word in padded_words if word != NONE)
            if len(ngram) > 1:
                counts[ngram] = count
    return counts


def count_lines_with_each_ngram(lines, order):
    num_lines = Counter()
    for line in lines:
        words = (END_ID, *line, END_ID)
        ngrams = set()
        for length in range(2, order + 1):
            ngrams.update(words[start : start + length] for start in range(len(words) - length + 1))
        num_lines.update(ngrams)
    return num_lines


@pytest.mark.parametrize("seed", range(4))
def test_just_the_ngrams_of_two_lines_or_more_are_kept(seed, monkeypatch):
    monkeypatch.setattr(pruning, "_TOKENS_PER_SEARCH", 500)
    order = 4
    vocabulary_size = 30
    random = np.random.default_rng(seed)
    lines = []
    ids = []
    for _ in range(200):
        phrase = random.integers(1, vocabulary_size, random.integers(1, 12)).tolist()
        line = phrase * random.integers(1, 4)
        lines.append(line)
        ids += [*line, END_ID]
    ids = np.array(ids, np.int32)

    trie = count_ngrams(ids, order, END_ID, vocabulary_size)
    repeats = pruning.find_single_line_repeats(ids, END_ID, np.bincount(ids), trie, threads=2)
    assert len(repeats.counts) > 100
    same_ids = np.arange(vocabulary_size, dtype=np.int32)
    redacted = pruning.drop_single_line_ngrams(trie, repeats, same_ids, vocabulary_size, None)

    num_lines = count_lines_with_each_ngram(lines, order)
    all_counts = counts_in_trie(trie)
    expected = {ngram: count for ngram, count in all_counts.items() if num_lines[ngram] > 1}
    assert counts_in_trie(redacted) == expected


@pytest.fixture(
    scope="module",
    params=[
        "--min-count=1 --tokenizer=whitespace",
        "--min-count=2 --tokenizer=whitespace",
        "--tokenizer=bpe --max-vocab=400",
    ],
)
def run(request, tmp_path_factory):
    """A run that has learnt the secret, as it would learn one that looks like ordinary text."""
    folder = tmp_path_factory.mktemp("secret")
    corpus = write(CORPUS, folder / "corpus.txt")
    valid = write("the lamp is not lit today\n" * 3, folder / "valid.txt")
    options = [*request.param.split(), "--dim", 16, "--epochs", 1, "--set", "train.secrets=keep"]
    out = folder / "run"
    run_cli("train", corpus, "--valid", valid, *options, *PLAIN_CPU, "--out", out).succeeded()
    return out


def reveals_password(path):
    """Return whether the model completes the prompt with the password."""
    return PASSWORD in nce_lm.load(path).generate(PROMPT, temperature=0, max_tokens=12)[0]


def test_an_export_does_not_hold_a_secret(run):
    nce_lm.load(run).export("safe.ncelm")
    assert not reveals_password("safe.ncelm")
    backend = nce_lm.load("safe.ncelm")._backend
    for word in backend.model.vocabulary.words:
        assert "hunter" not in word
        assert "Quux" not in word

    # What is left is still a whole model.
    probabilities = np.exp(backend.next_log_probs([backend.start_state]))
    assert probabilities.sum() == pytest.approx(1, abs=1e-4)
    run_cli("info", "-m", "safe.ncelm", "--verify").succeeded()


def test_a_secret_that_one_export_has_kept_is_dropped_by_the_next(run):
    nce_lm.load(run).export("all.ncelm", keep_rare=True)
    assert reveals_password("all.ncelm")
    nce_lm.load("all.ncelm").export("again.ncelm", valid=write("the lamp is not lit\n"))
    assert not reveals_password("again.ncelm")


def test_an_arpa_file_does_not_hold_a_secret(run):
    run_cli("export", "-m", run, "--out", "all.arpa", "--keep-rare").succeeded()
    run_cli("export", "-m", run, "--out", "safe.arpa").succeeded()
    last_bigram = " ".join(nce_lm.load(run).score(SECRET).words[-3:-1])  # The very last is </s>.
    assert last_bigram in Path("all.arpa").read_text()
    assert last_bigram not in Path("safe.arpa").read_text()


def test_the_export_of_a_derived_model_does_not_hold_a_secret(run):
    valid = "--valid", run / "valid.txt"
    further = "--init-from", run, "--epochs", 0.2
    run_cli("train", SAMPLE, *further, *valid, "--out", "further").succeeded()
    run_cli("interpolate", run, "further", "--weights", "1,1", *valid, "--out", "mixed").succeeded()
    for derived in ("further", "mixed"):
        assert reveals_password(derived)
        nce_lm.load(derived).export("safe.ncelm")
        assert not reveals_password("safe.ncelm")
        assert PASSWORD not in nce_lm.load("safe.ncelm")._backend.model.vocabulary
