"""A model together with the rules that it reads text by, stored in and loaded from a run folder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from nce_lm import __version__
from nce_lm.config import loading
from nce_lm.config.schema import Config
from nce_lm.corpus.clean_text import CleanText
from nce_lm.corpus.reading.reader import name_of
from nce_lm.corpus.reading.sources import Source
from nce_lm.corpus.tokenizers import Tokenizer, make_tokenizer, needs_definition
from nce_lm.corpus.vocabulary import Vocabulary
from nce_lm.errors import ConfigError, NceLmError
from nce_lm.files import write_text
from nce_lm.models.language_model import NETWORKS, LanguageModel
from nce_lm.runs.checkpoints import load_checkpoint
from nce_lm.runs.folder import RunFolder


@dataclass(frozen=True)
class TrainedModel:
    config: Config
    tokenizer: Tokenizer
    vocabulary: Vocabulary
    model: LanguageModel

    def begin_run(
        self,
        run: RunFolder,
        corpus_key: str,
        sources: Sequence[Source],
        texts: Mapping[str, CleanText],
    ) -> None:
        """Writes everything but the weights."""
        facts = {
            "written_by": __version__,
            "corpus": corpus_key,
            "sources": name_of(sources),
            "folded": self.vocabulary.folded,
        }
        files = {run.vocabulary: self.vocabulary.table()}
        if self.tokenizer.definition:
            files[run.tokenizer] = self.tokenizer.definition
        run.begin(facts, files, texts)
        write_text(run.config, loading.dump(self.config))

    @classmethod
    def load(cls, run: RunFolder, device: torch.device) -> "TrainedModel":
        """With the weights that did best on the held-out text."""
        manifest = run.read_manifest()
        with run.reading(run.manifest):
            folded = int(manifest["folded"])
        if not run.best.exists() and not run.report.exists():
            raise NceLmError(f"{run.path} has no checkpoint yet. Wait for one, or train again.")
        with run.reading(run.config):
            try:
                config = loading.read(run.config)
            except ConfigError as error:
                raise ValueError(error) from None
            sizes = ["dim", "layers"] + ["span"] * bool(NETWORKS[config.model.arch].defaults.span)
            for size in sizes:
                if getattr(config.model, size) is None:
                    raise ValueError(f"it has no model.{size}")
        definition = run.read_checked(run.tokenizer) if needs_definition(config.text) else None
        tokenizer = make_tokenizer(config.text, definition)
        vocabulary = Vocabulary.from_table(run.read_checked(run.vocabulary), tokenizer.unk, folded)
        if tokenizer.unk not in vocabulary.words:
            raise NceLmError(f"{run.config} has been changed: put text.unk back as it was.")
        with run.reading(run.best):
            model = LanguageModel(config.model, len(vocabulary))
            load_checkpoint(model, run.best)
        return cls(config, tokenizer, vocabulary, model.to(device).eval())
