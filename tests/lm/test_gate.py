"""The gate, which mixes the network's softmax with the n-gram counts."""

import math

import numpy as np
import pytest
import torch
from helpers import CPU, PLAIN_CPU, SAMPLE, TINY, run_cli, write
from safetensors.numpy import load_file

from nce_lm.lm.backends.network import GateOutput
from nce_lm.lm.fitting.gate import GateFitter
from nce_lm.lm.ngrams.counts import Matches
from nce_lm.lm.nn.architectures import GateShape
from nce_lm.lm.nn.gate import Gate, gate_features


@pytest.mark.parametrize("prompt", ["", "w1", "w2 w1 w3", "w1 oops w4 w4 w4 w6"])
def test_the_whole_models_probabilities_sum_to_one(prompt, trained):
    next_words = ["w1", "w2", "w3", "w4", "w5", "w6", "<unk>", ""]  # The last stands for </s>.
    text = write("".join(f"{prompt} {word}\n" for word in next_words))
    _, *rows = run_cli("score", "-m", trained, text, "--format", "surprisal").out.splitlines()
    total = 0
    for row in rows:
        _, position, _, bits = row.split("\t")
        if int(position) == len(prompt.split()) + 1:
            total += 2 ** -float(bits)
    assert total == pytest.approx(1, abs=1e-3)


def matches_from_components(fractions, num_tokens, rng):
    """Return the bigram matches of tokens that were drawn from the components in these fractions.

    The components are the softmax, the discounted counts and the uniform distribution over the
    successors. A token's n-gram count shows which made it: only the softmax can explain a count of
    0, the discounted counts favour a huge one, and they give nothing to a count of 1.
    """
    ngram_count = rng.choice([0, 10**6, 1], (1, num_tokens), p=fractions)
    return Matches(
        ngram_count=ngram_count,
        total=np.full_like(ngram_count, 2 * 10**6),
        num_successors=np.full_like(ngram_count, 10**6),
        pruned_total=np.zeros_like(ngram_count),
        context_length=np.ones_like(ngram_count),
        context_id=np.zeros_like(ngram_count),
        ngram_id=np.zeros_like(ngram_count),
    )


@torch.no_grad()
def test_the_correction_finds_the_gate_weights_that_made_the_text():
    true_weights = [0.1, 0.6, 0.3]
    num_tokens = 20_000
    rng = np.random.default_rng(0)
    gate = Gate(4, GateShape(num_contexts=1, has_cache=False)).eval()
    features = gate_features(
        matches_from_components(true_weights, num_tokens, rng).token_counts(), CPU.device
    )
    hidden = torch.tensor(rng.normal(size=(num_tokens, 4)).astype(np.float32))
    softmax_log_probs = np.full(num_tokens, -30.0)

    uncorrected = gate(hidden, features)
    output = GateOutput(
        logits=uncorrected.logits.where(uncorrected.is_unmasked, -math.inf).numpy(),
        observed_log_probs=uncorrected.features.observed_log_probs.numpy(),
        num_known_contexts=uncorrected.num_known_contexts.int().numpy(),
    )
    corrections, fitted_log_probs = GateFitter(output, softmax_log_probs, gate.shape).fit()

    state = gate.state_dict()
    for name, array in corrections.items():
        state[name.removeprefix("gate.")] = torch.tensor(array)
    gate.load_state_dict(state)
    mixture = gate.mix(hidden, features, torch.tensor(softmax_log_probs).float())
    fitted_weights = mixture.gate_weights.log_weights[0].exp().tolist()
    assert fitted_weights == pytest.approx(true_weights, abs=0.01)
    np.testing.assert_allclose(fitted_log_probs, mixture.log_probs, atol=1e-4)


def test_counts_reach_a_chains_entropy_long_before_the_network_can(chain, chain_files):
    test = write(chain.text(600, 9))
    files = chain_files / "train.txt", "--valid", chain_files / "valid.txt", "--test", test
    command = "train", *files, "--dim", 4, "--epochs", 0.5, "--json"
    with_counts = run_cli(*command).json()["test"]["perplexity"]
    without_counts = run_cli(*command, "--ngrams", 0).json()["test"]["perplexity"]
    true_perplexity = chain.perplexity(test.read_text())
    assert 0.995 * true_perplexity < with_counts < 1.03 * true_perplexity
    assert 1.03 * true_perplexity < 0.9 * without_counts


def test_a_corpus_that_repeats_itself_does_not_fool_the_gate():
    lines = SAMPLE.read_text().splitlines(keepends=True)
    corpus = write("".join(lines[:60]) * 5)
    valid = write("".join(lines[60:]), "valid.txt")
    options = "--dim", 16, "--epochs", 1, "--set", "train.repeats=keep", "--json", *PLAIN_CPU
    command = "train", corpus, "--valid", valid, *options
    with_counts = run_cli(*command).json()["valid"]["perplexity"]
    without_counts = run_cli(*command, "--ngrams", 0).json()["valid"]["perplexity"]
    assert with_counts < 1.05 * without_counts


def test_held_out_text_that_a_parent_counted_does_not_correct_the_gate():
    run_cli("train", SAMPLE, "--valid", write("new words\n"), *TINY, "--out", "old").succeeded()
    outcome = run_cli("train", SAMPLE, "--init-from", "old", "--out", "new").succeeded()
    assert "much of the held-out text is in the model's n-gram counts" in outcome.err
    old = load_file("old/best.safetensors")
    new = load_file("new/best.safetensors")
    np.testing.assert_array_equal(old["gate.corrections"], new["gate.corrections"])
