"""`rescore`, and the right-to-left models that it can weigh."""

import random
import re
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from helpers import PLAIN_CPU, SAMPLE, run_cli, same_weights, write

import nce_lm
from nce_lm.pipelines.rescore.tuning import NbestLists
from nce_lm.text import file_encoder

GOOD = "w1 w2"
BAD = "blorf snee é"

# Options that name the files which the fixture `utterances` writes.
LIST_ALONE = ("--format", "kaldi", "nbest")
WITH_SCORES = (*LIST_ALONE, "--scores", "scores")
WITH_REFERENCES = (*WITH_SCORES, "--references", "ref")


def rescore(run, *options):
    return run_cli("rescore", "-m", run, *options)


def rescore_text(run, content, *options):
    """Rescore a list, and return the output with X in place of each score, and those scores."""
    output = rescore(run, write(content), *options).succeeded().data.decode("latin-1")
    number = r"-?\d+\.\d{6}|nan"
    return re.sub(number, "X", output), [float(match) for match in re.findall(number, output)]


# Scoring a list.


def test_kaldi_gets_a_cost_in_nats_for_each_key(trained):
    content = f"b-2 {GOOD}\na-1\n\na-2\t<s> {GOOD} </s>\r\na-3 "
    output, costs = rescore_text(trained, content, "--format", "kaldi")
    assert output == "b-2\tX\na-1\tX\n\na-2\tX\na-3\tX\n"
    scores = nce_lm.load(trained).score([GOOD, "", GOOD, ""])
    assert costs == pytest.approx([-score.log_prob for score in scores], abs=1e-5)


def test_moses_gets_one_more_feature_and_keeps_the_rest(trained):
    content = (
        f"0 ||| {GOOD} ||| LM0= -12.3 TM0= -1 -2 ||| -8.5 ||| 0-0 1-1\n"
        "0 |||  ||| LM0= -1 ||| -9\n"
        f"1|||{BAD}|||LM0= 0\n"
    )
    options = ["--format", "moses", "--encoding", "latin-1"]
    output, log_probs = rescore_text(trained, content.encode("latin-1"), *options)
    assert output == (
        f"0 ||| {GOOD} ||| LM0= -12.3 TM0= -1 -2 NCELM0= X ||| -8.5 ||| 0-0 1-1\n"
        "0 |||  ||| LM0= -1 NCELM0= X ||| -9\n"
        f"1|||{BAD}|||LM0= 0 NCELM0= X\n"
    )
    scores = nce_lm.load(trained).score([GOOD, "", BAD])
    assert log_probs == pytest.approx([score.log_prob for score in scores], abs=1e-5)
    renamed, _ = rescore_text(trained, content, "--format=moses", "--name", "Mine")
    assert " Mine= X " in renamed


def test_bars_inside_a_word_separate_no_fields(trained):
    output = rescore(
        trained, "--format", "moses", write("0 ||| w1 a|||b w2 ||| A= -1 ||| -2\n")
    ).out
    log_prob = nce_lm.load(trained).score("w1 a|||b w2").log_prob
    assert output == f"0 ||| w1 a|||b w2 ||| A= -1 NCELM0= {log_prob:.6f} ||| -2\n"


@pytest.mark.parametrize(
    "extras", ["0-0 1-1", "0.1,0.9 1", "WordScores= -1 -0.5", "0-0 1-1 ||| WordScores= -1 -0.5"]
)
def test_marians_alignments_and_word_scores_come_before_its_features(extras, trained):
    content = (
        f"0 ||| blorf snee e ||| {extras} ||| F0= -1.5 ||| -1.5\n"
        f"0 ||| {GOOD} ||| {extras} ||| F0= -2 ||| -2\n"
    )
    output, _ = rescore_text(trained, content, "--format", "moses")
    assert output == re.sub(r"(F0= \S+)", r"\1 NCELM0= X", content)
    _, numbers = rescore_text(trained, content, "--format", "moses", "--weight", 1)
    _, _, last_log_prob, last_total = numbers
    assert last_total == pytest.approx(last_log_prob - 2, abs=1e-5)
    best, _ = rescore_text(trained, content, "--format", "moses", "--best")
    assert best.endswith(f"{GOOD}\n")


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
    rescore(trained, write(content), *options.split()).refused(status, reason)


def test_a_skipped_hypothesis_keeps_its_place(trained):
    content = b"oops\n0 ||| \xff ||| A= 1\n0 ||| w1 ||| A= 1\n"
    output, log_probs = rescore_text(trained, content, "--format", "moses", "--errors", "skip")
    assert output == content.decode("latin-1").replace("= 1", "= 1 NCELM0= X")
    assert np.isnan(log_probs).tolist() == [True, False]


