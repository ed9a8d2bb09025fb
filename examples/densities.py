"""Estimates two continuous densities, with the normaliser as one more parameter.

These are Gutmann and Hyvärinen's cases: the right normaliser is known, and NCE never integrates.

python examples/densities.py                 # one estimate of each
python examples/densities.py --trials 30     # the error against N and the noise ratio; minutes
"""

import argparse
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributions import Laplace, MultivariateNormal

from nce_lm import nce_loss

SIZE = 3
MIXING = torch.tensor([[1.0, 0.4, 0.0], [-0.3, 1.5, 0.5], [0.2, -0.4, 0.8]], dtype=torch.float64)


class Gaussian:
    """ln p⁰(x) = -½ xᵀΛx, with the precision Λ = BᵀB."""

    @staticmethod
    def sample(count: int) -> Tensor:
        return torch.randn(count, SIZE, dtype=torch.float64) @ MIXING.T

    @staticmethod
    def unnormalised(x: Tensor, unmixing: Tensor) -> Tensor:
        return -0.5 * (x @ unmixing.T).square().sum(-1)

    @staticmethod
    def normaliser(unmixing: Tensor) -> Tensor:
        return unmixing.slogdet()[1] - SIZE / 2 * math.log(2 * math.pi)

    @staticmethod
    def identifiable(unmixing: Tensor) -> Tensor:
        return unmixing.T @ unmixing


class Ica:
    """Mixed Laplace sources of unit variance: ln p⁰(x) = -√2 Σ |b · x| over the rows b of B."""

    @staticmethod
    def sample(count: int) -> Tensor:
        return Laplace(0.0, 0.5**0.5).sample((count, SIZE)).double() @ MIXING.T

    @staticmethod
    def unnormalised(x: Tensor, unmixing: Tensor) -> Tensor:
        return -math.sqrt(2) * (x @ unmixing.T).abs().sum(-1)

    @staticmethod
    def normaliser(unmixing: Tensor) -> Tensor:
        return unmixing.slogdet()[1] - SIZE / 2 * math.log(2)

    @staticmethod
    def identifiable(unmixing: Tensor) -> Tensor:
        return unmixing  # up to order and sign, which the starting point settles


Family = type[Gaussian] | type[Ica]


def by_nce(family: Family, data: Tensor, noise_ratio: float) -> tuple[Tensor, Tensor]:
    """B and the normaliser c. The noise is a Gaussian a little wider than the data."""
    q = MultivariateNormal(data.new_zeros(SIZE), 1.5 * data.T.cov())
    noise = q.sample((round(noise_ratio * len(data)),))
    data_log_q, noise_log_q = q.log_prob(data), q.log_prob(noise)
    unmixing, c = data.new_ones(SIZE).diag().requires_grad_(), data.new_zeros(()).requires_grad_()

    def loss() -> Tensor:
        scores = (family.unnormalised(x, unmixing) + c for x in (data, noise))
        return nce_loss(*scores, data_log_q, noise_log_q, noise_ratio=noise_ratio).mean()

    minimise(loss, unmixing, c)
    return unmixing.detach(), c.detach()


def by_likelihood(family: Family, data: Tensor) -> tuple[Tensor, Tensor]:
    unmixing = data.new_ones(SIZE).diag().requires_grad_()
    minimise(
        lambda: -family.unnormalised(data, unmixing).mean() - family.normaliser(unmixing), unmixing
    )
    return unmixing.detach(), family.normaliser(unmixing.detach())


def minimise(loss: Callable[[], Tensor], *parameters: Tensor) -> None:
    optimizer = torch.optim.LBFGS(parameters, max_iter=100, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        (value := loss()).backward()
        return value

    optimizer.step(closure)


def squared_error(family: Family, unmixing: Tensor, c: Tensor) -> float:
    truth = MIXING.inverse()
    errors = family.identifiable(unmixing) - family.identifiable(truth)
    return float(errors.square().sum() + (c - family.normaliser(truth)).square())


def show_errors(family: Family, trials: int) -> None:
    """N times the error is flat if the error falls as 1/N."""
    ratios = 0.5, 1, 10, 50
    print(f"\n{family.__name__}: N times the mean squared error")
    print(f"{'N':>7}" + "".join(f"{f'ratio {r}':>11}" for r in ratios) + f"{'likelihood':>12}")
    for count in (500, 2000, 8000):
        errors = torch.zeros(len(ratios) + 1)
        for _ in range(trials):
            data = family.sample(count)
            fits = [*(by_nce(family, data, ratio) for ratio in ratios), by_likelihood(family, data)]
            errors += torch.tensor([squared_error(family, *fit) for fit in fits])
        print(f"{count:>7}" + "".join(f"{count * error / trials:>11.1f}" for error in errors))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=0, help="for each cell of the error tables")
    trials = parser.parse_args().trials
    torch.manual_seed(0)
    for family in (Gaussian, Ica):
        _, c = by_nce(family, family.sample(50_000), noise_ratio=2.5)
        print(f"{family.__name__}: c = {c:.4f}, truly {family.normaliser(MIXING.inverse()):.4f}")
    for family in (Gaussian, Ica) if trials else ():
        show_errors(family, trials)


if __name__ == "__main__":
    main()
