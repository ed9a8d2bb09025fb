"""What an exported file will hold, and how large it will be. `storage/exported` has the format."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from nce_lm.base import units
from nce_lm.base.errors import ConfigError
from nce_lm.base.names import option
from nce_lm.lm.model import ScoringModel
from nce_lm.storage.exporting import assemble_export, compress_texts, manifest_and_report
from nce_lm.storage.tensors import Arrays, Tensors, estimate_file_size

Model = TypeVar("Model", bound=ScoringModel, covariant=True)

# Set aside for each model in a file, for the figures and offsets that are known only at the end.
RESERVED_BYTES = 1200


@dataclass(frozen=True)
class PackedModel(Generic[Model]):
    """A model as it will be when its file is loaded, with all of that file but the report."""

    model: Model
    compressed_texts: Arrays  # Its settings, tokenizer and vocabulary.
    tensor_files: dict[str, Arrays]  # By the names that they would have in a run folder.

    def file_contents(self, report_changes: dict[str, Any]) -> Tensors:
        """Return the whole file. Its report is the original model's, with those changes."""
        texts = manifest_and_report(self.model.source, report_changes)
        # If these were compressed, the file's size would depend on the manifest's random id.
        uncompressed = compress_texts(texts, level=0)
        return assemble_export(self.compressed_texts | uncompressed, self.tensor_files)

    def estimate_size(self) -> int:
        """Return the bytes that the file will take, with room for the figures in its report."""
        return estimate_file_size(self.file_contents({})) + RESERVED_BYTES


def refuse_impossible_size(max_bytes: float, smallest_bytes: int) -> None:
    """Raise ConfigError if even the smallest file that can be made is over the limit."""
    if max_bytes < smallest_bytes:
        smallest = units.format_size_rounded_up(smallest_bytes)
        raise ConfigError(
            f"the smallest file that holds this model's words and network takes {smallest}, and "
            f"would be a poor model. Raise {option('--max-size')} to at least {smallest}, or train "
            f"with a lower {option('--max-vocab')} or {option('--dim')}."
        )
