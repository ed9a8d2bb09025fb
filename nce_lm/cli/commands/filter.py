"""`nce-lm filter`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from nce_lm.base.compression import COMPRESSED_SUFFIXES, open_compressed
from nce_lm.base.errors import ConfigError
from nce_lm.cli import options, streams
from nce_lm.cli.command import Call, command
from nce_lm.cli.output import print_text, write_to
from nce_lm.cli.settings import READING, SCORING
from nce_lm.io.files import find_sources
from nce_lm.io.outputs import OutputFile
from nce_lm.pipelines.measures import MEASURE_NAMES
from nce_lm.pipelines.output.writers import Write

if TYPE_CHECKING:
    from nce_lm.pipelines.filter.criteria import Criteria
    from nce_lm.pipelines.filter.reasons import Reasons
    from nce_lm.pipelines.output.destinations import Destination


@dataclass(frozen=True)
class _Request:
    """What the user has asked for. Creating it raises ConfigError if that makes no sense."""

    call: Call
    inputs: list[str]
    models: streams.ChosenModels
    criteria: list["Criteria"]  # For each model.
    reason_key: str | None  # The key under which a rejected record gets its reason.
    by_line: bool
    is_preview: bool
    out: Path | None
    rejected: Path | None
    overwrite: bool

    def __post_init__(self) -> None:
        if not self.is_preview:
            self.criteria[-1].refuse_if_unspecified()
        if self.criteria[-1].num_buckets and not (self.out or self.is_preview):
            raise ConfigError("--buckets writes a folder for each bucket. Add --out DIR.")
        if self.by_line and self.call.config.input.field is None:
            raise ConfigError(
                "--lines judges the lines inside records. Name the text's field with --field."
            )
        if self.rejected == Path("-"):
            raise ConfigError(
                "--rejected needs a file: standard output has the lines that are kept."
            )
        has_fields = self.call.config.input.field is not None
        if self.reason_key is not None and not (self.reason_key and self.reasons and has_fields):
            raise ConfigError(
                "--name is the key that says why a record was dropped. It needs --field, "
                "--rejected and several conditions, and cannot be empty."
            )

    @property
    def reasons(self) -> "Reasons | None":
        """How to mark the rejected records. With only one condition, they stay as they are."""
        if not self.rejected or len(self.criteria) == 1:
            return None
        from nce_lm.pipelines.filter.reasons import DEFAULT_KEY, Reasons

        key = None if self.call.config.input.field is None else self.reason_key or DEFAULT_KEY
        return Reasons([criteria.description for criteria in self.criteria], key)


@command(
    f"--context --no-memory {READING} {SCORING}",
    streams_results=True,
    folded="--leave-out --buckets --against --name --lines",
)
def filter(
    call: Call,
    text: options.Texts = None,
    models: options.Models = None,
    where: Annotated[
        list[str] | None,
        Option(
            metavar="CONDITION", help="What to keep, such as 'en>=0.8'. Give one for each model."
        ),
    ] = None,
    by: Annotated[
        str | None, options.one_of("--by", MEASURE_NAMES, "The measure to rank by")
    ] = None,
    label: Annotated[
        str | None, Option(metavar="NAME", help="Rank by a classifier's probability of this label.")
    ] = None,
    keep: Annotated[
        str | None, Option(metavar="30%", help="Keep this share of the lines, taking the best.")
    ] = None,
    high: Annotated[
        float | None, Option("--max", metavar="X", help="Drop lines whose value is above X.")
    ] = None,
    low: Annotated[
        float | None, Option("--min", metavar="X", help="Drop lines whose value is below X.")
    ] = None,
    lines: Annotated[
        bool, Option("--lines", help="Keep or drop each line inside a record's text.")
    ] = False,
    preview: Annotated[
        bool, Option("--preview", help="Show a histogram and examples, and filter nothing.")
    ] = False,
    out: streams.OutFolder = None,
    overwrite: options.Overwrite = False,
    buckets: Annotated[
        int | None, Option(metavar="N", help="Split by rank, into folders 1 to N of --out.")
    ] = None,
    rejected: Annotated[
        Path | None,
        Option(
            metavar="PATH",
            parser=options.path,
            help="Write dropped lines to this file (with --out, a folder).",
        ),
    ] = None,
    name: Annotated[
        str | None,
        Option("--name", metavar="KEY", help="The field that says why a record was dropped."),
    ] = None,
    against: options.Against = None,
    leave_out: Annotated[
        bool | None,
        Option(
            "--leave-out/--no-leave-out",
            help="Treat every line, or no line, as part of the model's training text. "
            "By default, such lines "
            "are detected.",
            show_default=False,
        ),
    ] = None,
    log_z: options.LogZ = None,
) -> None:
    """Keep the lines or records that a model scores best.

    \b
      nce-lm filter --field text --keep 30% shards/ --out clean/
    """
    from nce_lm.cli.conditions import RankingOptions, choose_models_and_criteria
    from nce_lm.pipelines.filter.loop import filter_records
    from nce_lm.pipelines.filter.preview import make_preview

    language_model_options = {
        "--against": against,
        "--by": by,
        "--leave-out": leave_out,
        "--log-z": log_z,
    }
    ranking = RankingOptions(by, label, (low, high), keep, buckets, against is not None)
    members, criteria = choose_models_and_criteria(models or [None], where or [], ranking)
    streams.refuse_unused_options(call, members, language_model_options)
    scoring = streams.scoring_options(call, log_z, leave_out)._replace(is_for_filter=True)
    request = _Request(
        call,
        inputs=text or [],
        models=streams.ChosenModels(members, against, scoring),
        criteria=criteria,
        reason_key=name,
        by_line=lines,
        is_preview=preview,
        out=out,
        rejected=rejected,
        overwrite=overwrite,
    )
    with _to_folders(request, out) if out else _to_streams(request) as destination:
        if preview:
            print_text(make_preview(criteria, destination))
        else:
            filter_records(criteria, destination, request.reasons)


@contextmanager
def _to_streams(request: _Request) -> Iterator["Destination"]:
    """Load the model, and send what is kept to standard output, and the rest to any --rejected."""
    from nce_lm.pipelines.output.destinations import StreamDestination

    sources = find_sources(request.inputs or ["-"])
    streams.check_before_reading(sources, request.rejected)
    with ExitStack() as stack:
        pipeline = stack.enter_context(streams.open_chain(request.call, sources, request.models))
        writes: list[Write | None]
        if request.is_preview:
            writes = []
        elif request.rejected:
            kind = "file of rejected lines"
            target = OutputFile(request.rejected, kind, pipeline.made_from, request.overwrite)
            writes = [streams.write_records, stack.enter_context(_open_for_writing(target))]
        else:
            writes = [streams.write_records, None]
        yield StreamDestination(replace(pipeline, by_line=request.by_line), writes, stack)


@contextmanager
def _to_folders(request: _Request, out: Path) -> Iterator["Destination"]:
    """Load the model, and give each input a file in `out`, or in each bucket's folder there.

    What is dropped goes to the folder of any --rejected. The command can resume, because each
    input's files get a *receipt*, which lists the options that they were made with.
    """
    from nce_lm.pipelines.output.folders import FolderDestination
    from nce_lm.pipelines.output.shard_names import find_shards

    *earlier_criteria, criteria = request.criteria
    output_folders = [out, request.rejected] if request.rejected else [out]
    sources_by_name = find_shards(request.inputs, output_folders)  # It passes over earlier outputs.
    sources = list(sources_by_name.values())
    kept_folders = [out]
    if criteria.num_buckets:
        kept_folders = [out / str(number) for number in range(1, criteria.num_buckets + 1)]
    # Both dictionaries are stored, so a change to their form would make earlier work out of date.
    # A key completes the message "FILE was made before … changed".
    # These decide each record's *value*, the figure that it is ranked by. The values are saved, and
    # are used again for as long as these stay the same.
    value_options = {
        "--by": criteria.by,
        "--label": None,  # The models' options give its value, but its place here is stored.
        "--lines": request.by_line or None,
        **request.models.options_by_flag(),
    }
    # These decide only where a record with a given value goes.
    output_options = {
        "--keep": str(criteria.keep_fraction),
        "--buckets": criteria.num_buckets,
        "a bound": repr((criteria.low, criteria.high)),
    }
    if earlier_criteria:  # They decide which records get values from the later models.
        value_options["--where"] = [earlier.condition for earlier in earlier_criteria]
        output_options["--name"] = request.reason_key
    streams.check_before_reading(sources, request.rejected)
    with streams.open_chain(request.call, sources, request.models) as pipeline:
        yield FolderDestination(
            replace(pipeline, by_line=request.by_line),
            names=list(sources_by_name),
            out=out,
            folders=[*kept_folders, request.rejected],
            value_options=value_options,
            output_options=output_options,
            overwrite=request.overwrite or request.is_preview,  # A preview replaces nothing.
        )


@contextmanager
def _open_for_writing(target: OutputFile) -> Iterator[Write]:
    """Yield a function that writes to the target, which is compressed if its name says so."""
    path = target.path
    with target.writing() as draft, open_compressed(draft, path.suffix) as file:
        if path.suffix.lower() in COMPRESSED_SUFFIXES:
            yield file.write  # Flushing after each write would make it compress less well.
        else:
            yield partial(write_to, file, str(path))
