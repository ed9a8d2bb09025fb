import math
import random
from dataclasses import asdict

import numpy as np
import pytest
import torch
from helpers import CPU, run_cli, write
from model_helpers import encoded, language_model, random_model, torch_backend, vocabulary_of, zipf

import nce_lm
from nce_lm.config.schema import ModelConfig
from nce_lm.lm.backends import torch_windows
from nce_lm.lm.backends.base import LogZMethod
from nce_lm.lm.loading import load_language_model
from nce_lm.lm.nn.normalisers import ExactNormaliser, ShortlistNormaliser
from nce_lm.lm.scoring.evaluation import evaluate_scores
from nce_lm.nce import softmax
from nce_lm.nce.shortlist import inclusion_probabilities, shortlist_weights
from nce_lm.storage.run_folder import RunFolder

SIZE, END, UNK = 40, 0, 1
UNKNOWN = int(np.float32(-math.log(77)).view(np.int32))
VOCABULARY = vocabulary_of(["</s>", "<unk>", *map(str, range(2, SIZE))])
MODEL = random_model(ModelConfig(dim=8, layers=2, dropout=0.5), zipf(SIZE))


def evaluation_of(text, context="line"):
    backend = torch_backend(language_model(ModelConfig(), VOCABULARY, {}), MODEL.eval())
    answers = backend.score_in_batches(text, LogZMethod("exact", True), context)
    return asdict(evaluate_scores(backend, text, answers))


def random_lines(seed):
    rng = random.Random(seed)
    words = [UNKNOWN, *range(1, SIZE)]
    return [[*rng.choices(words, k=rng.choice([1, 2, 5, 9, 90])), END] for _ in range(40)]


def plain_evaluation(sequences):
    """One sequence at a time, with every score in hand."""
    costs, log_zs, model = [], [], MODEL.eval()
    for ids in sequences:
        targets = torch.tensor([UNK if word == UNKNOWN else word for word in ids])
        inputs = targets.roll(1)[:, None]
        hidden = model.run_network(inputs, torch.arange(len(ids))[:, None] == 0)[0][:, 0]
        scores = (hidden @ model.words.weight.T + model.log_unigram - model.gamma).double()
        costs += (-scores.log_softmax(1)[range(len(ids)), targets]).tolist()
        log_zs += scores.logsumexp(1).tolist()
    ids, costs = np.concatenate(sequences), np.array(costs)
    oov = ids == UNKNOWN
    costs[oov] += math.log(77)
    return {
        "perplexity": math.exp(costs.mean()),
        "perplexity_known": math.exp(costs[~oov].mean()),
        "bits_per_byte": costs.sum() / math.log(2) / len(ids),
        "tokens": len(ids),
        "oov": oov.sum(),
        "lines": (ids == END).sum(),
        "log_z_mean": np.mean(log_zs),
        "log_z_sd": np.std(log_zs),
    }


@pytest.mark.parametrize("batch", [1, 7, 64, 300, 8192])
@pytest.mark.parametrize("context", ["line", "stream"])
def test_evaluation_equals_a_plain_one_at_any_batch_size(context, batch, monkeypatch):
    monkeypatch.setattr(torch_windows, "STRETCH_TOKENS", batch)
    monkeypatch.setattr(torch_windows, "BATCH_TOKENS", 20)
    monkeypatch.setattr(softmax, "_CPU_BLOCK", (50, 16))
    lines = random_lines(batch)
    files = [np.concatenate(lines[a:b]) for a, b in ((0, 15), (15, 16), (16, 18), (18, 40))]
    text = encoded(np.concatenate(files), np.cumsum([0, *map(len, files[:-1])]))
    expected = plain_evaluation(lines if context == "line" else files)
    assert evaluation_of(text, context) == pytest.approx(expected, rel=1e-5)


def test_independent_lines_can_come_in_any_order():
    lines = random_lines(0)
    forward, backward = (evaluation_of(encoded(np.concatenate(x))) for x in (lines, lines[::-1]))
    assert forward == pytest.approx(backward, rel=1e-6)


def test_exact_probabilities_of_a_trained_model_sum_to_one(trained):
    model = torch_backend(load_language_model(RunFolder(trained))).module
    words = torch.arange(len(model.log_unigram))
    hidden, _ = model.run_network(
        torch.randint(len(words), (30, 1)), torch.zeros(30, 1, dtype=torch.bool)
    )
    for vector in hidden:
        vectors = vector.expand(len(words), -1)
        total = ExactNormaliser(model, CPU)(vectors, words).log_probs.exp().sum()
        assert total.item() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("size", [10, SIZE])
def test_the_shortlist_follows_its_formula(size):
    inclusion = inclusion_probabilities(zipf(SIZE), size)
    assert inclusion.sum() == pytest.approx(size)
    scale = inclusion[-1] / zipf(SIZE)[-1]
    np.testing.assert_allclose(inclusion, np.minimum(1, scale * zipf(SIZE)))
    shortlist = ShortlistNormaliser(MODEL.eval(), shortlist_weights(zipf(SIZE), size), CPU)
    assert len(shortlist.words) == size
    hidden, targets = torch.randn(SIZE, 8), torch.arange(SIZE)
    scores = hidden @ MODEL.words.weight.T + MODEL.log_unigram - MODEL.gamma
    weights = torch.zeros(SIZE, SIZE)
    weights[:, shortlist.words] = torch.tensor(1 / inclusion).float()[shortlist.words]
    expected = (weights.fill_diagonal_(1) * scores.exp()).sum(1).log()
    torch.testing.assert_close(shortlist(hidden, targets).log_z, expected)


def test_an_unseen_word_costs_more_than_a_literal_unk(trained):
    def evaluate(text, *options):
        return run_cli("eval", "-m", trained, write(text), "--json", *options).json()

    literal, unseen = evaluate("w1 <unk> w2\n"), evaluate("w1 gibberé w2\n")
    assert (literal["oov"], unseen["oov"], unseen["tokens"], unseen["lines"]) == (0, 1, 4, 1)
    assert unseen["perplexity"] > literal["perplexity"] * 256 ** (8 / 4)
    assert unseen["bits_per_byte"] == pytest.approx(4 * math.log2(unseen["perplexity"]) / 15)
    plain = evaluate("w1 gibberé w2\n", "--no-oov-penalty")
    assert plain["perplexity"] == pytest.approx(literal["perplexity"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("W1 W2 w3", "letter case"),
        ("w1, (w2) w3.", "punctuation attached"),
        ("灯台守は毎晩階段を上った。", "without spaces"),
        ("un autre texte", "another language"),
        ("w1 w2 w3", None),
    ],
)
def test_a_high_oov_rate_gets_a_warning_with_its_cause(text, cause, trained):
    err = run_cli("eval", "-m", trained, write(text)).succeeded().err
    assert cause in err if cause else "warning" not in err


def test_a_learnt_ln_z_that_is_far_off_is_not_the_default(trained, monkeypatch):
    assert nce_lm.load(trained).info()["default_log_z"] == "learnt"
    monkeypatch.setattr("nce_lm.lm.backends.log_z._MAX_BIAS", -1)
    model = nce_lm.load(trained)
    assert model.score("w1 w2").log_prob == model.score("w1 w2", log_z="exact").log_prob
    assert model.info()["default_log_z"] == "exact"
