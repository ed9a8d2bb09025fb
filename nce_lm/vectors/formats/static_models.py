"""The folders of model2vec, and those of sentence-transformers that hold a `StaticEmbedding`.

Both have a `tokenizer.json` and a table in `model.safetensors`, and embed a text as the mean of its
tokens' rows.
"""

import json
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from nce_lm.base.errors import NceLmError
from nce_lm.base.names import command, option
from nce_lm.base.strings import format_json
from nce_lm.embedding.encoders import SubwordEncoder, without_text_changes
from nce_lm.embedding.table import TextEmbeddings
from nce_lm.storage.stored_model import PARSING_ERRORS

FORMATS = ("model2vec", "sentence-transformers")

_TABLE_FILE = "model.safetensors"
_TOKENIZER_FILE = "tokenizer.json"
_MODULE_FOLDER = "0_StaticEmbedding"  # Earlier releases of sentence-transformers put both in this.
_TABLE_NAMES = {"model2vec": "embeddings", "sentence-transformers": "embedding.weight"}
_MODULES = [
    {"idx": 0, "name": "0", "path": ".", "type": "sentence_transformers.models.StaticEmbedding"},
    {
        "idx": 1,
        "name": "1",
        "path": "1_Normalize",
        "type": "sentence_transformers.models.Normalize",
    },
]


def find_files(folder: Path) -> list[Path]:
    """Return the table's file and the tokenizer's, or nothing if it is no such folder."""
    for place in (folder, folder / _MODULE_FOLDER):
        files = [place / _TABLE_FILE, place / _TOKENIZER_FILE]
        if all(file.is_file() for file in files):
            return files
    return []


def read_folder(folder: Path) -> TextEmbeddings:
    """Return the embeddings in a folder for which `find_files` finds the files."""
    table_file, tokenizer_file = find_files(folder)
    try:
        with safetensors.safe_open(table_file, "numpy") as file:
            names = set(file.keys())
            table_names = names.intersection(_TABLE_NAMES.values())
            if not table_names:
                raise NceLmError(
                    f"{folder} is not a table of vectors, as model2vec's models are. If it is a "
                    f"transformer, learn a table from it with {command('vectors train')} and "
                    f"{option('--teacher', str(folder))}."
                )
            rows = file.get_tensor(table_names.pop()).astype(np.float32)
            if "mapping" in names:  # Several tokens share each row.
                rows = rows[file.get_tensor("mapping")]
            if "weights" in names:
                rows *= file.get_tensor("weights")[:, None]
        if not np.isfinite(rows).all():
            raise ValueError("some of its numbers are not finite")
        return TextEmbeddings.from_floats(SubwordEncoder(tokenizer_file.read_text("utf-8")), rows)
    except (OSError, safetensors.SafetensorError, *PARSING_ERRORS) as error:
        raise NceLmError(f"cannot read the model in {folder} ({error}). Copy it again.") from None


def encode_files(embeddings: TextEmbeddings, format: str) -> dict[str, bytes]:
    """Return the name and the contents of each file of a folder in one of the `FORMATS`."""
    tokenizer = without_text_changes(json.loads(embeddings.encoder.definition))
    files = {
        _TABLE_FILE: safetensors.numpy.save({_TABLE_NAMES[format]: embeddings.rows()}),
        _TOKENIZER_FILE: json.dumps(tokenizer, ensure_ascii=False).encode(),
        "modules.json": format_json(_MODULES).encode(),
    }
    if format == "model2vec":
        config = {
            "model_type": "model2vec",
            "architectures": ["StaticModel"],
            "hidden_dim": embeddings.dim,
            "normalize": True,
            "max_length": None,  # By default it would read only the start of a long text.
        }
        return files | {"config.json": format_json(config).encode()}
    config = {"model_type": "SentenceTransformer", "similarity_fn_name": "cosine"}
    return files | {"config_sentence_transformers.json": format_json(config).encode()}
