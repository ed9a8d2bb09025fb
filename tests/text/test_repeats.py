"""Thinning out a corpus that repeats itself."""

import textwrap
from collections import Counter

import numpy as np
import pytest
from helpers import PLAIN_CPU, SAMPLE, TINY, run_cli, same_weights, topic_text, write

from nce_lm.io.documents import CleanText
from nce_lm.text.repeats import exact_copies, near_copies
from nce_lm.text.repeats.thinning import thin_repeats

LINES = [" ".join(line.split()) for line in SAMPLE.read_text().splitlines() if len(line) > 45]


def thin(*documents):
    """Return the lines that each document keeps, and the fraction of the text that is repeats."""
    texts = ["".join(f"{line}\n" for line in lines).encode() for lines in documents]
    with (
        CleanText.load(write(b"".join(texts)), map(len, texts)) as text,
        thin_repeats(text, threads=2) as (kept, fraction),
    ):
        return [b"".join(blocks).decode().splitlines() for blocks in kept.documents()], fraction


@pytest.mark.parametrize("size", [64, 1 << 20])
def test_copies_of_a_corpus_become_one(size, monkeypatch):
    """The small size cuts most lines into several chunks."""
    monkeypatch.setattr(exact_copies, "_CHUNK_BYTES", size)
    monkeypatch.setattr(near_copies, "_BLOCK_BYTES", 4 * size)
    monkeypatch.setattr(exact_copies, "_KEYS_AT_ONCE", size // 20)
    lines = [*LINES, "yes", "no", "yes", "thank you", "yes"]
    assert thin(lines * 4) == thin(*[lines] * 4) == ([lines], pytest.approx(0.75, abs=0.01))
    assert thin(lines) == ([lines], pytest.approx(0, abs=0.01))
    assert thin(LINES[:50], LINES[30:])[0] == [LINES[:50], LINES[50:]]


def test_lines_that_come_again_by_nature_keep_their_frequency():
    greeting = "good morning and thank you for calling , how may i help you today ?"
    natural = [*LINES, *["yes", "thank you"] * 8, *[greeting] * 12]
    copied = np.random.default_rng(0).permutation([*natural, *LINES[:20] * 3]).tolist()
    (kept,), _ = thin(copied)
    assert Counter(kept) == Counter(natural)


def test_a_markov_chains_lines_are_all_natural(chain):
    lines = chain.text(3000, 0).splitlines()
    assert thin(lines) == ([lines], pytest.approx(0.15, abs=0.12))


def test_a_corpus_is_not_thinned_to_nothing():
    assert thin(LINES[:2] * 100)[0] == [LINES[:2] * 100]


def test_four_copies_give_one_copys_model_and_say_so():
    four = write(SAMPLE.read_text() * 4)
    options = (*TINY, *PLAIN_CPU, "--json")
    one = run_cli("train", SAMPLE, *options, "--out", "one").json()
    for _ in range(2):  # the second time, from the cache
        outcome = run_cli("train", four, *options, "--out", "four", "--overwrite")
        assert "75% of the corpus repeats earlier lines" in outcome.err
    assert (outcome.json()["valid"], outcome.json()["repeats"]) == (one["valid"], 0.75)
    assert same_weights("one", "four")
    assert "75% of which was repeats" in run_cli("info", "-m", "four").out
    kept = run_cli("train", four, *options, "--set", "train.repeats=keep").json()
    assert kept["corpus_tokens"] > 3.8 * one["corpus_tokens"]


@pytest.mark.parametrize("fraction", [0.3, 0.5])
def test_scattered_repeats_do_not_flatter_the_held_out_perplexity(fraction):
    rng = np.random.default_rng(0)
    distinct = topic_text(600).splitlines()
    copies = rng.choice(distinct, int(len(distinct) * fraction / (1 - fraction)))
    corpus = write("\n".join(rng.permutation([*distinct, *copies])))
    options = "--test", write(topic_text(100, 1), "test.txt"), "--dim", 16, "--epochs", 8, "--json"
    thinned = run_cli("train", corpus, *options).json()
    clean = run_cli("train", write("\n".join(distinct), "clean"), *options).json()
    assert thinned["valid"]["perplexity"] == pytest.approx(thinned["test"]["perplexity"], rel=0.1)
    assert thinned["test"]["perplexity"] == pytest.approx(clean["test"]["perplexity"], rel=0.05)


def edit_line(line, rng):
    """Insert one or two new words, which may replace an old one."""
    words = line.split()
    position = rng.integers(len(words))
    inserted = ["zebra"] * rng.integers(1, 3)
    num_removed = rng.integers(2)
    words[position : position + num_removed] = inserted
    return " ".join(words)


def test_near_copies_go_and_the_first_of_each_stays():
    rng = np.random.default_rng(0)
    lines = [line for line in LINES if len(line) > 70]
    edited = [edit_line(line, rng) for line in lines]
    (first, second), fraction = thin(lines, [*edited, "the very end"])
    assert first == lines
    assert second[-1] == "the very end"
    assert fraction == pytest.approx(0.5, abs=0.04)
    assert len(second) < 0.15 * len(lines)


def test_a_document_that_comes_again_with_other_line_breaks_goes():
    again = textwrap.wrap(" ".join(LINES), 150)
    (_, second), _ = thin(LINES, [*again, "the end"])
    assert len(second) < 0.15 * len(again)


def test_near_copies_are_found_in_a_script_without_spaces():
    rng = np.random.default_rng(0)
    lines = ["".join(map(chr, 0x4E00 + rng.zipf(1.3, 40) % 3000)) for _ in range(200)]
    (kept,), _ = thin(lines + [f"{line[:20]}的{line[22:]}" for line in lines])
    assert kept[:200] == lines
    assert len(kept) == pytest.approx(200, abs=20)


def test_a_corpus_on_one_line_loses_its_repeats_and_stays_a_line():
    words = np.random.default_rng(0).choice(" ".join(LINES).split(), 20_000)
    ((kept,),), _ = thin([" ".join(list(words) * 3)])
    assert kept.startswith(" ".join(words))
    assert len(kept.split()) < 1.2 * len(words)


def test_a_log_of_one_template_is_kept_whole():
    lines = [
        f"request {number} was served from the cache of the western region"
        for number in range(3000)
    ]
    assert thin(lines)[0] == [lines]
