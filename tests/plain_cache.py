"""A plain reference for the history cache, written straight from docs/mathematics.md."""

from collections import Counter

CAPACITY = 512
MAX_MATCHES = 16
MAX_MATCH_LENGTH = 16
END_ID = 0


def history_of(ids, position, context):
    """Return the tokens that the cache holds before a position, in a text of one document."""
    history = [int(word) for word in ids[max(position - CAPACITY, 0) : position]]
    if context == "line":
        while END_ID in history:
            history = history[history.index(END_ID) + 1 :]
    return history


def match_length(history, index):
    """Return how many of the words before that index are also the last words of the history."""
    length = 0
    while length < min(index, MAX_MATCH_LENGTH):
        if history[index - 1 - length] != history[-1 - length]:
            break
        length += 1
    return length


def plain_votes(unigram, history):
    """Return each word's votes in the word and the phrase component, and the longest match."""
    word_votes = Counter()
    phrase_votes = Counter()
    match_lengths = []
    for index, word in reversed(list(enumerate(history))):
        recency = 1 / (1 + (len(history) - index) / 40)
        word_votes[word] += recency / (1 + unigram[word] / 0.0005)
        length = match_length(history, index)
        if length > 0 and len(match_lengths) < MAX_MATCHES:
            phrase_votes[word] += recency * length**3
            match_lengths.append(length)
    return word_votes, phrase_votes, max(match_lengths, default=0)


def plain_evidence(unigram, history, word):
    """Return the five numbers that `core.HistoryCache.compute_evidence` gives for a token."""
    word_votes, phrase_votes, longest_match = plain_votes(unigram, history)
    totals = [word_votes.total(), phrase_votes.total()]
    word_prob = word_votes[word] / (totals[0] or 1)
    phrase_prob = phrase_votes[word] / (totals[1] or 1)
    return [*totals, longest_match, word_prob, phrase_prob]
