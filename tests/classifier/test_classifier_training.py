"""`classifier train` and `eval`."""

import csv
import gzip
import json
import pickle
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import ROOT, labelled, run_cli, write, write_labelled

import nce_lm
from nce_lm.classifier import copies, examples, fitting, migrations, trainer
from nce_lm.classifier.migrations import upgrade_trained_texts
from nce_lm.classifier.reading import names_of

QUICK = "--set", "classifier.pairs=yes", "--set", "classifier.characters=0", "--epochs", 5
RECORDS = "--field", "text", "--label", "y"


def trained(*arguments, out="run"):
    return run_cli("classifier", "train", *arguments, "--out", out, "--json").json()


def figures(pairs, model="run"):
    return run_cli(
        "classifier", "eval", "-m", model, write_labelled(pairs, "test.txt"), "--json"
    ).json()


def test_it_learns_with_no_options_and_says_how_well(classifier_run):
    assert figures(labelled(200, 1), classifier_run)["precision_at_1"] == 1
    facts = run_cli("info", "-m", classifier_run, "--verify", "--json").json()
    assert (facts["examples"], sorted(facts["label_names"])) == (600, ["c0", "c1", "c2"])
    assert facts["valid"]["precision_at_1"] == 1 and facts["valid"]["examples"] == 600


def test_a_sorted_file_with_a_rare_label_trains_as_well():
    rare = [("the only zebra", ["rare"])]
    trained(write_labelled(sorted(labelled(900), key=lambda x: x[1]) + rare))
    assert figures(labelled(200, 1) + rare)["macro_f1"] == 1


def noisy(count, seed, has_own=True):
    """A quarter of the labels are wrong, and a word of its own lets a text be learnt by heart."""
    swaps = np.random.default_rng(seed).random(count) < 0.25
    return [
        (x + f" own{seed}x{n}" * has_own, ["c1" if (y == ["c0"]) == swaps[n] else "c0"])
        for n, (x, y) in enumerate(labelled(count, seed, 2))
    ]


@pytest.mark.parametrize("is_whole", [True, False])
def test_probabilities_are_calibrated_where_labels_are_often_wrong(is_whole, monkeypatch):
    if not is_whole:
        monkeypatch.setattr(trainer, "_MAX_TRIAL_BYTES", 1e5)
    trained(write_labelled(noisy(12_000, 0, False)))
    result = figures(noisy(4000, 1, False))
    assert 0.68 < result["precision_at_1"] < 0.78 and result["calibration_error"] < 0.05


@pytest.mark.parametrize("valid", [0, 1])
def test_small_data_is_calibrated_too(valid):
    options = ["--valid", write_labelled(noisy(1, 2), "valid.txt")] * valid
    report = trained(write_labelled(noisy(120, 0)), *options)
    assert report["valid"]["examples"] == (valid or 120)
    assert figures(noisy(4000, 1))["calibration_error"] < 0.08


def test_what_a_parent_has_learnt_is_never_held_out(monkeypatch):
    monkeypatch.setattr(examples, "_KEPT_EXAMPLES", 200)
    trained(old := write_labelled(noisy(1000, 0), "old.txt"))
    report = trained(old, write_labelled(noisy(300, 1)), "--init-from", "run", out="further")
    assert report["valid"]["examples"] <= 300 and report["valid"]["precision_at_1"] < 0.8
    assert figures(noisy(4000, 2), "further")["calibration_error"] < 0.08


def test_a_stored_run_is_trained_further_and_measured_on_new_texts(monkeypatch):
    parent = ROOT / "tests/stored/classifier-v6-tags"
    learnt = [*map(json.loads, (parent / "examples.jsonl").read_text("utf-8").splitlines())]
    more = write_labelled(learnt + labelled(400)), "--init-from", parent
    assert trained(*more)["valid"]["examples"] == 400

    # A large run has only the lowest of its hashes, so a text with a higher one may be learnt.
    monkeypatch.setattr(migrations, "_MAX_STORED_HASHES", 2)
    lowest = upgrade_trained_texts({"hashes": np.array([0.1, 0.5])})
    monkeypatch.setattr(copies, "upgrade_trained_texts", lambda _: lowest)
    assert trained(*more, out="other")["valid"]["examples"] == pytest.approx(200, abs=40)


def test_an_export_cannot_tell_what_it_has_learnt_so_nothing_is_measured():
    trained(text := write_labelled(noisy(300, 0)))
    run_cli("export", "-m", "run", "--out", "parent.ncelm").succeeded()
    outcome = run_cli("classifier", "train", text, "--init-from", "parent.ncelm", "--json")
    assert outcome.json()["valid"] is None and "--valid" in outcome.err


