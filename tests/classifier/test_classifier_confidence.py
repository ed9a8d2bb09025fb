"""A classifier's answers depend on the evidence in a text, and its figures hold on new text."""

import json
import string
import uuid

import numpy as np
import pytest
from helpers import ROOT, labelled, run_cli, write, write_labelled

import nce_lm
from nce_lm.classifier import copies

NO_EVIDENCE = [
    "Это предложение написано по-русски.",
    "Αυτή η πρόταση είναι στα ελληνικά (2021).",
    "ประโยคนี้เป็นภาษาไทย",
    "12 345, 7.",
    "😀😀 👍",
    "... !?",
    "",
]


class Language:
    """Makes up sentences from words of its own letters, with Zipf's frequencies."""

    def __init__(self, letters, seed, num_words=2000, word_lengths=(2, 8), space=" "):
        self._random = np.random.default_rng(seed)
        self._space = space
        lengths = self._random.integers(*word_lengths, num_words)
        self._words = ["".join(self._random.choice(list(letters), n)) for n in lengths]
        frequencies = 1 / np.arange(1, num_words + 1)
        self._frequencies = frequencies / frequencies.sum()

    def sentences(self, count, length=15):
        numbers = self._random.choice(len(self._words), (count, length), p=self._frequencies)
        return [self._space.join(self._words[n] for n in row) + "." for row in numbers]


def trained_on(texts_by_label, **options):
    texts = [text for texts in texts_by_label.values() for text in texts]
    labels = [label for label, texts in texts_by_label.items() for _ in texts]
    return nce_lm.train_classifier(texts=texts, labels=labels, **options)


def best(model, texts):
    """Return each text's likeliest label, and its probability."""
    labels, probabilities = zip(*(answers[0] for answers in model.predict(texts)), strict=True)
    return np.array(labels), np.array(probabilities)


@pytest.fixture(scope="module")
def languages():
    ideographs = [chr(0x4E00 + n) for n in range(300)]
    return {
        "en": Language("etaoinshr", 0),
        "de": Language("enisratdu", 1),
        "zh": Language(ideographs, 2, word_lengths=(1, 3), space=""),
    }


@pytest.fixture(scope="module")
def unbalanced(languages, tmp_path_factory):
    """Nearly all of its texts are `en`, and only those have numbers."""
    english = [
        f"{text} {n % 400}, {n % 13}!" for n, text in enumerate(languages["en"].sentences(1500))
    ]
    texts = {"en": english} | {name: languages[name].sentences(150) for name in ("de", "zh")}
    return trained_on(texts, out=tmp_path_factory.mktemp("unbalanced") / "run")


@pytest.mark.parametrize("export", [None, {}, {"max_size": "30kB"}], ids=str)
def test_text_without_known_words_gets_no_confident_label(export, unbalanced, languages):
    model = unbalanced
    if export is not None:
        model.export("model.ncelm", **export)
        model = nce_lm.load_classifier("model.ncelm")
    assert best(model, NO_EVIDENCE)[1].max() < 0.4
    for name, language in languages.items():
        assert np.mean(np.array(model.probabilities(language.sentences(100), name)) > 0.8) > 0.9

    (english,) = languages["en"].sentences(1)
    lines = write("\n".join([*NO_EVIDENCE, english]) + "\n")
    kept = run_cli("filter", "-m", model.path, "--label", "en", "--min", 0.8, lines).succeeded()
    assert kept.out == english + "\n"


def test_a_label_that_nearly_all_texts_have_needs_evidence_too():
    pairs = [(text, [*labels, "usual"]) for text, labels in labelled(600, 0, 4)]
    model = nce_lm.train_classifier(write_labelled(pairs))
    assert max(model.probabilities(NO_EVIDENCE, "usual")) < 0.4
    assert min(model.probabilities([text for text, _ in labelled(20, 1, 4)], "usual")) > 0.9


def test_numbers_are_evidence_for_a_label_whose_texts_are_numbers(languages):
    numbers = Language(string.digits, 3, num_words=300)
    model = trained_on({"prose": languages["en"].sentences(300), "junk": numbers.sentences(300)})
    assert min(model.probabilities(numbers.sentences(20), "junk")) > 0.9
    assert best(model, NO_EVIDENCE[:3])[1].max() < 0.6


