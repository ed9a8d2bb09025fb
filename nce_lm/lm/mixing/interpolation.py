"""`nce-lm interpolate`: loads some models, fits their mixture weights, and stores the mixture."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from nce_lm.base.errors import ConfigError
from nce_lm.base.names import option
from nce_lm.config.schema import Config
from nce_lm.io.files import Source, describe_sources
from nce_lm.io.whole_files import read_evaluation_text
from nce_lm.lm.backends.choosing import open_compute
from nce_lm.lm.mixing.compatibility import choose_common_tokenizer
from nce_lm.lm.mixing.members import MemberFiles
from nce_lm.lm.mixing.storing import (
    finish_mixture,
    refuse_unsafe_target,
    write_mixture_files,
    writing_to,
)
from nce_lm.lm.mixing.weights import fit_and_evaluate, normalise_weights
from nce_lm.lm.model import Member, Mixture, joint_vocabulary
from nce_lm.storage.run_folder import RunFolder

# Of a longer text, a sample of this size is used and stored. It is taken from this many places.
_MAX_SAMPLE_BYTES = 400_000
_SAMPLE_BLOCKS = 100


def interpolate(
    paths: Sequence[Path],
    out: Path,
    *,
    valid: Sequence[Source],
    weights: Sequence[float] | None,
    config: Config,
    overwrite: bool,
) -> dict[str, Any]:
    """Store a mixture of the models at those paths in the folder `out`, and return its report.

    The mixture is evaluated on the `valid` text, if there is one. Without `weights`, they are
    fitted to that text. Of `config`, only `input`, `eval` and `runtime` count.
    """
    initial_weights = _initial_weights(len(paths), weights, has_text=bool(valid))
    refuse_unsafe_target(out, paths, valid, overwrite)
    members = MemberFiles(paths)
    # The new mixture is written beside any earlier one, and replaces it only when it is whole.
    folder = RunFolder(out, is_next=True)
    with open_compute(members.stored_models, config.runtime) as compute, ExitStack() as stack:
        with members.ensuring_unchanged():
            mixture = _load_as_mixture(members, initial_weights, config, folder)
            held_out = {}
            figures: dict[str, Any] = {}
            if valid:
                text = read_evaluation_text(valid, config.input, mixture.config.text)
                sample = stack.enter_context(text).sample(_MAX_SAMPLE_BYTES, _SAMPLE_BLOCKS)
                held_out["valid"] = sample
                mixture, figures = fit_and_evaluate(
                    mixture, compute, sample, describe_sources(valid), keeps_weights=bool(weights)
                )
            made_from = [*members.files(), *(source.origin for source in valid)]
            writer = stack.enter_context(writing_to(folder, made_from))
            write_mixture_files(writer, mixture, paths, held_out, made_from)
        return finish_mixture(writer, mixture, figures)


def _initial_weights(
    num_members: int, given: Sequence[float] | None, has_text: bool
) -> list[float]:
    """Return the weights that the user gave, or equal ones that are yet to be fitted."""
    if num_members < 2:
        raise ConfigError("a mixture needs two models or more.")
    if given:
        return normalise_weights(given, num_members)
    if not has_text:
        raise ConfigError(
            f"give text to fit the weights to as {option('--valid')}, or give them as "
            f"{option('--weights')}."
        )
    return [1 / num_members] * num_members


def _load_as_mixture(
    members: MemberFiles, weights: Sequence[float], config: Config, folder: RunFolder
) -> Mixture:
    """Return the mixture just as it will be loaded from `folder`, once it is stored there."""
    models_by_path = members.load()
    models = [models_by_path[path] for path in members.paths]
    tokenizer = choose_common_tokenizer(models_by_path)
    vocabulary = joint_vocabulary(models, tokenizer.unk)
    return Mixture(
        source=folder,
        config=Config(text=tokenizer.config, eval=config.eval),
        tokenizer=tokenizer,
        vocabulary=replace(vocabulary, accepts_variants=tokenizer.config.normalise),
        members=[Member(model, weight) for model, weight in zip(models, weights, strict=True)],
    )
