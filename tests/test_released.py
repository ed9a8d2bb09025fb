"""Every released command, option, setting, JSON key and Python name is still there."""

import inspect
import json
import shutil
from operator import attrgetter
from pathlib import Path

import pytest
import yaml
from embedding_helpers import question_answer_pairs, write_pairs
from helpers import (
    COMMANDS,
    ROOT,
    SAMPLE,
    labelled,
    rated,
    run_cli,
    settings,
    write,
    write_labelled,
    write_rated,
)

import nce_lm
import nce_lm.datatrove
import nce_lm.decoders
import nce_lm.fasttext
from nce_lm.config.keys import get_setting, get_settings
from nce_lm.config.loading import presets
from nce_lm.config.schema import Config

RELEASED = yaml.safe_load((ROOT / "tests/released.yaml").read_text())


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_has_its_options(command):
    parameters = COMMANDS[tuple(command.split()[1:])].params
    flags = set()
    for parameter in parameters:
        flags.update(parameter.opts, parameter.secondary_opts)
    assert flags >= set(RELEASED["commands"][command].split())


def test_every_key_has_its_default_and_its_choices():
    assert get_settings(Config(), RELEASED["defaults"]) == RELEASED["defaults"]
    for key, choices in RELEASED["choices"].items():
        for choice in choices.split():
            assert get_setting(settings(f"{key}={choice}"), key) == choice
    assert presets().keys() >= {*RELEASED["presets"].split()}


@pytest.mark.parametrize("command", RELEASED["formats"])
def test_a_command_has_its_formats(command, trained):
    for value in RELEASED["formats"][command].split():
        text = write("0 ||| w1 ||| A= 1\n" if value == "moses" else "w1 w2\n")
        arguments = ["--out", value] if "export" in command else [text]
        run_cli(*command.split(), value, "-m", trained, *arguments).succeeded()


def has_key(value, dotted_key):
    """Return whether the JSON value has a key such as a.b. A list's first item stands for it."""
    for key in dotted_key.split("."):
        if isinstance(value, list):
            value = value[0]
        if key not in value:
            return False
        value = value[key]
    return True


def missing_keys(keys, value):
    return [key for key in keys.split() if not has_key(value, key)]


def test_json_has_its_keys():
    shutil.copy(SAMPLE, "corpus.txt")
    shutil.copytree(ROOT / "tests/stored/v4-counts", "other")
    write("the lamp\n", "t.txt")
    write('{"text": "the lamp"}\n', "t.jsonl")
    write("the a the a\n", "an.txt")
    write("the a 1\n", "si.txt")
    write_pairs(question_answer_pairs(200))
    write_labelled(labelled(200))
    write_rated(rated(200))
    for command, keys in RELEASED["json"].items():
        as_json = "--format=jsonl" if command.startswith("score") else "--json"
        assert missing_keys(keys, run_cli(*command.split(), as_json).json()) == [], command
    for name, keys in RELEASED["files"].items():
        text = Path(name).read_text()
        if name.endswith(".jsonl"):
            text = text.splitlines()[-1]
        assert missing_keys(keys, json.loads(text)) == [], name


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_python_call_takes_what_it_took(name):
    scope = {}
    exec(f"def released{RELEASED['signatures'][name]}: pass", scope)
    released = inspect.signature(scope["released"]).parameters
    current = dict(inspect.signature(attrgetter(name)(nce_lm)).parameters)
    current.pop("self", None)
    for position, (key, old) in enumerate(released.items()):
        assert old.default in (old.empty, current[key].default)
        if old.kind != old.KEYWORD_ONLY:
            assert list(current)[position] == key
            assert current[key].kind == old.kind
    added = [parameter for key, parameter in current.items() if key not in released]
    assert all(parameter.default is not parameter.empty for parameter in added)


def test_the_other_python_names():
    assert all(attrgetter(*RELEASED["names"].split())(nce_lm))
    assert issubclass(nce_lm.ConfigError, nce_lm.NceLmError)
