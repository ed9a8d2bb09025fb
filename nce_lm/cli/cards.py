"""`info --card`: a model card in Markdown, to publish beside a model.

A card is meant for others to read, so it has no path and no name of a training file.
"""

import re
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from nce_lm import __version__
from nce_lm.base.strings import escape_unprintable
from nce_lm.cli.tables import classifier_table, evaluation_table, held_out_columns
from nce_lm.config.descriptions import describe_classifier, describe_model_and_loss
from nce_lm.config.kinds import CLASSIFIER, LANGUAGE_MODEL, MIXTURE, TEXT_EMBEDDINGS, WORD_VECTORS

if TYPE_CHECKING:
    from nce_lm.api.runs import Description

_MAX_LISTED_LABELS = 300
# For each kind of model: the Hub's name for its task, and the command that uses it.
_USES = {
    LANGUAGE_MODEL.name: ("text-generation", "score"),
    MIXTURE.name: ("text-generation", "score"),
    WORD_VECTORS.name: ("feature-extraction", "vectors embed"),
    TEXT_EMBEDDINGS.name: ("sentence-similarity", "vectors embed"),
    CLASSIFIER.name: ("text-classification", "classifier predict"),
}


def make_card(description: "Description") -> str:
    """Return the card, with the metadata that the Hugging Face Hub reads at its top."""
    with description.reading_facts() if description.stored else nullcontext():
        return "\n\n".join(_paragraphs(description))


def _paragraphs(description: "Description") -> list[str]:
    facts, stored = description.facts, description.stored
    kind = stored.kind if stored else CLASSIFIER
    task, command = _USES[kind.name]
    title = "a scorer" if facts.get("score_range") else kind.label
    paragraphs = [
        f"---\nlibrary_name: nce-lm\npipeline_tag: {task}\ntags:\n- nce-lm\n- {kind.name}\n---",
        f"# {title[0].upper()}{title[1:]} for nce-lm",
    ]
    paragraphs += _describe(description)
    paragraphs += [
        "## Use",
        f"Install nce-lm {__version__} or later, and give `-m` the model's file or its name on the "
        "Hub:",
        _code_block(f"nce-lm {command} -m hf:OWNER/NAME text.txt", "sh"),
    ]
    if labels := facts.get("label_names"):
        shown = [escape_unprintable(label) for label in labels[:_MAX_LISTED_LABELS]]
        if len(labels) > len(shown):
            shown.append(f"… and {len(labels) - len(shown):,} more")
        paragraphs += ["## Labels", _code_block("\n".join(shown))]
    if table := _held_out_table(facts, is_classifier=kind is CLASSIFIER):
        paragraphs += [
            "## Figures",
            "These are for text that training held out.",
            _code_block(table),
        ]
    return paragraphs


def _describe(description: "Description") -> list[str]:
    facts, stored = description.facts, description.stored
    if stored is None:
        return ["It is a supervised model of fastText's."]
    if stored.kind is MIXTURE:
        return ["It is a weighted mixture of language models."]
    if stored.kind is TEXT_EMBEDDINGS:
        return [f"It is a table of tokens, with {stored.config.model.dim} dimensions."]
    if stored.kind is CLASSIFIER:
        model = describe_classifier(stored.config, facts["labels"], facts.get("score_range"))
        return [f"- Model: {model}\n- Trained on: {facts['examples']:,} examples"]
    model, loss = describe_model_and_loss(stored.config, stored.kind, facts.get("parameters", 0))
    lines = [
        f"- Model: {model}",
        f"- Loss: {loss}",
        f"- Corpus: {facts['corpus_tokens']:,} tokens, with a vocabulary of "
        f"{facts['vocabulary_size']:,}",
    ]
    return ["\n".join(lines)]


def _held_out_table(facts: dict[str, Any], is_classifier: bool) -> str | None:
    columns = held_out_columns(facts)
    if columns and is_classifier:
        return classifier_table(columns)
    if columns and all("perplexity" in figures for figures in columns.values()):
        return evaluation_table(columns)
    return None


def _code_block(text: str, language: str = "text") -> str:
    """Return the text inside a fence that is longer than any run of backticks in it."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(longest_run + 1, 3)
    return f"{fence}{language}\n{text}\n{fence}"
