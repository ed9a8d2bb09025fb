"""Opens the models that a user wants mixed: run folders, exported files, and KenLM's files."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from nce_lm.base.errors import ConfigError, NceLmError
from nce_lm.base.names import option
from nce_lm.base.progress import progress_task
from nce_lm.config.kinds import MIXTURE
from nce_lm.io.snapshots import ensure_unchanged
from nce_lm.lm.kenlm_file import is_kenlm_file, load_kenlm
from nce_lm.lm.loading import load_language_model
from nce_lm.lm.model import KenlmModel, LanguageModel
from nce_lm.storage.exported import is_exported
from nce_lm.storage.finding import find_language_model
from nce_lm.storage.stored_model import StoredModel


class MemberFiles:
    """The members of a new mixture, as they lie on disk. A path may be named more than once."""

    def __init__(self, paths: Sequence[Path]) -> None:
        """Raise NceLmError if a path holds nothing that can be a member."""
        self.paths = paths
        self._stored = {path: _find_single_model(path) for path in paths if not is_kenlm_file(path)}

    @property
    def stored_models(self) -> list[StoredModel]:
        """The members that are not KenLM's."""
        return list(self._stored.values())

    def files(self) -> list[Path]:
        """Return every file that is part of a member."""
        files = []
        for path in self.paths:
            files += self._stored[path].files() if path in self._stored else [path]
        return files

    def load(self) -> dict[Path, LanguageModel | KenlmModel]:
        """Return the model at each path."""
        models: dict[Path, LanguageModel | KenlmModel] = {}
        with progress_task("Loading"):
            for path in self.paths:
                if path in self._stored:
                    models[path] = load_language_model(self._stored[path])
                else:
                    models[path] = load_kenlm(path, str(path))
        return models

    @contextmanager
    def ensuring_unchanged(self) -> Iterator[None]:
        """Raise NceLmError if one of KenLM's files changes during the block.

        Such a file is read twice, to load it and to copy it. Other members are saved from memory.
        """
        with ExitStack() as stack:
            for path in self.paths:
                if path not in self._stored:
                    stack.enter_context(ensure_unchanged(path, path))
            yield


def _find_single_model(path: Path) -> StoredModel:
    if path.is_file() and not is_exported(path):
        raise NceLmError(
            f"{path} is not a model. Name a run's folder, an exported file, or an ARPA or KenLM "
            f"file. Text to fit the weights to goes after {option('--valid')}."
        )
    stored = find_language_model(path, "interpolate")
    if stored.kind is MIXTURE:
        sources = ", ".join(entry["source"] for entry in stored.manifest["parts"])
        raise ConfigError(f"{path} is a mixture itself. Name its parts instead: {sources}.")
    return stored
