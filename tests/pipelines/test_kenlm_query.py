"""`score --format kenlm` and the core's formatter, against plain Python."""

import json
import math

import numpy as np
import pytest
from helpers import SAMPLE, run_cli, write

from nce_lm import core
from nce_lm.base.logarithms import LN_10, perplexity_from_nats
from nce_lm.pipelines.score import kenlm_query
from nce_lm.pipelines.score.tokens import tokens_by_record

KNOWN_TEXT = SAMPLE.read_text() + "The long line, " * 5000 + "\n\n\nlast\n"
ODD_TEXT = f"Zwölf € <unk> x=1 <s> </s> ▁ a\ndon't don’t donʼt\n\n{'z' * 40_000} the\n"


def plain_output(pipeline):
    """Yield the text that `kenlm_query_output` should, a token at a time."""
    scorer = pipeline.scorer
    vocabulary = scorer.model.vocabulary
    costs = []
    known_costs = []
    for scored in pipeline.scored():
        scores = scored.scores
        records = zip(scores.log_probs, scores.oov_counts, tokens_by_record(scores), strict=True)
        for total, num_oov, tokens in records:
            history = int(scorer.has_line_start)
            for text, token_id, log_prob in [] if math.isnan(total) else tokens:
                kenlm_id = 0 if token_id < 0 or token_id == vocabulary.unk_id else token_id + 1
                order = min(history, scorer.backend.max_history or math.inf) + 1
                yield f"{text}={kenlm_id} {order} {log_prob / LN_10:.6f}\t"
                history += 1
                if token_id == vocabulary.end_id:
                    history = int(scorer.has_line_start)
                costs.append(-log_prob)
                if token_id >= 0:
                    known_costs.append(-log_prob)
            yield f"Total: {total / LN_10:.6f} OOV: {num_oov}\n"
    for name, nats in (("including", costs), ("excluding", known_costs)):
        perplexity = perplexity_from_nats(np.cumsum(nats)[-1], len(nats))
        yield f"Perplexity {name} OOVs:\t{perplexity:.6f}\n"
    yield f"OOVs:\t{len(costs) - len(known_costs)}\nTokens:\t{len(costs)}\n"


def plain_bytes(pipeline):
    return map(str.encode, plain_output(pipeline))


def assert_output_is_plain(monkeypatch, run, text, *options):
    command = ["score", "-m", run, write(text, "input.txt"), "--format", "kenlm", *options]
    output = run_cli(*command).succeeded().out
    monkeypatch.setattr(kenlm_query, "kenlm_query_output", plain_bytes)
    assert output.split("\t") == run_cli(*command).succeeded().out.split("\t")


@pytest.mark.parametrize("text", [KNOWN_TEXT, ODD_TEXT + KNOWN_TEXT], ids=["known", "odd"])
@pytest.mark.parametrize("tokenizer", ["whitespace", "words", "char", "bpe"])
def test_every_tokenizers_tokens_are_written_as_they_came(tokenizer, text, sample_run, monkeypatch):
    assert_output_is_plain(monkeypatch, sample_run(f"--tokenizer={tokenizer}"), text)


@pytest.mark.parametrize("options", [[], ["--no-bos"], ["--no-eos"], ["--context", "stream"]])
@pytest.mark.parametrize("model", ["--tokenizer=bpe", "--arch=log-bilinear"])
def test_records_may_be_skipped_or_have_several_lines(model, options, sample_run, monkeypatch):
    texts = ["the lamp\nthe old lamp", "", None, "zzz " * 5000, "the end"]
    records = "".join(json.dumps({"text": text}) + "\n" for text in texts) + "{broken\n"
    options = [*options, "--field", "text", "--errors", "skip"]
    assert_output_is_plain(monkeypatch, sample_run(model), records, *options)


def format_tokens(ids, log_probs, spellings=b"w", ends=None):
    """Return the core's output for tokens that all start at the first of the spellings' bytes."""
    formatter = core.QueryFormatter(end_id=-1, unk_id=-1, first_order=1, max_order=1)
    starts = np.zeros(len(ids), np.int64)
    ends = starts + 1 if ends is None else ends
    no_records = np.zeros(0, np.int64), np.zeros(0)
    text = formatter.format(spellings, starts, ends, np.int32(ids), log_probs, *no_records, True)
    return text.tobytes().decode()


def test_numbers_are_rounded_as_python_rounds_them():
    rng = np.random.default_rng(0)
    magnitudes = 10 ** rng.uniform(-9, 12, 20_000)
    near_ties = (rng.integers(0, 10**9, 20_000) + 0.5) / 1e6
    exact_ties = np.arange(1, 2000, 2) / 128
    extremes = [0, 9.9999996, 99_999.9999996, 1e300, math.inf]
    numbers = np.concatenate([magnitudes, near_ties, exact_ties, extremes])
    log_probs = np.append(numbers, -numbers) * LN_10
    ids = (2 ** rng.uniform(0, 31, len(log_probs)) - 1).astype(int)
    expected = [
        f"w={token_id + 1} 1 {log_prob / LN_10:.6f}"
        for token_id, log_prob in zip(ids, log_probs, strict=True)
    ]
    assert format_tokens(ids, log_probs).split("\t")[:-1] == expected


@pytest.mark.parametrize("end", [-1, 2])
def test_a_spelling_must_lie_within_its_text(end):
    with pytest.raises(ValueError, match="do not fit"):
        format_tokens([0], np.zeros(1), b"w", np.array([end]))