@pytest.mark.parametrize("num_sentences", [20, 2000])
def test_a_mixed_page_gets_its_main_language_at_any_length(num_sentences, unbalanced, languages):
    """The Chinese has few distinct characters, so the English words come to outnumber them."""
    chinese = languages["zh"].sentences(num_sentences)
    english = languages["en"].sentences(num_sentences // 20)
    assert unbalanced.probabilities([" ".join(chinese + english)], "zh")[0] > 0.9


def test_repeating_a_text_changes_nothing(unbalanced, languages):
    texts = [
        " ".join(languages["en"].sentences(1, length) + languages["de"].sentences(1, length))
        for length in (1, 3, 10, 50, 1000)
    ]
    repeated = [" ".join([text] * 20) for text in texts]
    expected = unbalanced.probabilities(texts, "en")
    assert unbalanced.probabilities(repeated, "en") == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("usual", "compatible"),
    [
        ("The bill, 12", "Ｔｈｅ　ｂｉｌｌ，　１２"),
        ("the first office", "the ﬁrst oﬃce"),
        ("The bill", "𝐓𝐡𝐞 𝐛𝐢𝐥𝐥"),
        ("パスワード ガイド", "ﾊﾟｽﾜｰﾄﾞ ｶﾞｲﾄﾞ"),
        ("سلام", "ﺳﻼﻡ"),
    ],
)
def test_compatibility_forms_of_characters_get_the_same_answer(usual, compatible):
    for learnt in (usual, compatible):
        model = trained_on({"a": [learnt] * 2, "b": ["something else"] * 2})
        first, second = model.probabilities([usual, compatible], "a")
        assert first == second > 0.6


def noisy(count, seed):
    """Return texts of which a quarter have the wrong label, and which can be learnt by heart."""
    random = np.random.default_rng(seed)
    pairs = []
    for text, labels in labelled(count, seed, 2):
        rare_words = " ".join(f"rare{n}" for n in random.integers(3000, size=8))
        is_wrong = random.random() < 0.25
        pairs.append((f"{text} {rare_words}", ["c1" if (labels == ["c0"]) == is_wrong else "c0"]))
    return pairs


def with_ticket(text, random):
    return f"{text} (ticket {random.integers(10**5, 10**6)})"


def with_time_and_uuid(text, random):
    day, hour, minute = random.integers(10, 24, 3)
    return f"2024-03-{day} {hour}:{minute}:00 {text} (ticket {uuid.UUID(bytes=random.bytes(16))})"


def with_other_word(text, random):
    words = text.upper().split()
    words[random.integers(len(words))] = f"other{random.integers(100)}"
    return " ".join(words)


def near_copies(pairs, change, times, seed=0):
    random = np.random.default_rng(seed)
    return [(change(text, random), labels) for text, labels in pairs for _ in range(times)]


def evaluated(model, pairs, *options):
    return run_cli("classifier", "eval", "-m", model, write_labelled(pairs, "test.txt"), *options)


@pytest.mark.parametrize("change", [with_ticket, with_time_and_uuid, with_other_word])
def test_near_copies_in_the_training_set_do_not_flatter_the_figures(change):
    text = write_labelled(near_copies(noisy(600, 0), change, 3))
    printed = run_cli("classifier", "train", text, "--out", "run", "--json").json()["valid"]
    on_new_text = evaluated("run", near_copies(noisy(3000, 1), change, 1), "--json").json()
    assert printed["precision_at_1"] == pytest.approx(on_new_text["precision_at_1"], abs=0.06)
    assert on_new_text["calibration_error"] < 0.07
    assert on_new_text["left_out"] == 0


@pytest.mark.parametrize("lines_of_each", [10, 150])
def test_the_lines_of_a_log_are_learnt_although_they_are_near_copies(lines_of_each):
    templates = {
        "order {} was shipped today": "ok",
        "payment {} has failed again": "bad",
        "read error on sector {}, and the drive may be failing soon": "bad",
        "user {} logged in from a new device": "info",
    }
    random = np.random.default_rng(0)

    def lines(count):
        numbers = random.integers(10**5, 10**6, count)
        return [(x.format(n), [label]) for x, label in templates.items() for n in numbers]

    model = nce_lm.train_classifier(write_labelled(lines(lines_of_each)))
    model.export("model.ncelm")
    for each in (model, nce_lm.load_classifier("model.ncelm")):
        figures = each.evaluate(write_labelled(lines(5), "test.txt"))
        assert (figures["examples"], figures["precision_at_1"]) == (20, 1)
        assert figures["calibration_error"] < 0.1


def test_an_identifier_does_not_take_the_confidence_from_a_short_text(unbalanced, languages):
    random = np.random.default_rng(0)
    texts = [f"{x} {uuid.UUID(bytes=random.bytes(16))}" for x in languages["en"].sentences(50, 5)]
    assert np.median(unbalanced.probabilities(texts, "en")) > 0.8


def test_a_long_footer_does_not_make_copies_of_different_texts():
    footer = " ".join(f"footer{n}" for n in range(100))
    pairs = [(f"{text} {footer}", labels) for text, labels in noisy(600, 0)]
    model = nce_lm.train_classifier(write_labelled(pairs[:400]))
    assert model.evaluate(write_labelled(pairs[400:], "test.txt"))["examples"] == 200