def test_a_key_ends_at_any_space(trained):
    expected = rescore_text(trained, "a w1 w2", "--format", "kaldi")
    assert rescore_text(trained, "a\xa0w1\u3000w2", "--format", "kaldi") == expected


# Reranking, and fitting the weights.


class Hypothesis(NamedTuple):
    text: str
    score: float


class Utterance(NamedTuple):
    reference: str
    hypotheses: list[Hypothesis]  # The recogniser's best comes first.


def word_errors(text, reference):
    """Return the edit distance in words, by the textbook's dynamic programme."""
    reference_words = reference.split()
    previous_row = list(range(len(reference_words) + 1))
    for num_words, word in enumerate(text.split(), 1):
        row = [num_words]
        for column, reference_word in enumerate(reference_words, 1):
            insertion = previous_row[column] + 1
            deletion = row[column - 1] + 1
            substitution = previous_row[column - 1] + int(word != reference_word)
            row.append(min(insertion, deletion, substitution))
        previous_row = row
    return previous_row[-1]


def mishear(reference, generator):
    """Return the text with a twentieth of its words dropped, and a fifth of the rest replaced."""
    words = []
    for word in reference.split():
        if generator.random() > 0.05:
            words.append(f"w{generator.randint(1, 6)}" if generator.random() < 0.2 else word)
    return " ".join(words)


@pytest.fixture
def utterances(chain):
    """The lists of a recogniser that knows nothing of language, by their utterances' names.

    They are also written to the files nbest, scores, half-costs and ref.
    """
    generator = random.Random(0)
    references = [line for line in chain.text(400, 7).splitlines() if len(line) > 14][:60]
    utterances = {}
    rows = []
    for number, reference in enumerate(references):
        texts = [mishear(reference, generator) for _ in range(6)]
        hypotheses = [
            Hypothesis(text, round(generator.gauss(-word_errors(text, reference), 1.5), 3))
            for text in texts
        ]
        hypotheses.sort(key=lambda hypothesis: -hypothesis.score)
        utterances[f"a-{number}"] = Utterance(reference, hypotheses)
        rows += [(f"a-{number}-{rank}", *entry) for rank, entry in enumerate(hypotheses, 1)]

    write("".join(f"{key} {text}\n" for key, text, _ in rows), "nbest")
    write("".join(f"{key} {score}\n" for key, _, score in reversed(rows)), "scores")
    write("".join(f"{key} {-score / 2}\n" for key, _, score in rows), "half-costs")
    write("".join(f"{name} {entry.reference}\n" for name, entry in utterances.items()), "ref")
    return utterances


def error_rate(utterances, choose):
    """Return the word error rate of the texts that `choose` takes from the utterances."""
    errors = sum(word_errors(choose(entry), entry.reference) for entry in utterances.values())
    return errors / sum(len(entry.reference.split()) for entry in utterances.values())


def choose_first(utterance):
    return utterance.hypotheses[0].text


def choose_closest(utterance):
    texts = [hypothesis.text for hypothesis in utterance.hypotheses]
    return min(texts, key=lambda text: word_errors(text, utterance.reference))


def choosing_by_total(models, weights, bonus):
    """Return a function that chooses the text with the highest total under those weights."""

    def total(hypothesis):
        weighted_log_prob = sum(
            weight * model.score(hypothesis.text).log_prob
            for weight, model in zip(weights, models, strict=True)
        )
        return hypothesis.score + weighted_log_prob + bonus * len(hypothesis.text.split())

    return lambda utterance: max(utterance.hypotheses, key=total).text


def test_it_fits_the_weights_and_gives_the_rates_that_they_give(utterances, trained):
    figures = rescore(trained, *WITH_REFERENCES, "--json").json()
    models = [nce_lm.load(trained)]
    choose = choosing_by_total(models, [figures["weight"]], figures["word_bonus"])
    assert figures["wer"] == error_rate(utterances, choose)
    assert figures["wer_before"] == error_rate(utterances, choose_first)
    assert figures["wer_oracle"] == error_rate(utterances, choose_closest)
    assert figures["wer"] < 0.9 * figures["wer_before"]
    for weight, bonus in product((0.25, 0.5, 1, 2), (0, 1, 2)):
        assert figures["wer"] <= error_rate(utterances, choosing_by_total(models, [weight], bonus))


