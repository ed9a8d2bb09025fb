"""Turns what is stored into an engine, with torch only where it is needed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from nce_lm.base.system import ALONE, Place, allowed_cores, may_use_gpu, tuned_for
from nce_lm.config.kinds import MIXTURE
from nce_lm.config.schema import RuntimeConfig
from nce_lm.lm.backends.base import Parts
from nce_lm.lm.backends.compiled import ARCHITECTURES
from nce_lm.lm.backends.mixture import MixedEngine
from nce_lm.lm.scoring.scorer import Engine
from nce_lm.storage.stored_model import StoredModel

if TYPE_CHECKING:
    from nce_lm.devices.runtime import Runtime

_WIDTH_FOR_A_CORE = 256  # reasoned from the two speeds on a CPU, and never measured on a GPU


def engine_of(
    run: StoredModel, config: RuntimeConfig, threads: int, runtime: "Runtime | None" = None
) -> Engine:
    how = threads, runtime, config.precision == "fp32"
    if run.kind is MIXTURE:
        return MixedEngine(run, Parts(run.config.model, run.vocabulary, {}), *how)
    return Engine(run, Parts.of(run), *how)


def for_quick_scoring(runs: Sequence[StoredModel], config: RuntimeConfig) -> RuntimeConfig:
    """With the CPU for `auto` where the core outruns the one thread that would feed a GPU."""
    on_cpu, threads = replace(config, device="cpu"), config.threads or allowed_cores()
    is_light = all(
        not needs_torch(x, on_cpu)
        and (x.config.model.dim or 0) ** 2 <= _WIDTH_FOR_A_CORE**2 * threads
        for x in runs
    )
    return on_cpu if config.device == "auto" and is_light else config


def needs_torch(run: StoredModel, config: RuntimeConfig) -> bool:
    networks = [part["arch"] for part in run.manifest.get("parts", ())] or [run.config.model.arch]
    return (
        any(arch and arch not in ARCHITECTURES for arch in networks)
        or config.precision == "bf16"
        or may_use_gpu(config.device)
    )


@contextmanager
def engines(
    runs: Sequence[StoredModel], config: RuntimeConfig, place: Place = ALONE
) -> Iterator[list[Engine]]:
    """For a whole command, which may tune the process."""
    if place.ranks > 1 or any(needs_torch(run, config) for run in runs):
        from nce_lm.devices.runtime import running

        with running(config, place) as runtime:
            yield [engine_of(run, config, runtime.threads, runtime) for run in runs]
    else:
        with tuned_for(threads := config.threads or allowed_cores()):
            yield [engine_of(run, config, threads) for run in runs]
