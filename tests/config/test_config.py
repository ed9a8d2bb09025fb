"""Settings: how they are read from files and options, and which are refused."""

from typing import get_args

import pytest
from helpers import SAMPLE, TINY, read_config, run_cli, settings, write

from nce_lm.base.errors import ConfigError
from nce_lm.base.units import parse_duration
from nce_lm.config.contradictions import refuse_contradictions
from nce_lm.config.keys import KEYS
from nce_lm.config.loading import dump_settings, presets
from nce_lm.lm.nn.networks import NETWORKS
from nce_lm.nce.noise import NOISES
from nce_lm.nce.objectives import LOSSES
from nce_lm.training.job import read_config_option

YAML = """\
train:
  learning_rate: 0.001
  time: 90s
input:
  field: 'no'
text:
  lowercase: true
"""


@pytest.mark.parametrize(
    "content",
    [
        YAML,
        YAML.replace("\n", "\r\n"),
        "\ufeff" + YAML,
        YAML.encode("utf-16"),
        YAML.replace("0.001", "1e-3"),
        YAML.replace("0.001", '"1E-3"'),
        YAML.replace("'no'", "no").replace("true", "Yes"),
        f"# é\n---\n{YAML}model:\n  # dim: 3\nnoise: {{}}",
        "train.learning_rate: .001\ntrain.time: 90s\ninput: {field: no}\ntext: {lowercase: on}",
    ],
    ids=range(9),
)
def test_ordinary_variations_of_a_file_give_the_same_settings(content):
    config = read_config(write(content))
    assert (config.train.learning_rate, config.train.time) == (0.001, "90s")
    assert (config.input.field, config.text.lowercase) == ("no", True)


@pytest.mark.parametrize(
    ("content", "phrases"),
    [
        ("model:\n  dim: 8\n  dim: 16", ["line 3", "'model.dim' is given twice"]),
        ("model:\n  dim: 8\nmodel:\n  layers: 2", ["line 3", "'model' is given twice"]),
        ("model:\n  dim: 8\nmodel.dim: 16", ["given twice"]),
        ("model:\n  dropuot: 0.1", ["line 2", "Did you mean 'model.dropout'?"]),
        ("modle:\n  dim: 8", ["Did you mean 'model'?"]),
        ("dropout: 0.1", ["Did you mean 'model.dropout'?"]),
        ("objective: binary", ["objective.name"]),
        ("model:\n  dim: [1, 2]", ["cannot hold a list"]),
        ("model:\n  arch:", ["model.arch cannot be empty"]),
        ("model:\n\tdim: 8", ["not valid YAML", "line 2"]),
        ("just text", ["sections"]),
        (b"a: \xff", ["UTF-8"]),
        ("a: " + "[" * 10_000, ["nested more than 8 deep"]),
        ("model: &a\n  x: *a", ["cannot hold"]),
        ("#" * (2 << 20), ["1 MiB limit"]),
    ],
    ids=range(15),
)
def test_bad_files_are_refused(content, phrases):
    run_cli("train", SAMPLE, "--config", write(content, "c.yaml")).refused(2, "c.yaml", *phrases)


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("--objective rankng", "Did you mean 'ranking'?"),
        ("--noise zipf", "unigram, uniform, log-uniform"),
        ("--epochs nan", "between"),
        ("--epochs inf", "between"),
        ("--epochs 0", "between"),
        ("--time 0s", "duration"),
        ("--time soon", "duration"),
        ("--time 1h30", "duration"),
        ("--encoding idna", "text encoding"),
        ("--vocab words.txt --max-vocab 9", "only one"),
        ("--vocab words.txt --tokenizer bpe", "its own vocabulary"),
        ("-k 0", "between 1 and"),
        ("--device gpu", "cuda:N"),
        ("--encoding hex", "text encoding"),
        ("--unk </s>", "one word"),
        ("--set model.dim=1.5", "whole number"),
        ("--set model.dropout=1", "between 0 and 0.95"),
        ("--set text.lowercase=maybe", "true or false"),
        ("--set text.lowercase=y", "true or false"),
        ("--set model.dim", "section.key=value"),
        ("--set train.dim=3", "Did you mean 'model.dim'?"),
        ("--config quik", "Did you mean 'quick'?"),
        ("--noise uniform --set noise.power=0.75", "unigram"),
    ],
)
def test_impossible_values_are_refused(arguments, phrase):
    run_cli("train", SAMPLE, *arguments.split()).refused(2, phrase)


def test_options_win_over_set_which_wins_over_the_file():
    path = write("model: {dim: 4, layers: 3, dropout: 0.25}", "c.yaml")
    overrides = "--set", "model.dim=6", "--set", "model.layers=2"
    report = run_cli("train", SAMPLE, *TINY, "--config", path, *overrides, "--json").json()
    model = report["config"]["model"]
    assert (model["dim"], model["layers"], model["dropout"]) == (8, 2, 0.25)


def test_a_dumped_configuration_reads_back():
    config = settings("train.learning_rate=1e-7", "input.field=~", "text.unk=#", "train.time=90")
    assert read_config(write(dump_settings(config))) == config


@pytest.mark.parametrize("name", presets())
def test_presets_train(name):
    assert read_config_option(name)
    run_cli("train", SAMPLE, "--config", name, *TINY).succeeded()


def test_durations_are_parsed_into_seconds():
    durations = {"90": 90, "90s": 90, "1.5m": 90, "2min": 120, "1h30m": 5400, "1d": 86400}
    assert {text: parse_duration(text) for text in durations} == durations


def test_every_choice_in_the_schema_exists():
    assert set(get_args(KEYS["model.arch"])) == set(NETWORKS)
    assert set(get_args(KEYS["noise.name"])) == set(NOISES)
    assert set(get_args(KEYS["objective.name"])) == {*LOSSES, "softmax"}


@pytest.mark.parametrize("text", ["50", "50.", ".5e2", "５０"])
def test_a_whole_number_may_be_spelt_as_any_number(text):
    assert settings(f"model.dim={text}").model.dim == 50


@pytest.mark.parametrize(
    ("text", "reason"), [("1e30", "between"), ("1e400", "whole"), ("1.5", "whole"), ("x", "whole")]
)
def test_other_text_for_a_whole_number_is_refused(text, reason):
    run_cli("train", SAMPLE, "--dim", text).refused(2, reason)


@pytest.mark.parametrize(
    ("assignments", "key"),
    [
        (["model.dim=0"], "model.dim"),
        (["model.arch=gru", "model.span=3"], "model.span"),
        (["noise.name=batch", "noise.samples=3"], "noise.samples"),
    ],
)
def test_an_error_carries_the_key_of_its_setting(assignments, key):
    with pytest.raises(ConfigError) as raised:
        refuse_contradictions(settings(*assignments))
    assert raised.value.setting == key
