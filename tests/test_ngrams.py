"""The counts against plain dictionaries, and the model that takes them as features."""

import math
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CPU, PLAIN_CPU, SAMPLE, TINY, Chain, run_cli, write, zipf
from safetensors.numpy import load_file

import nce_lm
from nce_lm import ngrams
from nce_lm.engine.calibration import correct_gate
from nce_lm.engine.scoring import stored_counts
from nce_lm.ngrams import (
    Counted,
    Counts,
    NgramTable,
    context_keys,
    count_ngrams,
    merged,
    words_before,
)
from nce_lm.nn.model import Gate, Mixture
from nce_lm.run import Run

END = 1


def random_ids(size, seed, tokens=400):
    return np.random.default_rng(seed).choice(size, tokens, p=zipf(size)).astype(np.int32)


def context_at(ids, place, length):
    line = [END, *ids[:place].tolist()][::-1]
    return length, tuple(line[: line.index(END) + 1][:length])


def plain_counts(ids, places, order):
    counts = defaultdict(Counter)
    for place in places:
        for length in range(1, order):
            counts[context_at(ids, place, length)][ids[place]] += 1
    return counts


def plain_evidence(counts, ids, place, order):
    found = [counts[context_at(ids, place, length)] for length in range(1, order)]
    parts = [words - Counter(words.keys()) for words in found]
    parts += [Counter(words.keys()) for words in found]
    return [x.total() for x in parts], [x[ids[place]] / max(x.total(), 1) for x in parts]


def evidence_of(table, ids, places, is_counted=None):
    before = torch.from_numpy(words_before(ids, places, table.lengths, END))
    return table.evidence(before, torch.from_numpy(ids[places]), is_counted)


def assert_evidence(evidence, expected):
    masses, probabilities = zip(*expected, strict=True)
    np.testing.assert_array_equal(evidence.masses, masses)
    np.testing.assert_allclose(evidence.probabilities, probabilities, rtol=1e-6)


@pytest.mark.parametrize("most", [400, 150])
@pytest.mark.parametrize(("size", "order"), [(3, 8), (8, 2), (15, 4), (16, 5)])
def test_the_evidence_is_that_of_plain_counts(size, order, most, monkeypatch):
    """For new text; and for training text, of counts made without that very token."""
    monkeypatch.setattr(ngrams, "_STRETCH", 64)
    monkeypatch.setattr(ngrams, "_KEYS_AT_ONCE", 50)
    ids, new, counted = random_ids(size, 0), random_ids(size, 1), Counted(400, most)
    counts = count_ngrams(ids, counted, order, END, size, threads=2)
    table, places = NgramTable(counts, order, END, size, CPU.device), np.arange(400)
    included = set(np.flatnonzero(counted.includes(places)))
    assert len(included) == pytest.approx(most, rel=0.1)
    plain = plain_counts(ids, included, order)
    assert_evidence(
        evidence_of(table, new, places), [plain_evidence(plain, new, at, order) for at in places]
    )
    some = places[::23]
    assert_evidence(
        evidence_of(table, ids, some, torch.from_numpy(counted.includes(some))),
        [plain_evidence(plain_counts(ids, included - {at}, order), ids, at, order) for at in some],
    )


def test_merged_counts_are_the_larger_of_each():
    texts = random_ids(9, 0), random_ids(9, 1)
    first, second = (count_ngrams(ids, Counted(400, 400), 3, END, 9) for ids in texts)
    one, other = (plain_counts(ids, range(400), 3) for ids in texts)
    plain = defaultdict(Counter, {key: one[key] | other[key] for key in [*one, *other]})
    table, places = NgramTable(merged(first, second), 3, END, 9, CPU.device), np.arange(400)
    expected = [plain_evidence(plain, texts[0], at, 3) for at in places]
    assert_evidence(evidence_of(table, texts[0], places), expected)


def test_contexts_collide_no_more_than_chance_says():
    """These 4 million have 42 bits, so about 2 should."""
    pairs = torch.cartesian_prod(torch.arange(2, 2002), torch.arange(2, 2002)).T
    assert len(np.unique(context_keys(pairs, END, 200_000)[1])) > 4_000_000 - 12


@pytest.mark.parametrize("prompt", ["", "w1", "w2 w1 w3", "w1 oops w4 w4 w4 w6"])
def test_the_whole_models_probabilities_sum_to_one(prompt, trained):
    words = [*(f"w{index}" for index in range(1, 7)), "<unk>", ""]
    text = write("".join(f"{prompt} {word}\n" for word in words))
    rows = run_cli("score", "-m", trained, text, "--format", "surprisal").out.splitlines()[1:]
    place = str(len(prompt.split()) + 1)
    bits = [float(row.split("\t")[3]) for row in rows if row.split("\t")[1] == place]
    assert sum(2**-x for x in bits) == pytest.approx(1, abs=1e-3)


def test_a_constant_normaliser_leaves_the_held_out_perplexity_as_it_is(sample_run):
    run = sample_run("--epochs", 20)
    model, text = nce_lm.load(run), (run / "valid.txt").read_text()
    exact, quick = (model.score(text, log_z=name).perplexity for name in ("exact", "mean"))
    assert quick == pytest.approx(exact, rel=1e-4)
    measured = model.info()["calibration"]
    assert abs(measured["log_z_constant"] - measured["log_z_mean"]) > 0.01


