"""A classifier's answers depend on the evidence in a text, and its figures hold on new text."""

import json
import string
import uuid

import numpy as np
import pytest
from classifier_commands import evaluate, kept_examples, run_eval, train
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
        word_ids = self._random.choice(len(self._words), (count, length), p=self._frequencies)
        return [self._space.join(self._words[index] for index in row) + "." for row in word_ids]


def train_on(texts_by_label, **options):
    all_texts = []
    labels = []
    for label, texts in texts_by_label.items():
        all_texts += texts
        labels += [label] * len(texts)
    return nce_lm.train_classifier(texts=all_texts, labels=labels, **options)


def highest_probability(model, texts):
    """Return the highest probability that any of the texts gets for any label."""
    return max(probability for ((_, probability),) in model.predict(texts))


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
    return train_on(texts, out=tmp_path_factory.mktemp("unbalanced") / "run")


@pytest.mark.parametrize("export", [None, {}, {"max_size": "30kB"}], ids=str)
def test_text_without_known_words_gets_no_confident_label(export, unbalanced, languages):
    model = unbalanced
    if export is not None:
        model.export("model.ncelm", **export)
        model = nce_lm.load_classifier("model.ncelm")
    assert highest_probability(model, NO_EVIDENCE) < 0.4
    for name, language in languages.items():
        is_confident = np.array(model.probabilities(language.sentences(100), name)) > 0.8
        assert is_confident.mean() > 0.9

    (english,) = languages["en"].sentences(1)
    lines = write("\n".join([*NO_EVIDENCE, english]) + "\n")
    kept = run_cli("filter", "-m", model.path, "--label", "en", "--min", 0.8, lines).succeeded()
    assert kept.out == english + "\n"


def test_a_label_that_nearly_all_texts_have_needs_evidence_too():
    examples = [(text, [*labels, "usual"]) for text, labels in labelled(600, 0, 4)]
    model = nce_lm.train_classifier(write_labelled(examples))
    assert max(model.probabilities(NO_EVIDENCE, "usual")) < 0.4
    assert min(model.probabilities([text for text, _ in labelled(20, 1, 4)], "usual")) > 0.9


def test_numbers_are_evidence_for_a_label_whose_texts_are_numbers(languages):
    numbers = Language(string.digits, 3, num_words=300)
    model = train_on({"prose": languages["en"].sentences(300), "junk": numbers.sentences(300)})
    assert min(model.probabilities(numbers.sentences(20), "junk")) > 0.9
    assert highest_probability(model, NO_EVIDENCE[:3]) < 0.6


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
        model = train_on({"a": [learnt] * 2, "b": ["something else"] * 2})
        first, second = model.probabilities([usual, compatible], "a")
        assert first == second > 0.6


def noisy(count, seed):
    """Return texts of which a quarter have the wrong label, and which can be learnt by heart."""
    random = np.random.default_rng(seed)
    other_label = {"c0": "c1", "c1": "c0"}
    examples = []
    for text, (label,) in labelled(count, seed, 2):
        rare_words = " ".join(f"rare{n}" for n in random.integers(3000, size=8))
        is_wrong = random.random() < 0.25
        examples.append((f"{text} {rare_words}", [other_label[label] if is_wrong else label]))
    return examples


# Each of these makes a near copy of a text.


def unchanged(text, _random):
    return text


def with_ticket(text, random):
    return f"{text} (ticket {random.integers(10**5, 10**6)})"


def with_time_and_uuid(text, random):
    day, hour, minute = random.integers(10, 24, 3)
    return f"2024-03-{day} {hour}:{minute}:00 {text} (ticket {uuid.UUID(bytes=random.bytes(16))})"


def with_other_word(text, random):
    words = text.upper().split()
    words[random.integers(len(words))] = f"other{random.integers(100)}"
    return " ".join(words)


def near_copies(examples, change, times, seed=0):
    random = np.random.default_rng(seed)
    changed = []
    for text, labels in examples:
        changed += [(change(text, random), labels) for _ in range(times)]
    return changed


@pytest.mark.parametrize("change", [with_ticket, with_time_and_uuid, with_other_word])
def test_near_copies_in_the_training_set_do_not_flatter_the_figures(change):
    text = write_labelled(near_copies(noisy(600, 0), change, 3))
    printed = train(text)["valid"]
    on_new_text = evaluate("run", near_copies(noisy(3000, 1), change, 1))
    assert printed["precision_at_1"] == pytest.approx(on_new_text["precision_at_1"], abs=0.06)
    assert on_new_text["calibration_error"] < 0.07
    assert on_new_text["left_out"] == 0


@pytest.mark.parametrize("lines_per_template", [10, 150])
def test_the_lines_of_a_log_are_learnt_although_they_are_near_copies(lines_per_template):
    templates = {
        "order {} was shipped today": "ok",
        "payment {} has failed again": "bad",
        "read error on sector {}, and the drive may be failing soon": "bad",
        "user {} logged in from a new device": "info",
    }
    random = np.random.default_rng(0)

    def lines(count):
        numbers = random.integers(10**5, 10**6, count)
        examples = []
        for template, label in templates.items():
            examples += [(template.format(number), [label]) for number in numbers]
        return examples

    original = nce_lm.train_classifier(write_labelled(lines(lines_per_template)))
    original.export("model.ncelm")
    for model in (original, nce_lm.load_classifier("model.ncelm")):
        figures = model.evaluate(write_labelled(lines(5), "test.txt"))
        assert figures["examples"] == 20
        assert figures["precision_at_1"] == 1
        assert figures["calibration_error"] < 0.1


