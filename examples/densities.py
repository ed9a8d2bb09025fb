"""Estimates two continuous densities by NCE, with the normaliser as one more parameter.

The model is ln p(x) = ln p⁰(x; B) + c, where p⁰ is unnormalised. Maximum likelihood would have to
find c by integrating p⁰, but NCE learns it like any other parameter. These two cases are Gutmann
and Hyvärinen's. In both the right c has a closed form, so the estimate can be checked.

The data is x = A·s, for independent sources s and a mixing matrix A. B estimates the inverse of A.

python examples/densities.py                 # one estimate of each
python examples/densities.py --trials 30     # the error against N and the noise ratio; minutes
"""

import argparse
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Laplace, MultivariateNormal

from nce_lm import nce_loss

DIM = 3
MIXING = torch.tensor([[1.0, 0.4, 0.0], [-0.3, 1.5, 0.5], [0.2, -0.4, 0.8]], dtype=torch.float64)
# The noise is a Gaussian with the data's covariance times this, so that it covers the data's tails.
NOISE_COVARIANCE_FACTOR = 1.5


class Gaussian:
    """Gaussian sources: ln p⁰(x) = -½ xᵀΛx, with the precision Λ = BᵀB."""

    @staticmethod
    def sample(count: int) -> Tensor:
        return torch.randn(count, DIM, dtype=torch.float64) @ MIXING.T

    @staticmethod
    def unnormalised_log_prob(points: Tensor, unmixing: Tensor) -> Tensor:
        return -0.5 * (points @ unmixing.T).square().sum(-1)

    @staticmethod
    def exact_normaliser(unmixing: Tensor) -> Tensor:
        return unmixing.slogdet().logabsdet - DIM / 2 * math.log(2 * math.pi)

    @staticmethod
    def identifiable_part(unmixing: Tensor) -> Tensor:
        """Return Λ. The data cannot tell B from any rotation of B."""
        return unmixing.T @ unmixing


class Ica:
    """Laplace sources of unit variance: ln p⁰(x) = -√2 Σ |b · x|, over the rows b of B."""

    @staticmethod
    def sample(count: int) -> Tensor:
        return Laplace(0.0, 0.5**0.5).sample((count, DIM)).double() @ MIXING.T

    @staticmethod
    def unnormalised_log_prob(points: Tensor, unmixing: Tensor) -> Tensor:
        return -math.sqrt(2) * (points @ unmixing.T).abs().sum(-1)

    @staticmethod
    def exact_normaliser(unmixing: Tensor) -> Tensor:
        return unmixing.slogdet().logabsdet - DIM / 2 * math.log(2)

    @staticmethod
    def identifiable_part(unmixing: Tensor) -> Tensor:
        """Return B. The order and the signs of its rows are settled by the starting point."""
        return unmixing


Family = type[Gaussian] | type[Ica]


class Estimate(NamedTuple):
    unmixing: Tensor  # B
    normaliser: Tensor  # c


def fit_by_nce(family: Family, data: Tensor, noise_ratio: float) -> Estimate:
    """Learn B and c by telling the data from `noise_ratio` times as many noise points."""
    q = MultivariateNormal(data.new_zeros(DIM), NOISE_COVARIANCE_FACTOR * data.T.cov())
    noise = q.sample((round(noise_ratio * len(data)),))
    data_log_q = q.log_prob(data)
    noise_log_q = q.log_prob(noise)
    unmixing = torch.eye(DIM, dtype=data.dtype, requires_grad=True)
    normaliser = torch.zeros((), dtype=data.dtype, requires_grad=True)

    def loss() -> Tensor:
        data_scores = family.unnormalised_log_prob(data, unmixing) + normaliser
        noise_scores = family.unnormalised_log_prob(noise, unmixing) + normaliser
        # All the data shares one pool of noise, which is weighted to give the noise ratio.
        losses = nce_loss(
            data_scores, noise_scores, data_log_q, noise_log_q, noise_ratio=noise_ratio
        )
        return losses.mean()

    minimise(loss, unmixing, normaliser)
    return Estimate(unmixing.detach(), normaliser.detach())


def fit_by_likelihood(family: Family, data: Tensor) -> Estimate:
    """Learn B by maximum likelihood, which needs the closed form of c."""
    unmixing = torch.eye(DIM, dtype=data.dtype, requires_grad=True)

    def loss() -> Tensor:
        mean_score = family.unnormalised_log_prob(data, unmixing).mean()
        return -mean_score - family.exact_normaliser(unmixing)

    minimise(loss, unmixing)
    return Estimate(unmixing.detach(), family.exact_normaliser(unmixing.detach()))


def minimise(loss: Callable[[], Tensor], *parameters: Tensor) -> None:
    """Move the parameters, in place, to the minimum of the loss."""
    optimizer = torch.optim.LBFGS(parameters, max_iter=100, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        value = loss()
        value.backward()
        return value

    optimizer.step(closure)


def squared_error(family: Family, estimate: Estimate) -> float:
    truth = MIXING.inverse()
    matrix_error = family.identifiable_part(estimate.unmixing) - family.identifiable_part(truth)
    normaliser_error = estimate.normaliser - family.exact_normaliser(truth)
    return float(matrix_error.square().sum() + normaliser_error.square())


def print_error_table(family: Family, trials: int) -> None:
    """Print N times the error, for N data points. A column is flat if the error falls as 1 / N."""
    ratios = 0.5, 1, 10, 50
    ratio_headings = "".join(f"ratio {ratio}".rjust(11) for ratio in ratios)
    print(f"\n{family.__name__}: N times the mean squared error")
    print(f"{'N':>7}{ratio_headings}{'likelihood':>12}")
    for count in (500, 2000, 8000):
        errors = torch.zeros(len(ratios) + 1)
        for _ in range(trials):
            data = family.sample(count)
            estimates = [fit_by_nce(family, data, ratio) for ratio in ratios]
            estimates.append(fit_by_likelihood(family, data))
            errors += torch.tensor([squared_error(family, estimate) for estimate in estimates])
        print(f"{count:>7}" + "".join(f"{count * error / trials:>11.1f}" for error in errors))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=0, help="for each cell of the error tables")
    trials = parser.parse_args().trials
    torch.manual_seed(0)
    for family in (Gaussian, Ica):
        estimate = fit_by_nce(family, family.sample(50_000), noise_ratio=2.5)
        truth = family.exact_normaliser(MIXING.inverse())
        print(f"{family.__name__}: c = {estimate.normaliser:.4f}, truly {truth:.4f}")
    if trials:
        for family in (Gaussian, Ica):
            print_error_table(family, trials)


if __name__ == "__main__":
    main()
