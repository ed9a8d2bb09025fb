"""Runs the blocks of the README and the docs as they stand, with training cut short.

test_recipes.py has the recipes, test_survival.py the Slurm job, and
test_package.py a light install.
"""

import gzip
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, SAMPLE, labelled, write, write_labelled

from nce_lm.training.job import read_config_option

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PYTHON = shlex.quote(sys.executable)
SHORT = "--dim 20 --epochs 0.3"
STAND_INS = {
    "bin/nce-lm": f"""
        case "$*" in classifier*|*--init-from*--epochs*) ;; *--init-from*) more="--epochs 0.3";;
            *train*) more="{SHORT}";; esac
        case $1 in --*) exec {PYTHON} -m nce_lm --help;; esac
        exec {PYTHON} -m nce_lm "$@" $more""",
    "bin/torchrun": f"""
        while [ "$1" != -m ]; do shift; done
        exec {PYTHON} -m torch.distributed.run --standalone --local-addr=127.0.0.1 \\
            --nproc-per-node=2 "$@" {SHORT} --device cpu""",
    "scripts/benchmark": f"""
        case "$*" in *race*) only=race;; *) only=preparation;; esac
        exec {PYTHON} {ROOT}/scripts/benchmark "$@" --only $only \\
            --epochs 0.3 --times 1 --seeds 1""",
    "scripts/fit-plan": f'exec {PYTHON} {ROOT}/scripts/fit-plan "$@" --shares 1 --epochs 0.3',
    "bin/python": f'exec {PYTHON} "$@"',
    "scripts/study": f'exec {PYTHON} {ROOT}/scripts/study "$@" --help',
    # .ci/run itself installs and tests, and the rest would download or never end.
    **dict.fromkeys(
        ["scripts/install", "scripts/get-ptb", "scripts/test", "bin/pip", "bin/tensorboard"], "true"
    ),
    **dict.fromkeys(["scripts/get-sotu", ".venv/bin/activate", ".venv/bin/python"], "true"),
}


def blocks_of(page, language):
    text = re.sub(r"(?s)#+ (Recipe:|Without torch|Slurm).*?(?=\n#+ |\Z)", "", page.read_text())
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def each_page_with(language):
    pages = [page for page in PAGES if blocks_of(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture
def files():
    """Those that the examples name."""
    text = SAMPLE.read_text() + "the king , the senate , the man and the woman\n" * 6
    corpora = "ptb", "mix", "books", "sotu", "prose", "japanese"
    splits = [f"data/{x}/{y}" for x in corpora for y in ("train", "valid", "test")]
    for name in ("corpus", "dev", "test", "legal", *splits):
        write(text, f"{name}.txt")
    records = "\n".join(json.dumps({"text": line}) for line in text.splitlines())
    write(gzip.compress(records.encode()), "crawl.jsonl.gz")
    write("man king woman the\n", "questions-words.txt")
    write("man\twoman\t8\nking\tthe\t1\nman\tking\t5\n", "wordsim353.tsv")
    write_labelled(labelled(60), "labelled.txt")
    write_labelled(labelled(60, labels=4), "more.txt")


@each_page_with("sh")
def test_the_commands_run(page, files):
    for name, body in STAND_INS.items():
        write(f"#!/bin/sh\n{body}\n", name).chmod(0o755)
    shutil.copy(ROOT / "scripts/quickstart", "scripts")
    shutil.copy("bin/nce-lm", ".venv/bin")
    path = f"{Path('bin').resolve()}:{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "HOME": str(Path("home").resolve()), "HEAD": "127.0.0.1"}
    # In a list, only the last command's failure would count.
    script = "".join(blocks_of(page, "sh")).replace(" && ", "\n")
    subprocess.run(["bash", "-euo", "pipefail", "-c", script], env=env, timeout=400, check=True)


@each_page_with("python")
def test_the_python_examples_run(page, files, capsys):
    exec("".join(blocks_of(page, "python")), {})
    assert capsys.readouterr().out


@each_page_with("yaml")
def test_the_configurations_load(page):
    for block in blocks_of(page, "yaml"):
        assert read_config_option(str(write(block, "settings.yaml")))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles]
