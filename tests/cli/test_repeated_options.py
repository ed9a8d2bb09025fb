"""An option that names one model, file or bound is never given two, since one would be dropped."""

import pytest
from helpers import COMMANDS, SAMPLE, run_cli

from nce_lm.cli.settings import CLASSIFIER_OPTIONS, OPTIONS, VECTOR_OPTIONS

OVERRIDABLE = {*OPTIONS, *VECTOR_OPTIONS, *CLASSIFIER_OPTIONS} - {
    "--field",
    "--label",
    "--score",
    "--vocab",
}
LEAF_COMMANDS = [words for words, command in COMMANDS.items() if not hasattr(command, "commands")]


def test_two_models_are_a_usage_error(classifier_run, trained):
    by_label = "-m", classifier_run, "--label", "c0", "--min", 0.8
    run_cli("filter", SAMPLE, *by_label, "-m", trained).refused(2, "each needs its own --where")
    outcome = run_cli("eval", "-m", trained, f"--model={classifier_run}")
    outcome.refused(2, str(trained), str(classifier_run))


@pytest.mark.parametrize("words", LEAF_COMMANDS)
def test_no_command_drops_a_value(words):
    parameters = COMMANDS[words].params
    required = []
    for parameter in parameters:
        if parameter.required and parameter.param_type_name == "argument":
            required += ["x"]
        elif parameter.required:
            required += [parameter.opts[0], "kaldi"]
    for option in parameters:
        if option.param_type_name != "option" or option.multiple or option.is_flag:
            continue
        name = option.opts[0]
        if name in OVERRIDABLE:
            continue
        outcome = run_cli(*words, name, 2, name, 3, *required)
        outcome.refused(2, name)
        has_fixed_choices = "there is no" in outcome.err
        assert has_fixed_choices or "takes one value" in outcome.err


def test_opposite_flags_and_settings_are_refused(trained):
    flags = "--leave-out", "--no-leave-out"
    run_cli("filter", "-m", trained, "--keep", "50%", SAMPLE, *flags).refused(2, *flags)
    fields = "--set", "input.field=a", "--set", "input.field=b"
    run_cli("train", SAMPLE, *fields).refused(2, "--set input.field takes one value")


def test_a_later_setting_overrides_an_earlier_one():
    defaults = "--dim", 32, "--epochs", 0.1, "--set", "train.seed=1"
    report = run_cli("train", SAMPLE, *defaults, "--dim", 16, "--set", "train.seed=2", "--json")
    config = report.json()["config"]
    assert (config["model"]["dim"], config["train"]["seed"]) == (16, 2)


def test_the_same_value_may_be_repeated(trained):
    once = run_cli("score", "-m", trained, SAMPLE).succeeded()
    twice = run_cli("score", "-m", trained, "--model", trained, "-q", "-q", SAMPLE).succeeded()
    assert twice.out == once.out
