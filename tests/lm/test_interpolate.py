"""`interpolate`, and the mixtures of whole models that it makes."""

import gzip
import math
import pickle
import shutil
import sys
from pathlib import Path

import kenlm
import numpy as np
import pytest
from arpa_files import kenlm_perplexity, load_valid_arpa
from helpers import SAMPLE, STORED, run_cli, walked, write

import nce_lm
from nce_lm.lm.mixing.weights import fit_weights

# They have words of both test corpora, and words of neither.
LINES = ["the keeper w1 of w2 w3", "w1 w2 w4", "the oops <unk> sea", ""]
ARPA = """\\data\\
ngram 1=5
ngram 2=1

\\1-grams:
-1\t<unk>\t0
-99\t<s>\t-0.5740313
-0.69897\t</s>\t0
-0.39794\tw1\t0
-0.5228787\tw2\t0

\\2-grams:
-0.0757207\t<s> w1

\\end\\
"""


def mix(*arguments):
    """Run the command, which stores the mixture in the folder "mixed"."""
    return run_cli("interpolate", *arguments, "--out", "mixed", "--json")


@pytest.fixture
def arpa_file():
    return write(ARPA, "lm.arpa")


@pytest.fixture
def two_domains(chain, sample_run):
    """A file with some lines like the corpus of `trained`, and some like that of `sample_run`."""
    return write(chain.text(12, 9) + (sample_run() / "valid.txt").read_text(), "both.txt")


def assert_is_one_distribution(model):
    """Assert that the next words' probabilities sum to one, and that all ways of scoring agree."""
    words = [word for word, _ in model.next_words(count=10**6)]
    spellable_words = [word for word in words if word != "</s>"]
    for prefix in ("", "the", "w1 oops"):
        probabilities = dict(model.next_words(prefix, len(words)))
        assert sum(probabilities.values()) == pytest.approx(1, abs=1e-4)
        scores = model.score([f"{prefix} {word}" for word in spellable_words], log_z="exact")
        expected = [math.exp(score.token_log_probs[-2]) for score in scores]  # The last is </s>.
        actual = [probabilities[word] for word in spellable_words]
        assert actual == pytest.approx(expected, rel=1e-3)
    for line in LINES:
        assert walked(model, line) == pytest.approx(model.score(line).token_log_probs, abs=1e-4)


# Weights


def test_fitted_weights_are_the_likeliest():
    log_probs = np.log(np.random.default_rng(0).dirichlet([1, 1.3], 500).T)
    first_weights = np.linspace(0, 1, 2001)
    both_weights = np.column_stack([first_weights, 1 - first_weights])
    log_likelihoods = np.log(both_weights @ np.exp(log_probs)).sum(1)
    best = first_weights[log_likelihoods.argmax()]
    assert fit_weights(log_probs)[0] == pytest.approx(best, abs=2e-3)


def test_with_one_vocabulary_it_is_the_weighted_mean(sample_run):
    def token_probs(path):
        return np.exp(nce_lm.load(path).score("the keeper oops of the sea").token_log_probs)

    first = sample_run()
    second = sample_run("--arch=log-bilinear")
    assert "scaled to add up to 1" in mix(first, second, "--weights", "3,1").succeeded().err
    expected = 0.75 * token_probs(first) + 0.25 * token_probs(second)
    np.testing.assert_allclose(token_probs("mixed"), expected, rtol=1e-5)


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


# Using a mixture


@pytest.fixture
def moved_mixture(two_domains, trained, sample_run):
    """The folder and the report of a mixture that has been moved, and whose members are gone."""
    members = [shutil.copytree(trained, "one"), shutil.copytree(sample_run("--arch=gru"), "other")]
    report = mix(*members, "--valid", two_domains).json()
    for member in members:
        shutil.rmtree(member)
    return Path("mixed").rename("moved"), report


