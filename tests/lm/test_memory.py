"""Scoring a document as one history, and the document cache, which users know as the memory."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from helpers import SAMPLE, STORED, TINY, run_cli, write

import nce_lm
from nce_lm.config.schema import InputConfig, TextConfig
from nce_lm.core import CACHE_WINDOW
from nce_lm.io import records
from nce_lm.io.files import find_sources
from nce_lm.io.whole_files import read_clean_text
from nce_lm.lm.scoring.document_cache import cache_statistics, mix_in_cache

PROSE = [line for line in SAMPLE.read_text().splitlines() if line]
STREAM = "--context", "stream"
# For each of the cache's components: the length of its n-grams, and the number of tokens over
# which a count fades by a factor of e.
COMPONENTS = [(1, 80), (1, 600), (2, 600), (3, 600)]


def random_text(length, size=6):
    """Return random word ids, and their log-probabilities under the uniform distribution."""
    ids = np.random.default_rng(length).integers(size, size=length).astype(np.int32)
    return ids, np.full(length, -math.log(size))


def as_jsonl(pages):
    return "".join(json.dumps({"text": page}) + "\n" for page in pages)


def plain_faded_counts(ids, position, document_start, ngram_length, fading_tokens):
    """Return the faded counts of the n-gram that ends at the position, and of its context."""
    earlier = np.arange(max(document_start + ngram_length - 1, position - CACHE_WINDOW), position)
    for distance in range(1, ngram_length):  # Keep the positions that follow the same context.
        earlier = earlier[ids[earlier - distance] == ids[position - distance]]
    weights = np.exp((earlier - position) / fading_tokens)
    return weights[ids[earlier] == ids[position]].sum(), weights.sum()


def test_the_components_are_faded_counts_of_the_window_within_each_document():
    ids, log_probs = random_text(70_000, size=40)
    document_starts = np.array([0, 1, 50])
    batches = [batch for _, batch in cache_statistics(ids, log_probs, document_starts)]
    probs = np.concatenate([batch.probs for batch in batches], -1)
    context_counts = np.concatenate([batch.context_counts for batch in batches], -1)

    around_a_segment_boundary = 28_721, 28_722, 28_723
    for position in [*range(60), *range(3000, 70_000, 997), *around_a_segment_boundary]:
        start = document_starts[document_starts <= position].max()
        for component, (length, fading) in enumerate(COMPONENTS):
            count, context_count = plain_faded_counts(ids, position, start, length, fading)
            assert context_counts[component, position] == pytest.approx(context_count, rel=1e-4)
            assert probs[component, position] * context_count == pytest.approx(count, abs=1e-4)


@pytest.mark.parametrize("length", [1, 2, 3, 40, 5000])
def test_probabilities_with_the_cache_sum_to_one(length):
    """Each word is tried as the text's last. Word 5 is unknown, and its spelling costs 3 nats."""
    unk_id = 5
    ids, log_probs = random_text(length)
    document_starts = np.zeros(1, np.int64)
    total = 0
    for word, model_prob in enumerate(np.array([1, 2, 3, 4, 5, 6]) / 21):
        ids[-1] = word
        spelling_log_probs = np.where(ids == unk_id, -3.0, 0.0)
        log_probs[-1] = math.log(model_prob) + spelling_log_probs[-1]
        scoring_ids = np.where(ids == unk_id, -1, ids)
        mixed = mix_in_cache(scoring_ids, log_probs, document_starts, unk_id, spelling_log_probs)
        total += math.exp(mixed[-1] - spelling_log_probs[-1])
    assert total == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("options", [(), STREAM, (*STREAM, "--arch", "gru")])
