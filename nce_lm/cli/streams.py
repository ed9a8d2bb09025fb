"""`score`, `filter` and `rescore`."""

import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from nce_lm.cli import options
from nce_lm.cli.options import READING, SCORING, Call, command
from nce_lm.cli.terminal import print_result, write_out, write_to
from nce_lm.engine.scoring import Engine, Scorer
from nce_lm.errors import ConfigError, cannot_write, log
from nce_lm.pipelines import score as scoring
from nce_lm.pipelines.filter import Criteria, filter_lines
from nce_lm.pipelines.nbest import Kaldi, MatchingCase, Moses, add_scores
from nce_lm.pipelines.rescore import Request, rerank
from nce_lm.pipelines.score import Pipeline, open_pipeline
from nce_lm.text.sources import Source, find_sources, refuse_rereading

FORMATS = "log10", "perplexity", "jsonl", "kenlm", "surprisal"
Bound = float | None
Files = list[str] | None


@command(f"{READING} {SCORING}", streams=True)
def score(
    call: Call,
    text: options.Texts = None,
    model: options.Model = None,
    format: Annotated[
        str | None, options.one_of("--format", FORMATS, "The first is the default")
    ] = None,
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
    format = format or ("jsonl" if json else "log10")
    if json and format != "jsonl":
        raise ConfigError(f"--json means --format jsonl, not {format}. Give only one.")
    if against and format in ("kenlm", "surprisal"):
        raise ConfigError(
            f"--against compares whole lines, and --format {format} lists one model's tokens. "
            "Choose log10, perplexity or jsonl."
        )
    if name is not None and not (name and call.config.input.field and format == "jsonl"):
        raise ConfigError(
            "--name is the key that is added to JSON records. It needs --field and "
            "--format jsonl, and cannot be empty."
        )
    if by and format != "surprisal":
        raise ConfigError("--by chooses the rows of a table. Add --format surprisal.")

    def scorer(engine: Engine) -> Scorer:
        way = log_z or (engine.careful_log_z if format == "surprisal" else None)
        return Scorer(engine, way, call.config.eval.oov_penalty, leave_out, not no_bos, not no_eos)

    with _pipeline(call, text, [model, *[against] * bool(against)], scorer) as pipeline:
        scoring.score(pipeline, format, name or "nce_lm", by or "token", write_out)


@command(f"{READING} {SCORING}", streams=True)
def filter(
    call: Call,
    text: options.Texts = None,
    model: options.Model = None,
    keep: Annotated[str | None, Option(metavar="30%", help="The best share of the lines.")] = None,
    max_perplexity: Annotated[Bound, Option(metavar="X", help="Drop lines above this.")] = None,
    min_perplexity: Annotated[
        Bound, Option(metavar="X", help="Drop lines below this, such as repetitive junk.")
    ] = None,
    against: options.Against = None,
    max_difference: Annotated[
        Bound, Option(metavar="X", help="With --against: 0 keeps what --model likes better.")
    ] = None,
    rejected: Annotated[
        Path | None, Option(metavar="FILE", parser=options.path, help="For the dropped lines.")
    ] = None,
    leave_out: options.LeaveOut = False,
    log_z: options.LogZ = None,
) -> None:
    """Pass on the lines that a model likes.

    \b
      nce-lm filter --field text --keep 30% crawl.jsonl.gz > clean.jsonl
    """
    bounds = min_perplexity, max_perplexity, max_difference
    criteria = Criteria.from_options(*bounds, keep, has_against=against is not None)
    if rejected == Path("-"):
        raise ConfigError("--rejected needs a file: standard output has the lines that are kept.")
    penalty = call.config.eval.oov_penalty
    scorer = partial(Scorer, log_z=log_z, oov_penalty=penalty, leaves_out=leave_out)
    with _pipeline(call, text, [model, *[against] * bool(against)], scorer, rejected) as pipeline:
        try:
            file = rejected.open("wb", buffering=0) if rejected else None
        except OSError as error:
            raise cannot_write(rejected, error) from None
        with file or nullcontext():
            reject = partial(write_to, file, str(rejected)) if file else None
            filter_lines(pipeline, criteria, write_out, reject)


@command(f"--encoding --errors {SCORING}", streams=True)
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
    refuse_rereading(chain(find_sources(["-" if nbest is None else nbest]), *sources))
    given = options.numbers("--weight", weights)
    request = Request(sources[0], sources[1], sources[2], given, word_bonus, len(paths))
    scorer = partial(MatchingCase, log_z=log_z, oov_penalty=call.config.eval.oov_penalty)
    with _pipeline(call, None if nbest is None else [nbest], paths, scorer) as pipeline:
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
    return [
        f"Word error rate on {figures['words']:,} words in {figures['utterances']:,} utterances",
        f"  before   {figures['wer_before']:7.2%}",
        f"  rescored {figures['wer']:7.2%}  with {given}",
        f"  oracle   {figures['wer_oracle']:7.2%}",
    ]


@contextmanager
def _pipeline(
    call: Call,
    texts: Sequence[str] | None,
    models: Sequence[Path | None],
    scorer: Callable[[Engine], Scorer],
    rejected: Path | None = None,
) -> Iterator[Pipeline]:
    sources = find_sources(texts or ["-"])
    _refuse_writing_to_inputs(sources, rejected)
    with open_pipeline(sources, call.config, models, scorer, call.progress) as pipeline:
        if not texts and os.isatty(0):
            log.info("Reading lines from the keyboard. End with Ctrl-D.")
        yield pipeline


def _refuse_writing_to_inputs(sources: Sequence[Source], rejected: Path | None) -> None:
    """Appending to an input would never end, and replacing one would lose it."""
    inputs = {_identity(source.path or 0): source.name for source in sources}
    output, other = _identity(1), rejected and _identity(rejected)
    for identity, name in ((output, "the output"), (other, "--rejected")):
        if identity and identity in inputs:
            raise ConfigError(
                f"{inputs[identity]} is both an input and {name}. Write to a new file."
            )
    if output and output == other:
        raise ConfigError(f"{rejected} is both the output and --rejected. Name two files.")


def _identity(file: Path | int) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.stat(file)  # noqa: PTH116
        if stat.S_ISREG(status.st_mode):
            return status.st_dev, status.st_ino
    return None
