"""Works out what each of a filter's models is to keep.

The nth `--where` belongs to the nth model, and a lone model takes them all. `--keep` and
`--buckets` go by the last model. That one may do without a `--where`, and then takes `--by`,
`--label`, `--min` and `--max`.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nce_lm.base.errors import ConfigError, suggest_name
from nce_lm.cli.streams import ChosenModel, choose_model
from nce_lm.lm.scoring.filter_measures import DEFAULT_MEASURE
from nce_lm.pipelines.filter.conditions import Condition, parse_condition
from nce_lm.pipelines.filter.criteria import PROBABILITY, SCORE, Criteria
from nce_lm.pipelines.measures import MEASURE_NAMES


class RankingOptions(NamedTuple):
    """The options that apply to a filter's last model."""

    by: str | None = None
    label: str | None = None
    bounds: tuple[float | None, float | None] = (None, None)  # `--min` and `--max`
    keep: str | None = None
    buckets: int | None = None
    has_against: bool = False


def choose_models_and_criteria(
    paths: Sequence[Path | None], spellings: Sequence[str], options: RankingOptions
) -> tuple[list[ChosenModel], list[Criteria]]:
    """Return the filter's models, with the criteria of each. Raise ConfigError if they are unclear.

    `spellings` are the values of `--where`.
    """
    conditions = [parse_condition(spelling) for spelling in spellings]
    if len(set(paths)) == 1:
        paths = [paths[0]] * (max(len(conditions), len(paths)) if conditions else 1)
    _refuse_unpaired(len(paths), len(conditions), options)

    has_label = options.label is not None
    models_by_path = {
        path: choose_model(path, has_label and path == paths[-1]) for path in dict.fromkeys(paths)
    }
    models = []
    criteria = []
    for index, path in enumerate(paths):
        model = models_by_path[path]
        ranking = options if index == len(paths) - 1 else RankingOptions()
        condition = conditions[index] if index < len(conditions) else None
        if condition:
            ranking = _with_condition(ranking, condition, model)
        models.append(model._replace(label=ranking.label))
        criteria.append(_make_criteria(ranking, condition, model))
    return models, criteria


def _refuse_unpaired(num_models: int, num_conditions: int, options: RankingOptions) -> None:
    has_bound = options.bounds != (None, None)
    is_last_ranked = has_bound or options.keep is not None or options.buckets is not None
    is_last_without = num_conditions == num_models - 1 and (is_last_ranked or num_models == 1)
    if num_conditions != num_models and not is_last_without:
        raise ConfigError(
            f"there are {num_models} models, and each needs its own --where, as in -m languages "
            "--where 'en>=0.8' -m quality --where 'score>=3'."
        )
    if num_conditions == num_models and (has_bound or options.by or options.label is not None):
        raise ConfigError(
            "--where takes the place of --by, --label, --min and --max. Leave those out."
        )


def _with_condition(
    options: RankingOptions, condition: Condition, model: ChosenModel
) -> RankingOptions:
    """Return the options that say the same as the condition does of that model."""
    options = options._replace(bounds=condition.bounds)
    if model.needs_label:
        return options._replace(label=condition.name)
    names = (SCORE,) if model.classifier else MEASURE_NAMES
    if condition.name not in names:
        kind = "a scorer" if model.classifier else "a language model"
        raise ConfigError(
            f"--where {condition.spelling} is for {model.path or 'the latest run'}, which is "
            f"{kind} and has no {condition.name!r}. {suggest_name(condition.name, names)}"
        )
    return options if model.classifier else options._replace(by=condition.name)


def _make_criteria(
    options: RankingOptions, condition: Condition | None, model: ChosenModel
) -> Criteria:
    if model.classifier and options.by:
        raise ConfigError(
            f"--by is for language models, and {model.classifier.path} is a classifier. "
            "Leave it out."
        )
    if model.classifier:
        by = PROBABILITY if model.needs_label else SCORE
    else:
        by = options.by or DEFAULT_MEASURE
    spelling = condition.spelling if condition else None
    return Criteria.from_options(
        by, options.has_against, options.bounds, options.keep, options.buckets, spelling
    )
