"""Scorers, which are classifiers that learn a number."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from classifier_commands import train
from helpers import STORED, rated, run_cli, write, write_rated

import nce_lm
from nce_lm.classifier.score_scale import ScoreScale

BY_FIELD = "--field", "text"
TEST_TEXTS, TEST_SCORES = zip(*rated(300, seed=1), strict=True)


def train_scorer(pairs, **keywords):
    texts, scores = zip(*pairs, strict=True)
    return nce_lm.train_classifier(texts=texts, scores=scores, **keywords)


def correlation(first, second):
    return np.corrcoef(first, second)[0, 1]


def test_the_figures_are_those_of_the_scores(scorer_run):
    test = write_rated(rated(300, seed=1), "test.jsonl")
    options = "-m", scorer_run, test, *BY_FIELD
    figures = run_cli("classifier", "eval", *options, "--json", "--no-leave-out").json()
    scores = np.array(run_cli("classifier", "predict", *options).succeeded().out.split(), float)

    def ranks(values):
        return [np.mean(np.less(values, x)) + np.mean(np.equal(values, x)) / 2 for x in values]

    assert figures["spearman"] == pytest.approx(
        correlation(ranks(scores), ranks(TEST_SCORES)), 1e-3
    )
    assert figures["mean_absolute_error"] == pytest.approx(abs(scores - TEST_SCORES).mean(), 1e-3)
    assert figures["spearman"] > 0.95
    assert figures["mean_absolute_error"] < 0.3
    assert "Spearman" in run_cli("classifier", "eval", *options).succeeded().out


@pytest.mark.parametrize(("factor", "offset"), [(1e6, 0), (1e-4, -3), (20, 1000)])
def test_the_scale_makes_no_difference(factor, offset):
    pairs = rated(300)
    plain = train_scorer(pairs).scores(TEST_TEXTS)
    rescaled = train_scorer([(text, factor * score + offset) for text, score in pairs])
    unscaled = (rescaled.scores(TEST_TEXTS).astype(float) - offset) / factor
    np.testing.assert_allclose(unscaled, plain, atol=0.02)


def test_an_outlier_does_not_upset_the_order():
    scorer = train_scorer([*rated(400), ("filler1 filler2", 50.0)])
    assert correlation(scorer.scores(TEST_TEXTS), TEST_SCORES) > 0.9


def test_text_that_it_does_not_know_gets_the_mean(scorer_run):
    mean = np.mean([score for _, score in rated(600)])
    scores = nce_lm.load_classifier(scorer_run).scores(["", "совсем другой текст", "12 34"])
    assert scores.dtype == np.float32
    np.testing.assert_allclose(scores, mean, rtol=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_certain_answers_give_each_bin_its_mean(seed):
    random = np.random.default_rng(seed)
    scores = random.exponential(size=random.integers(2, 300)).round(random.integers(3))
    scores[:2] = 0, 9
    scale = ScoreScale.from_scores(scores, parent=None)
    reached = scores[:, None] >= scale.thresholds
    expected = scale.expected_scores(np.where(reached, 50, -50))
    bins = reached.sum(1)
    assert len(scale.thresholds) <= 16
    np.testing.assert_allclose(expected, [scores[bins == bin].mean() for bin in bins], atol=1e-9)


def test_every_command_gives_the_same_score(scorer_run):
    scorer = nce_lm.load_classifier(scorer_run)
    expected = scorer.scores(TEST_TEXTS)
    lines = write("\n".join(TEST_TEXTS) + "\n")
    scorer.export("scorer.ncelm", keep_rare=True)
    for model in (scorer_run, "scorer.ncelm"):
        printed = run_cli("score", "-m", model, lines).succeeded().out
        np.testing.assert_allclose(np.array(printed.split(), float), expected, atol=1e-4)
    for command in (["score", "--format", "jsonl"], ["classifier", "predict", "--json"]):
        printed = run_cli(*command, "-m", scorer_run, lines).succeeded().out.splitlines()
        scores = [json.loads(line)["score"] for line in printed]
        np.testing.assert_allclose(scores, expected, atol=1e-4)
    assert (pickle.loads(pickle.dumps(scorer)).scores(TEST_TEXTS) == expected).all()


def test_filter_keeps_the_highest(scorer_run):
    scores = nce_lm.load_classifier(scorer_run).scores(TEST_TEXTS)
    texts = np.array(TEST_TEXTS)
    command = "filter", "-m", scorer_run, write("\n".join(TEST_TEXTS) + "\n")
    assert run_cli(*command, "--min", 3).out.splitlines() == list(texts[scores >= 3])
    assert run_cli(*command, "--where", "score<=1.5").out.splitlines() == list(texts[scores <= 1.5])
    best = run_cli(*command, "--keep", "50%").succeeded()
    assert best.out.splitlines() == list(texts[scores > np.median(scores)])
    assert run_cli(*command, *best.err.split("cut-off ")[1].split()).out == best.out
    assert "score from" in run_cli(*command, "--preview").succeeded().out


def test_the_datatrove_filter_needs_no_label(scorer_run):
    from datatrove.data import Document

    from nce_lm.datatrove import NceLmFilter

    documents = [
        Document("grade5 grade4 grade3 filler1 filler2", "a"),
        Document("grade0 grade1 grade2 filler1", "b"),
    ]
    assert NceLmFilter(scorer_run, min=3).filter_batch(documents) == [True, (False, "low_score")]
    assert documents[0].metadata["nce_lm"]["score"] > 3.5


def test_ratings_as_people_save_them_give_the_same_scorer():
    pairs = rated(120)
    train(write_rated(pairs, "plain.jsonl"), *BY_FIELD, "--score", "score", out="plain")
    expected = nce_lm.load_classifier("plain").scores(TEST_TEXTS)

    missing = [(f"filler1 grade{n}", mark) for n, mark in enumerate(["", "NaN", "n/a", "#DIV/0!"])]
    rows = [f"{text};{str(score).replace('.', ',')}\n" for text, score in missing + pairs]
    lines = [f"__label__{score} {text}\n" for text, score in pairs]
    table = [{"text": text, "score": score} for text, score in [("filler2", None), *pairs]]
    pq.write_table(pa.Table.from_pylist(table), "rated.parquet")
    for arguments in (
        [write("text;score\n" + "".join(rows), "rated.csv"), *BY_FIELD],
        ["rated.parquet", *BY_FIELD],
        [write("".join(lines))],
    ):
        train(*arguments, "--score", "score", "--overwrite")
        assert (nce_lm.load_classifier("run").scores(TEST_TEXTS) == expected).all()


@pytest.mark.parametrize(
    ("scores", "cause"),
    [
        (["1", "good"], "'good', which is not a number"),
        (["1,250", "900"], "thousands or decimals"),
        ([3, 3.0], "nothing to learn"),
        ([None, "n/a"], "no text with a score"),
        ([[1, 2], 3], "not a number"),
    ],
)
def test_scores_that_cannot_be_learnt_are_refused(scores, cause):
    file = write_rated(zip(["some text", "more text"], scores, strict=True))
    run_cli("classifier", "train", file, *BY_FIELD, "--score", "score").refused(1, cause)


def test_labels_and_scores_are_not_mixed_up(scorer_run, classifier_run):
    file = write_rated(rated(30))
    training = "classifier", "train", file, *BY_FIELD
    run_cli(*training, "--score", "score", "--label", "score").refused(2, "only one")
    run_cli(*training, "--score", "stars").refused(1, "no score", "'score'")
    run_cli(*training, "--label", "score", "--init-from", scorer_run).refused(2, "Add --score")
    run_cli(*training, "--score", "score", "--init-from", classifier_run).refused(2, "labels")
    run_cli("score", "-m", scorer_run, "--label", "a", file).refused(2, "is a scorer")
    with pytest.raises(nce_lm.ConfigError, match="scores"):
        nce_lm.load_classifier(scorer_run).predict(["a"])
    with pytest.raises(nce_lm.ConfigError, match="predict"):
        nce_lm.load_classifier(classifier_run).scores(["a"])


def test_further_training_widens_the_range():
    pairs = rated(900)
    parent = train_scorer([pair for pair in pairs if pair[1] <= 2.5], out="low")
    assert parent.scores(TEST_TEXTS).max() <= 2.5
    scorer = train_scorer([pair for pair in pairs if pair[1] > 2.5], init_from=parent)
    assert abs(scorer.scores(TEST_TEXTS) - TEST_SCORES).mean() < 0.35


def test_a_stored_scorer_gives_the_scores_that_it_gave():
    expected = json.loads((STORED / "scorer-v7.json").read_text())
    scores = nce_lm.load_classifier(STORED / "scorer-v7.ncelm").scores(expected)
    np.testing.assert_allclose(scores, list(expected.values()), atol=1e-4)


def test_a_report_whose_figure_is_no_number_is_called_damaged(scorer_run):
    report_file = shutil.copytree(scorer_run, Path("copy")) / "report.json"
    report = json.loads(report_file.read_text())
    report["valid"]["spearman"] = [1]
    report_file.write_text(json.dumps(report))
    run_cli("export", "-m", "copy", "--out", "scorer.ncelm").refused(1, "report.json")