@pytest.mark.parametrize("parent", ["run", "parent.ncelm"])
def test_training_further_does_not_make_a_rare_word_common(parent):
    secret = [("zqxjkvw " + "filler1 filler2 " * 200, ["c0"])]
    trained(old := write_labelled(labelled(100) + secret, "old.txt"))
    run_cli("export", "-m", "run", "--keep-rare", "--out", "parent.ncelm").succeeded()
    trained(old, write_labelled(labelled(50, 1)), "--init-from", parent, out="further")
    run_cli("export", "-m", "further", "--out", "shared.ncelm").succeeded()
    seen, unseen = nce_lm.load_classifier("shared.ncelm").predict(["zqxjkvw", "wvkjxqz"], 3)
    assert seen == unseen


def test_a_stray_second_label_leaves_the_probabilities_summing_to_one():
    trained(write_labelled([*labelled(300), ("mixed", ["c0", "c1"])]))
    (found,) = nce_lm.load_classifier("run").predict(["filler1"], 3)
    assert sum(p for _, p in found) == pytest.approx(1, abs=1e-5)


def test_several_labels_get_probabilities_of_their_own():
    assert (
        trained(write_labelled(labelled(1500, 0, 6, 3)))["config"]["objective"]["name"] == "binary"
    )
    (found,) = nce_lm.load_classifier("run").predict(["k0w1 filler2 m1w3 k0w2 filler4 m1w0"], top=3)
    assert {x for x, p in found if p > 0.7} == {"c0", "c1"} and found[2][1] < 0.2


@pytest.mark.parametrize("objective", ["softmax", "ranking", "binary", "sampled-softmax"])
def test_every_objective_learns_and_is_normalised(objective):
    trained(write_labelled(labelled(800, 0, 20)), "--objective", objective, *QUICK)
    assert figures(labelled(100, 1, 20))["precision_at_1"] > 0.9
    (found,) = nce_lm.load_classifier("run").predict(["k0w1 m1w1"], top=99)
    assert len(found) == 20 and sum(p for _, p in found) == pytest.approx(1, abs=1e-5)


def test_many_labels_train_by_nce():
    pairs = [
        (f"item{n} of{n % 7} {x}", [f"c{n}"]) for n in range(fitting.FEW_LABELS + 100) for x in "ab"
    ]
    config = trained(write_labelled(pairs), "--epochs", 12)["config"]
    assert (config["objective"]["name"], config["noise"]["samples"]) == ("ranking", 256)
    assert figures([(x[:-2], y) for x, y in pairs[::9]])["precision_at_1"] > 0.9


