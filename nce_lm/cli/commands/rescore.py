"""`nce-lm rescore`."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from nce_lm.api.loading import open_scorers
from nce_lm.base.errors import ConfigError, log
from nce_lm.cli import options, streams
from nce_lm.cli.command import Call, command
from nce_lm.cli.output import print_json, print_text, write_out
from nce_lm.cli.settings import SCORING
from nce_lm.io.files import find_sources, refuse_rereading
from nce_lm.pipelines.pipeline import LanguageModelPipeline

if TYPE_CHECKING:
    from nce_lm.pipelines.rescore.formats import ListFormat
    from nce_lm.pipelines.rescore.reranking import Reranked


@command(
    f"--context --no-memory --encoding --errors {SCORING}", streams_results=True, folded="--unit"
)
def rescore(
    call: Call,
    format: Annotated[
        str, options.one_of("--format", ("kaldi", "moses"), "The format of the list")
    ],
    nbest: Annotated[str | None, Argument(help="An n-best list. Default: standard input.")] = None,
    models: Annotated[
        list[Path] | None,
        Option(
            "--model",
            "-m",
            metavar="PATH",
            parser=options.path,
            help="A model; repeat it for several. Default: the latest run.",
        ),
    ] = None,
    scores: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="The recogniser's log-probabilities, as 'key value' lines."),
    ] = None,
    costs: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="Like --scores, but lower is better. All files are summed."),
    ] = None,
    references: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="Transcripts to fit the weights to and count errors by."),
    ] = None,
    weights: Annotated[
        list[str] | None,
        Option("--weight", metavar="W", help="A model's weight. Give one for each model."),
    ] = None,
    word_bonus: Annotated[
        float | None, Option(metavar="B", help="A bonus that is added to the score for each word.")
    ] = None,
    unit: Annotated[
        str | None, options.one_of("--unit", ("word", "char"), "The unit of the error rate")
    ] = None,
    best: Annotated[
        bool, Option("--best", help="Print only the best hypothesis of each utterance.")
    ] = False,
    names: Annotated[
        list[str] | None,
        Option(
            "--name", metavar="NAME", help="The feature's name in a Moses list. Default: NCELM0."
        ),
    ] = None,
    log_z: options.LogZ = None,
    json: options.Json = False,
) -> None:
    """Rescore an n-best list for Kaldi or Moses.

    \b
      nce-lm rescore --format kaldi nbest --scores scores --references text
    """
    from nce_lm.pipelines.rescore.letter_case import CaseMatchingScorer
    from nce_lm.pipelines.rescore.reranking import RerankRequest, rerank
    from nce_lm.pipelines.rescore.scoring import add_scores

    paths: Sequence[Path | None] = models or [None]
    list_format = _choose_format(format, names, len(paths), has_score_files=bool(scores or costs))
    if len(references or ()) > 1:
        raise ConfigError("a word error rate has one reference. Give --references once.")
    if json and not references:
        raise ConfigError("--json prints the error rates, and needs --references.")

    score_files = find_sources(scores or ())
    cost_files = find_sources(costs or ())
    reference_files = find_sources(references or ())
    sources = find_sources(["-" if nbest is None else nbest])
    refuse_rereading(chain(sources, score_files, cost_files, reference_files))
    model_weights = options.parse_numbers("--weight", weights)
    request = RerankRequest(
        score_files, cost_files, reference_files, model_weights, word_bonus, len(paths), unit
    )

    streams.check_before_reading(sources)
    config = call.config
    scoring = streams.scoring_options(call, log_z)
    with open_scorers(paths, config.runtime, scoring, scorer_class=CaseMatchingScorer) as scorers:
        pipeline = LanguageModelPipeline(sources, config.input, scorers[0], scorers[1:])
        if not (best or request.needs_totals):
            add_scores(pipeline, list_format, write_out)
            return
        reranked = rerank(pipeline, list_format, request)
    _print_reranked(reranked, wants_best=best, has_references=bool(references), as_json=json)


def _choose_format(
    format: str, feature_names: list[str] | None, num_models: int, has_score_files: bool
) -> "ListFormat":
    """Return the list's format. Raise ConfigError for an option that is only for the other one."""
    from nce_lm.pipelines.rescore.formats import Kaldi, Moses

    if format == "kaldi":
        if feature_names:
            raise ConfigError("--name is a feature's name, and only --format moses has features.")
        return Kaldi()
    moses = Moses.with_features(feature_names, num_models)
    if has_score_files:
        raise ConfigError(
            "a Moses list has the decoder's totals in it, so leave out --scores and --costs."
        )
    return moses


def _print_reranked(
    reranked: "Reranked", wants_best: bool, has_references: bool, as_json: bool
) -> None:
    if as_json:
        best = {"best": reranked.best} if wants_best else {}
        print_json(reranked.figures | best)
    elif wants_best:
        write_out(reranked.best_lines())
        if has_references:  # Standard output is taken, so the error rates go to the log.
            for line in _error_rates(reranked.figures):
                log.info(line)
    elif has_references:
        print_text("\n".join(_error_rates(reranked.figures)))
    else:
        write_out(reranked.lines_with_totals())


def _error_rates(figures: dict[str, Any]) -> list[str]:
    """Return the lines of a report of the error rates, with the options that give the new one."""
    weights = figures["weight"] if isinstance(figures["weight"], list) else [figures["weight"]]
    flags = [f"--weight {weight}" for weight in weights]
    flags.append(f"--word-bonus {figures['word_bonus']}")
    unit = "word" if figures["unit"] == "word" else "character"
    size = f"{figures['words']:,} {unit}s in {figures['utterances']:,} utterances"
    return [
        f"{unit.title()} error rate on {size}",
        f"  before   {figures['wer_before']:7.2%}",
        f"  rescored {figures['wer']:7.2%}  with {' '.join(flags)}",
        f"  oracle   {figures['wer_oracle']:7.2%}",
    ]
