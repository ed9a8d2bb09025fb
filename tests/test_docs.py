"""Runs the code blocks of the README and the docs as they stand, with training cut short.

Three kinds of section are tested elsewhere: the recipes in test_recipes.py, the Slurm job in
test_survival.py, and the install without torch in test_package.py.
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
from embedding_helpers import question_answer_pairs, write_pairs
from helpers import ROOT, SAMPLE, labelled, rated, write, write_labelled

from nce_lm.training.job import read_config_option

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# This matches from such a heading to the next heading, or to the end of the page.
SECTION_TESTED_ELSEWHERE = re.compile(r"#+ (Recipe:|Without torch|Slurm).*?(?=\n#+ |\Z)", re.DOTALL)
# The groups are the file's path and the anchor. Either may be empty.
LOCAL_LINK = re.compile(r"\]\((?!http)([^)#]*)#?([^)]*)\)")

PYTHON = shlex.quote(sys.executable)
REAL_TEACHER = "hf:sentence-transformers/all-MiniLM-L6-v2"  # A tiny one stands in for it.
SHORT_TRAINING = "--dim 20 --epochs 0.3"
# The shell scripts that take the place of the programs that the docs run, by path. Most call the
# real program, with options that make it quick.
STAND_INS = {
    "bin/nce-lm": f"""
        case "$*" in
            classifier* | *--init-from*--epochs* | *--teacher*) ;;
            *--init-from*) more="--epochs 0.3" ;;
            *"--ngrams 0"*) more="--dim 16 --epochs 0.3" ;;  # The core trains that width.
            *train*) more="{SHORT_TRAINING}" ;;
        esac
        case $1 in
            --*) exec {PYTHON} -m nce_lm --help ;;
        esac
        exec {PYTHON} -m nce_lm "$@" $more""",
    "bin/torchrun": f"""
        while [ "$1" != -m ]; do shift; done  # This drops the options that describe a cluster.
        exec {PYTHON} -m torch.distributed.run --standalone --local-addr=127.0.0.1 \\
            --nproc-per-node=2 "$@" {SHORT_TRAINING} --device cpu""",
    "scripts/benchmark": f"""
        case "$*" in
            *race*) only=race ;;
            *) only=preparation ;;
        esac
        exec {PYTHON} {ROOT}/scripts/benchmark "$@" --only $only \\
            --epochs 0.3 --times 1 --seeds 1""",
    "scripts/fit-plan": f'exec {PYTHON} {ROOT}/scripts/fit-plan "$@" --shares 1 --epochs 0.3',
    "bin/python": f'exec {PYTHON} "$@"',
    "scripts/study": f'exec {PYTHON} {ROOT}/scripts/study "$@" --help',
    # These do nothing. .ci/run itself installs and tests, and the rest would download or never end.
    "scripts/install": "true",
    "scripts/test": "true",
    "scripts/get-ptb": "true",
    "scripts/get-sotu": "true",
    "bin/pip": "true",
    "bin/tensorboard": "true",
    ".venv/bin/activate": "true",
    ".venv/bin/python": "true",
}


def code_blocks(page, language):
    text = SECTION_TESTED_ELSEWHERE.sub("", page.read_text()).replace(REAL_TEACHER, "teacher")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def for_each_page_with(language):
    pages = [page for page in PAGES if code_blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture
def example_files(teacher):
    """Write a small version of each input file that the examples name."""
    text = SAMPLE.read_text() + "the king , the senate , the man and the woman\n" * 6
    for name in ("corpus", "dev", "test", "legal", "tickets"):
        write(text, f"{name}.txt")
    for corpus in ("ptb", "mix", "books", "sotu", "prose", "japanese"):
        for split in ("train", "valid", "test"):
            write(text, f"data/{corpus}/{split}.txt")
    records = "\n".join(json.dumps({"text": line}) for line in text.splitlines())
    write(gzip.compress(records.encode()), "crawl.jsonl.gz")
    write("man king woman the\n", "questions-words.txt")
    write("man\twoman\t8\nking\tthe\t1\nman\tking\t5\n", "wordsim353.tsv")
    write_labelled(labelled(60), "labelled.txt")
    write_labelled(labelled(60, labels=4), "more.txt")
    ratings = [json.dumps({"text": text, "rating": score}) + "\n" for text, score in rated(60)]
    write("".join(ratings), "rated.jsonl")
    write_pairs(question_answer_pairs(50), "faq.jsonl")
    Path("teacher").symlink_to(teacher)


@for_each_page_with("sh")
def test_the_commands_run(page, example_files):
    for name, body in STAND_INS.items():
        write(f"#!/bin/sh\n{body}\n", name).chmod(0o755)
    shutil.copy(ROOT / "scripts/quickstart", "scripts")
    shutil.copy("bin/nce-lm", ".venv/bin")
    env = os.environ | {
        "PATH": f"{Path('bin').resolve()}:{os.environ['PATH']}",
        "HOME": str(Path("home").resolve()),
        "HEAD": "127.0.0.1",
    }
    # In `a && b`, bash -e would overlook a failure of a.
    script = "".join(code_blocks(page, "sh")).replace(" && ", "\n")
    subprocess.run(["bash", "-euo", "pipefail", "-c", script], env=env, timeout=400, check=True)


@for_each_page_with("python")
def test_the_python_examples_run(page, example_files, capsys):
    exec("".join(code_blocks(page, "python")), {})
    assert capsys.readouterr().out


@for_each_page_with("yaml")
def test_the_configurations_load(page):
    for block in code_blocks(page, "yaml"):
        assert read_config_option(str(write(block, "settings.yaml")))


def heading_anchors(page):
    """Return the anchors that GitHub gives to a page's headings."""
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for name, anchor in LOCAL_LINK.findall(page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            assert anchor in heading_anchors(target)
