"""`classifier train`: what it learns, how well it is calibrated, and training further."""

from pathlib import Path

import numpy as np
import pytest
from classifier_commands import evaluate, kept_examples, run_eval, train
from helpers import ROOT, labelled, run_cli, write_labelled

import nce_lm
from nce_lm.classifier import copies, migrations
from nce_lm.classifier.training import final_model, samples
from nce_lm.classifier.training.plan import FEW_LABELS
from nce_lm.storage.run_writer import RunWriter

QUICK = ("--set", "classifier.pairs=yes", "--set", "classifier.characters=0", "--epochs", 5)


def noisy(count, seed, has_unique_words=True):
    """Return examples with two labels, of which a quarter are wrong.

    A word that only one text has lets that text be learnt by heart.
    """
    is_wrong = np.random.default_rng(seed).random(count) < 0.25
    other_label = {"c0": "c1", "c1": "c0"}
    examples = []
    for index, (text, (label,)) in enumerate(labelled(count, seed, 2)):
        if has_unique_words:
            text += f" own{seed}x{index}"
        examples.append((text, [other_label[label] if is_wrong[index] else label]))
    return examples


def predict_one(text, top):
    """Return the likeliest labels that the model in "run" gives, with their probabilities."""
    (answers,) = nce_lm.load_classifier("run").predict([text], top)
    return dict(answers)


def test_it_learns_with_no_options_and_says_how_well(classifier_run):
    assert evaluate(classifier_run, labelled(200, 1))["precision_at_1"] == 1
    facts = run_cli("info", "-m", classifier_run, "--verify", "--json").json()
    assert facts["examples"] == 600
    assert sorted(facts["label_names"]) == ["c0", "c1", "c2"]
    assert facts["valid"]["precision_at_1"] == 1
    assert facts["valid"]["examples"] == 600


def test_a_sorted_file_with_a_rare_label_trains_as_well():
    rare = [("the only zebra", ["rare"])]
    sorted_by_label = sorted(labelled(900), key=lambda example: example[1])
    train(write_labelled(sorted_by_label + rare))
    assert evaluate("run", labelled(200, 1) + rare)["macro_f1"] == 1


@pytest.mark.parametrize("is_small", [True, False])
def test_probabilities_are_calibrated_where_labels_are_often_wrong(is_small, monkeypatch):
    if not is_small:
        monkeypatch.setattr(final_model, "_MAX_TRIAL_BYTES", 1e5)
    train(write_labelled(noisy(12_000, 0, has_unique_words=False)))
    figures = evaluate("run", noisy(4000, 1, has_unique_words=False))
    assert 0.68 < figures["precision_at_1"] < 0.78
    assert figures["calibration_error"] < 0.05


@pytest.mark.parametrize(("has_valid", "num_measured"), [(False, 120), (True, 1)])
def test_small_data_is_calibrated_too(has_valid, num_measured):
    options = ["--valid", write_labelled(noisy(1, 2), "valid.txt")] if has_valid else []
    report = train(write_labelled(noisy(120, 0)), *options)
    assert report["valid"]["examples"] == num_measured
    assert evaluate("run", noisy(4000, 1))["calibration_error"] < 0.08


def test_the_figures_of_a_small_validation_file_are_those_of_the_stored_model():
    valid = noisy(60, 2)
    report = train(write_labelled(noisy(600, 0)), "--valid", write_labelled(valid, "valid.txt"))
    expected = evaluate("run", valid)["calibration_error"]
    assert report["valid"]["calibration_error"] == pytest.approx(expected, abs=1e-4)


def test_a_stray_second_label_leaves_the_probabilities_summing_to_one():
    train(write_labelled([*labelled(300), ("mixed", ["c0", "c1"])]))
    assert sum(predict_one("filler1", top=3).values()) == pytest.approx(1, abs=1e-5)


def test_several_labels_get_probabilities_of_their_own():
    report = train(write_labelled(labelled(1500, 0, 6, 3)))
    assert report["config"]["objective"]["name"] == "binary"
    probabilities = predict_one("k0w1 filler2 m1w3 k0w2 filler4 m1w0", top=3)
    assert {label for label in probabilities if probabilities[label] > 0.7} == {"c0", "c1"}
    _, _, third_probability = probabilities.values()
    assert third_probability < 0.2


@pytest.mark.parametrize("objective", ["softmax", "ranking", "binary", "sampled-softmax"])
def test_every_objective_learns_and_is_normalised(objective):
    train(write_labelled(labelled(800, 0, 20)), "--objective", objective, *QUICK)
    assert evaluate("run", labelled(100, 1, 20))["precision_at_1"] > 0.9
    (answers,) = nce_lm.load_classifier("run").predict(["k0w1 m1w1"], top=99)
    assert len(answers) == 20
    assert sum(probability for _, probability in answers) == pytest.approx(1, abs=1e-5)


def test_negative_sampling_is_refused():
    text = write_labelled(labelled(50))
    run_cli("classifier", "train", text, "--objective", "negative").refused(2, "--objective binary")


