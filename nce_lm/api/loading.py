"""From a path to a model that is ready to compute.

A language model is loaded in one of two ways. A Python call loads it as a guest, and changes
nothing in the process. A command opens it for the length of a `with` block, in which the process is
tuned for it and any other ranks of the job are joined.

The classifier's modules are imported only where one is loaded, so that they delay no other model.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING

from nce_lm.api.process import borrowing_torch, default_threads
from nce_lm.base.errors import ConfigError
from nce_lm.config.kinds import CLASSIFIER
from nce_lm.config.schema import RuntimeConfig
from nce_lm.devices.ranks import NOT_DISTRIBUTED, RankInfo
from nce_lm.lm.backends.base import Backend, Compute
from nce_lm.lm.backends.choosing import (
    make_backend,
    needs_torch,
    open_backends,
    prefer_cpu_if_small,
)
from nce_lm.lm.backends.log_z import careful_log_z
from nce_lm.lm.loading import load_model
from nce_lm.lm.scoring.options import ScoringOptions
from nce_lm.lm.scoring.scorer import Scorer
from nce_lm.storage.finding import find_language_model, find_stored
from nce_lm.storage.stored_model import StoredModel

if TYPE_CHECKING:
    from nce_lm.classifier.model import ClassifierModel


def load_as_guest(stored: StoredModel, config: RuntimeConfig) -> Backend:
    """Load a language model for a Python program. torch is imported only if it is needed."""
    model = load_model(stored)
    threads = config.threads or default_threads()
    compute = Compute(threads, allows_int8=config.precision != "fp32")
    if not needs_torch(stored, config):
        return make_backend(model, compute)
    from nce_lm.devices.torch_setup import choose_runtime

    runtime = choose_runtime(replace(config, threads=threads))
    with borrowing_torch(runtime, config.threads):
        return make_backend(model, compute._replace(runtime=runtime))


def find_language_models(paths: Sequence[Path | None]) -> list[StoredModel]:
    """Return the stored model at each path, where None means the latest run. All must differ."""
    models = [find_language_model(path) for path in paths]
    for first, second in combinations(models, 2):
        if first.path.samefile(second.path):
            raise ConfigError(f"{second.path} is given twice. Name two different models.")
    return models


@contextmanager
def open_for_command(
    models: Sequence[StoredModel],
    config: RuntimeConfig,
    *,
    rank_info: RankInfo = NOT_DISTRIBUTED,
    is_light_work: bool = False,
) -> Iterator[list[Backend]]:
    """Load language models for a command, and tune the process for them inside the block.

    Light work does not sum over the vocabulary for every token of a long text. A small model does
    that faster on the CPU than on a GPU, so the device `auto` then means the CPU.
    """
    if is_light_work:
        config = prefer_cpu_if_small(models, config)
    with open_backends(models, config, rank_info) as backends:
        yield backends


@contextmanager
def open_scorers(
    paths: Sequence[Path | None],
    config: RuntimeConfig,
    options: ScoringOptions,
    *,
    shows_tokens: bool = False,
    scorer_class: type[Scorer] = Scorer,
) -> Iterator[list[Scorer]]:
    """Load the language models at those paths for a command, and yield a scorer for each.

    If the command `shows_tokens`, each token's own figure matters. Then ln Z is by default found by
    a sum over words, and not estimated.
    """
    wants_careful_log_z = shows_tokens and options.log_z is None
    sums_words = wants_careful_log_z or options.log_z in ("exact", "shortlist")
    models = find_language_models(paths)
    with open_for_command(models, config, is_light_work=not sums_words) as backends:
        scorers = []
        for backend in backends:
            log_z = careful_log_z(backend.model) if wants_careful_log_z else options.log_z
            scorers.append(scorer_class(backend, options._replace(log_z=log_z)))
        yield scorers


def open_classifier(path: Path | None) -> "ClassifierModel":
    """Load a run, an exported file or fastText's model. With no path, load the latest run."""
    from nce_lm.classifier.loading import find_classifier

    return find_classifier(path)


def open_if_classifier(path: Path | None) -> "ClassifierModel | None":
    """Load the classifier at that path. Return None for another kind of model, or for no path."""
    if path is None or (path.is_dir() and find_stored(path).kind is not CLASSIFIER):
        return None
    from nce_lm.classifier.loading import load_if_classifier

    return load_if_classifier(path)
