"""`nce_lm.fasttext`, in scripts that were written for fastText, and inside datatrove."""

import gc
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from datatrove.data import Document
from helpers import STORED, labelled, run_cli, write, write_labelled

from nce_lm import datatrove, fasttext

FASTTEXT = STORED / "fasttext"
# What fastText 0.9.3 itself says of `odd_texts()`, by `predict(k=-1)` and by `test(k=2)`.
ANSWERS = json.loads((FASTTEXT / "odd-answers.json").read_text())


def odd_texts():
    """Return labelled lines with long words, long gaps, several scripts and an early end."""
    words = ["lamp", "é", "日本語", "😀x", "я" * 40, "a" * 63, "b" * 64, "c" * 200, "class__zz"]
    gaps = [" ", "\t", " " * 70]
    texts = []
    for size in (0, 1, 2, 5, 9, 300):
        pieces = [words[n * size % 9 - n] if n < 9 else words[n % 7] for n in range(size)]
        body = "".join(word + gaps[n % 3] for n, word in enumerate(pieces))
        texts.append(f"class__{'abc'[size % 3]} __label__{'abc'[size % 3]} {body}")
    return [*texts, "lamp </s> é"]


@pytest.mark.parametrize("name", ANSWERS)
def test_it_answers_as_fasttext_does(name):
    model = fasttext.load_model(FASTTEXT / name)
    for text, expected in zip(odd_texts(), ANSWERS[name]["predictions"], strict=True):
        labels, probabilities = model.predict(text, k=-1)
        assert dict(zip(labels, probabilities, strict=True)) == pytest.approx(expected, abs=1e-4)
    file = write("\n".join(odd_texts()[:-1]) + "\n")
    assert model.test(file, k=2) == pytest.approx(ANSWERS[name]["test"])


def test_eval_knows_the_labels_of_another_prefix():
    file = write("class__a lamp\nclass__b é\n")
    figures = run_cli("classifier", "eval", "-m", FASTTEXT / "prefix.bin", file, "--json").json()
    assert (figures["examples"], figures["unknown_labels"]) == (2, [])


@pytest.mark.parametrize("prefix", ["__label__", "class__"])
def test_a_script_trains_tests_saves_and_loads(prefix):
    def write_with_prefix(pairs, name):
        return write(write_labelled(pairs).read_text().replace("__label__", prefix), name)

    test = write_with_prefix(labelled(50, seed=1), "test.txt")
    training = write_with_prefix(labelled(300), "train.txt")
    model = fasttext.train_supervised(input=training, lr=1.0, epoch=25, label=prefix)
    model.quantize(input=training, retrain=True, cutoff=100_000)
    model.save_model("model.ftz")
    run = model._model.path
    for each in (model, fasttext.load_model("model.ftz")):
        assert sorted(each.labels) == [f"{prefix}c{number}" for number in range(3)]
        assert each.test(test) == (50, 1, 1)
        assert each.test(test, k=2)[1:] == (0.5, 1)
        assert each.test_label(test)[f"{prefix}c0"]["f1score"] == 1
        labels, probabilities = each.predict("k0w1 k0w2", k=3, threshold=0.5)
        assert (labels, probabilities.dtype) == ((f"{prefix}c0",), np.float64)
        assert each.predict(["k0w1", "m1w1"])[0] == [[f"{prefix}c0"], [f"{prefix}c1"]]
    del model
    gc.collect()
    assert not run.exists()
    assert not Path("runs").exists()


def test_mistakes_raise_what_fasttext_raises():
    with pytest.raises(ValueError, match="does not exist"):
        fasttext.load_model("missing.bin")
    with pytest.raises(TypeError, match="epochs"):
        fasttext.train_supervised("train.txt", epochs=5)


def test_a_model_of_fasttexts_is_saved_unchanged():
    fasttext.load_model(FASTTEXT / "hs.ftz").save_model("copy.ftz")
    assert Path("copy.ftz").read_bytes() == (FASTTEXT / "hs.ftz").read_bytes()


def kept_by(step):
    documents = [Document("k0w1 k0w2\nfiller1", "first"), Document("m1w1 m1w2", "second")]
    return {document.id: document.metadata for document in step.run(documents)}


def test_datatroves_classifier_filter(classifier_run):
    step = datatrove.FastTextClassifierFilter(str(classifier_run), keep_labels=("c0", 0.6))
    kept = kept_by(step)
    assert list(kept) == ["first"]
    assert kept["first"]["__label__c0"] > 0.6


def test_datatroves_language_filter(classifier_run):
    kept = kept_by(datatrove.LanguageFilter(["c1"], model_url=str(classifier_run)))
    assert list(kept) == ["second"]
    assert kept["second"]["language"] == "c1"


def test_it_can_stand_in_for_the_package_itself(monkeypatch):
    from datatrove.pipeline import base, filters

    monkeypatch.setitem(sys.modules, "fasttext", fasttext)
    monkeypatch.setitem(sys.modules, "fasttext.FastText", fasttext.FastText)
    monkeypatch.setattr(base, "check_required_dependencies", lambda *_: None)
    path = str(FASTTEXT / "softmax.bin")
    monkeypatch.setattr(
        filters.fasttext_filter, "cached_asset_path_or_download", lambda *_, **__: path
    )
    labels, probabilities = fasttext.load_model(path).predict("m1w1 m1w2")
    step = filters.FastTextClassifierFilter(path, keep_labels=(labels[0][9:], 0.0))
    assert kept_by(step)["second"][labels[0]] == probabilities[0]