def test_every_form_of_a_file_gives_the_same_model():
    pairs = [(f'{x}, "é"', y) for x, y in labelled(60, 0, 3, 2)]
    plain = write_labelled(pairs).read_text()
    records = [{"text": x, "meta": {"tags": y}} for x, y in pairs]
    pq.write_table(pa.Table.from_pylist(records), "a.parquet")
    with Path("a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([("Text", "Meta.Tags"), *pairs])
    fields = "--field", "text", "--label", "meta.tags"
    forms = [
        ["labelled.txt"],
        [write(plain.replace("\n", "\r\n\r\n").replace("é", "e\u0301").encode("utf-16"), "b.txt")],
        [write(gzip.compress(plain.replace(" ", "\t").encode()), "c.gz")],
        [write("".join(f"{x} __label__{' __label__'.join(y)}\n" for x, y in pairs), "d.txt")],
        [write("".join(json.dumps(x) + "\n" for x in records), "a.jsonl"), *fields],
        ["a.parquet", *fields],
        ["a.csv", *fields],
    ]
    models = [
        nce_lm.load_classifier(trained(*x, out=f"run{n}")["run"]) for n, x in enumerate(forms)
    ]
    models.append(
        nce_lm.train_classifier(texts=iter(x for x, _ in pairs), labels=[y for _, y in pairs])
    )
    expected = models[0].predict(["k0w1 é", "filler3"], 3)
    assert [x.predict(["k0w1 é", "filler3"], 3) for x in models] == [expected] * len(models)
    assert pickle.loads(pickle.dumps(models[-1])).predict(["k0w1 é", "filler3"], 3) == expected


@pytest.mark.parametrize(
    ("value", "names"),
    [
        (" New\tYork ", ["New York"]),
        (0, ["0"]),
        (np.float64(2), ["2"]),
        ("__label__a __label__b", ["a", "b"]),
        ("['a' 'b']", ["a", "b"]),
        ("[other]", ["[other]"]),
        ("['top 10 2020' 'a, b']", ["top 10 2020", "a, b"]),
        ("[1. 2.]", ["1", "2"]),
        ("1.0", ["1"]),
        ("2.10", ["2.10"]),
        (np.float32(0.1), ["0.1"]),
        ([20240101.1, 20240101.2, 0.123456789], ["20240101.1", "20240101.2", "0.123456789"]),
        (date(2020, 1, 2), ["2020-01-02"]),
        (["a", "a", None], ["a"]),
        (float("nan"), []),
    ],
)
def test_labels_as_records_spell_them(value, names):
    assert names_of(value) == names


@pytest.mark.parametrize("parent", ["run", "parent.ncelm"])
def test_it_trains_further_with_new_labels_and_keeps_the_old(parent):
    trained(write_labelled(labelled(400)))
    run_cli("export", "-m", "run", "--out", "parent.ncelm").succeeded()
    new = [x for x in labelled(2000, 1, 20) if int(x[1][0][1:]) > 2]
    more = "classifier", "train", write_labelled(new), "--init-from", parent, "--out", "further"
    if parent != "run":
        run_cli(*more).refused(1, "forgotten", "run's folder")
        write_labelled(new + labelled(9, 2))
    run_cli(*more).succeeded()
    assert figures(labelled(300, 3, 20), "further")["macro_f1"] > 0.95


@pytest.mark.parametrize(
    ("text", "options", "status", "phrases"),
    [
        ("__label__a x\nno label\n", [], 1, ["line 2 has no label", "--errors skip"]),
        ("__label__a x\n__label__a y\n", [], 1, ["'a'", "at least two"]),
        ("\n\n", [], 1, ["is empty"]),
        ("__label__a\n__label__b\n", [], 1, ["is empty"]),
        ('{"text": "x", "y": 1}\n', ["--field", "text"], 2, ["--label"]),
        ('{"text": "x", "y": 1}\n', ["--field", "text", "--label", "z"], 1, ["'z'", "'y'"]),
        ("text,y\nx,1\n", ["--field", "text", "--label", "z"], 1, ["'z'", "'y'"]),
        ("text,y\nx,é\nz,è\n".encode("latin-1"), RECORDS, 1, ["line 2", "--encoding"]),
        ("text,y\nx,[0 1 0]\nz,[1 0 0]\n", RECORDS, 1, ["rows of flags"]),
        ("__label__a x\n__label__b y\n", ["--valid", "/dev/null"], 1, ["is empty"]),
        ("__label__a x\n__label__b y\n", ["--dim", 10], 2, ["multiple of 16"]),
        ("__label__a x\n__label__b y\n", ["--set", "model.arch=gru"], 2, ["no use"]),
    ],
)
def test_bad_input_gets_its_cause_and_leaves_no_run(text, options, status, phrases):
    run_cli("classifier", "train", write(text), *options, "--out", "run").refused(status, *phrases)
    assert not Path("run").exists()


def test_what_is_left_out_is_counted():
    text = write("__label__a good\nnone\n__label__b bad\n__label__b\n")
    outcome = run_cli("classifier", "train", text, "--errors", "skip", "--json")
    assert outcome.json()["examples"] == 2
    assert (
        "skipped 1" in outcome.err and "1 of the examples have a label and no text" in outcome.err
    )
    assert [x[0][0] for x in nce_lm.load_classifier().predict(["good", "Bad!"])] == ["a", "b"]


def test_the_figures_are_the_usual_ones(classifier_run):
    truths = [["c0"], ["c0", "c1"], ["c1"], ["new"], ["c2"]]
    texts = ["k0w1 k0w2"] * 3 + ["p2w1 p2w2"] * 2
    test = write_labelled(zip(texts, truths, strict=True))
    result = (outcome := run_cli("classifier", "eval", "-m", classifier_run, test, "--json")).json()
    assert (result["examples"], result["precision_at_1"], result["recall_at_1"]) == (
        5,
        3 / 5,
        3 / 6,
    )
    assert result["macro_f1"] == pytest.approx((4 / 5 + 0 + 2 / 3 + 0) / 4)
    assert result["unknown_labels"] == ["new"] and "'new'" in outcome.err
    assert "1  c1 taken for c0" in run_cli("classifier", "eval", "-m", classifier_run, test).out


def test_a_run_is_replaced_only_on_request_and_only_by_a_whole_one(monkeypatch):
    trained(text := write_labelled(labelled(50)))
    before = Path("run/classifier.safetensors").read_bytes()
    run_cli("classifier", "train", text, "--out", "run").refused(1, "--overwrite")
    monkeypatch.setattr(trainer.RunWriter, "save_report", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trained(text, "--overwrite", "--seed", 1)
    assert Path("run/classifier.safetensors").read_bytes() == before


def test_python_explains_its_own_arguments():
    with pytest.raises(nce_lm.ConfigError, match="`labels` ends after 1"):
        nce_lm.train_classifier(texts=["a", "b"], labels=["x"])
    with pytest.raises(nce_lm.NceLmError, match="text 1 has no label"):
        nce_lm.train_classifier(texts=["a", "b"], labels=["x", None])
    with pytest.raises(nce_lm.ConfigError, match=r"`field`.*`label`"):
        nce_lm.train_classifier(write("{}\n"), field="text")