def test_a_mixture_beats_its_members(moved_mixture, two_domains, trained, sample_run):
    _, report = moved_mixture
    perplexity = report["valid"]["perplexity"]
    assert perplexity < min(report["perplexities"])
    for member in (trained, sample_run("--arch=gru")):
        assert perplexity < nce_lm.load(member).evaluate(two_domains).perplexity


def test_a_mixture_serves_python_even_after_pickling(moved_mixture):
    folder, report = moved_mixture
    model = pickle.loads(pickle.dumps(nce_lm.load(folder)))
    assert_is_one_distribution(model)
    assert [member["weight"] for member in model.info()["parts"]] == report["weights"]
    generated_words = " ".join(model.generate(count=20, seed=0)).split()
    assert {"the", "w1"} <= set(generated_words)


def test_a_mixture_serves_the_commands_that_need_no_single_network(moved_mixture, two_domains):
    folder, report = moved_mixture
    assert run_cli("eval", "-m", folder, "--json").json() == pytest.approx(report["valid"])
    assert "is a mixture" in run_cli("info", "-m", folder, "--verify").succeeded().out
    assert run_cli("filter", "-m", folder, two_domains, "--keep", "50%").succeeded().out
    run_cli("score", "-m", folder, two_domains, "--leave-out").refused(2, "is a mixture")
    run_cli("train", two_domains, "--init-from", folder).refused(1, "holds a mixture")
    run_cli("vectors", "export", "-m", folder).refused(1, "is a mixture")


def test_a_changed_member_is_noticed(moved_mixture, two_domains):
    folder, _ = moved_mixture
    (folder / "part-1.ncelm").write_bytes((folder / "part-2.ncelm").read_bytes())
    run_cli("score", "-m", folder, two_domains).refused(1, "part-1.ncelm is damaged")


def test_a_mixture_can_be_exported(two_domains, trained):
    report = mix(trained, STORED / "v4-counts", "--valid", two_domains).json()
    perplexity = report["valid"]["perplexity"]
    mixture = nce_lm.load("mixed")

    whole = mixture.export("whole.ncelm", keep_rare=True)
    exported_perplexity = nce_lm.load("whole.ncelm").evaluate(two_domains).perplexity
    assert exported_perplexity == pytest.approx(perplexity, rel=0.02)

    max_bytes = whole["bytes"] - 2000
    small = mixture.export("small.ncelm", max_size=max_bytes, keep_rare=True)
    assert small["bytes"] <= max_bytes
    assert_is_one_distribution(nce_lm.load("small.ncelm"))

    arpa_perplexity = mixture.export("model.arpa")["perplexity"]
    measured = kenlm_perplexity(load_valid_arpa(), two_domains)
    assert measured == pytest.approx(arpa_perplexity, rel=1e-4)
    assert arpa_perplexity < 1.3 * perplexity


def test_only_a_mixture_is_replaced(trained):
    shutil.copytree(trained, "mixed")
    mix("mixed", STORED / "v5-counts", "--weights", "1,0").refused(2, "is not a mixture")
    assert nce_lm.load("mixed").info()["finished"]


# Members that are KenLM's


@pytest.mark.parametrize("name", ["lm.arpa", "lm.arpa.gz", STORED / "lm.kenlm"], ids=str)
def test_a_member_may_be_kenlms(name, arpa_file, sample_run):
    write(gzip.compress(arpa_file.read_bytes()), "lm.arpa.gz")
    mix(sample_run(), name, "--weights", 0, "--weights", 1).succeeded()
    expected = kenlm.Model("lm.arpa").score("w1 w2 w1")
    assert nce_lm.load("mixed").score("w1 w2 w1").log10_prob == pytest.approx(expected)

    mix(sample_run(), name, "--valid", write("w1 w2\nthe sea\n")).succeeded()
    assert_is_one_distribution(nce_lm.load("mixed"))
    run_cli("export", "-m", "mixed", "--out", "m.ncelm").refused(2, "only KenLM reads")


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "variant",
    [
        "Made by a tool.\nIt begins at \\data\\\n\\2-grams:\np_2 wd_1 wd_2\n\n" + ARPA,
        ARPA.replace("\t", " ").replace("=", "= ") + "The end.\n",
        "\ufeff" + ARPA.replace("\n", "\r\n"),
    ],
    ids=["comment", "spaces", "windows"],
)
def test_other_tools_arpa_files_give_the_same_mixture(variant, compress, arpa_file, trained):
    def tokens_and_scores(member):
        mix(trained, member, "--weights", "0.5,0.5").succeeded()
        model = nce_lm.load("mixed")
        return model.tokens, model.score(LINES)

    other_file = write(compress(variant.encode()), "other.arpa")
    assert tokens_and_scores(arpa_file) == tokens_and_scores(other_file)


