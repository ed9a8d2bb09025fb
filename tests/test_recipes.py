"""Runs the recipes of the docs as they stand, on small inputs whose right answers are known.

A recipe is a section whose heading starts with "Recipe:". Each test writes the files that its
recipe reads, follows the recipe, and checks the files that it wrote.
"""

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


def read_recipes():
    """Return the code blocks of each recipe, by its title."""
    recipes = {}
    for page in (ROOT / "docs").glob("*.md"):
        sections = re.findall(r"# Recipe: (.*?)\n(.*?)(?=\n#+ |\Z)", page.read_text(), re.DOTALL)
        for title, text in sections:
            recipes[title] = re.findall(r"```(?:sh|python)\n(.*?)```", text, re.DOTALL)
    return recipes


RECIPES = read_recipes()
# This takes the place of `nce-lm`, and cuts training short.
STAND_IN = f"""#!/bin/sh
if [ "$1" = train ]; then
    set -- "$@" --dim 24 --epochs 2
fi
exec {shlex.join(COMMAND)} "$@" --threads 1
"""


@pytest.fixture
def follow(trained):
    """A function that runs the recipe with a given title, with a model of the chain in runs/lm."""
    shutil.copytree(trained, "runs/lm")
    write(STAND_IN, "bin/nce-lm").chmod(0o755)
    env = os.environ | {"PATH": f"{Path('bin').resolve()}:{os.environ['PATH']}"}

    def run(title):
        script = "".join(RECIPES[title])
        result = subprocess.run(["bash", "-euo", "pipefail", "-c", script], env=env, timeout=300)
        assert result.returncode == 0

    return run


def read_lines(name):
    return Path(name).read_text().splitlines()


def read_gzipped_records(folder):
    records = []
    for file in sorted(Path(folder).glob("*.gz")):
        records += map(json.loads, gzip.decompress(file.read_bytes()).splitlines())
    return records


def write_crawl(*shard_names):
    """Write trusted.txt, and shards that each have seven records of junk and three of prose.

    A record's field "good" says which it is. The prose is not in trusted.txt.
    """
    prose = [line for line in SAMPLE.read_text().splitlines() if line]
    write("\n".join(prose[40:] * 3), "trusted.txt")
    junk = [random.Random(seed).randbytes(90).hex(" ", 3) for seed in range(7)]
    for shard, name in enumerate(shard_names):
        shard_prose = prose[10 * shard :]
        good = [" ".join(shard_prose[start : start + 3]) for start in (0, 3, 6)]
        records = [json.dumps({"good": text in good, "text": text}) for text in junk + good]
        write(gzip.compress("\n".join(records).encode()), name)


def long_lines(chain, count, seed):
    lines = chain.text(40 * count, seed).splitlines()
    return [line for line in lines if len(line) > 40][:count]


def shuffled(line):
    words = line.split()
    return " ".join(random.Random(0).sample(words, len(words)))


def test_no_recipe_is_left_out():
    source = Path(__file__).read_text() + (ROOT / "tests/test_serving.py").read_text()
    assert [title for title in RECIPES if f'"{title}"' not in source] == []


def test_filtering_a_crawl(follow):
    write_crawl("shards/0.jsonl.gz", "shards/1.jsonl.gz", "later.jsonl.gz")
    follow("filter a crawl")
    assert [record["good"] for record in read_gzipped_records("clean")] == [True] * 6
    assert [record["good"] for record in read_gzipped_records("dropped")] == [False] * 14
    assert {json.loads(line)["good"] for line in read_lines("later-clean.jsonl")} == {True}
    last_fields = [list(record)[-1] for record in read_gzipped_records("scored")]
    assert last_fields == ["nce_lm"] * 20


def test_cleaning_a_mixed_crawl(follow):
    """The first seven lines of each language are in the crawl, and the rest are for training."""
    english = [line for line in SAMPLE.read_text().splitlines() if len(line) > 40]
    foreign = [codecs.encode(line, "rot13") for line in english]
    write("\n".join(english[7:]), "trusted.txt")
    examples = [(line, ["eng_Latn"]) for line in english[7:]]
    examples += [(line, ["other"]) for line in foreign[7:]]
    write_labelled(examples, "languages.txt")
    english_page = "\n".join(["Home", "| Log in |", *english[:7], "© 2011"])
    foreign_page = "\n".join(foreign[:7])
    spam = [f"{line} Buy now , and win a prize !" for line in english]
    ratings = [(line, 5) for line in english[7:]] + [(line, 0) for line in spam[7:]]
    lines = [json.dumps({"text": text, "rating": rating}) + "\n" for text, rating in ratings]
    write("".join(lines), "rated.jsonl")
    pages = english_page, foreign_page, "\n".join(spam[:7])
    records = [json.dumps({"text": page}) + "\n" for page in pages]
    write("".join(records), "crawl/0.jsonl")

    follow("from a mixed crawl to clean text")
    clean_pages = [json.loads(line)["text"] for line in read_lines("clean/0.jsonl")]
    assert clean_pages == ["\n".join(english[:7])]
    reasons = [json.loads(line)["nce_lm_rejected"]["by"] for line in read_lines("dropped/0.jsonl")]
    assert reasons == ["eng_Latn>=0.8", "score>=2.5"]


