from collections import Counter

import numpy as np
import pytest
from helpers import SAMPLE, run_cli

import nce_lm
from nce_lm.config.sampling import SamplingOptions
from nce_lm.io.cleaning import clean_line
from nce_lm.lm.decoding.sampling import choose
from nce_lm.storage.run_folder import RunFolder


def generated(run, *options):
    return run_cli("generate", "-m", run, *options).succeeded().out.split("\n")[:-1]


@pytest.mark.parametrize("arch", ["lstm", "transformer"])
def test_lines_come_as_often_as_their_scores_say(arch, chain_files):
    settings = {"model.arch": arch, "model.dim": 16, "train.epochs": 1}
    model = nce_lm.train(chain_files / "train.txt", settings=settings)
    drawn = model.generate(count=4000, max_tokens=8, seed=0)
    lines, counts = zip(*Counter(drawn).most_common(8), strict=True)
    expected = 4000 * np.exp([score.log_prob for score in model.score(lines)])
    assert (abs(counts - expected) < 4 * expected**0.5).all()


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
    scores = np.array([np.log(0.2), -np.inf, np.log(0.5), np.log(0.3)], np.float32) + 7
    sampling = SamplingOptions(temperature=temperature, top_p=top_p)
    shares = np.bincount([choose(scores, x / 1000, sampling) for x in range(1000)], None, 4) / 1000
    assert shares.tolist() == pytest.approx(expected, abs=0.002)
    assert (shares == 0).tolist() == [share == 0 for share in expected]


def test_a_seed_fixes_each_line_whatever_the_count(trained):
    lines = generated(trained, "w1  w2", "--count", 70, "--seed", 1, "--max-tokens", 3)
    assert len(lines) == 70
    assert {len(line.split()) for line in lines} == {2, 3, 4, 5}
    assert all(line.startswith("w1 w2") for line in lines)
    assert generated(trained, "w1 w2", "--count", 3, "--seed", 1, "--max-tokens", 3) == lines[:3]
    assert generated(trained, "--count", 30) != generated(trained, "--count", 30)


def test_the_prompt_is_the_history(trained, chain):
    first, second = np.unravel_index(chain.transitions[1:, 1:].max(-1).argmax(), (6, 6))
    prompt = "w1 w2 " * 100 + f"w{first + 1} w{second + 1}"
    likeliest = chain.transitions[first + 1, second + 1].argmax()
    (line,) = generated(trained, prompt, "--temperature", 0, "--max-tokens", 1)
    assert line == f"{prompt} w{likeliest}"


def test_the_unknown_word_can_be_left_out(sample_run):
    assert "<unk>" in "".join(generated(sample_run(), "-n", 30, "--seed", 0))
    assert "<unk>" not in "".join(generated(sample_run(), "-n", 30, "--seed", 0, "--no-unk"))


@pytest.mark.parametrize("kind", ["whitespace", "char", "bpe"])
def test_tokens_are_joined_into_the_text_that_they_came_from(kind, sample_run):
    run = sample_run(f"--tokenizer={kind}")
    tokenizer = RunFolder(run).tokenizer
    for line in filter(None, map(clean_line, [*SAMPLE.read_text().split("\n"), "a <unk> 灯台, é"])):
        assert tokenizer.join(tokenizer.split(line)) == line
    whole = generated(run, "the lam ", "-n", 20, "--max-tokens", 3, "--seed", 0)
    assert {line.split()[1] for line in whole} == {"lam"}
    lines = generated(run, "-n", 20, "--temperature", 50, "--seed", 0)
    assert len(lines) == 20
    assert not any(code in "".join(lines) for code in "\0\r")


@pytest.mark.parametrize(
    "option", ["--count=-1", "--temperature=nan", "--temperature=inf", "--top-p=0", "--seed=-1"]
)
def test_an_impossible_option_is_refused(option, trained):
    run_cli("generate", "-m", trained, option).refused(2, option.split("=")[0])


def test_a_prompt_in_the_wrong_encoding_is_refused(trained):
    run_cli("generate", "-m", trained, "caf\udce9").refused(1, "the prompt", "encoding")
