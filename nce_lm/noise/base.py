from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from nce_lm.config.schema import NoiseConfig

# Merged noise is padded to a multiple of this, because oneDNN builds a kernel for each shape.
_COLUMN_MULTIPLE = 16


@dataclass(frozen=True)
class Statistics:
    """What noise may know of the corpus."""

    unigram: NDArray[np.float64]
    ids: NDArray[np.int32] | None = None


class Draws(NamedTuple):
    """The noise for a batch of targets."""

    words: Tensor  # [columns] if the targets share them, or else [*targets.shape, columns]
    log_q: Tensor  # of the words
    target_log_q: Tensor
    counts: Tensor | None = None  # how many draws each column stands for, if not one


class Noise(ABC):
    """A distribution q over the vocabulary, positive everywhere, that draws on its device."""

    def __init__(self, corpus: Statistics, config: NoiseConfig, device: torch.device) -> None:
        self.size = len(corpus.unigram)
        self.config = config
        self.device = device
        # Merging repeated words saves work, but its shapes would make an accelerator wait.
        self.merges = device.type == "cpu"

    @abstractmethod
    def __call__(
        self, targets: Tensor, previous: Tensor | None, generator: torch.Generator | None
    ) -> Draws:
        """`previous` is the word before each target. In training both are [window, sequences]."""

    def _uniform(self, shape: tuple[int, ...], generator: torch.Generator | None) -> Tensor:
        """In [0, 1), in fp64: fp32 cannot tell the words of a large vocabulary apart."""
        return torch.rand(shape, generator=generator, dtype=torch.float64, device=self.device)


class ContextFree(Noise):
    """The same q after every history, so a batch can share its draws."""

    def __init__(self, corpus: Statistics, config: NoiseConfig, device: torch.device) -> None:
        super().__init__(corpus, config, device)
        self.probabilities = self._probabilities(corpus)
        self.log_probabilities = np.log(self.probabilities)
        self.log_q = torch.from_numpy(self.log_probabilities).to(device, torch.float32)

    def __call__(
        self, targets: Tensor, previous: Tensor | None, generator: torch.Generator | None
    ) -> Draws:
        assert self.config.samples
        each = () if self.config.shared else targets.shape
        words, counts = self.draw((*each, self.config.samples), generator), None
        if self.config.shared and self.merges:
            words, counts = padded(*words.unique(return_counts=True))
        return Draws(words, self.log_q[words], self.log_q[targets], counts)

    @abstractmethod
    def draw(self, shape: tuple[int, ...], generator: torch.Generator | None) -> Tensor:
        """Independent words."""

    @abstractmethod
    def _probabilities(self, corpus: Statistics) -> NDArray[np.float64]: ...


def padded(words: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Merged words and their counts. The padding repeats a word, with a count of zero."""
    padding = -len(words) % _COLUMN_MULTIPLE
    words = torch.cat([words, words[:1].expand(padding)])
    return words, functional.pad(counts.float(), (0, padding))