class PretendWhisper:
    """Stands in for the speech pipeline of transformers, and writes its tokenizer to a file.

    It hears "the keeper of the lighthouse", but finds "water" a little likelier as the last word.
    """

    def __init__(self, tokenizer_file):
        bpe = tokenizers.ByteLevelBPETokenizer(add_prefix_space=True)
        bpe.train(
            [str(SAMPLE)],
            vocab_size=900,
            min_frequency=1,
            show_progress=False,
            special_tokens=["<|endoftext|>"],
        )
        bpe.save(tokenizer_file)
        self.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=tokenizer_file)
        self.tokenizer.normalize = str.lower

    def __call__(self, path, generate_kwargs, return_timestamps=False):
        if not return_timestamps:
            raise ValueError("transformers needs timestamps for a recording of over 30 seconds")
        history = self.tokenizer.encode("the keeper of the")
        scores = torch.full((1, len(self.tokenizer)), -30.0)
        scores[0, self.tokenizer.encode("lighthouse water")] = torch.tensor([-0.2, 0])
        add_language_model = generate_kwargs["logits_processor"][0]
        last_token = add_language_model(torch.tensor([history]), scores).argmax()
        return {"text": self.tokenizer.decode([*history, last_token])}


def test_improving_whisper(capsys):
    whisper = PretendWhisper("tokenizer.json")
    write("the keeper of the lighthouse\n" + SAMPLE.read_text(), "domain/a.txt")
    write("a.wav\tThe keeper of the lighthouse\n", "dev.tsv")
    command, *programs = RECIPES["improve Whisper"]

    _, *arguments = command.replace("hf:openai/whisper-tiny", "tokenizer.json").split()
    run_cli(*arguments, "--dim", 16, "--epochs", 3).succeeded()
    program = "".join(programs).replace("from transformers import pipeline", "")
    exec(program, {"pipeline": lambda *_: whisper})

    # The first line is a transcript. The second starts with the fitted weight and ends with one.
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
    """Each library keeps the same records as `nce-lm filter`."""
    if not find_spec(library):
        pytest.skip("needs scripts/install dev,engines")
    write_crawl(*(f"shards/{number}.jsonl.gz" for number in range(4)))
    nce_lm.load(sample_run("--tokenizer", "char")).export("model.ncelm")
    options = "--field", "text", "--by", "bits-per-byte", "--max", 3
    kept_lines = run_cli("filter", "-m", "model.ncelm", *options, "shards").out.splitlines()
    expected = sorted(json.loads(line)["text"] for line in kept_lines)
    assert 0 < len(expected) <= 12

    program = RECIPES[title][0]
    if library == "ray":
        program = "import ray; ray.init(num_cpus=4, include_dashboard=False)\n" + program
    env = os.environ | {"HF_HOME": "hf", "HF_HUB_OFFLINE": "1", "RAY_USAGE_STATS_ENABLED": "0"}
    subprocess.run([sys.executable, write(program, "recipe.py")], env=env, timeout=300, check=True)
    kept = read_gzipped_records("clean")
    if not kept:  # The recipe wrote Parquet.
        kept = pq.read_table("clean").to_pylist()
    assert sorted(record["text"] for record in kept) == expected


def test_selecting_in_domain_data(follow, chain):
    write(chain.text(3000, 0), "domain.txt")
    in_domain = long_lines(chain, 300, 1)
    out_of_domain = Chain(log_linear=True).text(2700, 2).splitlines()
    write("\n".join(out_of_domain + in_domain) + "\n", "pool.txt")
    follow("select in-domain data")
    selected = read_lines("selected.txt")
    assert len(selected) == 300
    assert len(set(selected) & set(in_domain)) > 150  # chance gives 30


def test_rescoring_for_kaldi(follow, chain):
    """The second hypothesis is the right one, but each of Kaldi's costs favours the first."""
    (line,) = long_lines(chain, 1, 5)
    write(f"a-1 {shuffled(line)}\na-2 {line}\n", "words_text")
    write("a-1 20\na-2 21\n", "lmwt.lmonly")
    write("a-1 3\na-2 4\n", "lmwt.nolm")
    write("a-1 70\na-2 80\n", "acwt")
    write(f"a {line}\n", "text")
    follow("rescore for Kaldi")
    costs = {key: float(cost) for key, cost in map(str.split, read_lines("lmwt.new"))}
    expected = 4 + 0.25 * 21 - 0.75 * nce_lm.load().score(line).log_prob
    assert costs["a-2"] == pytest.approx(expected, rel=1e-5)
    assert costs["a-1"] > costs["a-2"]
    assert read_lines("best.txt") == read_lines("text")


def test_rescoring_for_moses(follow, chain):
    """Moses's total favours the shuffled hypothesis of each sentence."""
    lines = long_lines(chain, 3, 5)
    rows = []
    for index, line in enumerate(lines):
        rows.append(f"{index} ||| {shuffled(line)} ||| LM0= -1 TM0= -1 -2 ||| -8\n")
        rows.append(f"{index} ||| {line} ||| LM0= -1 TM0= -1 -2 ||| -8.5\n")
    write("".join(rows), "nbest.txt")
    follow("rescore for Moses")
    assert read_lines("best.txt") == lines


def test_measuring_surprisal(follow, chain):
    # The likeliest two words after w1 make a start that the model has often seen.
    second = chain.transitions[0, 1, 1:].argmax() + 1
    third = chain.transitions[1, second, 1:].argmax() + 1
    write(f"w1 w{second} w{third} w1\nw1 w2 oops\n", "stimuli.txt")
    follow("measure surprisal")

    likely_row, unknown_row = read_lines("third.txt")
    _, _, bits = likely_row.split()
    assert float(bits) == pytest.approx(-np.log2(chain.transitions[1, second, third]), abs=0.5)
    _, word, bits = unknown_row.split()
    assert word == "oops"
    assert float(bits) > 10