def test_every_way_of_scoring_a_document_agrees(options, sample_run, monkeypatch):
    run = sample_run(*options)
    pages = ["\n".join(PROSE[start : start + 4]) for start in range(0, 48, 4)]

    # In Python, the pages score alike together, in two threads, and one at a time.
    model = nce_lm.load(run, threads=2)
    monkeypatch.setattr("nce_lm.lm.backends.core_threads._MIN_WORK", 1)
    together = model.score(pages, context="stream", log_z="exact")
    alone = [model.score(page, context="stream", log_z="exact").log_prob for page in pages]
    assert [score.log_prob for score in together] == pytest.approx(alone, rel=1e-5)

    # The commands give the same total, whether a page is a record or a file.
    expected_total = pytest.approx(sum(alone), rel=1e-5)
    as_records = [write(as_jsonl(pages), "crawl"), "--field", "text"]
    as_files = [write(page, f"pages/{number:02}") for number, page in enumerate(pages)]
    monkeypatch.setattr(records, "BATCH_BYTES", 100)
    for inputs in (as_records, as_files):
        arguments = "-m", run, *STREAM, *inputs
        log10_probs = run_cli("score", *arguments, "--log-z", "exact").succeeded().out.split()
        assert sum(map(float, log10_probs)) * math.log(10) == expected_total
        evaluation = run_cli("eval", *arguments, "--json").json()
        assert -evaluation["tokens"] * math.log(evaluation["perplexity"]) == expected_total


def test_a_long_file_scores_alike_in_any_batches(trained, chain, monkeypatch):
    text = write(chain.text(1500, 4))

    def score_in_batches(batch_bytes):
        monkeypatch.setattr(records, "BATCH_BYTES", batch_bytes)
        outcome = run_cli("score", "-m", trained, *STREAM, text).succeeded()
        return [float(number) for number in outcome.out.split()]

    assert score_in_batches(700) == pytest.approx(score_in_batches(1 << 20), abs=1e-4)


def test_the_cache_makes_a_phrase_cheaper_when_it_comes_again(sample_run):
    model = nce_lm.load(sample_run())
    text = f"{PROSE[0]}\nlamp the of keeper\n" * 2
    log_probs = np.array(model.score(text, context="stream").token_log_probs)
    first_time, second_time = np.split(log_probs, 2)
    assert second_time[-4:].sum() > first_time[-4:].sum() + 5
    assert model.score(text, context="stream", memory=False) == model.score(text, memory=False)


def test_only_new_models_with_counts_have_a_cache(sample_run):
    def has_cache(run):
        command = "eval", "-m", run, SAMPLE, *STREAM, "--json"
        return run_cli(*command).json() != run_cli(*command, "--no-memory").json()

    assert has_cache(sample_run())
    assert not has_cache(sample_run("--ngrams", 0))
    assert not has_cache(STORED / "v4-counts")


def test_a_page_that_repeats_one_phrase_is_filtered_out_first(sample_run):
    pages = ["the keeper lit the lamp\n" * 40, "\n".join(PROSE[:3]), "\n".join(PROSE[3:6])]
    arguments = "-m", sample_run(), write(as_jsonl(pages)), "--field", "text", *STREAM
    rows = run_cli("score", *arguments, "--format=jsonl").out.splitlines()
    figures = [json.loads(row)["nce_lm"] for row in rows]
    repetitions = [page_figures["repetition"] for page_figures in figures]
    assert [repetition > 0.4 for repetition in repetitions] == [True, False, False]
    scores = nce_lm.load(sample_run()).score(pages, context="stream")
    assert [round(score.repetition, 6) for score in scores] == repetitions

    # By its perplexity alone, the repetitive page would be the best.
    perplexities = [page_figures["perplexity"] for page_figures in figures]
    assert perplexities[0] == min(perplexities)
    for criterion in (["--keep", "67%"], ["--max", 1e9]):
        assert run_cli("filter", *arguments, *criterion).out == as_jsonl(pages[1:])


def test_in_training_each_record_is_a_document():
    pages = [f"{line}\n{line}" for line in PROSE[:30]]
    path = write(as_jsonl(pages) + '{"text": ""}')
    for context, num_documents in (("line", 1), ("stream", 30)):
        sources = find_sources([path])
        config = InputConfig(field="text")
        with read_clean_text(sources, config, TextConfig(), context=context) as (text, _):
            assert len(text.spans) == num_documents

    options = "--field", "text", *STREAM, *TINY
    run_cli("train", path, "--valid", path, *options, "--out", "run").succeeded()
    manifest = json.loads(Path("run/run.json").read_text())
    assert len(manifest["documents"]["valid"]) == 30
    (document_starts_file,) = Path("cache").rglob("documents.npy")
    assert len(np.load(document_starts_file)) == 30
