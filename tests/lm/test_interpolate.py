"""Mixtures of whole models, and `--add-words`: the two ways to adapt to a domain."""

import gzip
import json
import math
import pickle
import shutil
import sys
from pathlib import Path

import kenlm
import numpy as np
import pytest
from arpa_files import assert_valid, perplexity
from helpers import ROOT, SAMPLE, TINY, run_cli, same_weights, stopping_after, walked, write

import nce_lm
from nce_lm.lm.mixing.weights import fit_weights

STORED = ROOT / "tests/stored"
LINES = ["the keeper w1 of w2 w3", "w1 w2 w4", "the oops <unk> sea", ""]
ARPA = """\\data\\
ngram 1=5
ngram 2=1

\\1-grams:
-1 <unk> 0
-99 <s> -0.5740313
-0.69897 </s> 0
-0.39794 W1 0
-0.5228787 W2 0

\\2-grams:
-0.0757207 <s> W1

\\end\\
"""


def arpa(name="lm.arpa", case=str.lower):
    rows = (x.replace(" ", "\t") if x[:1] == "-" else x for x in ARPA.split("\n"))
    return write("\n".join(rows).replace("<s>\tW", "<s> W").replace("W", case("W")), name)


def mix(*arguments):
    return run_cli("interpolate", *arguments, "--out", "mixed", "--json")


@pytest.fixture
def both(chain, sample_run):
    """Text of two domains."""
    return write(chain.text(12, 9) + (sample_run() / "valid.txt").read_text(), "both.txt")


def assert_sums_to_one(model):
    words = [word for word, _ in model.next_words(count=10**6)]
    for prefix in ("", "the", "w1 oops"):
        chances = dict(model.next_words(prefix, len(words)))
        assert sum(chances.values()) == pytest.approx(1, abs=1e-4)
        others = [x for x in words if x != "</s>"]
        scores = model.score([f"{prefix} {x}" for x in others], log_z="exact")
        expected = [math.exp(score.token_log_probs[-2]) for score in scores]
        assert [chances[x] for x in others] == pytest.approx(expected, rel=1e-3)
    for line in LINES:
        assert walked(model, line) == pytest.approx(model.score(line).token_log_probs, abs=1e-4)


def test_fitted_weights_are_the_likeliest():
    log_probs = np.log(np.random.default_rng(0).dirichlet([1, 1.3], 500).T)
    grid = np.linspace(0, 1, 2001)
    likelihoods = np.log(np.array([grid, 1 - grid]).T @ np.exp(log_probs)).sum(1)
    assert fit_weights(log_probs)[0] == pytest.approx(grid[likelihoods.argmax()], abs=2e-3)


def test_a_mixture_beats_its_parts_and_serves_every_command(both, trained, sample_run):
    parts = [shutil.copytree(trained, "one"), shutil.copytree(sample_run("--arch=gru"), "other")]
    report = mix(*parts, "--valid", both).json()
    assert report["valid"]["perplexity"] < min(
        nce_lm.load(x).evaluate(both).perplexity for x in parts
    )
    assert report["valid"]["perplexity"] < min(report["perplexities"])
    for part in parts:
        shutil.rmtree(part)
    moved = Path("mixed").rename("moved")
    assert_sums_to_one(model := pickle.loads(pickle.dumps(nce_lm.load(moved))))
    assert run_cli("eval", "-m", moved, "--json").json() == pytest.approx(report["valid"])
    assert "is a mixture" in run_cli("info", "-m", moved, "--verify").succeeded().out
    assert [x["weight"] for x in model.info()["parts"]] == report["weights"]
    assert run_cli("filter", "-m", moved, both, "--keep", "50%").succeeded().out
    words = " ".join(model.generate(count=20, seed=0)).split()
    assert {"the", "w1"} <= set(words)
    run_cli("score", "-m", moved, both, "--leave-out").refused(2, "is a mixture")
    run_cli("train", both, "--init-from", moved).refused(1, "holds a mixture")
    run_cli("vectors", "export", "-m", moved).refused(1, "is a mixture")
    (moved / "part-1.ncelm").write_bytes((moved / "part-2.ncelm").read_bytes())
    run_cli("score", "-m", moved, both).refused(1, "part-1.ncelm is damaged")


