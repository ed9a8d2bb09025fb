"""A corpus that repeats itself."""

import textwrap
from collections import Counter

import numpy as np
import pytest
from helpers import PLAIN_CPU, SAMPLE, TINY, run_cli, same_weights, topic_text, write

from nce_lm.io.clean import CleanText
from nce_lm.text import repeats

LINES = [" ".join(line.split()) for line in SAMPLE.read_text().splitlines() if len(line) > 45]


def thinned(*documents):
    texts = ["".join(f"{line}\n" for line in lines).encode() for lines in documents]
    with (
        CleanText.load(write(b"".join(texts)), map(len, texts)) as text,
        repeats.thinned(text) as (kept, share),
    ):
        return [b"".join(x).decode().splitlines() for x in kept.documents()], share


@pytest.mark.parametrize("size", [64, 1 << 20])
def test_copies_of_a_corpus_become_one(size, monkeypatch):
    """The small size cuts most lines into pieces."""
    monkeypatch.setattr(repeats, "_CHUNK_BYTES", size)
    monkeypatch.setattr(repeats, "_KEYS_AT_ONCE", size // 20)
    lines = [*LINES, "yes", "no", "yes", "thank you", "yes"]
    assert thinned(lines * 4) == thinned(*[lines] * 4) == ([lines], pytest.approx(0.75, abs=0.01))
    assert thinned(lines) == ([lines], pytest.approx(0, abs=0.01))
    assert thinned(LINES[:50], LINES[30:])[0] == [LINES[:50], LINES[50:]]


def test_lines_that_come_again_by_nature_keep_their_share():
    greeting = "good morning and thank you for calling , how may i help you today ?"
    natural = [*LINES, *["yes", "thank you"] * 8, *[greeting] * 12]
    copied = np.random.default_rng(0).permutation([*natural, *LINES[:20] * 3]).tolist()
    (kept,), _ = thinned(copied)
    assert Counter(kept) == Counter(natural)


def test_a_chains_lines_are_all_natural(chain):
    lines = chain.text(3000, 0).splitlines()
    assert thinned(lines) == ([lines], pytest.approx(0.15, abs=0.12))


def test_a_corpus_is_not_thinned_to_nothing():
    assert thinned(LINES[:2] * 100)[0] == [LINES[:2] * 100]


def test_four_copies_give_one_copys_model_and_say_so():
    four, options = write(SAMPLE.read_text() * 4), (*TINY, *PLAIN_CPU, "--json")
    one = run_cli("train", SAMPLE, *options, "--out", "one").json()
    for _ in range(2):  # the second time, from the cache
        outcome = run_cli("train", four, *options, "--out", "four", "--overwrite")
        assert "75% of the corpus repeats earlier lines" in outcome.err
    assert (outcome.json()["valid"], outcome.json()["repeats"]) == (one["valid"], 0.75)
    assert same_weights("one", "four")
    assert "75% of which was repeats" in run_cli("info", "-m", "four").out
    kept = run_cli("train", four, *options, "--set", "train.repeats=keep").json()
    assert kept["corpus_tokens"] > 3.8 * one["corpus_tokens"]


@pytest.mark.parametrize("share", [0.3, 0.5])
def test_scattered_repeats_do_not_flatter_the_held_out_figure(share):
    random, distinct = np.random.default_rng(0), topic_text(600).splitlines()
    copies = random.choice(distinct, int(len(distinct) * share / (1 - share)))
    corpus = write("\n".join(random.permutation([*distinct, *copies])))
    options = "--test", write(topic_text(100, 1), "test.txt"), "--dim", 16, "--epochs", 8, "--json"
    ours, clean = (
        run_cli("train", x, *options).json() for x in (corpus, write("\n".join(distinct), "clean"))
    )
    assert ours["valid"]["perplexity"] == pytest.approx(ours["test"]["perplexity"], rel=0.1)
    assert ours["test"]["perplexity"] == pytest.approx(clean["test"]["perplexity"], rel=0.05)


def edited(line, random):
    words = line.split()
    at = random.integers(len(words))
    words[at : at + random.integers(2)] = ["zebra"] * random.integers(1, 3)
    return " ".join(words)


def test_near_copies_go_and_the_first_of_each_stays():
    random, lines = np.random.default_rng(0), [x for x in LINES if len(x) > 70]
    (first, second), share = thinned(lines, [*(edited(x, random) for x in lines), "the very end"])
    assert (first, second[-1], share) == (lines, "the very end", pytest.approx(0.5, abs=0.04))
    assert len(second) < 0.15 * len(lines)


def test_a_document_that_comes_again_with_other_line_breaks_goes():
    again = textwrap.wrap(" ".join(LINES), 150)
    assert len(thinned(LINES, [*again, "the end"])[0][1]) < 0.15 * len(again)


def test_near_copies_are_found_in_a_script_without_spaces():
    random = np.random.default_rng(0)
    lines = ["".join(map(chr, 0x4E00 + random.zipf(1.3, 40) % 3000)) for _ in range(200)]
    kept = thinned(lines + [f"{x[:20]}的{x[22:]}" for x in lines])[0][0]
    assert (kept[:200], len(kept)) == (lines, pytest.approx(200, abs=20))


def test_a_corpus_on_one_line_loses_its_repeats_and_stays_a_line():
    words = np.random.default_rng(0).choice(" ".join(LINES).split(), 20_000)
    ((kept,),), _ = thinned([" ".join([*words] * 3)])
    assert kept.startswith(" ".join(words))
    assert len(kept.split()) < 1.2 * len(words)


def test_a_log_of_one_template_is_of_its_own_nature():
    lines = [f"request {n} was served from the cache of the western region" for n in range(3000)]
    assert thinned(lines)[0] == [lines]
