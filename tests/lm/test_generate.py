"""Sampling text: `Model.generate` and `nce-lm generate`."""

from collections import Counter

import numpy as np
import pytest
from helpers import SAMPLE, run_cli

import nce_lm
from nce_lm.config.sampling import SamplingOptions
from nce_lm.io.cleaning import clean_line
from nce_lm.lm.decoding.sampling import sample_token
from nce_lm.storage.run_folder import RunFolder


def generate(run, *options):
    """Return the lines that `nce-lm generate` prints."""
    output = run_cli("generate", "-m", run, *options).succeeded().out
    return output.split("\n")[:-1]


@pytest.mark.parametrize("arch", ["lstm", "transformer"])
def test_lines_come_as_often_as_their_scores_say(arch, chain_files):
    settings = {"model.arch": arch, "model.dim": 16, "train.epochs": 1}
    model = nce_lm.train(chain_files / "train.txt", settings=settings)
    num_samples = 4000
    samples = model.generate(count=num_samples, max_tokens=8, seed=0)
    for line, count in Counter(samples).most_common(8):
        expected_count = num_samples * np.exp(model.score(line).log_prob)
        standard_deviation = expected_count**0.5
        assert abs(count - expected_count) < 4 * standard_deviation


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1, 1, [0.2, 0, 0.5, 0.3]),
        (0.5, 1, [4 / 38, 0, 25 / 38, 9 / 38]),
        (1, 0.75, [0, 0, 5 / 8, 3 / 8]),
        (1, 1e-9, [0, 0, 1, 0]),
        (0, 1, [0, 0, 1, 0]),
        (1e-320, 1, [0, 0, 1, 0]),
    ],
)
def test_temperature_and_top_p_shape_the_distribution(temperature, top_p, expected):
    log_probs = np.array([np.log(0.2), -np.inf, np.log(0.5), np.log(0.3)], np.float32)
    unnormalised = log_probs + 7
    sampling = SamplingOptions(temperature=temperature, top_p=top_p)
    tokens = [sample_token(unnormalised, step / 1000, sampling) for step in range(1000)]
    fractions = np.bincount(tokens, minlength=4) / 1000
    assert fractions.tolist() == pytest.approx(expected, abs=0.002)
    assert (fractions == 0).tolist() == [fraction == 0 for fraction in expected]


def test_a_seed_fixes_each_line_whatever_the_count(trained):
    lines = generate(trained, "w1  w2", "--count", 70, "--seed", 1, "--max-tokens", 3)
    assert len(lines) == 70
    assert {len(line.split()) for line in lines} == {2, 3, 4, 5}
    assert all(line.startswith("w1 w2") for line in lines)
    assert generate(trained, "w1 w2", "--count", 3, "--seed", 1, "--max-tokens", 3) == lines[:3]


def test_without_a_seed_each_call_gives_other_lines(trained):
    assert generate(trained, "--count", 30) != generate(trained, "--count", 30)


def test_the_prompt_is_the_history(trained, chain):
    # Find the two words after which the chain is surest of the next. Index 0 is the line's edge.
    best_probabilities = chain.transitions[1:, 1:].max(-1)
    first, second = np.add(np.unravel_index(best_probabilities.argmax(), (6, 6)), 1)
    likeliest = chain.transitions[first, second].argmax()
    prompt = "w1 w2 " * 100 + f"w{first} w{second}"
    (line,) = generate(trained, prompt, "--temperature", 0, "--max-tokens", 1)
    assert line == f"{prompt} w{likeliest}"


def test_the_unknown_word_can_be_left_out(sample_run):
    assert "<unk>" in "".join(generate(sample_run(), "-n", 30, "--seed", 0))
    assert "<unk>" not in "".join(generate(sample_run(), "-n", 30, "--seed", 0, "--no-unk"))


@pytest.fixture(params=["whitespace", "char", "bpe"])
def run_with_each_tokenizer(request, sample_run):
    return sample_run(f"--tokenizer={request.param}")


def test_tokens_are_joined_into_the_text_that_they_came_from(run_with_each_tokenizer):
    tokenizer = RunFolder(run_with_each_tokenizer).tokenizer
    for raw_line in [*SAMPLE.read_text().split("\n"), "a <unk> 灯台, é"]:
        line = clean_line(raw_line)
        if line:
            assert tokenizer.join(tokenizer.split(line)) == line


def test_a_space_after_the_prompt_ends_its_last_word(run_with_each_tokenizer):
    lines = generate(run_with_each_tokenizer, "the lam ", "-n", 20, "--max-tokens", 3, "--seed", 0)
    assert {line.split()[1] for line in lines} == {"lam"}


def test_even_random_tokens_make_no_line_breaks_or_nuls(run_with_each_tokenizer):
    lines = generate(run_with_each_tokenizer, "-n", 20, "--temperature", 50, "--seed", 0)
    assert len(lines) == 20
    assert "\0" not in "".join(lines)
    assert "\r" not in "".join(lines)


@pytest.mark.parametrize(
    "option", ["--count=-1", "--temperature=nan", "--temperature=inf", "--top-p=0", "--seed=-1"]
)
def test_an_impossible_option_is_refused(option, trained):
    flag = option.partition("=")[0]
    run_cli("generate", "-m", trained, option).refused(2, flag)


def test_a_prompt_in_the_wrong_encoding_is_refused(trained):
    run_cli("generate", "-m", trained, "caf\udce9").refused(1, "the prompt", "encoding")
