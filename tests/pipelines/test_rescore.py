"""`rescore`, and the right-to-left models that it can weigh."""

import random
import re
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from helpers import PLAIN_CPU, SAMPLE, run_cli, same_weights, write

import nce_lm
from nce_lm.pipelines.tuning import Lists
from nce_lm.text import encoding

GOOD, BAD = "w1 w2", "blorf snee é"
JOB = "--format", "kaldi", "nbest", "--scores", "scores", "--references", "ref"


def rescored(run, content, *options):
    """The output with X for each score, and the scores."""
    out = run_cli("rescore", "-m", run, write(content), *options).succeeded().data.decode("latin-1")
    number = r"-?\d+\.\d{6}|nan"
    return re.sub(number, "X", out), [float(found) for found in re.findall(number, out)]


def test_kaldi_gets_a_cost_in_nats_for_each_key(trained):
    content = f"b-2 {GOOD}\na-1\n\na-2\t<s> {GOOD} </s>\r\na-3 "
    out, costs = rescored(trained, content, "--format", "kaldi")
    assert out == "b-2\tX\na-1\tX\n\na-2\tX\na-3\tX\n"
    scores = nce_lm.load(trained).score([GOOD, "", GOOD, ""])
    assert costs == pytest.approx([-score.log_prob for score in scores], abs=1e-5)


def test_moses_gets_one_more_feature_and_keeps_the_rest(trained):
    content = (
        f"0 ||| {GOOD} ||| LM0= -12.3 TM0= -1 -2 ||| -8.5 ||| 0-0 1-1\n"
        f"0 |||  ||| LM0= -1 ||| -9\n1|||{BAD}|||LM0= 0\n"
    )
    options = "--format", "moses", "--encoding", "latin-1"
    out, scores = rescored(trained, content.encode("latin-1"), *options)
    assert out == re.sub(r"(-2|= -1(?= )|= 0)", r"\1 NCELM0= X", content).replace(
        "TM0= -1 NCELM0= X", "TM0= -1"
    )
    expected = nce_lm.load(trained).score([GOOD, "", BAD])
    assert scores == pytest.approx([score.log_prob for score in expected], abs=1e-5)
    assert " Mine= X " in rescored(trained, content, "--format=moses", "--name", "Mine")[0]


@pytest.mark.parametrize(
    ("content", "options", "status", "reason"),
    [
        ("a w1", "", 2, "--format"),
        ("a w1", "--format moses", 1, "line 1 is not 'id ||| words"),
        ("0 ||| w1 ||| A= 1", "--format kaldi", 1, "--format moses"),
        ("0 ||| w1 ||| NCELM0= 1", "--format moses", 1, "another --name"),
        ("0 ||| w1 ||| A= 1", "--format moses --name a|b", 2, "one word"),
        ("a w1", "--format kaldi --name A", 2, "only --format moses"),
    ],
)
def test_a_wrong_list_or_option_is_refused(content, options, status, reason, trained):
    run_cli("rescore", "-m", trained, write(content), *options.split()).refused(status, reason)


def test_a_skipped_hypothesis_keeps_its_place(trained):
    content = b"oops\n0 ||| \xff ||| A= 1\n0 ||| w1 ||| A= 1\n"
    out, scores = rescored(trained, content, "--format", "moses", "--errors", "skip")
    assert out == content.decode("latin-1").replace("= 1", "= 1 NCELM0= X")
    assert np.isnan(scores).tolist() == [True, False]


def test_a_key_ends_at_any_space(trained):
    plain = rescored(trained, "a w1 w2", "--format", "kaldi")
    assert rescored(trained, "a\xa0w1\u3000w2", "--format", "kaldi") == plain


def edits(one, other):
    row = list(range(len(other) + 1))
    for i, word in enumerate(one, 1):
        diagonal, row[0] = row[0], i
        for j, wanted in enumerate(other, 1):
            diagonal, row[j] = row[j], min(row[j] + 1, row[j - 1] + 1, diagonal + (word != wanted))
    return row[-1]


