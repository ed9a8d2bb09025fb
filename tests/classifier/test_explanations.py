"""`--explain` names the words that decided an answer."""

import json

import numpy as np
import pytest
from helpers import SAMPLE, STORED, labelled, run_cli, write

import nce_lm


def without(text, words):
    return " ".join(word for word in text.split() if word not in words)


@pytest.mark.parametrize("padding", [0, 300], ids=["short", "long"])
def test_deleting_the_named_words_lowers_the_probability_far_more_than_deleting_others(padding):
    random = np.random.default_rng(0)
    prose = [word for word in SAMPLE.read_text().split() if word.isalpha() and word.islower()]
    examples = [
        (" ".join([text, text, *random.choice(prose, padding)]), label)
        for text, (label,) in labelled(640)
    ]
    texts, labels = zip(*examples[40:], strict=True)
    model = nce_lm.train_classifier(texts=texts, labels=labels)
    falls = []
    for text, _ in examples[:40]:
        (((label, probability),),) = model.predict([text])
        named = {word for word, _ in model.explain(text, count=2)}
        others = random.permutation(sorted(set(text.split()) - named))[: len(named)]
        remaining = model.probabilities([without(text, named), without(text, others)], label)
        falls.append(probability - np.array(remaining))
    named_fall, other_fall = np.mean(falls, axis=0)
    assert named_fall > 0.4
    assert abs(other_fall) < 0.05


def test_no_word_explains_an_answer_that_no_word_has_changed(classifier_run):
    model = nce_lm.load_classifier(classifier_run)
    unknown = "k0zzqzzqj"  # It starts as a known word does.
    (answers,) = model.predict([unknown], top=2)
    assert answers[0][1] == answers[1][1]
    assert model.explain(unknown) == []


@pytest.mark.parametrize("name", ["softmax.bin", "hs.ftz", "ova.bin"])
def test_a_weight_is_the_fall_in_log_odds(name):
    model = nce_lm.load_classifier(STORED / "fasttext" / name)
    text = "the keeper lit the lamp at dusk"
    (((label, _),),) = model.predict([text])
    word, weight = model.explain(text)[0]
    probabilities = np.array(model.probabilities([text, without(text, [word])], label))
    before, after = np.log(probabilities / (1 - probabilities))
    assert weight == pytest.approx(before - after, rel=0.02)


def test_a_scorer_names_words_on_both_sides(scorer_run):
    weights = dict(
        nce_lm.load_classifier(scorer_run).explain("filler3 grade5 filler1 grade0", count=2)
    )
    assert weights["grade0"] < -0.5 < 0.5 < weights["grade5"]


def test_the_command_prints_them(classifier_run):
    command = "classifier", "predict", "-m", classifier_run, "--explain"
    file = write(b"filler1 K0w1 filler2\n\n\xff\n")
    first, blank, skipped = run_cli(*command, file, "--errors", "skip", "--json").out.splitlines()
    assert json.loads(first)["explanation"][0][0] == "K0w1"
    assert (json.loads(blank)["explanation"], skipped) == ([], "null")
    assert run_cli(*command, file, "--errors", "skip").out.split("\t")[2].startswith("K0w1 (+")
