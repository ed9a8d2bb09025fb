"""Every released command, option, setting, JSON key and Python name is still there."""

import inspect
import json
import shutil
from operator import attrgetter
from pathlib import Path

import pytest
import yaml
from helpers import COMMANDS, ROOT, SAMPLE, run_cli, settings, write

import nce_lm
import nce_lm.decoders
from nce_lm.config.loading import presets
from nce_lm.config.schema import Config, value_of, values_of

RELEASED = yaml.safe_load((ROOT / "tests/released.yaml").read_text())


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_has_its_options(command):
    parameters = COMMANDS[tuple(command.split()[1:])].params
    assert {name for x in parameters for name in (*x.opts, *x.secondary_opts)} >= {
        *RELEASED["commands"][command].split()
    }


def test_every_key_has_its_default_and_its_choices():
    assert values_of(Config(), RELEASED["defaults"]) == RELEASED["defaults"]
    for key, choices in RELEASED["choices"].items():
        for choice in choices.split():
            assert value_of(settings(f"{key}={choice}"), key) == choice
    assert presets().keys() >= {*RELEASED["presets"].split()}


@pytest.mark.parametrize("command", RELEASED["formats"])
def test_a_command_has_its_formats(command, trained):
    for value in RELEASED["formats"][command].split():
        text = write("0 ||| w1 ||| A= 1\n" if value == "moses" else "w1 w2\n")
        more = ["--out", value] if "export" in command else [text]
        run_cli(*command.split(), value, "-m", trained, *more).succeeded()


def missing(keys, value):
    def has(value, first, *rest):
        value = value[0] if isinstance(value, list) else value
        return first in value and (not rest or has(value[first], *rest))

    return [key for key in keys.split() if not has(value, *key.split("."))]


def test_json_has_its_keys():
    shutil.copy(SAMPLE, "corpus.txt")
    shutil.copytree(ROOT / "tests/stored/v4-counts", "other")
    write("the lamp\n", "t.txt"), write('{"text": "the lamp"}\n', "t.jsonl")
    write("the a the a\n", "an.txt"), write("the a 1\n", "si.txt")
    for command, keys in RELEASED["json"].items():
        assert missing(keys, run_cli(*command.split(), "--json").json()) == [], command
    for name, keys in RELEASED["files"].items():
        text = Path(name).read_text()
        assert (
            missing(keys, json.loads(text if name.endswith("json") else text.splitlines()[-1]))
            == []
        )


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_python_call_takes_what_it_took(name):
    scope = {}
    exec(f"def released{RELEASED['signatures'][name]}: pass", scope)
    before = inspect.signature(scope["released"]).parameters
    now = {**inspect.signature(attrgetter(name)(nce_lm)).parameters}
    now.pop("self", None)
    for index, (key, old) in enumerate(before.items()):
        assert old.default in (old.empty, now[key].default)
        if old.kind != old.KEYWORD_ONLY:
            assert ([*now][index], now[key].kind) == (key, old.kind)
    assert all(new.default is not new.empty for key, new in now.items() if key not in before)


def test_the_other_python_names():
    assert all(attrgetter(*RELEASED["names"].split())(nce_lm))
    assert issubclass(nce_lm.ConfigError, nce_lm.NceLmError)
