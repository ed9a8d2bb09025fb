"""`nce-lm compare` shows what differs between runs, and says what cannot be compared."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import SAMPLE, STORED, metrics_of, run_cli, write

from nce_lm.cli.grid import Column, format_grid
from nce_lm.config.keys import KEYS
from nce_lm.storage.run_folder import RunFolder
from nce_lm.training.comparison import differences
from nce_lm.training.comparison.comparability import find_groups, loss_conditions
from nce_lm.training.comparison.differences import find_differences, label_runs

STORED_MODELS = [*(path.parent for path in STORED.glob("*/run.json")), *STORED.glob("*.ncelm")]


def shown(*arguments):
    """Return the output, with all its spaces and line ends as single spaces."""
    return " ".join(run_cli("compare", *arguments).succeeded().out.split())


def compared(key, *arguments):
    return [run[key] for run in run_cli("compare", *arguments, "--json").json()]


def report_of(run):
    return json.loads((run / "report.json").read_text())


def edited_copy(run, name, old, new):
    """Copy a run, and replace a part of its config.yaml."""
    config = shutil.copytree(run, Path(name)) / "config.yaml"
    assert old in config.read_text()
    config.write_text(config.read_text().replace(old, new))
    return Path(name)


def test_a_row_has_the_differing_settings_and_the_reported_figures(sample_run):
    runs = sample_run(), sample_run("--noise", "uniform")
    _, headings, *rows = run_cli("compare", *runs).succeeded().out.splitlines()
    assert headings.split()[:3] == ["run", "noise", "perplexity"]
    for row, run, noise in zip(rows, runs, ("unigram", "uniform"), strict=True):
        report = report_of(run)
        expected = "{perplexity:,.2f} {bits_per_byte:.4f} {log_z_mean:z.2f} ± {log_z_sd:.2f}"
        figures = f"{expected.format_map(report['valid'])} {report['seconds']:.1f}"
        assert " ".join(row.split()).startswith(f"{run} {noise} {figures} ")
    assert compared("settings", *runs) == [{"noise.name": "unigram"}, {"noise.name": "uniform"}]
    for key in ("valid", "test", "seconds", "tokens_per_second", "tokens_trained"):
        assert compared(key, *runs) == [report_of(run)[key] for run in runs]


def test_a_test_text_gets_its_own_columns(sample_run):
    run = sample_run("--test", SAMPLE)
    assert f"{report_of(run)['test']['perplexity']:,.2f}" in shown(run, sample_run())


def test_derived_settings_are_named_but_shown_only_on_request(sample_run):
    runs = sample_run(), sample_run("--dim", 32)
    assert compared("settings", *runs) == [{"model.dim": 16}, {"model.dim": 32}]
    assert "learning_rate" in shown(*runs).partition("--all")[2]
    assert "train.learning_rate" in compared("settings", *runs, "--all")[0]


@pytest.mark.parametrize(
    ("changes", "chosen"),
    [
        ({}, ["train.learning_rate"]),
        ({"noise.name": "uniform"}, ["noise.name", "train.learning_rate"]),
        ({"model.dim": 64}, ["model.dim"]),
    ],
)
def test_a_rate_is_shown_if_nothing_else_explains_it(changes, chosen):
    first = {"noise.name": "unigram", "model.dim": 32}
    second = first | changes | {"train.learning_rate": 2, "train.weight_decay": 2}
    first |= {"train.learning_rate": 1, "train.weight_decay": 1}
    assert find_differences([first, second]).chosen == chosen


def test_the_rules_for_derived_settings_name_real_settings():
    named = set(differences._DERIVED_FROM).union(*differences._DERIVED_FROM.values())
    assert named <= {*KEYS, *differences._FACT_KEYS}


def test_the_softmax_has_no_noise(sample_run):
    softmax = edited_copy(sample_run(), "softmax", "name: ranking", "name: softmax")
    settings = compared("settings", softmax, sample_run(), sample_run("--noise", "uniform"))
    assert settings[0] == {"objective.name": "softmax"}
    assert settings[2] == {"objective.name": "ranking", "noise.name": "uniform"}


@pytest.mark.parametrize(
    ("options", "reason", "bits_per_byte_group"),
    [
        (("--tokenizer", "bpe"), "tokenizers differ", 0),
        (("--min-count", 3), "vocabularies differ", 0),
        (("--valid", SAMPLE), "different held-out texts", 1),
        (("--context", "stream"), "contexts differ", 1),
        (("--lowercase",), "letter case", 1),
        (("--no-oov-penalty",), "Unknown words", 1),
    ],
)
def test_figures_that_cannot_be_compared_are_marked(
    options, reason, bits_per_byte_group, sample_run
):
    runs = sample_run(), sample_run(*options), sample_run("--seed", 1)
    text = shown(*runs)
    assert reason in text
    assert ("bits per byte can be compared" in text) == (bits_per_byte_group == 0)
    for run, letter in zip(runs, "aba", strict=True):
        assert f"{report_of(run)['valid']['perplexity']:,.2f} {letter} " in text
    outcome = run_cli("compare", *runs, "--json")
    assert reason in " ".join(outcome.err.split())
    groups = {"valid.perplexity": 1, "valid.bits_per_byte": bits_per_byte_group}
    assert outcome.json()[1]["groups"] == groups


def test_an_export_is_compared_with_a_run_by_the_size_of_its_text():
    export = STORED / "exported-v6.ncelm"
    for run, group in (("v6-counts", 0), ("v2-gru", 1)):
        assert compared("groups", STORED / run, export)[1]["valid.bits_per_byte"] == group


@pytest.mark.parametrize(
    ("old", "new", "group"),
    [
        ("name: ranking", "name: binary", 1),
        ("name: unigram", "name: uniform", 1),
        ("samples: 2048", "samples: 5", 1),
        ("power: 1.0", "power: 0.75", 1),
        ("shared: true", "shared: false", 1),
        ("log_z_penalty: 0.0", "log_z_penalty: 0.1", 1),
        ("activation_penalty: 0.117", "activation_penalty: 0", 1),
        ("seed: 0", "seed: 1", 0),
        (" learning_rate: 0.0509", " learning_rate: 0.1", 0),
    ],
)
def test_a_loss_is_comparable_only_with_the_same_loss(old, new, group):
    runs = STORED / "v7-cache", edited_copy(STORED / "v7-cache", "edited", old, new)
    assert find_groups([loss_conditions(RunFolder(run)) for run in runs]) == [0, group]


def test_a_loss_depends_on_the_noise_ratio_and_the_vocabulary():
    binary = edited_copy(STORED / "v7-cache", "binary", "name: ranking", "name: binary")
    same = edited_copy(binary, "same", "noise_ratio: null", "noise_ratio: 2048")
    other = edited_copy(binary, "other", "noise_ratio: null", "noise_ratio: 1")
    runs = binary, same, other, STORED / "v2-gru", STORED / "v2-gru"
    conditions = [loss_conditions(RunFolder(run)) for run in runs]
    assert find_groups(conditions) == [0, 0, 1, 2, 2]
    assert conditions[0]["vocabulary"] != conditions[3]["vocabulary"]


def test_labels_fall_back_to_names():
    first = shutil.copytree(STORED / "v7-cache", Path("first"))
    again = shutil.copytree(first, Path("again"))
    few = edited_copy(first, "few", "samples: 2048", "samples: 5")
    unlike = shutil.copytree(STORED / "v1-bpe-stream", Path("unlike"))

    def labels(*runs):
        return label_runs([RunFolder(run) for run in runs])

    assert labels(first, again) == ["first", "again"]
    assert labels(first, again, few) == ["k=2048 (first)", "k=2048 (again)", "k=5"]
    assert labels(first, unlike) == ["first", "unlike"]


def test_an_unfinished_run_shows_its_estimates(trained):
    run = shutil.copytree(trained, Path("run"), ignore=shutil.ignore_patterns("report.json"))
    best = min(row.get("valid_perplexity", float("inf")) for row in metrics_of(run))
    assert f"unfinished ~{best:,.2f}" in shown(trained, run)
    assert compared("tokens_trained", run) == [metrics_of(run)[-1]["tokens"]]
    (run / "metrics.jsonl").unlink()
    assert compared("valid", run) == [None]
    assert "unfinished - - -" in shown(trained, run)


@pytest.mark.parametrize("model", sorted(STORED_MODELS), ids=lambda path: path.name)
def test_every_stored_format_has_the_figures_that_info_shows(model):
    facts = run_cli("info", model, "--json").json()
    (summary,) = run_cli("compare", model, "--json").json()
    if summary["finished"]:
        assert (summary["valid"], summary["seconds"]) == (facts.get("valid"), facts.get("seconds"))
    assert summary["finished"] == facts.get("finished", True)
    assert str(model) in shown(model)


def test_each_kind_is_compared_by_its_own_figures(scorer_run):
    tags = shown(STORED / "classifier-v6-tags", STORED / "classifier-v7-tags")
    assert "macro F1" in tags
    assert "0.2472 0.1677" in tags
    assert f"{report_of(scorer_run)['valid']['spearman']:.4f}" in shown(scorer_run)
    assert "vectors eval" in shown(STORED / "vectors-v3", STORED / "vectors-v5")
    assert " mixture " in shown(STORED / "mixture-v5", STORED / "v5-counts")


def test_classifiers_of_different_labels_are_marked(classifier_run):
    assert "different labels" in shown(classifier_run, STORED / "classifier-v7-tags")


def test_a_run_that_is_named_twice_is_shown_once():
    run = STORED / "v7-cache"
    Path("link").symlink_to(run)
    method = {"objective.name": "ranking", "noise.name": "unigram", "noise.samples": 2048}
    assert compared("settings", run, run, "link") == [method]


def test_mistakes_get_advice():
    run_cli("compare").refused(2)
    run_cli("compare", "nowhere").refused(1, "does not exist")
    run_cli("compare", STORED / "fasttext/hs.bin").refused(1, "no record of a training")
    run_cli("compare", STORED / "v7-cache", STORED / "vectors-v5").refused(2, "one kind")
    run_cli("compare", STORED / "classifier-v6", STORED / "scorer-v7.ncelm").refused(2, "a scorer")
    cut_short = write((STORED / "exported-v6.ncelm").read_bytes()[:-9], "cut.ncelm")
    run_cli("compare", cut_short).refused(1, "damaged")
    run = shutil.copytree(STORED / "v2-gru", Path("run"))
    write(json.dumps(report_of(run) | {"seconds": "long"}), "run/report.json")
    run_cli("compare", run).refused(1, "report.json is damaged")


def test_names_stay_text():
    names = ["a\x1b[31m\nb", "灯台"]
    for name in names:
        shutil.copytree(STORED / "v7-cache", name)
    assert r"a\x1b[31m\nb " in shown(*names)
    assert compared("run", *names) == names


def test_a_table_is_folded_to_fit_a_terminal_but_not_a_pipe():
    names = Column(("", "run"), ["a/very/long/path/to/runs/first", "灯台"])
    columns = [Column(("", letter), ["1" * 8, "2"], is_numeric=True) for letter in "xy"]
    assert len(format_grid(names, columns, None).splitlines()) == 3
    assert format_grid(names, columns, 30).splitlines() == [
        "run                     x",
        "…/to/runs/first  11111111",
        "灯台                    2",
        "",
        "run                     y",
        "…/to/runs/first  11111111",
        "灯台                    2",
    ]


def test_it_needs_neither_torch_nor_the_weights():
    shutil.copytree(STORED / "v7-cache", "run", ignore=shutil.ignore_patterns("*.safetensors"))
    command = [sys.executable, "-X", "importtime", "-m", "nce_lm", "compare", "run"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "6,318.18" in result.stdout
    assert not {"torch", "matplotlib", "nce_lm.api.model"} & set(result.stderr.split())


def test_info_takes_a_run_as_an_argument_or_by_its_option():
    run = STORED / "v7-cache"
    assert run_cli("info", run).succeeded().out == run_cli("info", "-m", run).succeeded().out
    run_cli("info", run, "-m", run).refused(2, "only one")
    Path("folder").mkdir()
    shutil.copy(STORED / "exported-v6.ncelm", "folder")
    assert run_cli("info", "folder", "--json").json()["run"] == "folder/exported-v6.ncelm"
