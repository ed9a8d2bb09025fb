"""ARPA files, as KenLM reads them."""

import random
from pathlib import Path

import kenlm
import pytest


def assert_valid(path="model.arpa"):
    """Returns KenLM's reading of it."""
    header, *sections, end = Path(path).read_text().split("\n\n")
    levels = [[row.split("\t") for row in x.split("\n")[1:]] for x in sections]
    assert header.split("\n")[1:] == [f"ngram {n}={len(x)}" for n, x in enumerate(levels, 1)]
    assert end == "\\end\\\n"
    ngrams = {tuple(row[1].split(" ")): float(row[0]) for level in levels for row in level}
    assert len(ngrams) == sum(map(len, levels))
    assert ngrams["<s>",] == -99 and max(ngrams.values()) <= 0 and ("<unk>",) in ngrams
    assert all(x[1:] in ngrams and x[:-1] in ngrams for x in ngrams if len(x) > 1)
    assert all(len(row) == 2 for row in levels[-1])
    model, words = kenlm.Model(path), [x[0] for x in ngrams if len(x) == 1 and x != ("<s>",)]
    contexts = [x for x in ngrams if x[-1] != "</s>"]
    for context in [(), ("<s>",), *random.Random(0).sample(contexts, min(len(contexts), 40))]:
        state, out = kenlm.State(), kenlm.State()
        (model.BeginSentenceWrite if context[:1] == ("<s>",) else model.NullContextWrite)(state)
        for word in context[context[:1] == ("<s>",) :]:
            model.BaseScore(state, word, out)
            state, out = out, state
        assert sum(10 ** model.BaseScore(state, x, out) for x in words) == pytest.approx(
            1, abs=1e-4
        )
    return model


def perplexity(model, text):
    lines = Path(text).read_text().splitlines()
    return 10 ** (-sum(map(model.score, lines)) / sum(len(x.split()) + 1 for x in lines))
