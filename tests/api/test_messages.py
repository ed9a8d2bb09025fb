"""Errors and warnings give their reason, and name what the caller can type."""

import ast
import re

import pytest
from helpers import ROOT, SAMPLE, run_cli, write

import nce_lm
from nce_lm.base import errors
from nce_lm.base.names import PYTHON_FUNCTIONS, PYTHON_NAMES, command_line_names

# Messages may name these options of torchrun and docker, which are the same for every caller.
FOREIGN_FLAGS = {"--nproc-per-node", "--nnodes", "--rdzv-endpoint", "--ipc", "--shm-size"}


def test_mistakes_raise_errors_with_the_reason(trained):
    model = nce_lm.load(trained)
    for call, error, reason in [
        (lambda: nce_lm.load("no.ncelm"), nce_lm.NceLmError, "no.ncelm does not exist"),
        (lambda: nce_lm.train([]), nce_lm.ConfigError, "empty"),
        (lambda: nce_lm.train(SAMPLE, settings={"dim": 8}), nce_lm.ConfigError, "model.dim"),
        (lambda: model.score("w1", log_z="exakt"), nce_lm.ConfigError, "'exact'"),
        (lambda: model.score([["w1"]]), TypeError, "strings"),
        (lambda: model.evaluate(settings={"model.dim": 8}), nce_lm.ConfigError, "only input"),
        (lambda: nce_lm.train(), nce_lm.ConfigError, "either `corpus`"),
        (lambda: nce_lm.train(SAMPLE, sentences=[]), nce_lm.ConfigError, "either `corpus`"),
        (lambda: nce_lm.train([["a", "b"]]), nce_lm.ConfigError, "as `sentences`"),
        (lambda: nce_lm.train(["a b", "c d"]), nce_lm.ConfigError, "as `sentences`"),
        (lambda: nce_lm.train(SAMPLE, valid=["a b"]), TypeError, "`valid` takes a file"),
        (lambda: nce_lm.train(""), nce_lm.ConfigError, r"is empty\.$"),
        (lambda: nce_lm.train(sentences=[["a --out b"]]), nce_lm.NceLmError, "'a --out b'"),
        (lambda: nce_lm.load("go to null.txt"), nce_lm.NceLmError, "go to null.txt"),
        (lambda: nce_lm.train(sentences="a.txt"), nce_lm.ConfigError, "as `corpus`"),
        (lambda: nce_lm.train(sentences=[]), nce_lm.NceLmError, "sentences is empty"),
        (lambda: nce_lm.train(sentences=["a", None]), TypeError, "sentence 1 has None"),
        (lambda: nce_lm.train(sentences=[[7]]), TypeError, "sentence 0 has 7"),
        (lambda: nce_lm.train(sentences=[["new york"]]), nce_lm.NceLmError, "'new york'"),
        (lambda: nce_lm.train(sentences=["\udce9"]), nce_lm.NceLmError, "sentence 0 is not"),
    ]:
        with pytest.raises(error, match=reason):
            call()


def test_errors_name_pythons_arguments(trained):
    model = nce_lm.load(trained)
    for call, phrase in [
        (lambda: nce_lm.load("nowhere"), "Give `path` a folder that `train` made"),
        (lambda: nce_lm.load(trained, threads=0), "`threads` cannot be 0"),
        (lambda: nce_lm.load(trained, device="cuda:99"), '`device="cuda:99"`: '),
        (lambda: nce_lm.train(SAMPLE, out=trained), "another `out`, or add `resume=True`"),
        (lambda: nce_lm.train(SAMPLE, init_from="nowhere"), "Give `init_from`"),
        (lambda: nce_lm.train(SAMPLE, config="quik"), "`config` quik"),
        (lambda: nce_lm.train(write("a b")), "held-out text with `valid`."),
        (
            lambda: model.evaluate(write(b"\xff")),
            '`input.encoding` (such as cp1252), or read on with `input.errors="replace"`',
        ),
        (lambda: model.evaluate(context="lines"), "`context` cannot be 'lines'"),
        (lambda: model.evaluate("my--out/--out.txt"), "cannot read my--out/--out.txt"),
        (lambda: model.generate(top_p=0), "`top_p` must be"),
        (lambda: model.generate(seed=-1), "`seed` must be"),
        (
            lambda: nce_lm.NceOutput(4, [1], gamma=1),
            '`gamma` cancels out of ranking. Leave it out, choose `objective="binary"`',
        ),
    ]:
        with pytest.raises(nce_lm.NceLmError, match=re.escape(phrase)):
            call()


