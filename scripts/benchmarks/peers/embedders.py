"""The peers that embed texts: tf-idf, a sentence-transformers model, and model2vec."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.timing import time_call

Embed = Callable[[list[str]], NDArray[Any]]  # Returns a row of length 1 for each text.

_TOKENS_AT_ONCE = 512


def fit_tf_idf(corpus: list[str]) -> Embed:
    """Return scikit-learn's tf-idf of words, with its defaults."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    vectorizer = TfidfVectorizer(dtype=np.float32).fit(corpus)
    return lambda texts: vectorizer.transform(texts).toarray()


class Teacher:
    """A sentence-transformers model, with that library's defaults."""

    def __init__(self, name: str) -> None:
        from sentence_transformers import SentenceTransformer

        self._model = SentenceTransformer(name.removeprefix("hf:"))

    def embed(self, texts: list[str]) -> NDArray[Any]:
        return self._model.encode(texts, normalize_embeddings=True)

    def seconds_to_read(self, corpus: list[str]) -> float:
        """Return the time that it takes to read the texts, and each token of its vocabulary."""
        return time_call(lambda: self.embed(corpus)) + time_call(self._read_vocabulary)

    @torch.inference_mode()
    def _read_vocabulary(self) -> None:
        tokenizer = self._model.tokenizer
        first_id, _, last_id = tokenizer("a")["input_ids"]
        for ids in torch.arange(len(tokenizer)).split(_TOKENS_AT_ONCE):
            columns = [torch.full_like(ids, first_id), ids, torch.full_like(ids, last_id)]
            self._model[0].auto_model(input_ids=torch.stack(columns, 1).to(self._model.device))


def distil_by_model2vec(teacher: str, folder: Path) -> Embed:
    """Distil the teacher with model2vec's defaults, and save the result in the folder."""
    from model2vec.distill import distill_from_model
    from transformers import AutoModel, AutoTokenizer

    name = teacher.removeprefix("hf:")
    model = distill_from_model(AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name))
    model.save_pretrained(folder)
    return model.encode
