"""The figures of an evaluation, held against plain formulas, and what unknown words do to them."""

import math
import random
from dataclasses import asdict, astuple

import numpy as np
import pytest
import torch
from helpers import run_cli, write
from model_helpers import encoded, language_model, random_model, torch_backend, vocabulary_of, zipf

import nce_lm
from nce_lm.config.schema import ModelConfig
from nce_lm.lm.backends import torch_windows
from nce_lm.lm.backends.base import LogZMethod
from nce_lm.lm.scoring.evaluation import evaluate_scores
from nce_lm.nce import softmax

SIZE = 40
END = 0
UNK = 1
SPELLING_COST = math.log(77)  # in nats
# An unknown word's id is the bits of its spelling's log-probability, as a float32.
UNKNOWN = int(np.float32(-SPELLING_COST).view(np.int32))
VOCABULARY = vocabulary_of(["</s>", "<unk>", *map(str, range(2, SIZE))])
MODEL = random_model(ModelConfig(dim=8, layers=2, dropout=0.5), zipf(SIZE)).eval()


def random_lines(seed):
    rng = random.Random(seed)
    words = [UNKNOWN, *range(1, SIZE)]
    lines = []
    for _ in range(40):
        length = rng.choice([1, 2, 5, 9, 90])
        lines.append([*rng.choices(words, k=length), END])
    return lines


def evaluate_with_backend(text, context="line"):
    backend = torch_backend(language_model(ModelConfig(), VOCABULARY, {}), MODEL)
    batches = backend.score_in_batches(text, LogZMethod("exact", charges_spelling=True), context)
    return asdict(evaluate_scores(backend, text, batches))


def plain_evaluation(sequences):
    """Evaluate one sequence at a time, from the scores of the whole vocabulary."""
    costs = []
    log_zs = []
    for ids in sequences:
        targets = torch.tensor([UNK if word == UNKNOWN else word for word in ids])
        inputs = targets.roll(1)[:, None]  # The end mark comes round to the front, as <s>.
        starts_history = torch.arange(len(ids))[:, None] == 0
        hidden, _ = MODEL.run_network(inputs, starts_history)
        scores = (hidden[:, 0] @ MODEL.words.weight.T + MODEL.log_unigram - MODEL.gamma).double()
        costs += (-scores.log_softmax(1)[range(len(ids)), targets]).tolist()
        log_zs += scores.logsumexp(1).tolist()

    ids = np.concatenate(sequences)
    is_unknown = ids == UNKNOWN
    costs = np.array(costs)
    costs[is_unknown] += SPELLING_COST
    return {
        "perplexity": math.exp(costs.mean()),
        "perplexity_known": math.exp(costs[~is_unknown].mean()),
        "bits_per_byte": costs.sum() / math.log(2) / len(ids),  # `encoded` gives a token one byte
        "tokens": len(ids),
        "oov": is_unknown.sum(),
        "lines": (ids == END).sum(),
        "log_z_mean": np.mean(log_zs),
        "log_z_sd": np.std(log_zs),
    }


@pytest.mark.parametrize("stretch_tokens", [1, 7, 64, 300, 8192])
@pytest.mark.parametrize("context", ["line", "stream"])
def test_evaluation_equals_a_plain_one_at_any_batch_size(context, stretch_tokens, monkeypatch):
    monkeypatch.setattr(torch_windows, "STRETCH_TOKENS", stretch_tokens)
    monkeypatch.setattr(torch_windows, "BATCH_TOKENS", 20)
    monkeypatch.setattr(softmax, "_CPU_BLOCK", (50, 16))
    lines = random_lines(seed=stretch_tokens)
    line_groups = lines[:15], lines[15:16], lines[16:18], lines[18:]
    documents = [np.concatenate(group) for group in line_groups]
    document_starts = np.cumsum([0, *map(len, documents[:-1])])
    text = encoded(np.concatenate(documents), document_starts)
    expected = plain_evaluation(lines if context == "line" else documents)
    assert evaluate_with_backend(text, context) == pytest.approx(expected, rel=1e-5)


def test_independent_lines_can_come_in_any_order():
    lines = random_lines(0)
    forward = evaluate_with_backend(encoded(np.concatenate(lines)))
    backward = evaluate_with_backend(encoded(np.concatenate(lines[::-1])))
    assert forward == pytest.approx(backward, rel=1e-6)


def test_a_score_has_each_tokens_figure(trained):
    text = "w1 oops\nw2"
    score = nce_lm.load(trained).score(text, log_z="exact")
    _, *rows = run_cli("score", "-m", trained, write(text), "--format=surprisal").out.splitlines()
    _, _, words, bits = zip(*map(str.split, rows), strict=True)
    assert score.words == list(words) == ["w1", "oops", "</s>", "w2", "</s>"]
    assert score.token_log_probs == pytest.approx(-math.log(2) * np.array(bits, float), abs=1e-5)
    log_prob, tokens, oov, *_ = astuple(score)
    assert (log_prob, tokens, oov) == (sum(score.token_log_probs), 5, 1)


def test_an_unseen_word_costs_more_than_a_literal_unk(trained):
    def evaluate(text, *options):
        return run_cli("eval", "-m", trained, write(text), "--json", *options).json()

    literal = evaluate("w1 <unk> w2\n")
    unseen = evaluate("w1 gibberé w2\n")
    assert literal["oov"] == 0
    assert (unseen["oov"], unseen["tokens"], unseen["lines"]) == (1, 4, 1)
    # The word has 8 bytes. The line has 4 tokens and 15 bytes.
    assert unseen["perplexity"] > literal["perplexity"] * 256 ** (8 / 4)
    assert unseen["bits_per_byte"] == pytest.approx(4 * math.log2(unseen["perplexity"]) / 15)
    without_penalty = evaluate("w1 gibberé w2\n", "--no-oov-penalty")
    assert without_penalty["perplexity"] == pytest.approx(literal["perplexity"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("W1 W2 w3", "letter case"),
        ("w1, (w2) w3.", "punctuation attached"),
        ("灯台守は毎晩階段を上った。", "without spaces"),
        ("un autre texte", "another language"),
    ],
)
def test_a_high_oov_rate_gets_a_warning_with_its_cause(text, cause, trained):
    assert cause in run_cli("eval", "-m", trained, write(text)).succeeded().err


def test_known_words_get_no_warning(trained):
    assert "warning" not in run_cli("eval", "-m", trained, write("w1 w2 w3")).succeeded().err
