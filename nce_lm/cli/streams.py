"""`score`, `filter` and `rescore`."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from nce_lm.base.compression import COMPRESSED, compressing
from nce_lm.base.errors import ConfigError, log
from nce_lm.classifier.loading import find_labeller, labeller_at
from nce_lm.classifier.model import Labeller
from nce_lm.cli import options
from nce_lm.cli.command import Call, command
from nce_lm.cli.output import print_result, write_out, write_to
from nce_lm.cli.settings import OPTIONS, READING, SCORING
from nce_lm.io.file_identity import identity
from nce_lm.io.files import Source, find_sources, refuse_rereading
from nce_lm.io.outputs import Target
from nce_lm.lm.scoring.scorer import Engine, Scorer
from nce_lm.pipelines import preview as previewing
from nce_lm.pipelines import score as scoring
from nce_lm.pipelines.filter import PROBABILITY, Bound, Criteria, filter_records
from nce_lm.pipelines.labelling import Labelling
from nce_lm.pipelines.measures import MEASURES, refuse_if_incomparable
from nce_lm.pipelines.nbest import Kaldi, MatchingCase, Moses, add_scores
from nce_lm.pipelines.pipeline import Pipeline, Write, open_pipeline
from nce_lm.pipelines.rescore import Request, rerank
from nce_lm.pipelines.shards import Destination, Folders, Streams, find_shards

Files = list[str] | None
Out = Annotated[
    Path | None,
    Option(metavar="DIR", parser=options.path, help="A file for each input. It resumes."),
]


@command(
    f"--context --no-memory {READING} {SCORING}",
    streams_results=True,
    folded="--name --by --no-bos --no-eos",
)
def score(
    call: Call,
    text: options.Texts = None,
    model: options.Model = None,
    format: Annotated[
        str | None, options.one_of("--format", scoring.FORMATS, "The first is the default")
    ] = None,
    out: Out = None,
    overwrite: options.Overwrite = False,
    label: options.Label = None,
    name: Annotated[
        str | None, Option("--name", metavar="KEY", help="To add to each record. Default: nce_lm.")
    ] = None,
    by: Annotated[
        str | None, options.one_of("--by", ("token", "word"), "A row of surprisal for each")
    ] = None,
    no_bos: Annotated[bool, Option("--no-bos", help="Score a fragment: no start.")] = False,
    no_eos: Annotated[bool, Option("--no-eos", help="Score a fragment: no end.")] = False,
    against: options.Against = None,
    leave_out: options.LeaveOut = False,
    log_z: options.LogZ = None,
    json: Annotated[bool, Option("--json", help="The same as --format jsonl.")] = False,
) -> None:
    """Score each line.

    \b
      nce-lm score -m runs/news --format perplexity lines.txt
    """
    has_fields, asked = call.config.input.field is not None, _scoring(call, log_z, leave_out)
    if json and format not in (None, "jsonl"):
        raise ConfigError(f"--json means --format jsonl, not {format}. Give only one.")
    format, labeller = (
        "jsonl" if json else format,
        _labeller(
            call,
            model,
            label,
            against=against,
            by=by,
            no_bos=no_bos,
            no_eos=no_eos,
            leave_out=leave_out,
            log_z=log_z,
        ),
    )
    if labeller and format not in (None, "jsonl", "records"):
        raise ConfigError(
            f"--format {format} is for language models. Leave it out, or choose jsonl or records."
        )
    format = "records" if out and has_fields and format in (None, "jsonl") else format or "log10"
    refuse_if_incomparable(format, against is not None)
    if against and format in ("kenlm", "surprisal"):
        raise ConfigError(
            f"--against compares whole lines, and --format {format} lists one model's tokens. "
            "Choose log10, perplexity or jsonl."
        )
    if format == "records" and not has_fields:
        raise ConfigError(
            "--format records adds fields to records. Name their text's with --field."
        )
    if name is not None and not (name and has_fields and format in ("jsonl", "records")):
        raise ConfigError(
            "--name is the key that is added to records. It needs --field and --format jsonl or "
            "records, and cannot be empty."
        )
    if by and format != "surprisal":
        raise ConfigError("--by chooses the rows of a table. Add --format surprisal.")

    def scorer(engine: Engine) -> Scorer:
        method = log_z or (engine.careful_log_z if format == "surprisal" else None)
        return partial(Scorer, engine, **asked)(log_z=method, bos=not no_bos, eos=not no_eos)

    def work(pipeline: Pipeline | Labelling, _: int, writes: Sequence[Write | None]) -> list[int]:
        assert writes[0]
        scoring.score(pipeline, format, name or "nce_lm", by or "token", writes[0])
        return []

    shards = find_shards(text or [], [out]) if out else {}
    sources = [*shards.values()] or find_sources(text or ["-"])
    with _judging(
        call,
        sources,
        labeller,
        label,
        [model, *[against] * bool(against)],
        scorer,
        log_z or ("exact" if format == "surprisal" else None),
    ) as pipeline:
        if not out:
            work(pipeline, 0, [_write_out])
            return
        names = [_as_text(x) if has_fields and format != "records" else x for x in shards]
        chosen = _by_option(format=format, name=name, by=by, no_bos=no_bos, no_eos=no_eos)
        Folders(
            pipeline, names, out, [out], _by_option(label=label, **asked), chosen, overwrite
        ).write(work)


@command(
    f"--context --no-memory {READING} {SCORING}",
    streams_results=True,
    folded="--max-perplexity --min-perplexity --max-difference --leave-out --buckets --against",
)
def filter(
    call: Call,
    text: options.Texts = None,
    model: options.Model = None,
    by: Annotated[str | None, options.one_of("--by", MEASURES, "Rank by")] = None,
    label: options.Label = None,
    keep: Annotated[str | None, Option(metavar="30%", help="The best share of the lines.")] = None,
    high: Annotated[Bound, Option("--max", metavar="X", help="Drop lines above this.")] = None,
    low: Annotated[Bound, Option("--min", metavar="X", help="Drop lines below this.")] = None,
    lines: Annotated[bool, Option("--lines", help="Judge the lines inside each record.")] = False,
    preview: Annotated[
        bool, Option("--preview", help="Only show a histogram and a few lines.")
    ] = False,
    out: Out = None,
    overwrite: options.Overwrite = False,
    buckets: Annotated[
        int | None, Option(metavar="N", help="Split by rank, into folders 1 to N of --out.")
    ] = None,
    rejected: Annotated[
        Path | None,
        Option(
            metavar="PATH", parser=options.path, help="For what is dropped. A folder with --out."
        ),
    ] = None,
    max_perplexity: Annotated[Bound, Option(metavar="X", help="--max, for perplexity.")] = None,
    min_perplexity: Annotated[Bound, Option(metavar="X", help="--min, for perplexity.")] = None,
    against: options.Against = None,
    max_difference: Annotated[
        Bound, Option(metavar="X", help="With --against: 0 keeps what --model likes better.")
    ] = None,
    leave_out: Annotated[
        bool | None,
        Option(
            "--leave-out/--no-leave-out",
            help="Take all lines for the model's own, or none. By default it finds out.",
            show_default=False,
        ),
    ] = None,
    log_z: options.LogZ = None,
) -> None:
    """Pass on the lines that a model likes.

    \b
      nce-lm filter --field text --keep 30% shards/ --out clean/
    """
    bounds = _by_option(min=low, min_perplexity=min_perplexity, max_perplexity=max_perplexity)
    bounds |= _by_option(max=high, max_difference=max_difference)
    labeller = _labeller(
        call, model, label, against=against, by=by, leave_out=leave_out, log_z=log_z
    )
    criteria = Criteria.from_options(
        PROBABILITY if labeller else by or MEASURES[0], against is not None, bounds, keep, buckets
    )
    if not preview:
        criteria.refuse_if_open()
    if buckets and not (out or preview):
        raise ConfigError("--buckets writes a folder for each. Add --out DIR.")
    if lines and call.config.input.field is None:
        raise ConfigError("--lines judges the lines inside records. Name their text's --field.")
    if rejected == Path("-"):
        raise ConfigError("--rejected needs a file: standard output has the lines that are kept.")
    asked, models = _scoring(call, log_z, leave_out), [model, *[against] * bool(against)]
    scorer = partial(Scorer, **asked)
    shards = find_shards(text or [], [out, rejected or out]) if out else {}
    sources = [*shards.values()] or find_sources(text or ["-"])
    with ExitStack() as stack:
        pipeline = stack.enter_context(
            _judging(call, sources, labeller, label, models, scorer, log_z, rejected)
        )
        pipeline = replace(pipeline, by_line=lines)
        destination: Destination
        if out:
            folders = [out / str(n + 1) for n in range(buckets)] if buckets else [out]
            settings = _by_option(by=criteria.by, label=label, lines=lines or None, **asked)
            chosen = _by_option(keep=str(criteria.share), buckets=buckets)
            chosen |= {"a bound": repr((criteria.low, criteria.high))}
            rest = [*folders, rejected], settings, chosen, overwrite or preview
            destination = Folders(pipeline, [*shards], out, *rest)
        else:
            reject = None
            if rejected and not preview:
                target = Target(rejected, "file of rejected lines", pipeline.made_from, overwrite)
                reject = stack.enter_context(_opened(target))
            destination = Streams(pipeline, [] if preview else [_write_out, reject], stack)
        if preview:
            print_result(None, False, previewing.preview(criteria, destination))
        else:
            filter_records(criteria, destination)


@command(
    f"--context --no-memory --encoding --errors {SCORING}", streams_results=True, folded="--unit"
)
def rescore(
    call: Call,
    format: Annotated[str, options.one_of("--format", ("kaldi", "moses"), "They differ in sign")],
    nbest: Annotated[str | None, Argument(help="An n-best list. Default: standard input.")] = None,
    models: Annotated[
        list[Path] | None,
        Option("--model", "-m", metavar="PATH", parser=options.path, help="Once for each model."),
    ] = None,
    scores: Annotated[
        Files, Option(metavar="FILE", help="The recogniser's log-probabilities: 'key value'.")
    ] = None,
    costs: Annotated[Files, Option(metavar="FILE", help="The same, negated. They add up.")] = None,
    references: Annotated[
        Files, Option(metavar="FILE", help="Fit the weights, and print the error rate.")
    ] = None,
    weights: Annotated[
        list[str] | None, Option("--weight", metavar="W", help="Once for each model.")
    ] = None,
    word_bonus: Annotated[Bound, Option(metavar="B", help="Added for each word.")] = None,
    unit: Annotated[str | None, options.one_of("--unit", ("word", "char"), "Of an error")] = None,
    best: Annotated[bool, Option("--best", help="Print each utterance's best words.")] = False,
    name: Annotated[
        list[str] | None, Option(metavar="NAME", help="Moses's feature. Default: NCELM0.")
    ] = None,
    log_z: options.LogZ = None,
    json: options.Json = False,
) -> None:
    """Rescore an n-best list for Kaldi or Moses.

    \b
      nce-lm rescore --format kaldi nbest --scores scores --references text
    """
    paths: Sequence[Path | None] = models or [None]
    if name and format == "kaldi":
        raise ConfigError("--name is a feature's name, and only --format moses has features.")
    layout = Kaldi() if format == "kaldi" else Moses.with_features(name, len(paths))
    if format == "moses" and (scores or costs):
        raise ConfigError(
            "a Moses list has the decoder's totals in it, so leave out --scores and --costs."
        )
    if len(references or ()) > 1:
        raise ConfigError("a word error rate has one reference. Give --references once.")
    if json and not references:
        raise ConfigError("--json prints the error rates, and needs --references.")
    files = scores or [], costs or [], references or []
    sources = [find_sources(names) for names in files]
    lists = find_sources(["-" if nbest is None else nbest])
    refuse_rereading(chain(lists, *sources))
    given = options.parse_numbers("--weight", weights)
    request = Request(sources[0], sources[1], sources[2], given, word_bonus, len(paths), unit)
    scorer = partial(MatchingCase, **_scoring(call, log_z))
    with _judging(call, lists, None, None, paths, scorer, log_z) as pipeline:
        assert isinstance(pipeline, Pipeline)
        if not (best or request.weighs):
            add_scores(pipeline, layout, write_out)
            return
        reranked = rerank(pipeline, layout, request)
    if json:
        print_result(reranked.figures | ({"best": reranked.best} if best else {}), True, "")
    elif best:
        write_out(reranked.best_lines())
        for line in _error_rates(reranked.figures) if references else ():
            log.info(line)
    elif references:
        print_result(None, False, "\n".join(_error_rates(reranked.figures)))
    else:
        write_out(reranked.weighed_lines())


def _error_rates(figures: dict[str, Any]) -> list[str]:
    weights = figures["weight"] if isinstance(figures["weight"], list) else [figures["weight"]]
    given = " ".join([*(f"--weight {x}" for x in weights), f"--word-bonus {figures['word_bonus']}"])
    unit = "word" if figures["unit"] == "word" else "character"
    size = f"{figures['words']:,} {unit}s in {figures['utterances']:,} utterances"
    return [
        f"{unit.title()} error rate on {size}",
        f"  before   {figures['wer_before']:7.2%}",
        f"  rescored {figures['wer']:7.2%}  with {given}",
        f"  oracle   {figures['wer_oracle']:7.2%}",
    ]


def _labeller(
    call: Call, model: Path | None, label: str | None, **others: object
) -> Labeller | None:
    """If the model is a classifier. The `others` are options that it has no use for."""
    labeller = labeller_at(model) if label is None else find_labeller(model)
    given = [flag for flag, value in _by_option(**others).items() if value]
    given += [
        x
        for x in ("--context", "--no-memory", "--no-oov-penalty")
        if OPTIONS[x].key in call.choices
    ]
    if labeller and given:
        raise ConfigError(
            f"{given[0]} is for language models, and {labeller.path} is a classifier. Leave it out."
        )
    if labeller:
        labeller.number_of(label)
    return labeller


@contextmanager
def _judging(
    call: Call,
    sources: Sequence[Source],
    labeller: Labeller | None,
    label: str | None,
    models: Sequence[Path | None],
    scorer: Callable[[Engine], Scorer],
    log_z: str | None,
    rejected: Path | None = None,
) -> Iterator[Pipeline | Labelling]:
    begin_reading(sources, rejected)
    if labeller:
        yield Labelling(
            sources, call.config.input, False, labeller, call.threads, labeller.number_of(label)
        )
    else:
        sums_words = log_z in ("exact", "shortlist")
        with open_pipeline(sources, call.config, models, scorer, sums_words) as pipeline:
            yield pipeline


def begin_reading(sources: Sequence[Source], rejected: Path | None = None) -> None:
    """Appending to an input would never end, and replacing one would lose it."""
    inputs = {identity(source.path or 0): source.name for source in sources}
    output, other = identity(1), rejected and identity(rejected)
    for file, name in ((output, "the output"), (other, "--rejected")):
        if file and file in inputs:
            raise ConfigError(f"{inputs[file]} is both an input and {name}. Write to a new file.")
    if output and output == other:
        raise ConfigError(f"{rejected} is both the output and --rejected. Name two files.")
    if sources[0].path is None and os.isatty(0):
        log.info("Reading lines from the keyboard. End with Ctrl-D.")


def _scoring(call: Call, log_z: str | None, leave_out: bool | None = False) -> dict[str, Any]:
    """A Scorer's arguments."""
    config = call.config
    history = {"context": config.model.context, "memory": config.model.memory is not False}
    return {
        "log_z": log_z,
        "oov_penalty": config.eval.oov_penalty,
        "leave_out": leave_out,
    } | history


def _by_option(**values: Any) -> dict[str, Any]:
    negated = {"oov_penalty": "no_oov_penalty", "memory": "no_memory"}
    return {
        f"--{negated.get(name, name).replace('_', '-')}": not value if name in negated else value
        for name, value in values.items()
    }


def _as_text(name: Path) -> Path:
    """For the figures alone: shard.jsonl.gz gives shard.jsonl.txt.gz."""
    if name.suffix.lower() in COMPRESSED:
        return name.with_suffix(f".txt{name.suffix}")
    return name.with_name(f"{name.name}.txt")


def _write_out(data: bytes) -> None:
    if data == b"PAR1" and os.isatty(1):
        raise ConfigError("the output is Parquet. Send it to a file with >, or add --out DIR.")
    write_out(data)


@contextmanager
def _opened(target: Target) -> Iterator[Write]:
    """Compressed as its name says."""
    path = target.path
    with target.writing() as draft, compressing(draft, path.suffix) as file:
        is_plain = path.suffix.lower() not in COMPRESSED
        yield partial(write_to, file, str(path)) if is_plain else file.write