@pytest.fixture
def lists(chain):
    """Of a recogniser that knows nothing of language: words and a score, by utterance and rank."""
    draw, lists = random.Random(0), {}
    truths = [x for x in chain.text(400, 7).splitlines() if len(x) > 14][:60]
    for number, truth in enumerate(truths):
        heard = [
            [
                f"w{draw.randint(1, 6)}" if draw.random() < 0.2 else x
                for x in truth.split()
                if draw.random() > 0.05
            ]
            for _ in range(6)
        ]
        scored = [(" ".join(x), round(draw.gauss(-edits(x, truth.split()), 1.5), 3)) for x in heard]
        lists[f"a-{number}"] = truth, sorted(scored, key=lambda x: -x[1])
    rows = [(f"{key}-{n}", *x) for key, (_, heard) in lists.items() for n, x in enumerate(heard, 1)]
    write("".join(f"{key} {words}\n" for key, words, _ in rows), "nbest")
    write("".join(f"{key} {score}\n" for key, _, score in reversed(rows)), "scores")
    write("".join(f"{key} {-score / 2}\n" for key, _, score in rows), "half-costs")
    write("".join(f"{key} {truth}\n" for key, (truth, _) in lists.items()), "ref")
    return lists


def rate(lists, choose):
    errors = sum(edits(choose(*x).split(), x[0].split()) for x in lists.values())
    return errors / sum(len(truth.split()) for truth, _ in lists.values())


def chooser(models, weights, bonus):
    def total(words, score):
        fluency = sum(
            x * model.score(words).log_prob for x, model in zip(weights, models, strict=True)
        )
        return score + fluency + bonus * len(words.split())

    return lambda _, heard: max(heard, key=lambda x: total(*x))[0]


def test_it_fits_the_weights_and_gives_the_rates_that_they_give(lists, trained):
    figures = run_cli("rescore", "-m", trained, *JOB, "--json").json()
    models, given = (
        [nce_lm.load(trained)],
        ("--weight", figures["weight"], "--word-bonus", figures["word_bonus"]),
    )
    choose = chooser(models, [figures["weight"]], figures["word_bonus"])

    def closest(truth, heard):
        return min((x for x, _ in heard), key=lambda x: edits(x.split(), truth.split()))

    expected = rate(lists, closest), rate(lists, choose), rate(lists, lambda _, heard: heard[0][0])
    assert (figures["wer_oracle"], figures["wer"], figures["wer_before"]) == expected
    assert expected[1] < 0.9 * expected[2]
    grid = product((0.25, 0.5, 1, 2), (0, 1, 2))
    assert figures["wer"] <= min(rate(lists, chooser(models, [x], y)) for x, y in grid)
    costs = "--costs", "half-costs"
    best = run_cli("rescore", "-m", trained, *JOB[:3], *costs, *costs, *given, "--best").out
    assert best == "".join(f"{key} {choose(*x)}\n" for key, x in lists.items())
    assert run_cli("rescore", "-m", trained, *JOB, "--best").out == best
    assert " ".join(map(str, given)) in run_cli("rescore", "-m", trained, *JOB).out


