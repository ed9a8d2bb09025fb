"""The plain way to score tokens, and the interface that the other ways share with it."""

from typing import Protocol

from nce_lm.base.arrays import Doubles, Ids, Indices
from nce_lm.config.schema import Context
from nce_lm.lm.backends.base import Backend, LogZMethod
from nce_lm.lm.scoring.overlap import Overlap
from nce_lm.text.encoded_text import EncodedText


class TokenScorer(Protocol):
    """Gives the log-probability of every token of some whole lines."""

    def __call__(self, ids: Ids, record_ends: Indices, document_starts: Indices) -> Doubles:
        """Return a log-probability for each of the `ids`.

        `record_ends` and `document_starts` are positions among the `ids`. A record ends just after
        its last </s>. The documents matter only under the context "stream", where each is one
        history.
        """


class PlainScorer:
    """A `TokenScorer` that just asks the backend. It warns if the text is the model's corpus."""

    def __init__(self, backend: Backend, method: LogZMethod, context: Context) -> None:
        self._backend = backend
        self._method = method
        self._context = context
        self._overlap = Overlap()
        self._text_name = f"the text that {backend.model.source.path} is scoring"

    def __call__(self, ids: Ids, record_ends: Indices, document_starts: Indices) -> Doubles:
        text = EncodedText(ids, document_starts, byte_count=0)
        scores = self._backend.score(text, self._method, self._context)
        self._overlap.add(scores.longest_ngram_counts)
        self._overlap.warn_if_large(self._text_name)
        return scores.log_probs