def test_many_labels_train_by_nce():
    examples = []
    for item in range(FEW_LABELS + 100):
        examples += [(f"item{item} of{item % 7} {ending}", [f"c{item}"]) for ending in "ab"]
    config = train(write_labelled(examples), "--epochs", 12)["config"]
    assert config["objective"]["name"] == "ranking"
    assert config["noise"]["samples"] == 256
    without_endings = [(text[:-2], labels) for text, labels in examples[::9]]
    assert evaluate("run", without_endings)["precision_at_1"] > 0.9


def test_the_figures_are_the_usual_ones(classifier_run):
    texts = ["k0w1 k0w2"] * 3 + ["p2w1 p2w2"] * 2  # The model says c0 three times, and then c2.
    true_labels = [["c0"], ["c0", "c1"], ["c1"], ["new"], ["c2"]]
    examples = list(zip(texts, true_labels, strict=True))
    outcome = run_eval(classifier_run, examples, "--json")
    figures = outcome.json()
    assert figures["examples"] == 5
    assert figures["precision_at_1"] == 3 / 5
    assert figures["recall_at_1"] == 3 / 6
    assert figures["macro_f1"] == pytest.approx((4 / 5 + 0 + 2 / 3 + 0) / 4)
    assert figures["unknown_labels"] == ["new"]
    assert "'new'" in outcome.err
    assert "1  c1 taken for c0" in run_eval(classifier_run, examples).out


def test_a_run_is_replaced_only_on_request_and_only_by_a_whole_one(monkeypatch):
    def crash(*_):
        raise ZeroDivisionError

    text = write_labelled(labelled(50))
    train(text)
    before = Path("run/classifier.safetensors").read_bytes()
    run_cli("classifier", "train", text, "--out", "run").refused(1, "--overwrite")
    monkeypatch.setattr(RunWriter, "save_report", crash)
    with pytest.raises(ZeroDivisionError):
        train(text, "--overwrite", "--seed", 1)
    assert Path("run/classifier.safetensors").read_bytes() == before


# Training further, with --init-from.


def test_what_a_parent_has_learnt_is_never_held_out(monkeypatch):
    monkeypatch.setattr(samples, "_MAX_KEPT_EXAMPLES", 200)
    old_text = write_labelled(noisy(1000, 0), "old.txt")
    train(old_text)
    report = train(old_text, write_labelled(noisy(300, 1)), "--init-from", "run", out="further")
    assert report["valid"]["examples"] <= 300
    assert report["valid"]["precision_at_1"] < 0.8
    assert evaluate("further", noisy(4000, 2))["calibration_error"] < 0.08


def test_a_stored_run_is_trained_further_and_measured_on_new_texts(monkeypatch):
    parent = ROOT / "tests/stored/classifier-v6-tags"
    arguments = (write_labelled(kept_examples(parent) + labelled(400)), "--init-from", parent)
    assert train(*arguments)["valid"]["examples"] == 400

    # A large run has only the lowest of its hashes, so a text with a higher one may be learnt.
    monkeypatch.setattr(migrations, "_MAX_STORED_HASHES", 2)
    hashes_and_limit = migrations.upgrade_trained_texts({"hashes": np.array([0.1, 0.5])})
    monkeypatch.setattr(copies, "upgrade_trained_texts", lambda _: hashes_and_limit)
    assert train(*arguments, out="other")["valid"]["examples"] == pytest.approx(200, abs=40)


def test_an_export_cannot_tell_what_it_has_learnt_so_nothing_is_measured():
    text = write_labelled(noisy(300, 0))
    train(text)
    run_cli("export", "-m", "run", "--out", "parent.ncelm").succeeded()
    outcome = run_cli("classifier", "train", text, "--init-from", "parent.ncelm", "--json")
    assert outcome.json()["valid"] is None
    assert "--valid" in outcome.err


@pytest.mark.parametrize("parent", ["run", "parent.ncelm"])
def test_training_further_does_not_make_a_rare_word_common(parent):
    secret = [("zqxjkvw " + "filler1 filler2 " * 200, ["c0"])]
    old_text = write_labelled(labelled(100) + secret, "old.txt")
    train(old_text)
    run_cli("export", "-m", "run", "--keep-rare", "--out", "parent.ncelm").succeeded()
    train(old_text, write_labelled(labelled(50, 1)), "--init-from", parent, out="further")
    run_cli("export", "-m", "further", "--out", "shared.ncelm").succeeded()
    seen, unseen = nce_lm.load_classifier("shared.ncelm").predict(["zqxjkvw", "wvkjxqz"], 3)
    assert seen == unseen


@pytest.mark.parametrize("parent", ["run", "parent.ncelm"])
def test_it_trains_further_with_new_labels_and_keeps_the_old(parent):
    train(write_labelled(labelled(400)))
    run_cli("export", "-m", "run", "--out", "parent.ncelm").succeeded()
    old_labels = {"c0", "c1", "c2"}
    new = [(text, labels) for text, labels in labelled(2000, 1, 20) if labels[0] not in old_labels]
    text = write_labelled(new)
    train_further = ("classifier", "train", text, "--init-from", parent, "--out", "further")
    if parent == "parent.ncelm":  # An export has kept no examples, so the text must have some.
        run_cli(*train_further).refused(1, "forgotten", "run's folder")
        write_labelled(new + labelled(9, 2))
    run_cli(*train_further).succeeded()
    assert evaluate("further", labelled(300, 3, 20))["macro_f1"] > 0.95
