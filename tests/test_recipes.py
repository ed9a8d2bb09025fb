"""Runs the recipes of the docs as they stand."""

import codecs
import gzip
import json
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import tokenizers
import torch
import transformers
from helpers import COMMAND, ROOT, SAMPLE, Chain, run_cli, write, write_labelled

import nce_lm

RECIPES = {
    title: re.findall(r"```(?:sh|python)\n(.*?)```", text, re.DOTALL)
    for page in (ROOT / "docs").glob("*.md")
    for title, text in re.findall(r"(?s)# Recipe: (.*?)\n(.*?)(?=\n#+ |\Z)", page.read_text())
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

    def run(title):
        script = "".join(RECIPES[title])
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
    assert [title for title in RECIPES if f'"{title}"' not in source] == []


def write_crawl(*names):
    """Three good records and seven others in each."""
    prose = [line for line in SAMPLE.read_text().splitlines() if line]
    write("\n".join(prose[40:] * 3), "trusted.txt")
    for shard, name in enumerate(names):
        good = [" ".join(prose[at : at + 3]) for at in range(10 * shard, 10 * shard + 7, 3)]
        junk = [random.Random(seed).randbytes(90).hex(" ", 3) for seed in range(7)]
        records = [json.dumps({"good": text in good, "text": text}) for text in junk + good]
        write(gzip.compress("\n".join(records).encode()), name)


def records_in(folder):
    files = sorted(Path(folder).glob("*.gz"))
    return [
        json.loads(x) for file in files for x in gzip.decompress(file.read_bytes()).splitlines()
    ]


def test_filtering_a_crawl(follow):
    write_crawl("shards/0.jsonl.gz", "shards/1.jsonl.gz", "later.jsonl.gz")
    follow("filter a crawl")
    kept, dropped = ([x["good"] for x in records_in(folder)] for folder in ("clean", "dropped"))
    later = {json.loads(line)["good"] for line in lines_of("later-clean.jsonl")}
    assert (kept, later, dropped) == ([True] * 6, {True}, [False] * 14)
    assert [list(record)[-1] for record in records_in("scored")] == ["nce_lm"] * 20


def test_cleaning_a_mixed_crawl(follow):
    prose = [line for line in SAMPLE.read_text().splitlines() if len(line) > 40]
    foreign = [codecs.encode(line, "rot13") for line in prose]
    write("\n".join(prose[7:]), "trusted.txt")
    pairs = [(x, ["eng_Latn"]) for x in prose[7:]] + [(x, ["other"]) for x in foreign[7:]]
    write_labelled(pairs, "languages.txt")
    pages = ["Home", "| Log in |", *prose[:7], "© 2011"], foreign[:7]
    write("".join(json.dumps({"text": "\n".join(x)}) + "\n" for x in pages), "crawl/0.jsonl")
    follow("from a mixed crawl to clean text")
    assert [json.loads(x)["text"].split("\n") for x in lines_of("clean/0.jsonl")] == [prose[:7]]


def test_improving_whisper(capsys):
    """Its stand-in hears "lighthouse" as a likelier "water", until the model mends that."""
    backend = tokenizers.ByteLevelBPETokenizer(add_prefix_space=True)
    backend.train([str(SAMPLE)], 900, 1, False, ["<|endoftext|>"])
    backend.save("tokenizer.json")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file="tokenizer.json")
    tokenizer.normalize, start = str.lower, tokenizer.encode("the keeper of the")

    def whisper(path, generate_kwargs, return_timestamps=False):
        if not return_timestamps:
            raise ValueError("transformers needs timestamps for a recording of over 30 seconds")
        scores = torch.full((1, len(tokenizer)), -30.0)
        scores[0, tokenizer.encode("lighthouse water")] = torch.tensor([-0.2, 0])
        best = generate_kwargs["logits_processor"][0](torch.tensor([start]), scores).argmax()
        return {"text": tokenizer.decode([*start, best])}

    whisper.tokenizer, (command, *programs) = tokenizer, RECIPES["improve Whisper"]
    write("the keeper of the lighthouse\n" + SAMPLE.read_text(), "domain/a.txt")
    write("a.wav\tThe keeper of the lighthouse\n", "dev.tsv")
    command = command.replace("hf:openai/whisper-tiny", "tokenizer.json")
    run_cli(*command.split()[1:], "--dim", 16, "--epochs", 3).succeeded()
    program = "".join(programs).replace("from transformers import pipeline", "")
    exec(program, {"pipeline": lambda *_: whisper})
    by_default, fitted = map(str.split, capsys.readouterr().out.splitlines())
    assert float(fitted[0]) > 0
    assert by_default[-1] == fitted[-1] == "lighthouse"


@pytest.mark.parametrize(
    ("title", "library"),
    [
        ("filter with datatrove", "datatrove"),
        ("filter with Hugging Face datasets", "datasets"),
        ("filter with Ray Data", "ray"),
    ],
)
def test_filtering_on_several_workers(title, library, sample_run):
    if not find_spec(library):
        pytest.skip("needs scripts/install dev,engines")
    write_crawl(*(f"shards/{n}.jsonl.gz" for n in range(4)))
    nce_lm.load(sample_run("--tokenizer", "char")).export("model.ncelm")
    command = "-m", "model.ncelm", "--field", "text", "--by", "bits-per-byte", "--max", 3, "shards"
    expected = sorted(json.loads(x)["text"] for x in run_cli("filter", *command).out.splitlines())
    assert 0 < len(expected) <= 12
    start = "import ray; ray.init(num_cpus=4, include_dashboard=False)\n" * (library == "ray")
    script = write(start + RECIPES[title][0], "recipe.py")
    env = os.environ | {"HF_HOME": "hf", "HF_HUB_OFFLINE": "1", "RAY_USAGE_STATS_ENABLED": "0"}
    subprocess.run([sys.executable, script], env=env, timeout=300, check=True)
    kept = records_in("clean") or pq.read_table("clean").to_pylist()
    assert sorted(record["text"] for record in kept) == expected


def test_selecting_in_domain_data(follow, chain):
    write(chain.text(3000, 0), "domain.txt")
    wanted, others = long_lines(chain, 300, 1), Chain(log_linear=True).text(2700, 2).splitlines()
    write("\n".join(others + wanted) + "\n", "pool.txt")
    follow("select in-domain data")
    assert len(lines_of("selected.txt")) == 300
    assert len(set(lines_of("selected.txt")) & set(wanted)) > 150  # chance gives 30


def test_rescoring_for_kaldi(follow, chain):
    (line,) = long_lines(chain, 1, 5)
    write(f"a-1 {shuffled(line)}\na-2 {line}\n", "words_text")
    for name, costs in {"lmwt.lmonly": (20, 21), "lmwt.nolm": (3, 4), "acwt": (70, 80)}.items():
        write("a-1 {}\na-2 {}\n".format(*costs), name)
    write(f"a {line}\n", "text")
    follow("rescore for Kaldi")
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
    follow("rescore for Moses")
    assert lines_of("best.txt") == lines


def test_measuring_surprisal(follow, chain):
    second = chain.transitions[0, 1, 1:].argmax() + 1  # a start that the model has often seen
    third = chain.transitions[1, second, 1:].argmax() + 1
    write(f"w1 w{second} w{third} w1\nw1 w2 oops\n", "stimuli.txt")
    follow("measure surprisal")
    (_, _, expected), (_, word, odd) = map(str.split, lines_of("third.txt"))
    assert float(expected) == pytest.approx(-np.log2(chain.transitions[1, second, third]), abs=0.5)
    assert (word, float(odd) > 10) == ("oops", True)
