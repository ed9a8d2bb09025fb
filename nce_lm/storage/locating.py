"""Finds the model that a user names, which may be on the Hugging Face Hub or alone in a folder.

Nothing is ever uploaded, and no code is run from a download.
"""

import os
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from nce_lm.base.errors import ConfigError, NceLmError
from nce_lm.io.fields import quote_names
from nce_lm.storage.layout import MANIFEST, NEXT

HUB_PREFIX = "hf:"

_MODEL_FILES = ("*.ncelm", "*.ftz", "*.bin", "*.vec", "*.vec.gz", "*.bin.gz")
_FILES_OF_TRANSFORMERS = ("pytorch_model*", "training_args.bin", "openvino*", "adapter_model.bin")
# A folder with one of these is itself a model: a run, or a table of model2vec's.
_MARKS_OF_MODEL_FOLDERS = (
    MANIFEST,
    f"{NEXT}/{MANIFEST}",
    "model.safetensors",
    "0_StaticEmbedding/model.safetensors",
)
_OTHER_FORMATS = ["*.onnx", "*.h5", "*.ot", "*.msgpack", "*.bin", "openvino/*"]
_MAX_QUOTED_ERROR_LENGTH = 200


def locate_model(path: Path) -> Path:
    """Return the local file or folder of the model that a path stands for.

    `hf:OWNER/NAME` is downloaded, unless it is in the Hub's cache already. `hf:OWNER/NAME/FILE`
    chooses one of its files, and `hf:OWNER/NAME@REVISION` a branch, a tag or a commit.
    """
    if str(path).startswith(HUB_PREFIX) and not os.path.lexists(path):
        path = _download(str(path))
    if not path.is_dir() or any((path / mark).exists() for mark in _MARKS_OF_MODEL_FOLDERS):
        return path
    names = sorted(file.name for file in path.glob("*") if file.is_file())
    name = _choose_model_file(names, str(path))
    return path / name if name else path


def _choose_model_file(names: Iterable[str], place: str) -> str | None:
    """Return the only model among some files' names, if there is any. Several are an error."""
    models = [
        name
        for name in names
        if _matches(name, _MODEL_FILES) and not _matches(name, (".*", *_FILES_OF_TRANSFORMERS))
    ]
    if len(models) > 1:
        raise ConfigError(
            f"{place} holds {len(models):,} models: {quote_names(models)}. Name one, as in "
            f"{place}/{models[0]}."
        )
    return models[0] if models else None


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(PurePosixPath(name).name, pattern) for pattern in patterns)


def _download(name: str) -> Path:
    # The Hub's own addresses begin hf://, which a Path has shortened to hf:/.
    owner, _, rest = name.removeprefix(HUB_PREFIX).lstrip("/").partition("/")
    model_and_revision, _, file = rest.partition("/")
    model, _, revision = model_and_revision.partition("@")
    if not (owner and model):
        raise ConfigError(f"{name} is not the name of a model, as hf:OWNER/NAME is.")
    try:
        return _download_model(name, f"{owner}/{model}", revision or None, file)
    except NceLmError:
        raise
    except Exception as error:  # Its HTTP client, and so its errors, differ between versions.
        cause = " ".join(str(error).split())[:_MAX_QUOTED_ERROR_LENGTH]
        raise NceLmError(
            f"cannot get {name} from Hugging Face ({cause}). Check the name and the connection. "
            "For a gated or private model, get access on its page, and log in with "
            "`hf auth login` or HF_TOKEN."
        ) from None


def _download_model(name: str, repository: str, revision: str | None, file: str) -> Path:
    """Download no more of a repository than its model, since some hold many large ones."""
    import huggingface_hub as hub

    if file:
        return Path(hub.hf_hub_download(repository, file, revision=revision))
    try:
        names = hub.list_repo_files(repository, revision=revision)
    except Exception as error:
        try:  # Without a connection, an earlier download will do.
            return Path(hub.snapshot_download(repository, revision=revision, local_files_only=True))
        except OSError:
            raise error from None
    if set(names).intersection(_MARKS_OF_MODEL_FOLDERS):
        folder = hub.snapshot_download(
            repository, revision=revision, ignore_patterns=_OTHER_FORMATS
        )
        return Path(folder)
    chosen = _choose_model_file(names, name)
    if chosen is None:
        raise NceLmError(f"{name} has no model that nce-lm reads. It has: {quote_names(names)}.")
    return Path(hub.hf_hub_download(repository, chosen, revision=revision))