def test_the_fit_suits_any_scale_and_keeps_what_is_given():
    draw = np.random.default_rng(0)
    errors, utterances = draw.integers(5, size=20_000), draw.permutation(np.arange(20_000) // 10)
    own, useful, useless, lengths = draw.normal(size=(4, 20_000)) - np.outer([1, 1, 0, 0], errors)
    for scale in (1e-3, 1e3):
        lists = Lists(utterances, scale * own, np.array([useful, useless, lengths]).T)
        np.testing.assert_allclose(lists.fit(errors, [None] * 3) / scale, [1, 0, 0], atol=0.35)
        assert lists.fit(errors, [None, 0.5, -2])[1:].tolist() == [0.5, -2]


def test_what_would_be_misread_is_named(lists, trained):
    write("".join(f"{n} ||| w1 w2 ||| A= 1 ||| -1\n" for n in range(3)), "moses")
    moses = "rescore", "-m", trained, "--format", "moses", "moses", "--references"
    run_cli(*moses, write("0 w1\n1 w1\n3 w1\n")).refused(1, "lacks 1 of the utterances", "'2'")
    run_cli(*moses, "one", "--references", "other").refused(2, "--references once")
    assert "the model alone" in run_cli("rescore", "-m", trained, *JOB[:3], "--best").err


def test_moses_lists_have_their_own_totals_and_plain_references(lists, trained):
    rows = [(n, *x) for n, (_, heard) in enumerate(lists.values()) for x in heard]
    write("".join("{} ||| {} ||| A= 1 ||| {}\n".format(*row) for row in rows), "moses")
    write("".join(f"{truth}\n" for truth, _ in lists.values()), "plain")
    moses = "rescore", "-m", trained, "--format", "moses", "moses"
    expected = run_cli("rescore", "-m", trained, *JOB, "--json").json()
    assert run_cli(*moses, "--references", "plain", "--json").json() == expected
    fields = run_cli(*moses, "--weight", 2).out.split("\n")[0].split(" ||| ")
    log_prob = nce_lm.load(trained).score(rows[0][1]).log_prob
    assert fields[2:] == [f"A= 1 NCELM0= {log_prob:.6f}", f"{rows[0][2] + 2 * log_prob:.6f}"]
    write("0 ||| w1 a|||b w2 ||| A= -1 ||| -2\n", "moses")
    log_prob = nce_lm.load(trained).score("w1 a|||b w2").log_prob
    assert run_cli(*moses).out == f"0 ||| w1 a|||b w2 ||| A= -1 NCELM0= {log_prob:.6f} ||| -2\n"


@pytest.mark.parametrize(
    ("name", "old", "new", "status", "phrases"),
    [
        ("scores", "a-3-2 ", "b-3-2 ", 1, ["scores lacks 1 of the keys", "'a-3-2'"]),
        ("ref", "a-3 ", "b-3 ", 1, ["ref lacks 1 of the utterances", "'a-3'"]),
        ("ref", "a-3 ", "b-3 w1\na-3 ", 0, ["nbest lacks 1 of the utterances", "'b-3'"]),
        ("nbest", "a-3-2 ", "a-3-1 ", 1, ["line 20 repeats the key 'a-3-1'"]),
        ("nbest", "a-3-2 ", "a_3 ", 1, ["line 20", "a hyphen and a number"]),
        ("scores", "a-3-2 ", "a-3-1 ", 1, ["repeats the key 'a-3-1'"]),
        ("scores", "a-3-2 ", "a-3-2 nan\nb ", 1, ["'nan'", "not a finite number"]),
        ("ref", "a-3 ", "a-3 w9\na-3 ", 1, ["line 5 repeats the key 'a-3'"]),
    ],
)
def test_keys_that_do_not_match_are_named(name, old, new, status, phrases, lists, trained):
    write(Path(name).read_text().replace(old, new), name)
    outcome = run_cli("rescore", "-m", trained, *JOB)
    assert (outcome.status, [x for x in phrases if x not in outcome.err]) == (status, [])


def test_mistakes_in_the_options_are_named(lists, trained):
    command = "rescore", "-m", trained
    run_cli(*command, *JOB, "--weight", 1, "--weight", 2).refused(2, "for each model")
    run_cli(*command, *JOB, "--word-bonus", "inf").refused(2, "finite")
    run_cli(*command, *JOB[:5], "--json").refused(2, "--references")
    run_cli(*command, *JOB[2:], "--format", "moses").refused(2, "totals")
    assert "swapped" in run_cli(*command, *JOB[:3], "--costs", "scores").succeeded().err


@pytest.mark.parametrize("capitals", ["nbest", "ref", "nbest ref"])
def test_another_letter_case_is_named_and_changes_nothing(capitals, lists, trained):
    expected = run_cli("rescore", "-m", trained, *JOB, "--json").json()
    for name in capitals.split():
        write(Path(name).read_text().replace("w", "W"), name)
    outcome = run_cli("rescore", "-m", trained, *JOB, "--json")
    assert (outcome.json(), "letter case" in outcome.err) == (expected, True)
    assert ("W" in run_cli("rescore", "-m", trained, *JOB, "--best").out) == ("nbest" in capitals)


def test_capitals_are_lowered_for_subwords_and_refused_by_a_model_of_both_cases(sample_run):
    lines = [f"a-{n} {line}\n" for n, line in enumerate(SAMPLE.read_text().splitlines()[:8])]
    lower, upper = write("".join(lines), "lower"), write("".join(lines).upper(), "upper")
    command = "rescore", "--format", "kaldi", "-m"
    expected, outcome = (
        run_cli(*command, sample_run("--tokenizer=bpe"), x) for x in (lower, upper)
    )
    assert (outcome.out.lower(), "letter case" in outcome.err) == (expected.out, True)
    cased = write(SAMPLE.read_text() + SAMPLE.read_text().title())
    run_cli("train", cased, "--dim", 8, "--epochs", 0.1, "--out", "run").succeeded()
    run_cli(*command, "run", upper).refused(1, "capitals", "--lowercase")


def backwards(text):
    return "".join(" ".join(line.split()[::-1]) + "\n" for line in text.splitlines())


def test_a_reverse_model_is_one_of_reversed_text_and_gets_a_weight(lists, trained, chain):
    texts = {"train": chain.text(1500, 0), "valid": chain.text(100, 1)}
    for out, turn, more in (("reverse", str, ["--reverse"]), ("plain", backwards, [])):
        corpus, valid = (write(turn(text), f"{name}.txt") for name, text in texts.items())
        options = "--dim", 16, "--epochs", 1, "--set", "train.repeats=keep", *PLAIN_CPU
        run_cli("train", corpus, "--valid", valid, "--out", out, *options, *more).succeeded()
    assert same_weights("reverse", "plain")
    reverse, plain, line = nce_lm.load("reverse"), nce_lm.load("plain"), "w1 w2 oops w3"
    assert reverse.evaluate().perplexity == plain.evaluate().perplexity
    for bos, eos in product((True, False), repeat=2):
        ours = reverse.score(line, bos=bos, eos=eos)
        theirs = plain.score(backwards(line), bos=eos, eos=bos).token_log_probs
        assert ours.words == line.split() + ["</s>"] * bos
        assert ours.token_log_probs == theirs[:4][::-1] + theirs[4:]
    assert (
        reverse.generate("w1 w2", seed=0)
        == backwards(plain.generate("w2 w1", seed=0)[0]).splitlines()
    )
    with pytest.raises(nce_lm.NceLmError, match="from its end"):
        reverse.start()
    run_cli("export", "-m", "reverse", "--out", "m.arpa").refused(2, "from its end")

    both, models = ("rescore", "-m", trained, "-m", "reverse"), [nce_lm.load(trained), reverse]
    figures = run_cli(*both, *JOB, "--json").json()
    assert figures["wer"] == rate(lists, chooser(models, figures["weight"], figures["word_bonus"]))
    key, *costs = run_cli(*both, *JOB[:3]).out.split("\n")[0].split("\t")
    assert (key, costs) == (
        "a-0-1",
        [f"{-x.score(lists['a-0'][1][0][0]).log_prob:.6f}" for x in models],
    )


@pytest.mark.parametrize("block", [1, 2, 3, 7, 100])
def test_lines_are_reversed_whatever_blocks_they_fall_in(block, monkeypatch):
    monkeypatch.setattr(encoding, "_BLOCK_IDS", block)
    lines = [[*range(1, length + 1)] for length in (0, 1, 2, 23, 0, 5, 16, 3)]
    ids = np.int32([x for line in lines for x in (*line, 0)])
    encoding._reverse_lines(ids, 0)
    assert ids.tolist() == [x for line in lines for x in (*line[::-1], 0)]


def test_reverse_is_for_lines_of_a_language_model():
    run_cli("train", SAMPLE, "--reverse", "--context", "stream").refused(2, "Give only one")
    run_cli("vectors", "train", SAMPLE, "--set", "text.reverse=yes").refused(2, "no use")


@pytest.mark.parametrize(
    "more", ["0-0 1-1", "0.1,0.9 1", "WordScores= -1 -0.5", "0-0 1-1 ||| WordScores= -1 -0.5"]
)
def test_marians_alignments_and_word_scores_come_before_its_features(more, trained):
    content = (
        f"0 ||| {BAD} ||| {more} ||| F0= -1.5 ||| -1.5\n0 ||| {GOOD} ||| {more} ||| F0= -2 ||| -2\n"
    )
    out, _ = rescored(trained, content.replace("é", "e"), "--format", "moses")
    assert out == re.sub(r"(F0= \S+)", r"\1 NCELM0= X", content.replace("é", "e"))
    _, (_, _, own, total) = rescored(trained, content, "--format", "moses", "--weight", 1)
    assert total == pytest.approx(own - 2, abs=1e-5)
    assert rescored(trained, content, "--format", "moses", "--best")[0].endswith(f"{GOOD}\n")