def test_an_identifier_does_not_take_the_confidence_from_a_short_text(unbalanced, languages):
    random = np.random.default_rng(0)
    sentences = languages["en"].sentences(50, length=5)
    texts = [f"{sentence} {uuid.UUID(bytes=random.bytes(16))}" for sentence in sentences]
    assert np.median(unbalanced.probabilities(texts, "en")) > 0.8


def test_a_long_footer_does_not_make_copies_of_different_texts():
    footer = " ".join(f"footer{n}" for n in range(100))
    examples = [(f"{text} {footer}", labels) for text, labels in noisy(600, 0)]
    model = nce_lm.train_classifier(write_labelled(examples[:400]))
    assert model.evaluate(write_labelled(examples[400:], "test.txt"))["examples"] == 200


@pytest.fixture(scope="module")
def noisy_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("noisy")
    text = write_labelled(noisy(600, 0), folder / "train.txt")
    return nce_lm.train_classifier(text, out=folder / "run").path


@pytest.mark.parametrize("change", [unchanged, with_time_and_uuid, with_other_word])
def test_eval_leaves_out_what_the_model_was_trained_on(change, noisy_run):
    new = noisy(300, 1)
    expected = evaluate(noisy_run, new)
    mixed = new + near_copies(noisy(600, 0), change, 1)
    outcome = run_eval(noisy_run, mixed, "--json")
    figures = outcome.json()
    assert figures["left_out"] == pytest.approx(600, abs=30)
    assert figures["precision_at_1"] == pytest.approx(expected["precision_at_1"], abs=0.03)
    assert f"left out {figures['left_out']} of the 900 texts" in outcome.err
    assert evaluate(noisy_run, mixed, "--no-leave-out")["examples"] == 900


def test_eval_of_the_training_file_gives_the_held_out_figures(noisy_run):
    held_out = json.loads((noisy_run / "report.json").read_text())["valid"]
    outcome = run_eval(noisy_run, noisy(600, 0), "--json")
    assert outcome.json() == held_out | {"left_out": 600}
    assert "held out" in outcome.err


def test_eval_of_the_training_file_has_no_figures_if_nothing_was_held_out():
    tiny = [("good", ["a"]), ("bad", ["b"])]
    nce_lm.train_classifier(write_labelled(tiny), out="tiny")
    assert evaluate("tiny", tiny)["precision_at_1"] is None
    assert "no new text" in run_eval("tiny", tiny).succeeded().out


def test_eval_finds_an_exact_copy_even_if_the_index_of_signatures_misses_it(noisy_run, monkeypatch):
    """That happens where similar texts have taken all of a signature's places in the index."""
    monkeypatch.setattr(copies, "_INDEXED_AT_ONCE", -1)  # so that nothing is indexed
    assert evaluate(noisy_run, noisy(600, 0))["left_out"] == 600


def test_eval_knows_the_texts_of_a_stored_run():
    run = ROOT / "tests/stored/classifier-v6-tags"
    figures = evaluate(run, [*kept_examples(run), ("quite a new text", ["the"])])
    assert figures["examples"] == 1
    assert figures["left_out"] > 0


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
    examples = []
    for text, labels in labelled(count, seed, 30, 3):
        tags = [label for label in labels if random.random() > 0.2]
        examples.append((text, tags or [f"c{random.integers(30)}"]))
    return examples


def test_separate_probabilities_are_calibrated_at_both_ends():
    model = nce_lm.train_classifier(write_labelled(with_missing_tags(5000, 0)))
    test = with_missing_tags(4000, 1)
    predictions = model.predict([text for text, _ in test], top=30)
    probabilities = np.zeros((len(test), 30))
    is_right = np.zeros((len(test), 30), bool)
    for row, (_, true_labels) in enumerate(test):
        probabilities[row] = [probability for _, probability in predictions[row]]
        is_right[row] = [label in true_labels for label, _ in predictions[row]]
    highest_tenth = probabilities >= np.quantile(probabilities[:, 0], 0.9)
    for band in (highest_tenth, probabilities > 0.5, probabilities < 0.1):
        assert probabilities[band].mean() == pytest.approx(is_right[band].mean(), abs=0.05)


def test_a_few_second_labels_change_little():
    examples = labelled(2000, 0, 20)
    for index in range(0, len(examples), 50):
        text, labels = examples[index]
        examples[index] = (text, sorted({*labels, f"c{index % 7}"}))
    report = train(write_labelled(examples))
    assert report["config"]["objective"]["name"] == "softmax"
    figures = evaluate(report["run"], labelled(1000, 1, 20))
    assert figures["precision_at_1"] > 0.99
    assert figures["calibration_error"] < 0.02
