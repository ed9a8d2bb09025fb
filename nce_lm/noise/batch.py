import torch
from torch import Tensor

from nce_lm.config.schema import NoiseConfig
from nce_lm.noise.base import Draws, Noise, Statistics, padded


class Batch(Noise):
    """The targets of the other sequences: unigram samples that cost no more rows.

    A token's own sequence is left out, or the model would learn not to repeat itself. It is left
    out by position: leaving out by word would change q.
    """

    def __init__(self, corpus: Statistics, config: NoiseConfig, device: torch.device) -> None:
        super().__init__(corpus, config, device)
        self._log_q = torch.from_numpy(corpus.unigram).log().to(device, torch.float32)

    def __call__(
        self, targets: Tensor, previous: Tensor | None, generator: torch.Generator | None
    ) -> Draws:
        if self.merges:
            words, columns = targets.unique(return_inverse=True)
        else:
            words = targets.flatten()
            columns = torch.arange(len(words), device=self.device).view_as(targets)
        own = torch.zeros(targets.shape[1], len(words), device=self.device)
        own.scatter_add_(1, columns.T, torch.ones(columns.T.shape, device=self.device))
        words, counts = padded(words, own.sum(0) - own)
        return Draws(words, self._log_q[words], self._log_q[targets], counts)
