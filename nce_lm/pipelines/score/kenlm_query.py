"""`score --format kenlm` imitates the output of KenLM's `query`, for scripts that parse that.

A record's line has `word=id order log₁₀p` for each token, and then `Total: log₁₀P OOV: count`. Four
lines of totals end the output. As in KenLM, the unknown word's id is 0. KenLM's order is that of
the n-gram that matched, and ours is 1 + the number of tokens of history that the model can see.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from nce_lm.base.logarithms import LN_10, perplexity_from_nats
from nce_lm.lm.scoring.scorer import Scorer
from nce_lm.lm.scoring.scores import Scores
from nce_lm.pipelines.pipeline import LanguageModelPipeline
from nce_lm.pipelines.score.tokens import join_in_chunks, tokens_by_record


@dataclass(slots=True)
class _Totals:
    """Running sums over all the records."""

    num_tokens: int = 0
    num_oov: int = 0
    nats: float = 0.0
    known_nats: float = 0.0  # These are of the tokens that are in the vocabulary.


def kenlm_query_output(pipeline: LanguageModelPipeline) -> Iterator[str]:
    """Yield the whole output, a piece at a time."""
    totals = _Totals()
    for scored in pipeline.scored():
        yield from join_in_chunks(_format_batch(scored.scores, pipeline.scorer, totals))
    num_known = totals.num_tokens - totals.num_oov
    yield (
        f"Perplexity including OOVs:\t{perplexity_from_nats(totals.nats, totals.num_tokens):.6f}\n"
        f"Perplexity excluding OOVs:\t{perplexity_from_nats(totals.known_nats, num_known):.6f}\n"
        f"OOVs:\t{totals.num_oov}\n"
        f"Tokens:\t{totals.num_tokens}\n"
    )


def _format_batch(scores: Scores, scorer: Scorer, totals: _Totals) -> Iterator[str]:
    """Yield the output for each token and for each record's end, and add them to `totals`."""
    vocabulary = scorer.model.vocabulary
    max_history = scorer.backend.max_history or math.inf
    # The start mark is one token of history, but a fragment has none.
    history_at_line_start = 1 if scorer.has_line_start else 0
    for record_log_prob, num_oov, tokens in zip(
        scores.log_probs.tolist(), scores.oov_counts.tolist(), tokens_by_record(scores), strict=True
    ):
        if not math.isnan(record_log_prob):  # A record that was skipped lists no tokens.
            history = history_at_line_start
            for text, token_id, log_prob in tokens:
                is_oov = token_id < 0
                kenlm_id = 0 if is_oov or token_id == vocabulary.unk_id else token_id + 1
                order = min(history, max_history) + 1
                yield f"{text}={kenlm_id} {order} {log_prob / LN_10:.6f}\t"
                history = history_at_line_start if token_id == vocabulary.end_id else history + 1
                totals.num_tokens += 1
                totals.nats -= log_prob
                if not is_oov:
                    totals.known_nats -= log_prob
        totals.num_oov += num_oov
        yield f"Total: {record_log_prob / LN_10:.6f} OOV: {num_oov}\n"
