"""Documents as histories, and the memory of their words."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, SAMPLE, TINY, run_cli, write

import nce_lm
from nce_lm.config.schema import InputConfig, TextConfig
from nce_lm.core import CACHE_WINDOW
from nce_lm.io import records
from nce_lm.io.files import find_sources
from nce_lm.io.whole_files import read_clean_text
from nce_lm.lm.scoring import document_cache

PROSE = [line for line in SAMPLE.read_text().splitlines() if line]
STREAM = "--context", "stream"


def random_text(length, size=6):
    random = np.random.default_rng(length)
    return random.integers(size, size=length).astype(np.int32), np.full(length, -math.log(size))


def test_the_parts_are_faded_counts_of_the_window_within_each_document():
    (ids, log_probs), documents = random_text(70_000, 40), np.array([0, 1, 50])
    found = [recall[:2] for _, recall in document_cache.cache_statistics(ids, log_probs, documents)]
    probabilities, totals = np.concatenate(found, -1)
    for place in [*range(60), *range(3000, 70_000, 997), 28_721, 28_722, 28_723]:
        start = documents[documents <= place].max()
        for part, (length, fading) in enumerate([(1, 80), (1, 600), (2, 600), (3, 600)]):
            earlier = np.arange(max(start + length - 1, place - CACHE_WINDOW), place)
            for back in range(1, length):
                earlier = earlier[ids[earlier - back] == ids[place - back]]
            weights = np.exp((earlier - place) / fading)
            assert totals[part, place] == pytest.approx(weights.sum(), rel=1e-4)
            count = weights[ids[earlier] == ids[place]].sum()
            assert probabilities[part, place] * weights.sum() == pytest.approx(count, abs=1e-4)


@pytest.mark.parametrize("length", [1, 2, 3, 40, 5000])
def test_the_whole_sums_to_one(length):
    (ids, log_probs), total, start = random_text(length), 0, np.zeros(1, np.int64)
    for ids[-1], chance in enumerate(np.array([1, 2, 3, 4, 5, 6]) / 21):
        log_probs[-1] = math.log(chance) - 3 * (ids[-1] == 5)
        total += math.exp(
            document_cache.mix_in_cache(
                np.where(ids == 5, -1, ids), log_probs, start, 5, -3.0 * (ids == 5)
            )[-1]
            + 3 * (ids[-1] == 5)
        )
    assert total == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("options", [(), STREAM, (*STREAM, "--arch", "gru")])
def test_every_way_of_scoring_a_document_agrees(options, sample_run, monkeypatch):
    run, pages = sample_run(*options), ["\n".join(PROSE[at : at + 4]) for at in range(0, 48, 4)]
    model = nce_lm.load(run, threads=2)
    monkeypatch.setattr("nce_lm.lm.backends.core_threads._MIN_WORK", 1)
    scores = model.score(pages, context="stream", log_z="exact")
    alone = [model.score(page, context="stream", log_z="exact").log_prob for page in pages]
    assert [score.log_prob for score in scores] == pytest.approx(alone, rel=1e-5)
    crawl = write("".join(json.dumps({"text": page}) + "\n" for page in pages), "crawl")
    files = [write(page, f"pages/{at:02}") for at, page in enumerate(pages)]
    monkeypatch.setattr(records, "BATCH_BYTES", 100)
    for text in ([crawl, "--field", "text"], files):
        given = "-m", run, *STREAM, *text
        found = run_cli("score", *given, "--log-z", "exact").succeeded().out.split()
        assert sum(map(float, found)) * math.log(10) == pytest.approx(sum(alone), rel=1e-5)
        figures = run_cli("eval", *given, "--json").json()
        assert -figures["tokens"] * math.log(figures["perplexity"]) == pytest.approx(
            sum(alone), rel=1e-5
        )


def test_a_long_file_scores_alike_in_any_batches(trained, chain, monkeypatch):
    command, found = ("score", "-m", trained, *STREAM, write(chain.text(1500, 4))), []
    for size in (700, 1 << 20):
        monkeypatch.setattr(records, "BATCH_BYTES", size)
        found.append([*map(float, run_cli(*command).succeeded().out.split())])
    assert found[0] == pytest.approx(found[1], abs=1e-4)


def test_the_memory_makes_a_phrase_cheaper_when_it_comes_again(sample_run):
    model, text = nce_lm.load(sample_run()), f"{PROSE[0]}\nlamp the of keeper\n" * 2
    first, second = np.split(np.array(model.score(text, context="stream").token_log_probs), 2)
    assert second[-4:].sum() > first[-4:].sum() + 5
    assert model.score(text, context="stream", memory=False) == model.score(text)


def test_only_new_models_with_counts_have_a_memory(sample_run):
    for run, has_one in (
        (sample_run(), True),
        (sample_run("--ngrams", 0), False),
        (ROOT / "tests/stored/v4-counts", False),
    ):
        command = "eval", "-m", run, SAMPLE, *STREAM, "--json"
        assert (run_cli(*command).json() != run_cli(*command, "--no-memory").json()) == has_one


def test_a_page_that_repeats_one_phrase_is_filtered_out_first(sample_run):
    pages = ["the keeper lit the lamp\n" * 40, *("\n".join(PROSE[at : at + 3]) for at in (0, 3))]
    lines = [json.dumps({"text": page}) + "\n" for page in pages]
    options = "-m", sample_run(), write("".join(lines)), "--field", "text", *STREAM
    answers = [
        json.loads(x)["nce_lm"]
        for x in run_cli("score", *options, "--format=jsonl").out.splitlines()
    ]
    assert [answer["repetition"] > 0.4 for answer in answers] == [True, False, False]
    scores = nce_lm.load(sample_run()).score(pages, context="stream")
    assert [round(x.repetition, 6) for x in scores] == [x["repetition"] for x in answers]
    assert min(answers, key=lambda answer: answer["perplexity"]) is answers[0]
    for criterion in (["--keep", "67%"], ["--max", 1e9]):
        assert run_cli("filter", *options, *criterion).out == "".join(lines[1:])


def test_in_training_each_record_is_a_document():
    path = write(
        "".join(json.dumps({"text": f"{x}\n{x}"}) + "\n" for x in PROSE[:30]) + '{"text": ""}'
    )
    for context, documents in (("line", 1), ("stream", 30)):
        with read_clean_text(
            find_sources([path]), InputConfig(field="text"), TextConfig(), context=context
        ) as (
            text,
            _,
        ):
            assert len(text.spans) == documents
    run_cli(
        "train", path, "--valid", path, "--field", "text", *STREAM, *TINY, "--out", "r"
    ).succeeded()
    assert len(json.loads(Path("r/run.json").read_text())["documents"]["valid"]) == 30
    (stored,) = Path("cache").rglob("documents.npy")
    assert len(np.load(stored)) == 30
