"""The part of a run that is fixed before training: its settings, and how it reads text."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nce_lm import __version__
from nce_lm.config import loading
from nce_lm.config.kinds import KINDS, LANGUAGE_MODEL, Kind
from nce_lm.config.schema import Config
from nce_lm.config.settings import settled
from nce_lm.corpus.clean_text import CleanText
from nce_lm.corpus.tokenizers import Tokenizer, make_tokenizer, needs_definition
from nce_lm.corpus.vocabulary import Vocabulary
from nce_lm.errors import ConfigError, NceLmError
from nce_lm.files import write_text
from nce_lm.runs.folder import RunFolder


@dataclass(frozen=True)
class Setup:
    config: Config
    tokenizer: Tokenizer
    vocabulary: Vocabulary

    def begin_run(
        self, run: RunFolder, kind: Kind, facts: dict[str, Any], texts: Mapping[str, CleanText]
    ) -> None:
        """Writes everything but the weights."""
        own = {"kind": kind.name, "written_by": __version__, "folded": self.vocabulary.folded}
        files = {run.vocabulary: self.vocabulary.table()}
        if self.tokenizer.definition:
            files[run.tokenizer] = self.tokenizer.definition
        with run.writing("the run"):
            run.begin(own | facts, files, texts)
            write_text(run.config, loading.dump(self.config, kind))

    def describe(self, run: RunFolder) -> dict[str, Any]:
        """The report, and what holds even for a run that has none yet."""
        manifest, report = run.read_manifest(), run.read_report()
        return report | {
            "format_version": manifest["format_version"],
            "kind": manifest["kind"],
            "run": str(run.path),
            "finished": bool(report),
            "sources": manifest.get("sources"),
            "vocabulary_size": len(self.vocabulary),
            "corpus_tokens": manifest.get("corpus_tokens", int(self.vocabulary.counts.sum())),
            "config": KINDS[manifest["kind"]].sections(self.config),
        }


def read_setup(run: RunFolder) -> Setup:
    """Of a run that has a checkpoint."""
    manifest = run.read_manifest()
    with run.reading(run.manifest):
        folded, kind = int(manifest["folded"]), KINDS[manifest["kind"]]
    if not run.has_progress():
        raise NceLmError(f"{run.path} has no checkpoint yet. Wait for one, or train again.")
    with run.reading(run.config):
        try:
            config = loading.read(run.config, kind)
        except ConfigError as error:
            raise ValueError(error) from None
    if kind is LANGUAGE_MODEL:  # before format 4 there were no counts, and no such key
        config = settled(config, {"model.ngrams": 0})
    definition = run.read_checked(run.tokenizer) if needs_definition(config.text) else None
    tokenizer = make_tokenizer(config.text, definition)
    vocabulary = Vocabulary.from_table(run.read_checked(run.vocabulary), tokenizer.unk, folded)
    if tokenizer.unk not in vocabulary.words:
        raise NceLmError(f"{run.config} has been changed: put text.unk back as it was.")
    return Setup(config, tokenizer, vocabulary)
