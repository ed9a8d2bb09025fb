"""`nce-lm score`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from nce_lm.base.compression import COMPRESSED_SUFFIXES
from nce_lm.base.errors import ConfigError
from nce_lm.cli import options, streams
from nce_lm.cli.command import Call, command
from nce_lm.cli.settings import READING, SCORING
from nce_lm.io.files import find_sources
from nce_lm.lm.scoring.filter_measures import JUNK
from nce_lm.pipelines.chain import ModelChain
from nce_lm.pipelines.measures import refuse_if_incomparable
from nce_lm.pipelines.output.writers import Write
from nce_lm.pipelines.score import formats

_RECORD_FORMATS = ("jsonl", "records")  # These add figures to a record, if it has fields.


@dataclass(frozen=True)
class _Output:
    """What is to be written for each record."""

    format: str
    name: str | None  # The key that is added to each record.
    by: str | None  # What each row of surprisal is: a token or a word.

    @property
    def shows_tokens(self) -> bool:
        return self.format == "surprisal"

    def write(self, chain: ModelChain, write: Write) -> None:
        pipeline = chain.simplified()
        formats.write_scores(
            pipeline, self.format, self.name or "nce_lm", self.by or "token", write
        )


@command(
    f"--context --no-memory {READING} {SCORING}",
    streams_results=True,
    folded="--name --by --no-bos --no-eos",
)
def score(
    call: Call,
    text: options.Texts = None,
    models: options.Models = None,
    format: Annotated[
        str | None,
        options.one_of("--format", formats.FORMATS, "What to print, by default the first"),
    ] = None,
    out: streams.OutFolder = None,
    overwrite: options.Overwrite = False,
    labels: Annotated[
        list[str] | None,
        Option("--label", metavar="NAME", help="The label whose probability a classifier prints."),
    ] = None,
    name: Annotated[
        str | None,
        Option("--name", metavar="KEY", help="The field to add to each record. Default: nce_lm."),
    ] = None,
    by: Annotated[
        str | None,
        options.one_of("--by", ("token", "word"), "What each row of --format surprisal is"),
    ] = None,
    no_bos: Annotated[
        bool, Option("--no-bos", help="Do not assume that a line starts a sentence.")
    ] = False,
    no_eos: Annotated[
        bool, Option("--no-eos", help="Do not score the end of the sentence.")
    ] = False,
    against: options.Against = None,
    leave_out: options.LeaveOut = False,
    log_z: options.LogZ = None,
) -> None:
    """Print a model's score for each line or record.

    \b
      nce-lm score -m runs/news --format perplexity lines.txt
    """
    language_model_options = {
        "--against": against,
        "--by": by,
        "--no-bos": no_bos,
        "--no-eos": no_eos,
        "--leave-out": leave_out,
        "--log-z": log_z,
    }
    paths: Sequence[Path | None] = models or [None]
    members = _choose_models(list(dict.fromkeys(paths)), labels or [])
    streams.refuse_unused_options(call, members, language_model_options)
    _refuse_unsuitable_format(format, members)
    scoring = streams.scoring_options(call, log_z, leave_out, bos=not no_bos, eos=not no_eos)
    # `junk` is only ever used to filter, so it must give the same figures as `filter` does.
    scoring = scoring._replace(is_for_filter=format == JUNK)
    chosen = streams.ChosenModels(members, against, scoring)

    has_fields = call.config.input.field is not None
    if out and has_fields and format in (None, "jsonl"):
        format = "records"  # A shard of records is written in its own format.
    output = _Output(format or "log10", name, by)
    _refuse_unsuitable_output(output, has_fields, has_against=against is not None)
    if out:
        _score_shards(call, text or [], chosen, output, out, overwrite)
        return
    sources = find_sources(text or ["-"])
    streams.check_before_reading(sources)
    with streams.open_chain(call, sources, chosen, output.shows_tokens) as chain:
        output.write(chain, streams.write_records)


def _choose_models(paths: list[Path | None], labels: list[str]) -> list[streams.ChosenModel]:
    """Give the labels to the classifiers, in order. A lone classifier takes them all."""
    if len(paths) == 1:
        model = streams.choose_model(paths[0], has_label=bool(labels))
        return [model._replace(label=label) for label in dict.fromkeys(labels)] or [model]
    unused_labels = list(labels)
    models = []
    for path in paths:
        model = streams.choose_model(path, has_label=False)
        if model.needs_label and unused_labels:
            model = model._replace(label=unused_labels.pop(0))
        models.append(model)
    if unused_labels:
        raise ConfigError(
            f"no classifier is left for --label {unused_labels[0]}. Give one label for each "
            "classifier, in their order, and none for a scorer or a language model."
        )
    return models


def _refuse_unsuitable_format(format: str | None, models: Sequence[streams.ChosenModel]) -> None:
    if all(model.classifier for model in models) and format not in (None, *_RECORD_FORMATS):
        raise ConfigError(
            f"--format {format} is for language models. Leave it out, or choose jsonl or records."
        )
    if len(models) > 1 and format in ("kenlm", "surprisal"):
        raise ConfigError(f"--format {format} lists one model's tokens. Give only one --model.")


def _refuse_unsuitable_output(output: _Output, has_fields: bool, has_against: bool) -> None:
    refuse_if_incomparable(output.format, has_against)
    if has_against and output.format in ("kenlm", "surprisal"):
        raise ConfigError(
            f"--against compares whole lines, and --format {output.format} lists one model's "
            "tokens. Choose log10, perplexity or jsonl."
        )
    if output.format == "records" and not has_fields:
        raise ConfigError(
            "--format records adds fields to records. Name the text's field with --field."
        )
    adds_to_records = has_fields and output.format in _RECORD_FORMATS
    if output.name is not None and not (output.name and adds_to_records):
        raise ConfigError(
            "--name is the key that is added to records. It needs --field and --format jsonl or "
            "records, and cannot be empty."
        )
    if output.by and output.format != "surprisal":
        raise ConfigError("--by chooses the rows of a table. Add --format surprisal.")


def _score_shards(
    call: Call,
    inputs: list[str],
    model: streams.ChosenModels,
    output: _Output,
    out: Path,
    overwrite: bool,
) -> None:
    """Write a file in the folder `out` for each input file, passing over any that is finished."""
    from nce_lm.pipelines.output.folders import FolderDestination
    from nce_lm.pipelines.output.shard_names import find_shards

    def write_shard(chain: ModelChain, _index: int, writes: Sequence[Write | None]) -> list[int]:
        (write,) = writes
        assert write
        output.write(chain, write)
        return []  # Only a filter counts its records.

    sources_by_name = find_shards(inputs, [out])
    names = list(sources_by_name)
    if call.config.input.field is not None and output.format != "records":
        names = [_name_as_text(name) for name in names]
    output_options = {
        "--format": output.format,
        "--name": output.name,
        "--by": output.by,
        "--no-bos": not model.scoring.bos,
        "--no-eos": not model.scoring.eos,
    }
    sources = list(sources_by_name.values())
    streams.check_before_reading(sources)
    with streams.open_chain(call, sources, model, output.shows_tokens) as chain:
        destination = FolderDestination(
            chain,
            names=names,
            out=out,
            folders=[out],
            value_options=model.options_by_flag(),
            output_options=output_options,
            overwrite=overwrite,
        )
        destination.write(write_shard)


def _name_as_text(name: Path) -> Path:
    """Name a file that has only the records' figures: shard.jsonl.gz gives shard.jsonl.txt.gz."""
    if name.suffix.lower() in COMPRESSED_SUFFIXES:
        return name.with_suffix(f".txt{name.suffix}")
    return name.with_name(f"{name.name}.txt")
