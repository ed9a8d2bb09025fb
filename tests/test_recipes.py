"""Runs the blocks of docs/recipes.md as they stand."""

import gzip
import json
import os
import random
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import COMMAND, ROOT, SAMPLE, Chain, write

import nce_lm

RECIPES = {
    section.partition("\n")[0]: re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
    for section in (ROOT / "docs/recipes.md").read_text().split("\n## ")[1:]
}


@pytest.fixture
def follow(trained):
    """Runs a recipe's blocks, with a model in runs/lm, and with training cut short."""
    shutil.copytree(trained, "runs/lm")
    small = '[ "$1" = train ] && set -- "$@" --dim 24 --epochs 2'
    write(f'#!/bin/sh\n{small}\nexec {shlex.join(COMMAND)} "$@" --threads 1\n', "bin/nce-lm").chmod(
        0o755
    )
    env = os.environ | {"PATH": f"{Path('bin').resolve()}:{os.environ['PATH']}"}

    def run(title, blocks=slice(None)):
        script = "".join(RECIPES[title][blocks])
        result = subprocess.run(["bash", "-euo", "pipefail", "-c", script], env=env, timeout=300)
        assert result.returncode == 0

    return run


def lines_of(name):
    return Path(name).read_text().splitlines()


def long_lines(chain, count, seed):
    return [line for line in chain.text(40 * count, seed).splitlines() if len(line) > 40][:count]


def shuffled(line):
    return " ".join(random.Random(0).sample(line.split(), len(line.split())))


def test_no_recipe_is_left_out():
    source = Path(__file__).read_text()
    assert [title for title in RECIPES if f'follow("{title}"' not in source] == []


def test_filtering_a_crawl(follow):
    prose = [line for line in SAMPLE.read_text().splitlines() if line]
    write("\n".join(prose[20:] * 3), "trusted.txt")
    for shard in (0, 1):
        good = [" ".join(prose[at : at + 3]) for at in range(10 * shard, 10 * shard + 7, 3)]
        junk = [random.Random(seed).randbytes(90).hex(" ", 3) for seed in range(7)]
        records = [json.dumps({"good": text in good, "text": text}) for text in junk + good]
        write(gzip.compress("\n".join(records).encode()), f"shard-{shard}.jsonl.gz")
    follow("Filter a crawl")
    first, second, dropped = (
        [json.loads(line)["good"] for line in lines_of(f"{name}.jsonl")]
        for name in ("clean-0", "clean-1", "dropped")
    )
    assert (first, set(second), dropped) == ([True] * 3, {True}, [False] * 7)
    assert [list(json.loads(line))[-1] for line in lines_of("scored.jsonl")] == ["nce_lm"] * 10


def test_selecting_in_domain_data(follow, chain):
    write(chain.text(3000, 0), "domain.txt")
    wanted, others = long_lines(chain, 300, 1), Chain(log_linear=True).text(2700, 2).splitlines()
    write("\n".join(others + wanted) + "\n", "pool.txt")
    follow("Select in-domain data")
    assert len(lines_of("selected.txt")) == 300
    assert len(set(lines_of("selected.txt")) & set(wanted)) > 150  # chance gives 30


def test_rescoring_for_kaldi(follow, chain):
    (line,) = long_lines(chain, 1, 5)
    write(f"a-1 {shuffled(line)}\na-2 {line}\n", "words_text")
    for name, costs in {"lmwt.lmonly": (20, 21), "lmwt.nolm": (3, 4), "acwt": (70, 80)}.items():
        write("a-1 {}\na-2 {}\n".format(*costs), name)
    write(f"a {line}\n", "text")
    follow("Rescore for Kaldi")
    costs = {key: float(cost) for key, cost in map(str.split, lines_of("lmwt.new"))}
    expected = 4 + 0.25 * 21 - 0.75 * nce_lm.load().score(line).log_prob
    assert costs["a-1"] > costs["a-2"] == pytest.approx(expected, rel=1e-5)
    assert lines_of("best.txt") == lines_of("text")


def test_rescoring_for_moses(follow, chain):
    lines = long_lines(chain, 3, 5)
    rows = (
        f"{index} ||| {words} ||| LM0= -1 TM0= -1 -2 ||| {total}\n"
        for index, line in enumerate(lines)
        for words, total in ((shuffled(line), -8), (line, -8.5))
    )
    write("".join(rows), "nbest.txt")
    follow("Rescore for Moses")
    assert lines_of("best.txt") == lines


def test_measuring_surprisal(follow, chain):
    second = chain.transitions[0, 1, 1:].argmax() + 1  # a start that the model has often seen
    third = chain.transitions[1, second, 1:].argmax() + 1
    write(f"w1 w{second} w{third} w1\nw1 w2 oops\n", "stimuli.txt")
    follow("Measure surprisal")
    (_, _, expected), (_, word, odd) = map(str.split, lines_of("third.txt"))
    assert float(expected) == pytest.approx(-np.log2(chain.transitions[1, second, third]), abs=0.5)
    assert (word, float(odd) > 10) == ("oops", True)


@pytest.mark.parametrize(("block", "program"), [(0, "split"), (1, "parallel")])
def test_scoring_on_several_gpus(block, program, follow, chain):
    version = subprocess.run(f"{program} --version", shell=True, capture_output=True).stdout
    if b"GNU" not in version:
        pytest.skip(f"needs GNU {program}")
    write(chain.text(300, 0), "lines.txt")
    follow("Score on several GPUs", slice(block, block + 1))
    expected = [score.log10_prob for score in nce_lm.load().score(lines_of("lines.txt"))]
    np.testing.assert_allclose(np.loadtxt("scores.txt"), expected, atol=1e-4)