def test_the_correction_finds_the_shares_that_made_the_text():
    gate, parts = Gate(4, 2).eval(), torch.multinomial(torch.tensor([1.0, 6, 3]), 20_000, True)
    chances = torch.eye(3)[parts] + 1e-6  # each token could come from only one part

    @torch.no_grad()
    def mixture():
        shares = gate(torch.randn(20_000, 4), torch.ones(20_000, 2))
        return Mixture((shares.log_shares + chances.log()).logsumexp(1), chances.log(), shares)

    before = mixture()
    saved = correct_gate(gate, [before], CPU.ranks)
    assert mixture().shares.log_shares[0].exp().tolist() == pytest.approx([0.1, 0.6, 0.3], abs=0.01)
    assert saved == pytest.approx(float((mixture().log_probs - before.log_probs).sum()), rel=1e-3)
    gate.train()
    torch.testing.assert_close(mixture().log_probs, before.log_probs)


def test_counts_reach_a_chains_entropy_long_before_the_network_can(chain, chain_files):
    files = chain_files / "train.txt", "--valid", chain_files / "valid.txt"
    test = write(chain.text(600, 9))
    options = "--test", test, "--dim", 4, "--epochs", 0.5, "--json"
    counted, bare = (
        run_cli("train", *files, *options, *more).json()["test"]["perplexity"]
        for more in ([], ["--ngrams", 0])
    )
    entropy = chain.perplexity(test.read_text())
    assert 0.995 * entropy < counted < 1.03 * entropy < 0.9 * bare


def test_a_corpus_that_repeats_itself_does_not_fool_the_gate():
    lines = SAMPLE.read_text().splitlines(keepends=True)
    corpus, valid = write("".join(lines[:60]) * 5), write("".join(lines[60:]), "valid.txt")
    options = "--valid", valid, "--dim", 16, "--epochs", 1, "--json", *PLAIN_CPU
    counted, bare = (
        run_cli("train", corpus, *options, *more).json()["valid"]["perplexity"]
        for more in ([], ["--ngrams", 0])
    )
    assert counted < 1.05 * bare


def test_a_model_trained_further_keeps_its_parents_counts(trained):
    other = write(Chain(log_linear=True).text(500, 0))
    run_cli("train", other, "--init-from", trained, "--epochs", 0.1, "--out", "run").succeeded()
    old, new = (set(stored_counts(Run(path)).keys) for path in (trained, Path("run")))
    assert old < new
    run_cli("train", other, "--init-from", trained, "--ngrams", 0).refused(2, "model.ngrams")


def test_without_counts_none_are_stored(trained):
    shutil.copytree(trained, "run")
    run_cli("train", SAMPLE, *TINY, "--ngrams", 0, "--out", "run", "--overwrite").succeeded()
    assert not Path("run/ngrams.safetensors").exists()
    assert math.isfinite(nce_lm.load("run").score("the lamp").log_prob)


@pytest.mark.parametrize("order", [1, 9, -1])
def test_an_impossible_order_is_refused(order):
    run_cli("train", SAMPLE, "--ngrams", order).refused(2, "2 to 8")


def test_a_changed_count_is_noticed(trained):
    path = shutil.copytree(trained, Path("run")) / "ngrams.safetensors"
    path.write_bytes(path.read_bytes()[:-9] + b"\x55" * 9)
    run_cli("eval", "-m", "run").refused(1, "ngrams.safetensors", "changed")


@pytest.mark.parametrize("command", [["eval"], ["score"], ["filter", "--keep", "50%"]])
def test_judging_a_models_own_corpus_gets_a_warning(command, sample_run, trained, chain_files):
    copy = write(SAMPLE.read_text())
    for run, text, warns in (
        (sample_run(), copy, True),
        (sample_run(), sample_run() / "valid.txt", False),
        (sample_run("--tokenizer=char"), sample_run("--tokenizer=char") / "valid.txt", False),
        (trained, chain_files / "small.txt", False),  # new text, with hardly a new n-gram
        (sample_run("--ngrams", 0), copy, False),
    ):
        outcome = run_cli(*command, "-m", run, text).succeeded()
        assert outcome.err.count("--ngrams 0") == warns


def test_held_out_text_that_a_parent_counted_does_not_correct_the_gate():
    run_cli("train", SAMPLE, "--valid", write("new words\n"), *TINY, "--out", "old").succeeded()
    outcome = run_cli("train", SAMPLE, "--init-from", "old", "--out", "new").succeeded()
    assert "much of the held-out text is in the model's n-gram counts" in outcome.err
    old, new = (load_file(f"{run}/best.safetensors") for run in ("old", "new"))
    np.testing.assert_array_equal(old["gate.corrections"], new["gate.corrections"])


@pytest.mark.parametrize(("tokens", "most"), [(1270, 200), (100_000, 50_000), (10**7, 10**6)])
def test_about_as_many_tokens_are_counted_as_were_allowed(tokens, most):
    assert sum(map(len, Counted(tokens, most).spans())) == pytest.approx(most, rel=1e-3)


def test_merged_counts_cannot_overflow():
    halves = (Counts(np.array([key, 2**63 - 1]), np.int32([0, 2**30])) for key in (5, 6))
    with pytest.raises(nce_lm.ConfigError, match="counted_tokens"):
        merged(*halves)
