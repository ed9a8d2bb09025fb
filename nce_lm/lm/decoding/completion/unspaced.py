"""Suggests the rest of a token, in a script that is written without spaces.

Such a script does not show whether the user has stopped between two tokens or inside one. After
"浄土真", the tokenizer cuts those characters into short tokens, though the corpus may have them
only as the start of the one token "浄土真宗". So the model also backs up over the line's last few
tokens, and looks for longer ones that begin with their text. This is known as token healing.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from nce_lm.lm.decoding.completion.characters import is_word
from nce_lm.lm.decoding.completion.token_texts import TokenTexts
from nce_lm.lm.decoding.states import Stepper

# How many of the line's last tokens may turn out to be the start of one longer token.
_MAX_HEALED_TOKENS = 6


def with_token_rests(
    next_words: Iterable[tuple[str, float]], line: str, stepper: Stepper, tokens: TokenTexts
) -> list[tuple[str, float]]:
    """Return the next words together with the rests of longer tokens, likeliest first.

    The probabilities of `next_words` assume that the line ends between two tokens. That reading has
    odds of 1, and each longer token has its odds against it. All are divided by the total.
    """
    odds_by_word = defaultdict[str, float](float, next_words)
    total_odds = 1.0
    for rest, odds in _token_rests(line, stepper, tokens):
        odds_by_word[rest] += odds
        total_odds += odds
    suggestions = [(word, odds / total_odds) for word, odds in odds_by_word.items()]
    return sorted(suggestions, key=lambda suggestion: -suggestion[1])


def _token_rests(line: str, stepper: Stepper, tokens: TokenTexts) -> Iterator[tuple[str, float]]:
    """Yield the rest of each token that begins with the text of the line's last tokens.

    Each comes with its odds: P(the longer token) / P(the tokens that it would replace).
    """
    ids = stepper.token_ids(line, True)
    states = [stepper.start_state]  # states[n] comes before ids[n].
    token_log_probs = []
    for token_id in ids:
        log_prob, state, _ = stepper.step(states[-1], token_id)
        states.append(state)
        token_log_probs.append(log_prob)

    for start in range(max(len(ids) - _MAX_HEALED_TOKENS, 0), len(ids)):
        if min(ids[start:]) < 0:  # An unknown token has no text.
            continue
        tail = tokens.join(ids[start:])
        longer_ids = tokens.starting_with(tail)
        if len(longer_ids) == 0:
            continue
        tail_log_prob = sum(token_log_probs[start:])
        log_probs = stepper.next_log_probs([states[start]])[0, longer_ids]
        for token_id, log_prob in zip(longer_ids.tolist(), log_probs.tolist(), strict=True):
            rest = tokens.texts[token_id][len(tail) :]
            if is_word(rest):
                yield rest, math.exp(log_prob - tail_log_prob)
