"""Reads a whole n-best list into memory, with the models' scores, so that it can be reranked."""

from dataclasses import dataclass
from typing import NamedTuple

from nce_lm.base.properties import cached_property
from nce_lm.io.encodings import TextFormat
from nce_lm.io.files import describe_sources
from nce_lm.pipelines.pipeline import LanguageModelPipeline
from nce_lm.pipelines.rescore.formats import ListFormat, naming_line
from nce_lm.pipelines.rescore.scoring import score_lines


class Hypothesis(NamedTuple):
    """One line of a list."""

    line: bytes  # As it was written, but in UTF-8.
    key: str
    utterance: str  # This is empty for a line that is blank or was skipped.
    words: list[str]
    decoder_score: float  # This is 0 unless the line itself has it.
    log_probs: list[float]  # Each model's, as a natural logarithm.


@dataclass(frozen=True)
class ScoredList:
    """An n-best list, with what is needed to write it out again."""

    name: str
    list_format: ListFormat
    text_format: TextFormat
    lines: list[Hypothesis]

    @cached_property
    def hypotheses(self) -> list[Hypothesis]:
        """The lines that are neither blank nor skipped."""
        return [line for line in self.lines if line.utterance]

    @cached_property
    def utterance_indices(self) -> dict[str, int]:
        """A number for each utterance, from 0, in the order in which they first appear."""
        indices: dict[str, int] = {}
        for hypothesis in self.hypotheses:
            indices.setdefault(hypothesis.utterance, len(indices))
        return indices


def read_and_score_list(pipeline: LanguageModelPipeline, list_format: ListFormat) -> ScoredList:
    """Return the list in the pipeline's sources, or raise NceLmError at a bad line."""
    lines: list[Hypothesis] = []
    seen_keys: set[str] = set()
    text_format = TextFormat("utf-8")
    for batch, texts, batch_log_probs in score_lines(pipeline, list_format):
        text_format = batch.text_format
        for number, line, text, log_probs in zip(
            batch.line_numbers, batch.contents(), texts, batch_log_probs, strict=False
        ):
            key = list_format.clean_key(line)
            if not key or text is None:
                lines.append(Hypothesis(line, key, "", [], 0, log_probs))
                continue
            with naming_line(batch.source.name, number):
                utterance = list_format.utterance(key)
                decoder_score = list_format.decoder_score(line)
                # Moses's key is only the utterance's id, so its hypotheses all have the same one.
                if key in seen_keys and key != utterance:
                    raise ValueError(f"repeats the key {key!r:.60}. Give each hypothesis its own")
            seen_keys.add(key)
            words = text.decode().split()
            lines.append(Hypothesis(line, key, utterance, words, decoder_score, log_probs))
    return ScoredList(describe_sources(pipeline.sources), list_format, text_format, lines)
