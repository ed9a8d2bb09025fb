"""Chooses the output format of `write_scores`, and has the formats with one number for each record.

Each format is a generator of pieces of text. It yields as soon as a batch is scored, since a
program at the other end of a pipe may be waiting for the answer.
"""

from collections.abc import Iterator
from functools import partial

from nce_lm import core
from nce_lm.base.arrays import Doubles
from nce_lm.base.logarithms import LN_10
from nce_lm.lm.scoring.filter_measures import PERPLEXITY
from nce_lm.pipelines.chain import ModelChain, ModelPipeline, Step
from nce_lm.pipelines.labelling import ClassifierPipeline
from nce_lm.pipelines.measures import MEASURE_NAMES, with_values
from nce_lm.pipelines.output.writers import Write
from nce_lm.pipelines.pipeline import LanguageModelPipeline

# Every measure that `filter` can rank by is also a format.
FORMATS = ("log10", *MEASURE_NAMES, "jsonl", "records", "kenlm", "surprisal")

_MAX_EXPONENT = 300  # 10 to a power much above this would overflow a float64.


def write_scores(
    pipeline: ModelPipeline | ModelChain,
    format_name: str,
    key: str,
    surprisal_unit: str,
    write: Write,
) -> None:
    """Score the pipeline's records, and write the results in one of the FORMATS.

    `key` is the name under which `jsonl` and `records` add the figures to a record.
    `surprisal_unit` is "token" or "word", for the rows of `surprisal`.

    In any format but `jsonl` and `records`, a classifier gives its label's probability or its
    score, and a chain gives a column for each model.
    """
    # Each format's module is imported only if it is needed, which shortens start-up.
    if format_name in ("jsonl", "records"):
        _write_figures(pipeline, format_name, key, write)
        return
    if isinstance(pipeline, ModelChain):
        output = _columns_of_numbers(pipeline, format_name)
    elif isinstance(pipeline, ClassifierPipeline) or format_name in ("log10", *MEASURE_NAMES):
        output = _numbers(pipeline, format_name)
    elif format_name == "kenlm":
        from nce_lm.pipelines.score.kenlm_query import kenlm_query_output

        # This is bytes already. Decoding and encoding it would take longer than making it.
        for data in kenlm_query_output(pipeline):
            write(data)
        return
    else:
        from nce_lm.pipelines.score.surprisal import surprisal_table

        output = surprisal_table(pipeline, by_word=surprisal_unit == "word")
    for text in output:
        write(text.encode())


def _write_figures(
    pipeline: ModelPipeline | ModelChain, format_name: str, key: str, write: Write
) -> None:
    from nce_lm.pipelines.score.annotating import json_lines, write_annotated_records
    from nce_lm.pipelines.score.figures import compute_figures

    if format_name == "records":
        write_annotated_records(compute_figures(pipeline), key, write)
        return
    has_fields = pipeline.input_config.field is not None
    for lines in json_lines(compute_figures(pipeline), key if has_fields else None):
        write(lines)


def _columns_of_numbers(chain: ModelChain, format_name: str) -> Iterator[str]:
    step = Step(partial(_numbers, format_name=format_name))
    for chained in chain.run([step] * len(chain.members), all_columns=False):
        columns = [numbers.split() for _, numbers in chained.results]
        yield "".join(["\t".join(row) + "\n" for row in zip(*columns, strict=True)])


def _numbers(pipeline: ModelPipeline, format_name: str) -> Iterator[str]:
    """Yield a line with a number for each record, a batch at a time."""
    if isinstance(pipeline, ClassifierPipeline):
        return (_format_numbers(batch.figures, "g", 6) for batch in pipeline.labelled())
    if format_name == "log10":
        return _log10_probabilities(pipeline)
    return _measure_values(pipeline, format_name)


def _log10_probabilities(pipeline: LanguageModelPipeline) -> Iterator[str]:
    """Yield each record's log₁₀ probability or, against another model, the difference."""
    for scored in pipeline.scored():
        if scored.other_scores:
            values = scored.scores.differences(*scored.other_scores)
        else:
            values = scored.scores.log_probs / LN_10
        yield _format_numbers(values, "f", 6)


def _measure_values(pipeline: LanguageModelPipeline, by: str) -> Iterator[str]:
    for _, values in with_values(pipeline.scored(), by):
        if by == PERPLEXITY and pipeline.other_scorers:
            # The value is then a difference in log₁₀, which is shown as a ratio of perplexities.
            values = 10 ** values.clip(max=_MAX_EXPONENT)
        yield _format_numbers(values, "g", 7)


def _format_numbers(values: Doubles, notation: str, precision: int) -> str:
    """Return a line for each value, as `%` prints it with the notation "f" or "g"."""
    return core.format_numbers(values, notation, precision).tobytes().decode()
