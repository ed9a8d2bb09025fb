"""The few examples of each label that a run folder keeps, as lines of JSON: [text, labels].

A scorer's are [text, [], score].

Further training learns from them again, so that it does not forget the labels that its new text
lacks. An export measures coverage on them, but has none of them itself.
"""

import json
from collections.abc import Iterable

from nce_lm.classifier.example import Example
from nce_lm.storage.layout import EXAMPLES
from nce_lm.storage.stored_model import StoredModel


def format_kept_examples(examples: Iterable[Example]) -> str:
    """Return the contents of the file."""
    lines = []
    for example in examples:
        text = example.text.decode(errors="ignore")  # It may have been cut inside a character.
        fields = [text, example.labels] if example.score is None else [text, [], example.score]
        lines.append(json.dumps(fields, ensure_ascii=False) + "\n")
    return "".join(lines)


def read_kept_examples(stored: StoredModel) -> list[Example]:
    """Return the examples that a model has kept, which may be none."""
    with stored.reading(EXAMPLES):
        if not stored.has(EXAMPLES):
            return []
        lines = stored.read_text(EXAMPLES).split("\n")[:-1]
        return [Example(text.encode(), *answer) for text, *answer in map(json.loads, lines)]
