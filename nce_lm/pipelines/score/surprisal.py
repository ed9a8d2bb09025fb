"""`score --format surprisal` writes lm-zoo's table, with a row for each token or each word.

A surprisal is -log₂ P, in bits. Sentences and their tokens are numbered from 1. A table of words
has one more column, which says whether the word is out of the vocabulary.
"""

from collections.abc import Iterator
from itertools import starmap

from nce_lm.base.logarithms import LN_2
from nce_lm.lm.decoding.states import Stepper, WordSplitter
from nce_lm.lm.decoding.word_scores import Token, WordScorer, merge_tokens
from nce_lm.lm.scoring.scorer import Scorer
from nce_lm.pipelines.pipeline import LanguageModelPipeline
from nce_lm.pipelines.score.tokens import ScoreWords, join_in_chunks, tokens_by_record


def surprisal_table(pipeline: LanguageModelPipeline, by_word: bool) -> Iterator[str]:
    """Yield the header and then the rows, some at a time."""
    header = "sentence_id\ttoken_id\ttoken\tsurprisal"
    yield f"{header}\toov\n" if by_word else f"{header}\n"

    score_words = _choose_word_scoring(pipeline.scorer) if by_word else None
    first_sentence_id = 1
    for scored in pipeline.scored():
        sentences = tokens_by_record(scored.scores, score_words)
        yield from join_in_chunks(_format_rows(sentences, first_sentence_id, by_word))
        first_sentence_id += len(scored.scores.log_probs)


def _format_rows(
    sentences: Iterator[Iterator[Token]], first_sentence_id: int, has_oov_column: bool
) -> Iterator[str]:
    known_cell = "\t0" if has_oov_column else ""
    oov_cell = "\t1" if has_oov_column else ""
    for sentence_id, tokens in enumerate(sentences, first_sentence_id):
        for position, (text, token_id, log_prob) in enumerate(tokens, 1):
            last_cell = oov_cell if token_id < 0 else known_cell
            yield f"{sentence_id}\t{position}\t{text}\t{-log_prob / LN_2:.6f}{last_cell}\n"


def _choose_word_scoring(scorer: Scorer) -> ScoreWords:
    """Return how this model's words get their scores from their tokens.

    A subword starts with the space before it, so a word is not known to have ended until the next
    token comes. `WordScorer` adds the probability that it ends. That is not needed if the tokens
    are words, or if the model reads backwards, since a word then closes with its own space.
    """
    model = scorer.model
    if model.tokenizer.has_word_tokens or model.config.text.reverse:
        return _sum_tokens
    stepper = Stepper(scorer.backend, WordSplitter(model))
    return WordScorer(stepper, scorer.has_line_start).score_words


def _sum_tokens(words: Iterator[tuple[str, list[Token]]]) -> Iterator[Token]:
    """Give each word the sum of its tokens' log-probabilities. It is unknown if any of them is."""
    return starmap(merge_tokens, words)