def test_the_fitted_weights_can_be_given_again_to_choose_the_same_texts(utterances, trained):
    figures = rescore(trained, *WITH_REFERENCES, "--json").json()
    weights = f"--weight {figures['weight']} --word-bonus {figures['word_bonus']}"
    assert weights in rescore(trained, *WITH_REFERENCES).out

    choose = choosing_by_total([nce_lm.load(trained)], [figures["weight"]], figures["word_bonus"])
    expected = "".join(f"{name} {choose(entry)}\n" for name, entry in utterances.items())
    assert rescore(trained, *WITH_REFERENCES, "--best").out == expected
    costs = ["--costs", "half-costs", "--costs", "half-costs"]  # They add up to the scores.
    assert rescore(trained, *LIST_ALONE, *costs, *weights.split(), "--best").out == expected


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_the_fit_suits_any_scale_and_keeps_what_is_given(scale):
    generator = np.random.default_rng(0)
    errors = generator.integers(5, size=20_000)
    utterance_indices = generator.permutation(np.arange(20_000) // 10)
    noise = generator.normal(size=(4, 20_000))
    # The decoder and the first model know equally much of the errors. The rest is only noise.
    decoder_scores = scale * (noise[0] - errors)
    features = np.array([noise[1] - errors, noise[2], noise[3]]).T
    lists = NbestLists(utterance_indices, decoder_scores, features)
    np.testing.assert_allclose(lists.fit(errors, [None] * 3) / scale, [1, 0, 0], atol=0.35)
    assert lists.fit(errors, [None, 0.5, -2])[1:].tolist() == [0.5, -2]


def test_moses_lists_hold_their_totals_and_have_plain_references(utterances, trained):
    lines = []
    for number, utterance in enumerate(utterances.values()):
        for text, score in utterance.hypotheses:
            lines.append(f"{number} ||| {text} ||| A= 1 ||| {score}\n")
    moses = ["--format", "moses", write("".join(lines), "moses")]
    write("".join(f"{entry.reference}\n" for entry in utterances.values()), "plain")
    expected = rescore(trained, *WITH_REFERENCES, "--json").json()
    assert rescore(trained, *moses, "--references", "plain", "--json").json() == expected

    first_line = rescore(trained, *moses, "--weight", 2).out.split("\n")[0]
    text, score = utterances["a-0"].hypotheses[0]
    log_prob = nce_lm.load(trained).score(text).log_prob
    features, total = first_line.split(" ||| ")[2:]
    assert features == f"A= 1 NCELM0= {log_prob:.6f}"
    assert total == f"{score + 2 * log_prob:.6f}"


def test_references_that_a_moses_list_would_misread_are_refused(trained):
    content = "".join(f"{number} ||| w1 w2 ||| A= 1 ||| -1\n" for number in range(3))
    moses = ["--format", "moses", write(content, "moses")]
    outcome = rescore(trained, *moses, "--references", write("0 w1\n1 w1\n3 w1\n"))
    outcome.refused(1, "lacks 1 of the utterances", "'2'")
    outcome = rescore(trained, *moses, "--references", "one", "--references", "other")
    outcome.refused(2, "--references once")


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
def test_keys_that_do_not_match_are_named(name, old, new, status, phrases, utterances, trained):
    write(Path(name).read_text().replace(old, new), name)
    outcome = rescore(trained, *WITH_REFERENCES)
    assert outcome.status == status
    for phrase in phrases:
        assert phrase in outcome.err


def test_mistakes_in_the_options_are_refused(utterances, trained):
    rescore(trained, *WITH_REFERENCES, "--weight", 1, "--weight", 2).refused(2, "for each model")
    rescore(trained, *WITH_REFERENCES, "--word-bonus", "inf").refused(2, "finite")
    rescore(trained, *WITH_SCORES, "--json").refused(2, "--references")
    files = ["nbest", "--scores", "scores", "--references", "ref"]
    rescore(trained, *files, "--format", "moses").refused(2, "totals")


def test_missing_or_swapped_scores_get_a_warning(utterances, trained):
    assert "by the language model alone" in rescore(trained, *LIST_ALONE, "--best").err
    assert "swapped" in rescore(trained, *LIST_ALONE, "--costs", "scores").succeeded().err


# Letter case.


@pytest.mark.parametrize("files_in_capitals", [["nbest"], ["ref"], ["nbest", "ref"]])
def test_another_letter_case_is_named_and_changes_nothing(files_in_capitals, utterances, trained):
    expected = rescore(trained, *WITH_REFERENCES, "--json").json()
    for name in files_in_capitals:
        write(Path(name).read_text().replace("w", "W"), name)
    outcome = rescore(trained, *WITH_REFERENCES, "--json")
    assert outcome.json() == expected
    assert "letter case" in outcome.err
    best = rescore(trained, *WITH_REFERENCES, "--best").out
    assert ("W" in best) == ("nbest" in files_in_capitals)


def list_of_prose():
    lines = SAMPLE.read_text().splitlines()[:8]
    return "".join(f"a-{number} {line}\n" for number, line in enumerate(lines))


def test_capitals_are_lowered_for_subwords(sample_run):
    run = sample_run("--tokenizer=bpe")
    expected = rescore(run, "--format", "kaldi", write(list_of_prose()))
    outcome = rescore(run, "--format", "kaldi", write(list_of_prose().upper()))
    assert outcome.out.lower() == expected.out
    assert "letter case" in outcome.err


def test_capitals_are_refused_by_a_model_of_both_cases():
    corpus = write(SAMPLE.read_text() + SAMPLE.read_text().title())
    run_cli("train", corpus, "--dim", 8, "--epochs", 0.1, "--out", "run").succeeded()
    outcome = rescore("run", "--format", "kaldi", write(list_of_prose().upper(), "nbest"))
    outcome.refused(1, "capitals", "--lowercase")


# Models that read from right to left.


def backwards(text):
    return "".join(" ".join(line.split()[::-1]) + "\n" for line in text.splitlines())


@pytest.fixture(scope="module")
def mirrored_runs(chain, tmp_path_factory):
    """A run with `--reverse`, and an ordinary run on the same text written backwards."""
    folder = tmp_path_factory.mktemp("mirrored")

    def train(name, corpus, valid, *options):
        files = [write(corpus, folder / "train.txt"), "--valid", write(valid, folder / "valid.txt")]
        settings = ["--dim", 16, "--epochs", 1, "--set", "train.repeats=keep", *PLAIN_CPU]
        run_cli("train", *files, *settings, *options, "--out", folder / name).succeeded()
        return folder / name

    corpus = chain.text(1500, 0)
    valid = chain.text(100, 1)
    reverse_run = train("reverse", corpus, valid, "--reverse")
    return reverse_run, train("plain", backwards(corpus), backwards(valid))


def test_a_reverse_model_is_a_model_of_reversed_text(mirrored_runs):
    assert same_weights(*mirrored_runs)
    reverse, plain = map(nce_lm.load, mirrored_runs)
    assert reverse.evaluate().perplexity == plain.evaluate().perplexity

    line = "w1 w2 oops w3"
    for bos, eos in product((True, False), repeat=2):
        score = reverse.score(line, bos=bos, eos=eos)
        mirrored_log_probs = plain.score(backwards(line), bos=eos, eos=bos).token_log_probs
        end_mark = ["</s>"] if bos else []
        assert score.words == line.split() + end_mark
        assert score.token_log_probs == mirrored_log_probs[:4][::-1] + mirrored_log_probs[4:]

    mirrored_line = plain.generate("w2 w1", seed=0)[0]
    assert reverse.generate("w1 w2", seed=0) == backwards(mirrored_line).splitlines()


def test_a_reverse_model_serves_no_decoder(mirrored_runs):
    reverse_run, _ = mirrored_runs
    with pytest.raises(nce_lm.NceLmError, match="from its end"):
        nce_lm.load(reverse_run).start()
    run_cli("export", "-m", reverse_run, "--out", "m.arpa").refused(2, "from its end")


def test_a_reverse_model_gets_a_weight_and_a_cost(mirrored_runs, utterances, trained):
    reverse_run, _ = mirrored_runs
    models = [nce_lm.load(trained), nce_lm.load(reverse_run)]
    figures = rescore(trained, "-m", reverse_run, *WITH_REFERENCES, "--json").json()
    choose = choosing_by_total(models, figures["weight"], figures["word_bonus"])
    assert figures["wer"] == error_rate(utterances, choose)

    first_line = rescore(trained, "-m", reverse_run, *LIST_ALONE).out.split("\n")[0]
    text = choose_first(utterances["a-0"])
    costs = [f"{-model.score(text).log_prob:.6f}" for model in models]
    assert first_line.split("\t") == ["a-0-1", *costs]


@pytest.mark.parametrize("block_ids", [1, 2, 3, 7, 100])
def test_lines_are_reversed_whatever_blocks_they_fall_in(block_ids, monkeypatch):
    monkeypatch.setattr(file_encoder, "_BLOCK_IDS", block_ids)
    end_id = 0
    forwards = []
    expected = []
    for length in (0, 1, 2, 23, 0, 5, 16, 3):
        line = list(range(1, length + 1))
        forwards += [*line, end_id]
        expected += [*reversed(line), end_id]
    ids = np.int32(forwards)
    file_encoder._reverse_lines(ids, end_id)
    assert ids.tolist() == expected


def test_reverse_is_for_lines_of_a_language_model():
    run_cli("train", SAMPLE, "--reverse", "--context", "stream").refused(2, "Give only one")
    run_cli("vectors", "train", SAMPLE, "--set", "text.reverse=yes").refused(2, "no use")