def test_with_one_vocabulary_it_is_the_weighted_mean(sample_run):
    parts = sample_run(), sample_run("--arch=log-bilinear")
    assert "divided" in mix(*parts, "--weights", "3,1").succeeded().err
    line = "the keeper oops of the sea"
    one, other, mixed = (
        np.exp(nce_lm.load(x).score(line).token_log_probs) for x in (*parts, "mixed")
    )
    np.testing.assert_allclose(mixed, 0.75 * one + 0.25 * other, rtol=1e-5)


def test_a_mixture_can_be_exported(both, trained):
    valid = mix(trained, STORED / "v4-counts", "--valid", both).json()["valid"]["perplexity"]
    whole = nce_lm.load("mixed").export("whole.ncelm", keep_rare=True)
    assert nce_lm.load("whole.ncelm").evaluate(both).perplexity == pytest.approx(valid, rel=0.02)
    small = nce_lm.load("mixed").export(
        "small.ncelm", max_size=whole["bytes"] - 2000, keep_rare=True
    )
    assert small["bytes"] <= whole["bytes"] - 2000
    assert_sums_to_one(nce_lm.load("small.ncelm"))
    facts = nce_lm.load("mixed").export("model.arpa")
    assert perplexity(assert_valid(), both) == pytest.approx(facts["perplexity"], rel=1e-4)
    assert facts["perplexity"] < 1.3 * valid


@pytest.mark.parametrize("name", ["lm.arpa", "lm.arpa.gz", STORED / "lm.kenlm"], ids=str)
def test_a_part_may_be_kenlms(name, sample_run):
    write(gzip.compress(arpa().read_bytes()), "lm.arpa.gz")
    mix(sample_run(), name, "--weights", 0, "--weights", 1).succeeded()
    expected = kenlm.Model("lm.arpa").score("w1 w2 w1")
    assert nce_lm.load("mixed").score("w1 w2 w1").log10_prob == pytest.approx(expected)
    mix(sample_run(), name, "--valid", write("w1 w2\nthe sea\n")).succeeded()
    assert_sums_to_one(nce_lm.load("mixed"))
    run_cli("export", "-m", "mixed", "--out", "m.ncelm").refused(2, "only KenLM reads")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "change",
    [
        lambda x: "Made by a tool.\nIt begins at \\data\\\n\\2-grams:\np_2 wd_1 wd_2\n\n" + x,
        lambda x: x.replace("\t", " ").replace("=", "= ") + "The end.\n",
        lambda x: "\ufeff" + x.replace("\n", "\r\n"),
    ],
    ids=["comment", "spaces", "windows"],
)
def test_other_tools_arpa_files_give_the_same_mixture(change, pack, trained):
    scores = []
    for path in (arpa(), write(pack(change(arpa().read_text()).encode()), "other.arpa")):
        mix(trained, path, "--weights", "0.5,0.5").succeeded()
        scores.append(((model := nce_lm.load("mixed")).tokens, model.score(LINES)))
    assert scores[0] == scores[1]


def test_parts_that_cannot_be_mixed_are_told_why(sample_run, trained, monkeypatch):
    def refused(other, status, *phrases, first=trained):
        mix(first, other, "--weights", "0.5,0.5").refused(status, *phrases)
        assert not Path("mixed").exists()

    refused(sample_run("--tokenizer=bpe"), 2, "different tokens", "--tokenizer whitespace")
    refused(sample_run("--reverse"), 2, "from its end")
    refused(arpa("upper.arpa", str.upper), 2, "letter cases")
    refused(arpa(), 2, "subwords", first=sample_run("--tokenizer=bpe"))
    refused(SAMPLE, 1, "is not a model")
    refused(STORED / "vectors-v5", 1, "word vectors")
    for pack in (bytes, gzip.compress):
        refused(write(pack(arpa().read_bytes()[:-30]), "cut.arpa"), 1, "cut.arpa is damaged")
    for piece in ("▁w1", "Ġw1", "w@@", "##w"):
        refused(write(arpa().read_text().replace("w1", piece), "x.arpa"), 2, "second subwords")
    refused(write(arpa().read_text().replace("w", ""), "x.arpa"), 2, "second characters")
    monkeypatch.setitem(sys.modules, "kenlm", None)
    refused(arpa(), 1, "pip install ufal-kenlm")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("", "--valid"),
        ("--weights 1", "one for each"),
        ("--weights 1,-1", "0 or more"),
        ("--weights 1,nan", "finite"),
        ("--weights 1,x", "give numbers"),
    ],
)
def test_bad_weights_are_refused(options, reason, trained):
    mix(trained, STORED / "v5-counts", *options.split()).refused(2, reason)


