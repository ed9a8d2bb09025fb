"""Runs a sentence-transformers model, whose vectors a table is to imitate."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nce_lm.base.arrays import Floats
from nce_lm.base.errors import NceLmError, requiring_extra
from nce_lm.base.names import option
from nce_lm.base.workers import map_in_threads
from nce_lm.devices.torch_runtime import TorchRuntime
from nce_lm.devices.torch_setup import computing_on
from nce_lm.embedding.bags import Bags
from nce_lm.embedding.encoders import SubwordEncoder, without_text_changes

_HUB_PREFIX = "hf:"
_MAX_QUOTED_ERROR_LENGTH = 300
# A model with no default prompt may have one for the texts that are searched, under these names.
_DOCUMENT_PROMPT_NAMES = ("document", "passage", "corpus")
_MAX_TOKENS = 512  # A longer text would cost much time, and its mean would teach little more.
# A batch has about this many tokens.
_CPU_BATCH_TOKENS = 1024
_GPU_BATCH_TOKENS = 32768


class Teacher:
    """A model with its own pooling and prompt, on the runtime's device."""

    def __init__(self, name: str, runtime: TorchRuntime) -> None:
        """`name` is a folder, or hf: and the name of a model on the Hugging Face Hub."""
        self._runtime = runtime
        self._model = _load_model(name, runtime)
        backend = getattr(self._model.tokenizer, "backend_tokenizer", None)
        if backend is None:
            raise NceLmError(
                f"{name} cannot teach: it is not a transformer with a tokenizer.json. If it is a "
                "table already, as model2vec's models are, it needs no training: `nce-lm vectors "
                "embed` reads it."
            )
        self.encoder = SubwordEncoder(_plain_definition(backend.to_str()))
        self.threads = runtime.threads if runtime.is_cpu else 1
        self.batch_tokens = _CPU_BATCH_TOKENS if runtime.is_cpu else _GPU_BATCH_TOKENS

        prompts = self._model.prompts
        names = (self._model.default_prompt_name, *_DOCUMENT_PROMPT_NAMES)
        self._prompt: str = next(filter(None, map(prompts.get, names)), "")
        # A text's own tokens stand between these two, which have the prompt and the special tokens.
        example = self._model.tokenizer(f"{self._prompt}a", return_special_tokens_mask=True)
        position = np.flatnonzero(np.logical_not(example["special_tokens_mask"]))[-1]
        self._opening_ids: list[int] = example["input_ids"][:position]
        self._closing_ids: list[int] = example["input_ids"][position + 1 :]
        self.tokens_around_text = len(self._opening_ids) + len(self._closing_ids)
        max_tokens = min(self._model.max_seq_length or _MAX_TOKENS, _MAX_TOKENS)
        self.max_text_tokens: int = max_tokens - self.tokens_around_text
        self.dim = int(self._embed_batch(Bags.of_one_row_each(np.zeros(1))).shape[1])

    def embed(self, texts: Bags) -> Floats:
        """Return the vectors of some texts, none of which has over `max_text_tokens`."""
        # Texts of about one length go together, so that little of a batch is padding.
        lengths = texts.sizes + self.tokens_around_text
        remaining = np.argsort(-lengths, kind="stable")
        batches = []
        while len(remaining):
            batch_size = max(self.batch_tokens // lengths[remaining[0]], 1)
            batch, remaining = np.split(remaining, [batch_size])
            batches.append(batch)

        # On a CPU, each batch has one thread. Threads that shared a batch would wait for each other
        # at every layer, and would crawl if another program had one of their cores.
        vectors = np.empty((len(lengths), self.dim), np.float32)
        runtime = self._runtime
        with computing_on(runtime.device, 1 if runtime.is_cpu else None, runtime.dtype):
            results = map_in_threads(self._embed_batch, map(texts.select, batches), self.threads)
            for batch, batch_vectors in zip(batches, results, strict=True):
                vectors[batch] = batch_vectors
        return vectors

    def _embed_batch(self, texts: Bags) -> Floats:
        lengths = texts.sizes + self.tokens_around_text
        ids = np.full((len(lengths), lengths.max()), self._model.tokenizer.pad_token_id or 0)
        num_opening = len(self._opening_ids)
        ids[:, :num_opening] = self._opening_ids
        ids[texts.bag_ids(), num_opening + texts.positions_in_bags()] = texts.rows
        for offset, token_id in enumerate(self._closing_ids, num_opening):
            ids[np.arange(len(ids)), texts.sizes + offset] = token_id
        is_token = np.arange(ids.shape[1]) < lengths[:, None]

        features: dict[str, Any] = {
            "input_ids": torch.from_numpy(ids).to(self._runtime.device),
            "attention_mask": torch.from_numpy(is_token).long().to(self._runtime.device),
        }
        if self._prompt:  # Some models leave their prompt out of their pooling.
            features["prompt_length"] = num_opening
        with torch.inference_mode():
            return _to_numpy(self._model(features)["sentence_embedding"])

    def input_vectors(self) -> Floats:
        """Return the model's own table, which its first layer reads: [tokens, any width]."""
        table = self._model[0].auto_model.get_input_embeddings().weight
        return _to_numpy(table[: len(self.encoder.tokens)])


def _load_model(name: str, runtime: TorchRuntime) -> Any:
    if not name.startswith(_HUB_PREFIX) and not Path(name).is_dir():
        raise NceLmError(
            f"the teacher {name} is not a folder. For a model on the Hugging Face Hub, write "
            f"{option('--teacher', _HUB_PREFIX + name)}."
        )
    with requiring_extra("teacher", "sentence-transformers", option("--teacher")):
        from sentence_transformers import SentenceTransformer
    try:
        with _without_progress_bars():
            model = SentenceTransformer(name.removeprefix(_HUB_PREFIX), device=str(runtime.device))
    except Exception as error:  # The libraries raise errors of many kinds.
        cause = " ".join(str(error).split())[:_MAX_QUOTED_ERROR_LENGTH]
        raise NceLmError(
            f"cannot load the teacher {name} ({cause}). It must be a sentence-transformers model, "
            "such as hf:sentence-transformers/all-MiniLM-L6-v2. Check the name and the connection."
        ) from None
    return model.to(runtime.dtype).eval()


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    from transformers.utils import logging

    had_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if had_bars:
            logging.enable_progress_bar()


def _plain_definition(definition: str) -> str:
    """Return a tokenizer.json that reads a literal [CLS] as text, as every library then will."""
    parts = without_text_changes(json.loads(definition))
    num_model_tokens = len(parts["model"]["vocab"])
    parts["added_tokens"] = [
        added
        for added in parts["added_tokens"]
        if not added["special"] or added["id"] >= num_model_tokens
    ]
    return json.dumps(parts, ensure_ascii=False)


def _to_numpy(tensor: torch.Tensor) -> Floats:
    return tensor.detach().float().cpu().numpy()
