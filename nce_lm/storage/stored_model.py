"""Reads a stored model of any kind, whether it is a run folder or an exported file."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from nce_lm.base.errors import ConfigError, NceLmError
from nce_lm.base.properties import cached_property
from nce_lm.config.keys import get_setting, with_settings
from nce_lm.config.kinds import KINDS, MIXTURE, Kind
from nce_lm.config.loading import parse_settings
from nce_lm.config.schema import Config
from nce_lm.io.documents import CleanText
from nce_lm.storage import migrations
from nce_lm.storage.layout import CONFIG, MANIFEST, PHRASES, REPORT, TOKENIZER, VOCABULARY
from nce_lm.storage.manifest import Manifest, Report, calibration_checksum, seal_manifest
from nce_lm.storage.tensors import Arrays, Tensors
from nce_lm.text.factory import make_tokenizer, needs_definition
from nce_lm.text.tokenizers import Tokenizer
from nce_lm.text.vocabulary import Vocabulary

# What Python raises when a file's contents are not of the expected form.
PARSING_ERRORS = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)

# The cause that is given for a file whose checksum or run id is wrong.
CHANGED = "it has changed, or belongs to another run"


class StoredModel(ABC):
    """The files of one model. Each is read when it is first needed, checked and upgraded.

    A subclass says where the bytes come from. This class parses the files that every kind of model
    has. Each kind builds the model that it computes with from these, in its own `loading` module.
    """

    def __init__(self, path: Path) -> None:
        self.path = path  # As the user wrote it, for messages.
        self.location = path.absolute()  # For reading, since the working folder may change.

    @abstractmethod
    def has(self, name: str) -> bool:
        """Return whether the model has that file."""

    @abstractmethod
    def read_text(self, name: str) -> str:
        """Return the contents of a text file that never changes, checked against its checksum."""

    @abstractmethod
    def tensors(self, name: str) -> Tensors:
        """Return a file of tensors as it is stored, so an export's tables are still quantised."""

    @abstractmethod
    def best_weights(self) -> Arrays:
        """Return the weights that did best on the held-out text, with no table quantised."""

    @abstractmethod
    def splits(self) -> list[str]:
        """Return the names of the held-out texts that are stored with the model."""

    @abstractmethod
    def open_text(self, split: str) -> AbstractContextManager[CleanText]:
        """Open a held-out text. Raise NceLmError if it is not one of the `splits`."""

    @abstractmethod
    def files(self) -> list[Path]:
        """Return the files on disk that make up the model."""

    @abstractmethod
    def damage(self, name: str, cause: object) -> NceLmError:
        """Return the error that tells a user that this file is damaged, and what to do."""

    @abstractmethod
    def read_bytes(self, name: str) -> bytes:
        """Return the contents of a file as they are now, unchecked."""

    @property
    @abstractmethod
    def run_name(self) -> str:
        """The path of the run folder that the model was trained in."""

    @property
    def best_step(self) -> int | None:
        """The training step that the best weights come from, if that is known."""
        return self.report.get("best_step")

    @cached_property
    def kind(self) -> Kind:
        """Whether it is a language model, a mixture, word vectors or a classifier."""
        with self.reading(MANIFEST):
            return KINDS[self.manifest_as_written["kind"]]

    @cached_property
    def manifest_as_written(self) -> Manifest:
        """The manifest before any upgrade, checked against its own checksum."""
        with self.reading(MANIFEST):
            manifest: Manifest = json.loads(self.read_bytes(MANIFEST))
            migrations.refuse_newer_format(manifest["format_version"], self.path)
            if migrations.is_sealed(manifest) and manifest != seal_manifest(manifest):
                raise ValueError(CHANGED)
        return manifest

    @property
    def manifest(self) -> Manifest:
        """The manifest, as today's release would have written it."""
        return self._metadata.manifest

    @property
    def run_id(self) -> str | None:
        """The random id that all the model's files share, or None in the earliest formats."""
        return self.manifest_as_written.get("id")

    @cached_property
    def report(self) -> Report:
        """The report of the training, which is empty until the run has finished.

        It is read only when it is needed, since word vectors can be used even if it is damaged.
        """
        metadata = self._metadata
        with self.reading(REPORT):
            report = json.loads(self.read_bytes(REPORT)) if self.has(REPORT) else {}
            if self.run_id and report.get("calibration"):
                stored_checksum = report.get("checksums", {}).get("calibration")
                if stored_checksum != calibration_checksum(report, self.run_id):
                    raise ValueError(CHANGED)
            report = {**report}  # JSON that is not an object raises TypeError, so counts as damage.
            return self._upgrade(metadata._replace(report=report)).report

    @cached_property
    def config(self) -> Config:
        """The model's settings. Users may edit config.yaml, but not what scores depend on."""
        config = with_settings(self.kind.defaults, self._metadata.settings)
        with self.reading(MANIFEST):
            fixed = self.manifest.get("fixed", {}).items()
        for key, value in fixed:
            if get_setting(config, key) != value:
                raise NceLmError(
                    f"{self.path / CONFIG} has been changed: put {key} back to {json.dumps(value)}."
                )
        return config

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer that the model was trained with."""
        settings = self.config.text
        definition = None
        if needs_definition(settings):
            definition = self.read_text(PHRASES if settings.phrases else TOKENIZER)
        return make_tokenizer(settings, definition)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """The model's words, with their counts."""
        with self.reading(MANIFEST):
            num_folded_words = int(self.manifest["folded"])
        table = self.read_text(VOCABULARY)
        unk = self.tokenizer.unk
        with self.reading(VOCABULARY):
            vocabulary = Vocabulary.parse(table, unk, num_folded_words, self.config.text.normalise)
        try:
            vocabulary.index(vocabulary.unk)  # This only checks that the word is there.
        except ValueError:
            raise NceLmError(
                f"{self.path / CONFIG} has been changed: put text.unk back as it was."
            ) from None
        return vocabulary

    @property
    def identity(self) -> tuple[object, ...]:
        """Values that tell this model from any other, wherever it is kept.

        An unfinished run has no report, and its model is known by the step of the weights that
        were read. So ask for this after the model has been loaded.
        """
        return self.manifest.get("id"), self.best_step, self.report.get("seconds")

    def describe(self) -> dict[str, Any]:
        """Return the report, together with the facts that even an unfinished run has."""
        with self.reading(MANIFEST):
            keys = ("format_version", "kind", "sources", "corpus_tokens")
            from_manifest = {key: self.manifest[key] for key in keys}
        return {
            **self.report,
            **from_manifest,
            "run": str(self.path),
            "finished": "steps" in self.report or self.kind is MIXTURE,
            "vocabulary_size": len(self.vocabulary),
            "config": self.kind.settings_by_section(self.config),
        }

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """Report any failure to read or to parse inside the block as damage to that file."""
        try:
            yield
        except (OSError, ConfigError, *PARSING_ERRORS) as error:
            cause = getattr(error, "strerror", None) or error
            raise self.damage(name, cause) from None

    def is_replaced(self) -> bool:
        """Return whether another run has begun in the same place since the manifest was read."""
        # Look in the property's cache, since the property itself would read the new manifest.
        manifest_that_was_read = vars(self).get("manifest_as_written")
        if manifest_that_was_read is None:
            return False
        with suppress(OSError, ValueError, LookupError, TypeError):
            current_id = json.loads(self.read_bytes(MANIFEST))["id"]
            return bool(current_id != manifest_that_was_read.get("id"))
        return False

    def replacement_error(self) -> NceLmError:
        """Return the error for a model whose files are no longer those that were loaded."""
        return NceLmError(
            f"{self.path} has been replaced since the model was loaded. Load it again."
        )

    def refuse_if_replaced(self) -> None:
        """Raise NceLmError if the model that was opened is no longer there."""
        if not self.has(MANIFEST) or self.is_replaced():
            raise self.replacement_error()

    @cached_property
    def _metadata(self) -> migrations.Metadata:
        """The manifest and the settings, upgraded, with an empty report."""
        with self.reading(CONFIG):
            settings = parse_settings(self.read_bytes(CONFIG), self.path / CONFIG)
        with self.reading(MANIFEST):
            return self._upgrade(migrations.Metadata(self.manifest_as_written, settings, report={}))

    def _upgrade(self, metadata: migrations.Metadata) -> migrations.Metadata:
        return migrations.upgrade(metadata, partial(self.read_text, VOCABULARY))


def tokenizer_files(tokenizer: Tokenizer, vocabulary: Vocabulary) -> dict[str, str]:
    """Return the name and the contents of each file that a tokenizer and its vocabulary need."""
    files = {VOCABULARY: vocabulary.table.decode()}
    if tokenizer.definition:
        files[PHRASES if tokenizer.config.phrases else TOKENIZER] = tokenizer.definition
    return files