def test_a_warning_names_pythons_arguments_or_the_commands_options(trained, caplog):
    nce_lm.load(trained).score("w1", log_z="mean")
    assert 'Use `log_z="shortlist"`, or train with `objective.name="binary"`.' in caplog.text
    assert "Use --log-z shortlist" in run_cli("score", "-m", trained, SAMPLE, "--log-z", "mean").err


def test_a_call_that_a_command_makes_names_the_commands_options():
    with pytest.raises(nce_lm.NceLmError) as raised, command_line_names():
        nce_lm.load("nowhere")
    assert "Give --model a folder that `nce-lm train` made" in str(raised.value)


def test_an_error_carries_the_setting_that_is_at_fault():
    with pytest.raises(nce_lm.ConfigError) as raised:
        nce_lm.train(SAMPLE, settings={"model.dim": 0})
    assert raised.value.setting == "model.dim"
    with pytest.raises(nce_lm.ConfigError) as raised:
        nce_lm.train([])
    assert raised.value.setting is None


def flag_arguments(node):
    """Return the children of a node that `option` gets: directly, or by a parameter `flag`."""
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "option":
        return node.args[:1]
    if isinstance(node, ast.keyword) and node.arg == "flag":
        return [node.value]
    if isinstance(node, ast.arguments):
        with_defaults = node.args[len(node.args) - len(node.defaults) :] + node.kwonlyargs
        pairs = zip(with_defaults, node.defaults + node.kw_defaults, strict=True)
        return [default for parameter, default in pairs if parameter.arg == "flag" and default]
    return []


def untranslatable_flags(source):
    """Return the options in a module's strings that a Python caller would see as flags."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    given_to_option = set()
    for node in nodes:
        for argument in flag_arguments(node):
            given_to_option.update(ast.walk(argument))
    flags = []
    for node in nodes:
        is_string = isinstance(node, ast.Constant) and isinstance(node.value, str)
        if not is_string or node in docstrings:
            continue
        if node.value in PYTHON_FUNCTIONS:  # `command` spells it for the caller.
            continue
        if "nce-lm train CORPUS" in node.value:  # A whole command, to be pasted into a shell.
            continue
        for flag in re.findall(r"(?<![\w-])--[a-z][\w-]*", node.value):
            is_translated = node in given_to_option and flag in PYTHON_NAMES
            if not is_translated and flag not in FOREIGN_FLAGS:
                flags.append(flag)
    return flags


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('log.info(f"Add --out {name}.")', ["--out"]),
        ('log.info(option("--no-such-option"))', ["--no-such-option"]),
        ("log.info(f\"Add {option('--out', 'DIR')}.\")", []),
        ('def find(path, flag="--model"): "It takes --out."', []),
        ('find(path, flag="--init-from")', []),
    ],
)
def test_the_search_for_flags_finds_just_those_that_python_would_see(source, expected):
    assert untranslatable_flags(source) == expected


def test_every_option_in_a_message_that_python_can_get_has_a_python_name():
    package = ROOT / "nce_lm"
    flags_by_module = {}
    for path in package.rglob("*.py"):
        module = path.relative_to(package)
        if module.parts[0] in ("cli", "pipelines") or str(module) == "base/names.py":
            continue
        if flags := untranslatable_flags(path.read_text()):
            flags_by_module[str(module)] = flags
    assert flags_by_module == {"base/errors.py": ["--python"]}  # That option is pip's.


def test_advice_to_install_names_this_python_if_it_has_no_pip(monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda name: None)
    monkeypatch.setattr(errors.sys, "executable", "/opt/my models/bin/python")
    assert errors.pip_install() == "pip --python '/opt/my models/bin/python' install"
