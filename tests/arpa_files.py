"""Checks the ARPA files that tests write, both as text and as KenLM reads them."""

import random
from pathlib import Path

import kenlm
import pytest

NUM_CHECKED_CONTEXTS = 40


def load_valid_arpa(path="model.arpa"):
    """Assert that the file is a well-formed, normalised model, and return it as KenLM loads it."""
    log10_probs = _read_ngrams(path)
    assert log10_probs[("<s>",)] == -99
    assert max(log10_probs.values()) <= 0
    assert ("<unk>",) in log10_probs
    for ngram in log10_probs:
        if len(ngram) > 1:
            assert ngram[1:] in log10_probs
            assert ngram[:-1] in log10_probs

    model = kenlm.Model(path)
    words = [ngram[0] for ngram in log10_probs if len(ngram) == 1 and ngram != ("<s>",)]
    contexts = [ngram for ngram in log10_probs if ngram[-1] != "</s>"]
    some_contexts = random.Random(0).sample(contexts, min(len(contexts), NUM_CHECKED_CONTEXTS))
    for context in [(), ("<s>",), *some_contexts]:
        state = _state_after(model, context)
        unused_state = kenlm.State()
        total = sum(10 ** model.BaseScore(state, word, unused_state) for word in words)
        assert total == pytest.approx(1, abs=1e-4)
    return model


def kenlm_perplexity(model, text_path):
    """Return a KenLM model's perplexity on a file, counting each line's </s> as a token."""
    lines = Path(text_path).read_text().splitlines()
    num_tokens = sum(len(line.split()) + 1 for line in lines)
    return 10 ** (-sum(map(model.score, lines)) / num_tokens)


def _read_ngrams(path):
    """Check the file's layout, and return each n-gram's log10 probability."""
    header, *sections, end = Path(path).read_text().split("\n\n")
    assert end == "\\end\\\n"
    levels = []
    for section in sections:
        _heading, *lines = section.split("\n")
        levels.append([line.split("\t") for line in lines])
    sizes = [f"ngram {length}={len(rows)}" for length, rows in enumerate(levels, 1)]
    assert header.split("\n")[1:] == sizes
    assert all(len(row) == 2 for row in levels[-1])  # The longest n-grams have no back-off weight.

    log10_probs = {}
    for rows in levels:
        for log10_prob, words, *_backoff in rows:
            log10_probs[tuple(words.split(" "))] = float(log10_prob)
    assert len(log10_probs) == sum(map(len, levels))  # None is listed twice.
    return log10_probs


def _state_after(model, context):
    state = kenlm.State()
    if context[:1] == ("<s>",):
        model.BeginSentenceWrite(state)
        context = context[1:]
    else:
        model.NullContextWrite(state)
    for word in context:
        next_state = kenlm.State()
        model.BaseScore(state, word, next_state)
        state = next_state
    return state
