"""How often a classifier of languages is confident about text that is in none of them."""

import random
import string
from collections import defaultdict

import numpy as np

import nce_lm
from benchmarks.harness import Bench, show

Labelled = tuple[list[str], list[list[str]]]

_CONFIDENT = 0.8
_NUM_LINES = 1000  # of each kind
_EIGHT = "eng_Latn deu_Latn fra_Latn rus_Cyrl zho_Hans jpn_Jpan arb_Arab kor_Hang"
# The number of training lines in each language.
_SUBSETS = {
    "balanced": dict.fromkeys(_EIGHT.split(), 300),
    "unbalanced": {"eng_Latn": 1500, "deu_Latn": 150, "fra_Latn": 150},
}
_HAN_SCRIPTS = {"Hans", "Hant", "Jpan"}


def measure(bench: Bench, train: Labelled, test: Labelled) -> None:
    """Labels are a language and a script, such as eng_Latn."""
    texts_by_label = defaultdict(list)
    for text, (label,) in zip(*train, strict=True):
        texts_by_label[label].append(text)
    for name, sizes in _SUBSETS.items():
        pairs = [(text, x) for x, size in sizes.items() for text in texts_by_label[x][:size]]
        texts, labels = zip(*pairs, strict=True)
        model = nce_lm.train_classifier(texts=texts, labels=labels, out=bench.scratch / name)
        kinds = _made_up_lines() | {"unseen scripts": _in_other_scripts(test, list(sizes))}
        shares = []
        for kind, lines in kinds.items():
            probabilities = np.array([answers[0][1] for answers in model.predict(lines)])
            shares.append(f"{np.mean(probabilities >= _CONFIDENT):.1%} of {kind}")
        show(f"  confident, {name}", ", ".join(shares))


def _made_up_lines() -> dict[str, list[str]]:
    generator = random.Random(0)
    alphabets = {
        "digits": string.digits + "  .,:",
        "emoji": "".join(map(chr, range(0x1F600, 0x1F650))) + " " * 20,
        "punctuation": string.punctuation + "«»…。、" + " " * 10,
    }
    return {
        kind: ["".join(generator.choices(alphabet, k=1 + n % 40)) for n in range(_NUM_LINES)]
        for kind, alphabet in alphabets.items()
    }


def _in_other_scripts(test: Labelled, learnt_labels: list[str]) -> list[str]:
    scripts = {label.split("_")[1] for label in learnt_labels}
    if scripts & _HAN_SCRIPTS:
        scripts |= _HAN_SCRIPTS
    return [
        text for text, (label,) in zip(*test, strict=True) if label.split("_")[1] not in scripts
    ]
