"""Works out which runs' figures mean the same thing, and so can be compared.

A figure is measured under some *conditions*, such as a text and a tokenizer. Runs whose conditions
agree form a *group*, and a figure can be compared only within its group.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

from nce_lm.base.checksums import checksum_bytes
from nce_lm.config.keys import keys_starting_with
from nce_lm.storage.layout import REPORT, TOKENIZER, VOCABULARY, held_out_file
from nce_lm.storage.stored_model import StoredModel
from nce_lm.training.comparison.differences import read_settings

# Each condition's value, by its name. A condition that is not known of a run is left out.
Conditions = Mapping[str, Any]

# The names of the conditions of a language model's held-out figures.
TEXT = "held-out text"
TEXT_SIZE = "size of the held-out text"
TOKENS = "tokenizer"
CASE = "letter case"
WORDS = "vocabulary"
CONTEXT = "context"
UNKNOWN_WORDS = "cost of unknown words"

_LOSS_KEYS = (
    "objective.name",
    "vectors.objective",
    *keys_starting_with("noise."),
    "objective.noise_ratio",
    "objective.log_z_penalty",
    "train.activation_penalty",
    # For word vectors, these decide what is predicted from what.
    "vectors.arch",
    "vectors.window",
    "vectors.subsample",
)


def find_groups(runs: Sequence[Conditions]) -> list[int]:
    """Return the number of each run's group. Groups are numbered from 0 as they first appear."""
    groups: list[list[Conditions]] = []
    numbers = []
    for conditions in runs:
        for number, group in enumerate(groups):
            if not any(differing_conditions([member, conditions]) for member in group):
                group.append(conditions)
                numbers.append(number)
                break
        else:
            numbers.append(len(groups))
            groups.append([conditions])
    return numbers


def differing_conditions(runs: Sequence[Conditions]) -> list[str]:
    """Return the names of the conditions on which any two of the runs disagree."""
    names = []
    for first, second in combinations(runs, 2):
        names += [name for name in first if name in second and first[name] != second[name]]
    return list(dict.fromkeys(names))


def loss_conditions(run: StoredModel) -> Conditions:
    """Return all that defines a run's training loss. A setting is named by its key."""
    settings = read_settings(run)
    keys = list(_LOSS_KEYS)
    if settings.get("noise.name") == "batch":  # The batch's shape then takes the place of k.
        keys += ["train.sequences", "train.window"]
    conditions = {key: settings[key] for key in keys if key in settings}
    if "objective.noise_ratio" in conditions:
        conditions["objective.noise_ratio"] = (
            run.config.objective.noise_ratio or run.config.noise.samples
        )
    # The words' counts matter too, since the noise is drawn by them.
    return conditions | {"kind": run.kind.name, WORDS: _checksum(run.read_text(VOCABULARY))}


def perplexity_conditions(run: StoredModel, split: str, has_flat_penalty: bool) -> Conditions:
    """Return all that a language model's perplexity on a held-out text depends on, but its skill.

    `has_flat_penalty` says that the figure is an early release's, in which every unknown word cost
    the same.
    """
    config = run.config
    # A learnt tokenizer is known by its definition, whatever name or file it was given by.
    tokenizer = _checksum(run.read_text(TOKENIZER)) if run.has(TOKENIZER) else config.text.tokenizer
    unknown_word_cost = "none"
    if config.eval.oov_penalty:
        unknown_word_cost = "flat" if has_flat_penalty else "spelling"
    return _text_conditions(run, split) | {
        TOKENS: tokenizer,
        CASE: config.text.lowercase,
        WORDS: _checksum_of_words(run),
        CONTEXT: config.model.context,
        UNKNOWN_WORDS: unknown_word_cost,
    }


def bits_per_byte_conditions(of_perplexity: Conditions) -> Conditions:
    """Return those of a perplexity's conditions that bits per byte depend on too.

    If unknown words pay for their spelling, every byte is paid for however the text is cut up.
    """
    if of_perplexity[UNKNOWN_WORDS] != "spelling":
        return of_perplexity
    return {name: value for name, value in of_perplexity.items() if name not in (TOKENS, WORDS)}


def _text_conditions(run: StoredModel, split: str) -> dict[str, Any]:
    """Return what is known of a held-out text. An export lacks the text, but has its size."""
    conditions: dict[str, Any] = {}
    if split in run.splits():
        name = held_out_file(split)
        with run.reading(name):
            conditions[TEXT] = checksum_bytes([run.read_bytes(name)])
    with run.reading(REPORT):
        figures = run.report.get(split)
        if figures and figures["bits_per_byte"]:
            bits = figures["tokens"] * math.log2(figures["perplexity"])
            conditions[TEXT_SIZE] = figures["lines"], round(bits / figures["bits_per_byte"])
    return conditions


def _checksum_of_words(run: StoredModel) -> str:
    """Return a checksum of the vocabulary that ignores the words' order and their counts."""
    words = [line.rpartition("\t")[0] for line in run.read_text(VOCABULARY).split("\n")]
    return _checksum("\n".join(sorted(words)))


def _checksum(text: str) -> str:
    return checksum_bytes([text.encode()])
