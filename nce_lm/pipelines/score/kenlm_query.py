"""`score --format kenlm` imitates the output of KenLM's `query`, for scripts that parse that.

A record's line has `word=id order log₁₀p` for each token, and then `Total: log₁₀P OOV: count`. Four
lines of totals end the output. As in KenLM, the unknown word's id is 0. KenLM's order is that of
the n-gram that matched, and ours is 1 + the number of tokens of history that the model can see.
"""

from collections.abc import Iterator

from nce_lm import core
from nce_lm.base.logarithms import perplexity_from_nats
from nce_lm.lm.scoring.scorer import Scorer
from nce_lm.lm.scoring.scores import Scores
from nce_lm.pipelines.pipeline import LanguageModelPipeline
from nce_lm.pipelines.score.spellings import Speller

_UNLIMITED_HISTORY = 2**62


def kenlm_query_output(pipeline: LanguageModelPipeline) -> Iterator[bytes]:
    """Yield the whole output as UTF-8, a piece at a time."""
    model = pipeline.scorer.model
    speller = Speller(model.tokenizer, model.vocabulary)
    formatter = _make_formatter(pipeline.scorer)
    for scored in pipeline.scored():
        yield from _format_batch(scored.scores, speller, formatter)
    perplexity = perplexity_from_nats(formatter.nats, formatter.num_tokens)
    num_known = formatter.num_tokens - formatter.num_oov
    yield (
        f"Perplexity including OOVs:\t{perplexity:.6f}\n"
        f"Perplexity excluding OOVs:\t{perplexity_from_nats(formatter.known_nats, num_known):.6f}\n"
        f"OOVs:\t{formatter.num_oov}\n"
        f"Tokens:\t{formatter.num_tokens}\n"
    ).encode()


def _make_formatter(scorer: Scorer) -> core.QueryFormatter:
    vocabulary = scorer.model.vocabulary
    # The start mark is one token of history, but a fragment has none.
    history_at_line_start = 1 if scorer.has_line_start else 0
    max_history = scorer.backend.max_history or _UNLIMITED_HISTORY
    return core.QueryFormatter(
        end_id=vocabulary.end_id,
        unk_id=vocabulary.unk_id,
        first_order=history_at_line_start + 1,
        max_order=max_history + 1,
    )


def _format_batch(
    scores: Scores, speller: Speller, formatter: core.QueryFormatter
) -> Iterator[bytes]:
    """Yield the output for each token and for each record's end."""
    record_ends = scores.boundaries[1:]
    start = 0
    for spellings in speller.spell(scores):
        end = start + len(spellings.starts)
        # These are the records whose last tokens are among those from `start` to `end`.
        first_record, end_record = record_ends.searchsorted([start, end], "right")
        text = formatter.format(
            *spellings,
            scores.ids[start:end],
            scores.token_log_probs[start:end],
            record_ends[first_record:end_record] - start,
            scores.log_probs[first_record:end_record],
            scores.unscored_id is None,
        )
        yield text.tobytes()
        start = end
