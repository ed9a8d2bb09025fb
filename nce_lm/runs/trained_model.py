"""A language model together with the rules that it reads text by."""

from dataclasses import dataclass

import torch

from nce_lm.models.language_model import NETWORKS, LanguageModel
from nce_lm.runs.checkpoints import read_stored
from nce_lm.runs.counts import load_counts
from nce_lm.runs.folder import RunFolder
from nce_lm.runs.setup import Setup, read_setup


@dataclass(frozen=True)
class TrainedModel(Setup):
    model: LanguageModel

    @classmethod
    def load(cls, run: RunFolder, device: torch.device) -> "TrainedModel":
        """With the weights that did best on the held-out text."""
        setup = read_setup(run)
        config = setup.config.model
        with run.reading(run.config):
            for size in ["dim", "layers"] + ["span"] * bool(NETWORKS[config.arch].defaults.span):
                if getattr(config, size) is None:
                    raise ValueError(f"it has no model.{size}")
        with run.reading(run.best):
            model = LanguageModel(config, len(setup.vocabulary))
            model.load_weights(read_stored(run, run.best).arrays)
        if config.ngrams:
            model.use_counts(load_counts(run), setup.vocabulary.end_id, device)
        return cls(setup.config, setup.tokenizer, setup.vocabulary, model.to(device).eval())