@pytest.mark.parametrize("separator", ["\t", " "])
@pytest.mark.parametrize("backoff", [[], ["-0.5"]])
def test_an_arpa_file_of_unigrams_alone_is_mixed(separator, backoff, arpa_file):
    log10_probs = {"<unk>": -1, "<s>": -99, "</s>": -0.69897, "w1": -0.39794, "w2": -0.5228787}
    rows = [separator.join([str(value), word, *backoff]) for word, value in log10_probs.items()]
    lines = ["\\data\\", "ngram 1=5", "", "\\1-grams:", *rows, "", "\\end\\", ""]
    unigrams = write("\n".join(lines), "unigrams.arpa")
    mix(unigrams, arpa_file, "--weights", "1,0").succeeded()
    expected = log10_probs["w2"] + log10_probs["w1"] + log10_probs["</s>"]
    assert nce_lm.load("mixed").score("w2 w1").log10_prob == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("end", [25, 40, 60, 100, -30, -7])
@pytest.mark.parametrize("is_cut_after_compression", [False, True])
def test_a_cut_arpa_file_is_blamed_by_its_own_name_only(end, is_cut_after_compression, arpa_file):
    text = ARPA.encode()
    data = gzip.compress(text)[:end] if is_cut_after_compression else gzip.compress(text[:end])
    outcome = mix(write(data, "cut.arpa.gz"), arpa_file, "--weights", "1,1")
    outcome.refused(1, "cut.arpa.gz is")
    assert "/" not in outcome.err.replace("</s>", "")  # No temporary file's path is shown.
    assert "b'" not in outcome.err  # Nor is Python's spelling of bytes.


# Members that cannot be mixed


def assert_cannot_mix(first, second, status, *phrases):
    mix(first, second, "--weights", "0.5,0.5").refused(status, *phrases)
    assert not Path("mixed").exists()


def test_members_must_read_text_alike(trained, sample_run, arpa_file):
    subword_run = sample_run("--tokenizer=bpe")
    assert_cannot_mix(trained, subword_run, 2, "different tokens", "--tokenizer whitespace")
    assert_cannot_mix(trained, sample_run("--reverse"), 2, "from its end")
    assert_cannot_mix(subword_run, arpa_file, 2, "subwords")


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("w", "W", "letter cases"),
        ("w1", "▁w1", "second subwords"),
        ("w1", "Ġw1", "second subwords"),
        ("w1", "w@@", "second subwords"),
        ("w1", "##w", "second subwords"),
        ("w", "", "second characters"),
    ],
)
def test_an_arpa_file_with_another_kind_of_token_is_refused(old, new, reason, trained):
    assert_cannot_mix(trained, write(ARPA.replace(old, new), "other.arpa"), 2, reason)


def test_a_member_must_be_a_whole_language_model(trained):
    assert_cannot_mix(trained, SAMPLE, 1, "is not a model")
    assert_cannot_mix(trained, STORED / "vectors-v5", 1, "word vectors")
    for compress in (bytes, gzip.compress):
        truncated = write(compress(ARPA.encode()[:-30]), "cut.arpa")
        assert_cannot_mix(trained, truncated, 1, "cut.arpa is damaged")


def test_an_arpa_file_needs_the_kenlm_module(trained, arpa_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "kenlm", None)
    assert_cannot_mix(trained, arpa_file, 1, "pip install ufal-kenlm")
