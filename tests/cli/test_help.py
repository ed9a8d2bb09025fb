"""Help, completion and colour."""

import os
import re
import subprocess
import sys

import pytest
from helpers import COMMAND, COMMANDS, STORED, on_terminal, run_cli, write

from nce_lm.api import vectors
from nce_lm.cli.commands.vectors import EXPORT_FORMATS


def without_spaces(text):
    return "".join(text.split())


@pytest.mark.parametrize("path", COMMANDS, ids=" ".join)
def test_help_fits_a_screen_with_an_example_and_every_options_name(path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    shown = run_cli(*path, "--help").succeeded().out
    assert len(shown.splitlines()) <= 24
    assert max(map(len, shown.splitlines())) <= 80
    assert re.search(rf"^    .*nce-lm {' '.join(path)}", shown, re.MULTILINE)
    options = [
        parameter for parameter in COMMANDS[path].params if parameter.param_type_name == "option"
    ]
    assert {option.opts[0] for option in options} <= set(re.findall(r"--[\w-]+", shown))
    if "More, which" in shown:
        full_help = without_spaces(run_cli(*path, "--help-all").succeeded().out)
        assert all(without_spaces(option.help) in full_help for option in options)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("sc", ["score"]),
        ("vectors ex", ["export"]),
        ("train x --ob", ["--objective"]),
        ("train x --arch l", ["lstm", "log-bilinear"]),
        ("train x --config q", ["quick"]),
        ("train x --set noise.p", ["noise.power"]),
        ("score --log-z s", ["shortlist"]),
    ],
)
def test_a_shell_is_offered_completions(typed, offered):
    words = {"COMP_WORDS": f"nce-lm {typed}", "COMP_CWORD": str(len(typed.split()))}
    env = os.environ | words | {"_NCE_LM_COMPLETE": "complete_bash"}
    assert subprocess.check_output(COMMAND, env=env, text=True).split() == offered


@pytest.mark.parametrize("arguments", [["--help"], ["train", "x", "--dim", "0"], ["eval"]])
def test_help_and_usage_errors_do_not_wait_for_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "nce_lm", *arguments]
    imports = subprocess.run(command, capture_output=True, text=True).stderr.split()
    assert "typer" in imports
    assert "torch" not in imports


def test_start_up_does_not_wait_for_what_only_some_commands_need():
    command = [sys.executable, "-X", "importtime", "-m", "nce_lm", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True).stderr.split()
    assert "nce_lm.api.loading" in imports
    assert not {"nce_lm.api.model", "nce_lm.training", "nce_lm.vectors"} & set(imports)


@pytest.mark.parametrize("options", [[], ["--threads", "1", "--format", "perplexity", "--plain"]])
def test_score_does_not_wait_for_what_it_does_not_use(options):
    arguments = ["score", "-m", STORED / "v6-counts", *options, write("the lamp\n")]
    command = [sys.executable, "-X", "importtime", "-m", "nce_lm", *arguments]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    unused = {"rich", "pydantic", "msgspec", "multiprocessing", "nce_lm.cli.tables"}
    unused |= {"regex", "tokenizers", "hashlib", "nce_lm.classifier"}
    assert not unused & set(imports)


def test_a_classifiers_help_omits_the_objective_that_it_refuses():
    assert "negative" in run_cli("train", "--help-all").succeeded().out
    assert "negative" not in run_cli("classifier", "train", "--help-all").succeeded().out


def test_vectors_export_offers_every_format():
    assert EXPORT_FORMATS == vectors.FORMATS


@pytest.mark.parametrize("no_color", ["", "1"])
def test_no_color_is_obeyed(no_color):
    _, shown = on_terminal("eval", env={"NO_COLOR": no_color})
    assert "no finished run" in shown
    has_colour = bool(re.search(r"\x1b\[[\d;]*3\dm", shown))
    assert has_colour == (no_color == "")
