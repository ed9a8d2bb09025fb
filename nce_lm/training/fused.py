"""The training step in the core, for the usual model on a CPU. `Step` is its reference."""

import numpy as np
import torch
from torch import Tensor

from nce_lm import core
from nce_lm.arrays import Array, Ids
from nce_lm.config.schema import Config
from nce_lm.corpus.encoding import Tokens
from nce_lm.devices.runtime import Runtime
from nce_lm.ngrams.trie import Trie
from nce_lm.nn.noise import NOISES, ContextFree
from nce_lm.training.step import LEAST_RELIANCE, Step, counted_of

_FEWEST_SEQUENCES = 4  # in a share. Fewer would spend their time on reading the weights
# Both in the core's order.
OBJECTIVES = "ranking", "binary", "sampled-softmax"
PARAMETERS = """
    network.layers.0.input_weight network.layers.0.hidden_weight network.layers.0.bias
    network.projection.weight network.projection.bias gamma
    gate.of_counts.weight gate.of_counts.bias gate.of_hidden.weight
    gate.output.weight gate.output.bias
"""


def can_fuse(config: Config, runtime: Runtime) -> bool:
    """Settings that are still open count as the plan will settle them."""
    model, noise = config.model, config.noise
    return (
        runtime.suits_core
        and (runtime.precision == "fp32" or core.HAS_FAST_BF16)
        and (model.arch, model.layers or 1, (model.dim or 0) % core.LINE) == ("lstm", 1, 0)
        and config.objective.name in OBJECTIVES
        and issubclass(NOISES[noise.name], ContextFree)
        and noise.shared is not False
    )


def shares_of(plan: Config, threads: int) -> int:
    return max(min(threads, (plan.train.sequences or 0) // _FEWEST_SEQUENCES), 1)


class FusedStep:
    """It works on the plain step's own weights, optimizers and state, so that a checkpoint is the
    same from either. Nothing else may change the weights meanwhile.
    """

    def __init__(self, step: Step, plan: Config, corpus: Ids, counts: Trie | None) -> None:
        assert isinstance(step.noise, ContextFree)
        model, objective, train = step.model, plan.objective, plan.train
        self._step, self._noise, self._plan = step, step.noise, plan
        adam = step.dense
        names, weights = zip(*model.named_parameters(), strict=True)
        dense = dict(zip(names, zip(weights, adam.means, adam.squares, strict=True), strict=True))
        zeros = torch.zeros(2, 1, train.sequences or 0, plan.model.dim or 0)
        step.state = tuple(x.float().contiguous().clone() for x in step.state or zeros)
        self._trainer = core.Trainer(
            parameters=[[*map(_array, dense[x])] for x in PARAMETERS.split() if x in dense],
            tables=[(_array(x.table), _array(x.rows)) for x in step.rows],
            outputs=_array(step.state[0]),
            cells=_array(step.state[1]),
            log_unigram=_array(model.log_unigram),
            log_q=_array(step.noise.log_q),
            dim=plan.model.dim,
            window=train.window,
            sequences=train.sequences,
            samples=plan.noise.samples,
            shares=shares_of(plan, step.runtime.threads),
            objective=OBJECTIVES.index(objective.name),
            learns_gamma=model.gamma.requires_grad,
            in_bf16=step.runtime.precision == "bf16",
            noise_ratio=objective.noise_ratio or plan.noise.samples,
            log_z_penalty=objective.log_z_penalty,
            activation_penalty=step.activation_penalty or 0,
            least_reliance=LEAST_RELIANCE,
            input_dropout=plan.model.dropouts[0],
            dropout=plan.model.dropouts[1],
            counts=counted_of(corpus, counts, plan),
        )

    def __call__(self, batch: Tokens, rate_factor: float) -> Tensor:
        """As `Step`'s, but it looks the counts up itself."""
        step, trainer, seed = self._step, self._trainer, 0
        if any(self._plan.model.dropouts):
            seed = int(torch.randint(2**31, (), generator=step.generator))
        noise = _array(self._noise.draw((self._plan.noise.samples or 0,), step.generator).long())
        rate, steps = (adam := step.dense).advance(step.rates[0] * rate_factor)
        mean_bias, square_bias = (1 - beta**steps for beta in adam.betas)
        decays = [rows.advance(step.rates[1] * rate_factor)[-1] for rows in step.rows]
        loss = trainer.step(
            **batch._asdict() | {"starts": batch.starts.view(np.uint8)},
            noise=noise,
            seed=seed,
            mean_rate=1 - adam.betas[0],
            square_rate=1 - adam.betas[1],
            shrinking=1 - rate * adam.weight_decay,
            dense_rate=rate * square_bias**0.5 / mean_bias,
            dense_epsilon=adam.epsilon * square_bias**0.5,
            row_memory=step.rows[0].beta,
            row_rate=step.rates[1] * rate_factor,
            row_epsilon=step.rows[0].epsilon,
            decay_due=decays[-1],
        )
        return torch.tensor(loss)


def _array(tensor: Tensor) -> Array:
    """The same memory."""
    return tensor.detach().numpy()
