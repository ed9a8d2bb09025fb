"""How often a classifier of languages is confident about text that is in none of them.

The `classifiers` section shows this for a set of languages. There is no peer. Models are trained
on a few of the languages, and asked about digits, emoji, punctuation and scripts they never saw.
Each label is a language and a script, such as eng_Latn.
"""

import random
import string
from collections import defaultdict

import numpy as np

import nce_lm
from benchmarks.harness import Bench
from benchmarks.labelled import LabelledTexts
from benchmarks.report import show

_CONFIDENT_PROBABILITY = 0.8
_NUM_MADE_UP_LINES = 1000  # of each kind
_MAX_MADE_UP_LENGTH = 40  # characters
_EIGHT_LANGUAGES = "eng_Latn deu_Latn fra_Latn rus_Cyrl zho_Hans jpn_Jpan arb_Arab kor_Hang"
# For each model, the number of training lines in each language.
_TRAINING_SIZES = {
    "balanced": dict.fromkeys(_EIGHT_LANGUAGES.split(), 300),
    "unbalanced": {"eng_Latn": 1500, "deu_Latn": 150, "fra_Latn": 150},
}
_HAN_SCRIPTS = {"Hans", "Hant", "Jpan"}  # They have characters in common.


def show_false_confidence(bench: Bench, train: LabelledTexts, test: LabelledTexts) -> None:
    """Show the fraction of each kind of unknown text that each model gives a confident label."""
    texts_by_label = defaultdict(list)
    for text, (label,) in zip(train.texts, train.labels, strict=True):
        texts_by_label[label].append(text)

    for name, size_by_label in _TRAINING_SIZES.items():
        texts = []
        labels = []
        for label, size in size_by_label.items():
            chosen = texts_by_label[label][:size]
            texts += chosen
            labels += [label] * len(chosen)
        model = nce_lm.train_classifier(texts=texts, labels=labels, out=bench.scratch / name)

        lines_by_kind = _make_up_lines()
        lines_by_kind["unseen scripts"] = _select_other_scripts(test, list(size_by_label))
        results = []
        for kind, lines in lines_by_kind.items():
            probabilities = np.array([probability for [(_, probability)] in model.predict(lines)])
            results.append(f"{np.mean(probabilities >= _CONFIDENT_PROBABILITY):.1%} of {kind}")
        show(f"  confident, {name}", ", ".join(results))


def _make_up_lines() -> dict[str, list[str]]:
    """Return random lines of digits, of emoji and of punctuation."""
    rng = random.Random(0)
    alphabets = {
        "digits": string.digits + "  .,:",
        "emoji": "".join(map(chr, range(0x1F600, 0x1F650))) + " " * 20,
        "punctuation": string.punctuation + "«»…。、" + " " * 10,
    }
    lengths = [1 + index % _MAX_MADE_UP_LENGTH for index in range(_NUM_MADE_UP_LINES)]
    return {
        kind: ["".join(rng.choices(alphabet, k=length)) for length in lengths]
        for kind, alphabet in alphabets.items()
    }


def _select_other_scripts(test: LabelledTexts, learnt_labels: list[str]) -> list[str]:
    """Return the texts whose script is not that of any of the learnt labels."""
    learnt_scripts = set(map(_parse_script, learnt_labels))
    if learnt_scripts & _HAN_SCRIPTS:
        learnt_scripts |= _HAN_SCRIPTS
    return [
        text
        for text, (label,) in zip(test.texts, test.labels, strict=True)
        if _parse_script(label) not in learnt_scripts
    ]


def _parse_script(label: str) -> str:
    return label.split("_")[1]