def test_only_a_mixture_is_replaced(trained):
    shutil.copytree(trained, "mixed")
    mix("mixed", STORED / "v5-counts", "--weights", "1,0").refused(2, "is no mixture")
    assert nce_lm.load("mixed").info()["finished"]


@pytest.fixture
def with_new_words(chain):
    text = chain.text(300, 4).replace("w1", "new").replace("w2", "newer")
    return write(text + "once\n"), "--valid", write(text[:300].rpartition("\n")[0], "valid.txt")


def test_added_words_are_learnt_and_the_old_ones_keep_all_they_had(with_new_words, trained):
    still = "--set", "train.learning_rate=1e-9", "--set", "train.row_learning_rate=1e-9"
    options = "train", *with_new_words, "--init-from", trained, "--json"
    outcome = run_cli(*options, "--add-words", *still, "--out", "still")
    assert "Added 2 words" in outcome.succeeded().err
    old, new = (nce_lm.load(x)._backend.model for x in (trained, "still"))
    places = old.vocabulary.map_ids_to(new.vocabulary)
    assert set(new.vocabulary.words) - set(old.vocabulary.words) == {"new", "newer"}
    assert (np.diff(new.vocabulary.counts) <= 0).all()
    tables = (x.weights["words.weight"] for x in (old, new))
    np.testing.assert_allclose(next(tables), next(tables)[places], atol=1e-5)
    ids = old.vocabulary.encode(["w1", "w3", "w2", "w1", "w4", "\n"])
    before, after = old.counts.look_up(ids), new.counts.look_up(places[ids])
    assert before.ngram_count.any() and (before.ngram_count == after.ngram_count).all()
    grown, fixed = (run_cli(*options, *more).json()["valid"] for more in (["--add-words"], []))
    assert (grown["oov"], grown["perplexity"] < fixed["perplexity"]) == (0, True)


def test_a_run_with_added_words_resumes(with_new_words, trained):
    options = "train", *with_new_words, "--init-from", trained, "--add-words", "--epochs", 2
    options += "--max-vocab", 9
    assert run_cli(*options, "--out", "whole", "--json").json()["vocabulary_size"] == 9
    with stopping_after(3):
        run_cli(*options, "--out", "cut")
    assert "Resuming" in run_cli(*options, "--out", "cut", "--resume").succeeded().err
    assert same_weights("whole", "cut")
    assert json.loads(Path("cut/run.json").read_text())["init_from"] == str(trained)


def test_adding_words_needs_a_model_and_leaves_subwords_as_they_are(sample_run):
    run_cli("train", SAMPLE, "--add-words", *TINY).refused(2, "--init-from")
    parent = sample_run("--tokenizer=bpe")
    report = run_cli("train", SAMPLE, "--add-words", "--init-from", parent, "--json").json()
    assert report["vocabulary_size"] == nce_lm.load(parent).info()["vocabulary_size"]


@pytest.mark.parametrize("separator", ["\t", " "])
@pytest.mark.parametrize("backoff", [[], ["-0.5"]])
def test_an_arpa_file_of_unigrams_alone_is_mixed(separator, backoff):
    log10s = {"<unk>": -1, "<s>": -99, "</s>": -0.69897, "w1": -0.39794, "w2": -0.5228787}
    rows = [separator.join([str(x), word, *backoff]) for word, x in log10s.items()]
    lines = ["\\data\\", "ngram 1=5", "", "\\1-grams:", *rows, "", "\\end\\", ""]
    unigrams = write("\n".join(lines), "unigrams.arpa")
    mix(unigrams, arpa(), "--weights", "1,0").succeeded()
    expected = log10s["w2"] + log10s["w1"] + log10s["</s>"]
    assert nce_lm.load("mixed").score("w2 w1").log10_prob == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("length", [25, 40, 60, 100, -30, -7])
@pytest.mark.parametrize("cuts_stream", [False, True])
def test_a_cut_arpa_file_is_blamed_by_its_own_name_only(length, cuts_stream):
    text = arpa().read_bytes()
    data = gzip.compress(text)[:length] if cuts_stream else gzip.compress(text[:length])
    outcome = mix(write(data, "cut.arpa.gz"), arpa(), "--weights", "1,1")
    outcome.refused(1, "cut.arpa.gz is")
    assert "/" not in outcome.err.replace("</s>", "") and "b'" not in outcome.err
