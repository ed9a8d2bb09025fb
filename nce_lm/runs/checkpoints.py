"""A model's weights as safetensors."""

import os
import shutil
import stat
import zlib
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from nce_lm.errors import NceLmError
from nce_lm.files import atomic, checked_parts
from nce_lm.models.language_model import LanguageModel
from nce_lm.runs.folder import FORMAT_VERSION, RunFolder, refuse_newer_format


def save_checkpoint(model: LanguageModel, run: RunFolder, step: int, is_best: bool) -> None:
    tensors = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    try:
        with atomic(run.last) as draft:
            facts = {"format_version": FORMAT_VERSION, "step": step, "checksum": _checksum(tensors)}
            save_file(tensors, draft, {key: str(value) for key, value in facts.items()})
            draft.chmod(stat.S_IMODE(run.manifest.stat().st_mode))  # the library ignores the umask
        if is_best:
            with atomic(run.best) as draft:
                _link_or_copy(run.last, draft)
    except (SafetensorError, OSError) as error:
        raise NceLmError(
            f"cannot save a checkpoint in {run.path} ({error}). Any earlier one is whole. "
            "Make room there, or choose another --out."
        ) from None


def load_checkpoint(model: LanguageModel, path: Path) -> None:
    """Raises ValueError if the file is damaged, or holds some other model."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            refuse_newer_format(int(metadata["format_version"]), path)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if "checksum" in metadata and metadata["checksum"] != str(_checksum(tensors)):
                raise ValueError("its weights have changed since they were saved")
            model.load_state_dict(tensors)
    except SafetensorError as error:
        raise ValueError(error) from None
    except RuntimeError:
        raise ValueError("it does not match config.yaml and vocabulary.tsv") from None


def _checksum(tensors: dict[str, Tensor]) -> int:
    crc = 0
    for name in sorted(tensors):
        data = tensors[name].reshape(-1).view(torch.uint8).numpy()
        for part in checked_parts(len(data)):
            crc = zlib.crc32(data[part].data, crc)
    return crc


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