@pytest.fixture(scope="module")
def noisy_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("noisy")
    text = write_labelled(noisy(600, 0), folder / "train.txt")
    return nce_lm.train_classifier(text, out=folder / "run").path


@pytest.mark.parametrize("change", [lambda text, _: text, with_time_and_uuid, with_other_word])
def test_eval_leaves_out_what_the_model_was_trained_on(change, noisy_run):
    new = noisy(300, 1)
    expected = evaluated(noisy_run, new, "--json").json()
    mixed = new + near_copies(noisy(600, 0), change, 1)
    outcome = evaluated(noisy_run, mixed, "--json")
    figures = outcome.json()
    assert figures["left_out"] == pytest.approx(600, abs=30)
    assert figures["precision_at_1"] == pytest.approx(expected["precision_at_1"], abs=0.03)
    assert f"left out {figures['left_out']} of the 900 texts" in outcome.err
    assert evaluated(noisy_run, mixed, "--json", "--no-leave-out").json()["examples"] == 900


def test_eval_of_the_training_file_gives_the_held_out_figures(noisy_run):
    held_out = json.loads((noisy_run / "report.json").read_text())["valid"]
    outcome = evaluated(noisy_run, noisy(600, 0), "--json")
    assert outcome.json() == held_out | {"left_out": 600}
    assert "held out" in outcome.err

    tiny = [("good", ["a"]), ("bad", ["b"])]
    nce_lm.train_classifier(write_labelled(tiny), out="tiny")
    assert evaluated("tiny", tiny, "--json").json()["precision_at_1"] is None
    assert "no new text" in evaluated("tiny", tiny).succeeded().out


def test_eval_finds_an_exact_copy_even_if_the_index_of_signatures_misses_it(noisy_run, monkeypatch):
    """That happens where similar texts have taken all of a signature's places in the index."""
    monkeypatch.setattr(copies, "_INDEXED_AT_ONCE", -1)  # so that nothing is indexed
    assert evaluated(noisy_run, noisy(600, 0), "--json").json()["left_out"] == 600


def test_eval_knows_the_texts_of_a_stored_run():
    run = ROOT / "tests/stored/classifier-v6-tags"
    learnt = map(json.loads, (run / "examples.jsonl").read_text("utf-8").splitlines())
    figures = evaluated(run, [*learnt, ("quite a new text", ["the"])], "--json").json()
    assert figures["examples"] == 1 and figures["left_out"] > 0


def test_copies_in_the_validation_file_are_left_out():
    valid = write_labelled(noisy(250, 1) + noisy(600, 0), "valid.txt")
    outcome = run_cli(
        "classifier", "train", write_labelled(noisy(600, 0)), "--valid", valid, "--json"
    )
    assert outcome.json()["valid"]["examples"] == 250
    assert "600 examples of --valid" in outcome.err


def with_missing_tags(count, seed):
    """Return texts with several tags each. One tag in five is missing, however clear the text."""
    random = np.random.default_rng(seed)
    pairs = []
    for text, labels in labelled(count, seed, 30, 3):
        tags = [label for label in labels if random.random() > 0.2]
        pairs.append((text, tags or [f"c{random.integers(30)}"]))
    return pairs


def test_separate_probabilities_are_calibrated_at_both_ends():
    model = nce_lm.train_classifier(write_labelled(with_missing_tags(5000, 0)))
    test = with_missing_tags(4000, 1)
    answers = model.predict([text for text, _ in test], top=30)
    probabilities = np.array([[probability for _, probability in row] for row in answers])
    is_right = np.array(
        [[x in labels for x, _ in row] for row, (_, labels) in zip(answers, test, strict=True)]
    )
    highest_tenth = probabilities >= np.quantile(probabilities[:, 0], 0.9)
    for band in (highest_tenth, probabilities > 0.5, probabilities < 0.1):
        assert probabilities[band].mean() == pytest.approx(is_right[band].mean(), abs=0.05)


def test_a_few_second_labels_change_little():
    train = labelled(2000, 0, 20)
    with_seconds = [
        (text, sorted({*labels, f"c{n % 7}"}) if n % 50 == 0 else labels)
        for n, (text, labels) in enumerate(train)
    ]
    report = run_cli("classifier", "train", write_labelled(with_seconds), "--json").json()
    assert report["config"]["objective"]["name"] == "softmax"
    figures = evaluated(report["run"], labelled(1000, 1, 20), "--json").json()
    assert figures["precision_at_1"] > 0.99 and figures["calibration_error"] < 0.02
