"""Lists each record's tokens, or its words, with their log-probabilities.

A `Token` is a tuple of its text, its id and its natural log-probability. The id is negative if the
token is out of the vocabulary. A word has the same form. Everything here is lazy, since one line
can be long enough for a list of its tokens to fill the memory.
"""

import re
from collections import deque
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice

import numpy as np

from nce_lm.base.errors import NceLmError
from nce_lm.io.symbols import END, LINE_END
from nce_lm.lm.decoding.word_scores import Token
from nce_lm.lm.scoring.scores import Scores
from nce_lm.text.file_encoder import cut_segments
from nce_lm.text.vocabulary import MAX_WORD_LENGTH

# A function that takes a record's words, each with its tokens, and gives each word one score.
ScoreWords = Callable[[Iterator[tuple[str, list[Token]]]], Iterator[Token]]

_CACHED_WORDS = 1 << 16
_PIECES_PER_WRITE = 1 << 16


def tokens_by_record(
    scores: Scores, score_words: ScoreWords | None = None
) -> Iterator[Iterator[Token]]:
    """Yield an iterator over each record's tokens, or with `score_words` over its words.

    As with `itertools.groupby`, an iterator can be used only until the next one is asked for.
    """
    ids = map(int, scores.ids)
    log_probs = map(float, scores.token_log_probs)
    batch_tokens = zip(scores.tokens(), ids, log_probs, strict=True)
    batch_words = _written_words(scores)
    unscored_id = scores.unscored_id  # That of the end mark, under `--no-eos`.
    for num_tokens in np.diff(scores.boundaries).tolist():
        tokens: Iterator[Token] = islice(batch_tokens, num_tokens)
        if score_words:
            tokens = score_words(_group_by_word(batch_words, tokens))
        yield (token for token in tokens if token[1] != unscored_id)
        deque(tokens, maxlen=0)  # This passes over any that the caller has left unread.


def join_in_chunks(pieces: Iterator[str]) -> Iterator[str]:
    """Join pieces of output, but few enough at a time that a very long line needs little memory."""
    while text := "".join(islice(pieces, _PIECES_PER_WRITE)):
        yield text


def _written_words(scores: Scores) -> Iterator[tuple[str, list[str]]]:
    """Yield each word between spaces with its tokens' texts, and the end mark after each line."""
    split_word = lru_cache(_CACHED_WORDS)(scores.tokenizer.split_word)
    for segment, _ in cut_segments([scores.text], scores.tokenizer):
        for space_before, word in re.findall(r"( ?)([^ \n]+|\n)", segment.decode()):
            if word == LINE_END:
                yield END, [END]
            else:
                opens_line = not space_before
                yield word, split_word(word, opens_line)


def _group_by_word(
    words: Iterator[tuple[str, list[str]]], tokens: Iterator[Token]
) -> Iterator[tuple[str, list[Token]]]:
    """Yield each word of one record with its scored tokens.

    `words` goes on into later records, and has each word's *spelling*: the tokens that it gives by
    itself. A word takes that many of the `tokens`, which should be the same ones.
    """
    for first_token in tokens:
        word, spelling = next(words)
        while not spelling:  # The tokenizer drops this word.
            yield word, []
            word, spelling = next(words)
        if len(spelling) == 1 and spelling[0] == first_token[0]:  # Most words are one token.
            yield word, [first_token]
            continue
        word_tokens = [first_token, *islice(tokens, len(spelling) - 1)]
        is_as_spelt = [text for text, _, _ in word_tokens] == spelling
        if not is_as_spelt and len(word) <= MAX_WORD_LENGTH:  # An overlong word is not checked.
            raise NceLmError(
                f"the model's tokenizer joins {word!r} to a word beside it, so it has no surprisal "
                "of its own. Use --by token."
            )
        yield word, word_tokens
