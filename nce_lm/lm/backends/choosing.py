"""Chooses a model's backend. That is the core wherever it serves, since torch is slow to start."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from nce_lm.config.kinds import MIXTURE
from nce_lm.config.schema import RuntimeConfig
from nce_lm.devices.gpus import may_use_gpu
from nce_lm.devices.limits import allowed_cores
from nce_lm.devices.ranks import NOT_DISTRIBUTED, RankInfo
from nce_lm.devices.tuning import tuned_for
from nce_lm.lm.backends.base import Backend, Compute
from nce_lm.lm.backends.compiled import CORE_ARCHITECTURES, CoreBackend
from nce_lm.lm.backends.kenlm import KenlmBackend
from nce_lm.lm.backends.mixture import MixtureBackend
from nce_lm.lm.backends.network import NetworkBackend
from nce_lm.lm.loading import load_model
from nce_lm.lm.model import KenlmModel, LanguageModel, Mixture, ScoringModel
from nce_lm.storage.layout import BEST
from nce_lm.storage.stored_model import StoredModel

# Up to this width, one core scores as fast as the one thread of Python that would feed a GPU. It
# was reasoned from the two speeds on a CPU, and has never been measured on a GPU.
_MAX_DIM_FOR_ONE_CORE = 256


def make_backend(model: ScoringModel, compute: Compute) -> Backend:
    """Return a backend for a single model or a mixture."""
    if isinstance(model, Mixture):
        return make_mixture_backend(model, compute)
    return make_network_backend(model, compute)


def make_network_backend(model: LanguageModel, compute: Compute) -> NetworkBackend:
    """Return a backend for a single model. Weights that do not fit are reported as damage.

    If the model `needs_torch`, then `compute` must have a runtime, as `open_compute` ensures.
    """
    runtime = compute.runtime
    uses_core = runtime is None or (
        model.config.model.arch in CORE_ARCHITECTURES
        and runtime.suits_core
        and runtime.precision == "fp32"
    )
    if uses_core:
        with model.source.reading(BEST):
            return CoreBackend(model, compute)
    from nce_lm.lm.backends.pytorch import TorchBackend

    with model.source.reading(BEST):
        return TorchBackend(model, compute)


def make_mixture_backend(mixture: Mixture, compute: Compute) -> MixtureBackend:
    """Return a backend for a mixture, in which each member has the backend that suits it."""
    backends: list[Backend | KenlmBackend] = []
    for member in mixture.members:
        if isinstance(member.model, KenlmModel):
            backends.append(KenlmBackend(member.model))
        else:
            backends.append(make_network_backend(member.model, compute))
    return MixtureBackend(mixture, compute, backends)


def needs_torch(stored: StoredModel, config: RuntimeConfig) -> bool:
    """Return whether torch must be started to run that model with those settings."""
    if stored.kind is MIXTURE:
        # A KenLM member has no architecture.
        architectures = {member["arch"] for member in stored.manifest["parts"]} - {None}
    else:
        architectures = {stored.config.model.arch}
    if not architectures.issubset(CORE_ARCHITECTURES):
        return True
    return config.precision == "bf16" or may_use_gpu(config.device)


def prefer_cpu_if_small(
    stored_models: Sequence[StoredModel], config: RuntimeConfig
) -> RuntimeConfig:
    """Turn the device "auto" into "cpu" if the core would outrun a GPU on all those models."""
    if config.device != "auto":
        return config
    on_cpu = replace(config, device="cpu")
    threads = config.threads or allowed_cores()
    for stored in stored_models:
        dim = stored.config.model.dim or 0
        is_too_wide = dim**2 > _MAX_DIM_FOR_ONE_CORE**2 * threads  # The work grows as dim².
        if is_too_wide or needs_torch(stored, on_cpu):
            return config
    return on_cpu


@contextmanager
def open_compute(
    stored_models: Sequence[StoredModel],
    config: RuntimeConfig,
    rank_info: RankInfo = NOT_DISTRIBUTED,
) -> Iterator[Compute]:
    """Tune the whole process for running those models, and start torch if any needs it."""
    allows_int8 = config.precision != "fp32"
    if rank_info.world_size > 1 or any(needs_torch(stored, config) for stored in stored_models):
        from nce_lm.devices.torch_setup import start_torch_runtime

        with start_torch_runtime(config, rank_info) as runtime:
            yield Compute(runtime.threads, runtime, allows_int8)
    else:
        threads = config.threads or allowed_cores()
        with tuned_for(threads):
            yield Compute(threads, None, allows_int8)


@contextmanager
def open_backends(
    stored_models: Sequence[StoredModel],
    config: RuntimeConfig,
    rank_info: RankInfo = NOT_DISTRIBUTED,
) -> Iterator[list[Backend]]:
    """Load the models, and yield their backends. It tunes the process, as `open_compute` does."""
    with open_compute(stored_models, config, rank_info) as compute:
        yield [make_backend(load_model(stored), compute) for stored in stored_models]
