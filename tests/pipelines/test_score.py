"""`score`: its formats, its inputs, its ways to find ln Z, and its messages."""

import gzip
import json
import math
import re
import shutil
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from helpers import PLAIN_CPU, ROOT, SAMPLE, run_cli, write

from nce_lm.io import cleaning, records

LINES = ["w1 w2 w3", "", "w4 zzz w1 <unk>", "w2"]
TEXT = "".join(f"{line}\n" for line in LINES)


def score_lines(run, content, *options):
    """Write the content to lines.txt, score it, and return the output's lines."""
    outcome = run_cli("score", "-m", run, write(content, "lines.txt"), *options).succeeded()
    return outcome.out.splitlines()


def score_numbers(run, content, *options):
    return np.array(score_lines(run, content, *options), float)


def score_json(run, content, *options):
    return [json.loads(line) for line in score_lines(run, content, "--format=jsonl", *options)]


# Formats.


@pytest.mark.parametrize("penalty", [[], ["--no-oov-penalty"]])
@pytest.mark.parametrize("tokenizer", ["whitespace", "words", "char", "bpe"])
def test_exact_scores_add_up_to_evals_perplexity(tokenizer, penalty, sample_run):
    run = sample_run(f"--tokenizer={tokenizer}")
    text = re.sub("\n+", "\n", SAMPLE.read_text() + "Zwölf € <unk>\n")
    text += "long line, " * 5000 + "\n"
    scores = score_json(run, text, "--log-z", "exact", *penalty)
    totals = {key: sum(score[key] for score in scores) for key in scores[0]}
    expected = run_cli("eval", "-m", run, "lines.txt", "--json", *penalty).json()
    assert totals["tokens"] == expected["tokens"]
    assert totals["oov"] == expected["oov"]
    perplexity = 10 ** (-totals["log10_prob"] / totals["tokens"])
    assert perplexity == pytest.approx(expected["perplexity"], rel=1e-5)


@pytest.mark.parametrize("penalty", [[], ["--no-oov-penalty"]])
@pytest.mark.parametrize("tokenizer", ["whitespace", "words", "char", "bpe"])
def test_a_blank_line_has_only_its_end_mark(tokenizer, penalty, sample_run):
    scores = score_json(sample_run(f"--tokenizer={tokenizer}"), "\n\n\nthe\n\n \n", *penalty)
    assert [score["tokens"] == 1 for score in scores] == [True, True, True, False, True, True]


def test_json_and_the_formats_of_one_number_agree(trained):
    scores = score_json(trained, TEXT)
    assert [score["tokens"] for score in scores] == [4, 1, 5, 2]
    assert [score["oov"] for score in scores] == [0, 0, 1, 0]
    log10_probs = score_numbers(trained, TEXT)
    assert log10_probs.tolist() == [score["log10_prob"] for score in scores]
    perplexities = score_numbers(trained, TEXT, "--format", "perplexity")
    np.testing.assert_allclose(perplexities, 10 ** (-log10_probs / [4, 1, 5, 2]), rtol=1e-5)
    assert perplexities.tolist() == [score["perplexity"] for score in scores]


def test_surprisals_are_numbered_and_add_up_to_their_lines_score(trained):
    header, *rows = (row.split("\t") for row in score_lines(trained, TEXT, "--format", "surprisal"))
    assert header == ["sentence_id", "token_id", "token", "surprisal"]
    expected_rows = []
    for sentence_id, line in enumerate(LINES, 1):
        for token_id, token in enumerate([*line.split(), "</s>"], 1):
            expected_rows.append([str(sentence_id), str(token_id), token])
    assert [row[:3] for row in rows] == expected_rows

    bits = np.zeros(len(LINES))
    for sentence_id, _, _, surprisal in rows:
        bits[int(sentence_id) - 1] += float(surprisal)
    np.testing.assert_allclose(bits, -score_numbers(trained, TEXT) / math.log10(2), atol=1e-4)


class KenlmToken(NamedTuple):
    word: str
    id: int
    order: int
    log10_prob: float


def parse_kenlm_line(line):
    """Check that a line of `query`'s output adds up, and return its tokens and its OOV count."""
    *cells, ending = line.split("\t")
    tokens = []
    for cell in cells:
        word, word_id, order, number = re.fullmatch(
            r"(\S+)=(\d+) (\d+) (-?[\d.e-]+)", cell
        ).groups()
        tokens.append(KenlmToken(word, int(word_id), int(order), float(number)))
    total, num_oov = re.fullmatch(r"Total: (\S+) OOV: (\d+)", ending).groups()
    assert float(total) == pytest.approx(sum(token.log10_prob for token in tokens), abs=1e-4)
    return tokens, int(num_oov)


def parse_kenlm(lines):
    """Check that the whole of `query`'s output adds up, and return each line's tokens."""
    sentences, oov_counts = zip(*map(parse_kenlm_line, lines[:-4]), strict=True)
    tokens = list(chain.from_iterable(sentences))
    known_tokens = [token for token in tokens if token.id != 0 or token.word == "<unk>"]
    assert sum(oov_counts) == len(tokens) - len(known_tokens)

    def perplexity(tokens):
        return pytest.approx(10 ** -np.mean([token.log10_prob for token in tokens]), rel=1e-5)

    summary = [line.split("\t") for line in lines[-4:]]
    assert [(label, float(value)) for label, value in summary] == [
        ("Perplexity including OOVs:", perplexity(tokens)),
        ("Perplexity excluding OOVs:", perplexity(known_tokens)),
        ("OOVs:", sum(oov_counts)),
        ("Tokens:", len(tokens)),
    ]
    return sentences


def test_one_parser_reads_both_kenlms_output_and_ours(trained):
    def words_and_whether_unknown(tokens):
        return [(token.word, token.id == 0) for token in tokens]

    theirs = parse_kenlm((ROOT / "tests/kenlm-query.txt").read_text().splitlines())
    text = ""
    for tokens in theirs:
        text += " ".join(token.word for token in tokens[:-1]) + "\n"
    ours = parse_kenlm(score_lines(trained, text, "--format", "kenlm"))

    for our_tokens, their_tokens in zip(ours, theirs, strict=True):
        assert words_and_whether_unknown(our_tokens) == words_and_whether_unknown(their_tokens)
    assert [token.order for token in ours[0]] == [2, 3, 4, 5]
    totals = [sum(token.log10_prob for token in tokens) for tokens in ours]
    np.testing.assert_allclose(totals, score_numbers(trained, text), atol=1e-4)


def test_a_literal_unk_has_kenlms_id_0(trained):
    (tokens,) = parse_kenlm(score_lines(trained, "<unk> x=1\n", "--format", "kenlm"))
    assert tokens[0].id == 0


def test_kenlms_order_stops_at_the_networks_reach(sample_run):
    run = sample_run("--arch=log-bilinear")
    (tokens,) = parse_kenlm(score_lines(run, "the " * 7, "--format", "kenlm"))
    assert [token.order for token in tokens] == [2, 3, 4, 5, 6, 6, 6, 6]


def test_a_record_gets_the_sum_of_its_lines_and_is_otherwise_unchanged(trained):
    record = r'{"id":1.10, "text": "w1 w2 w3\n\nw2", "é": "\u00e9", "perplexity": 1e400 }'
    output = score_lines(
        trained, f'{record}\r\n\n{{"text": ""}}', "--field", "text", "--format=jsonl"
    )
    assert output[0].startswith(record[:-1] + ', "nce_lm": {')
    scores = [json.loads(line)["nce_lm"] for line in output]
    assert [score["tokens"] for score in scores] == [6, 1, 1]
    first_line, blank_line, _, last_line = score_numbers(trained, TEXT)
    expected = [first_line + last_line, blank_line, blank_line]
    assert [score["log10_prob"] for score in scores] == pytest.approx(expected, abs=1e-5)


def test_a_record_that_has_the_key_already_needs_another_name(trained):
    record = r'{"id":1.10, "text": "w1 w2 w3\n\nw2", "é": "\u00e9", "perplexity": 1e400 }'
    (scored_record,) = score_lines(trained, record, "--field", "text", "--format=jsonl")
    path = write('{"text": "w1"}\n' + scored_record)
    command = ["score", "-m", trained, path, "--field", "text", "--format=jsonl"]
    outcome = run_cli(*command)
    assert outcome.status == 1
    assert outcome.out.count("\n") == 1
    assert "line 2 already has the key 'nce_lm'" in outcome.err

    renamed = run_cli(*command, "--name", 'a"b').succeeded().out.splitlines()[1]
    expected = json.loads(scored_record)["nce_lm"]
    assert json.loads(renamed)['a"b'] == pytest.approx(expected, abs=1e-5)


def test_against_gives_the_cross_entropy_difference(sample_run):
    run = sample_run()
    other_run = sample_run("--tokenizer=char")
    text = "the sea\n\nThe lamp\n"
    scores = score_json(run, text)
    other_scores = score_json(other_run, text)
    differences = [
        (other["log10_prob"] - score["log10_prob"]) / score["tokens"]
        for score, other in zip(scores, other_scores, strict=True)
    ]
    assert score_numbers(run, text, "--against", other_run) == pytest.approx(differences, abs=1e-5)
    ratios = score_numbers(run, text, "--against", other_run, "--format", "perplexity")
    assert np.log10(ratios) == pytest.approx(differences, abs=1e-5)
    added = {"against": other_scores[0], "difference": pytest.approx(differences[0], abs=1e-5)}
    assert score_json(run, text, "--against", other_run)[0] == scores[0] | added


def test_invented_words_are_worse_than_real_lines(trained, chain_files):
    real_text = (chain_files / "valid.txt").read_text()
    worst_real = score_numbers(trained, real_text, "--format", "perplexity").max()
    assert score_numbers(trained, "blorf snee grawp\n", "--format", "perplexity") > worst_real


# Inputs.


@pytest.mark.parametrize("arch", ["lstm", "gru", "transformer", "log-bilinear"])
def test_a_score_depends_on_neither_neighbours_nor_batch_nor_threads(arch, sample_run, monkeypatch):
    run = sample_run(f"--arch={arch}")
    lines = SAMPLE.read_text().splitlines(keepends=True)
    lines.append("".join(lines).replace("\n", " ") + "\n")
    in_order = score_numbers(run, "".join(lines), "--threads", 2)
    order = np.random.default_rng(0).permutation(len(lines))
    monkeypatch.setattr(records, "BATCH_BYTES", 300)
    shuffled = score_numbers(run, "".join(lines[index] for index in order), "--threads", 1)
    np.testing.assert_allclose(shuffled, in_order[order], rtol=1e-6, atol=2e-6)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.rstrip(),
        "\ufeff" + TEXT.replace(" ", "\t \u2028"),
        "".join(f"<s> {line} </s>\n" for line in LINES),
        TEXT.encode("utf-16"),
        TEXT.replace("zzz", "\u0a0a\u0100\u0a00").encode("utf-16"),
        b"\0\0\xfe\xff" + TEXT.encode("utf-32-be"),
        gzip.compress(TEXT.encode()),
    ],
)
def test_forms_of_the_same_text_get_the_same_scores(content, trained, monkeypatch):
    expected = score_numbers(trained, TEXT, "--no-oov-penalty")
    monkeypatch.setattr(records, "BATCH_BYTES", 7)
    scores = score_numbers(trained, content, "--no-oov-penalty")
    np.testing.assert_allclose(scores, expected, atol=1e-5)


def test_a_very_long_line_is_cleaned_in_pieces_and_has_a_limit(trained, monkeypatch):
    text = "w1\n<s>  " + "w1  w2\tw3 " * 100 + "</s>\nw2\n"
    expected = score_lines(trained, text)
    monkeypatch.setattr(cleaning, "CHUNK_BYTES", 64)
    assert score_lines(trained, text) == expected

    monkeypatch.setattr(records, "BATCH_BYTES", 64)
    monkeypatch.setattr(records, "MAX_LINE_BYTES", 500)
    outcome = run_cli("score", "-m", trained, "lines.txt")
    assert outcome.status == 1
    assert len(outcome.out.split()) == 1
    assert "line 2 is over" in outcome.err


# In each of these inputs, the second of three records is bad.
with_a_bad_record = pytest.mark.parametrize(
    ("content", "field"),
    [(b"w1\nw2 \xff\nw2\n", []), (b'{"t": "w1"}\n{"t": 5}\n{"t": "w2"}\n', ["--field", "t"])],
)


@with_a_bad_record
def test_a_bad_record_stops_the_command_after_the_records_before_it(content, field, trained):
    first, _ = score_numbers(trained, "w1\nw2\n")
    outcome = run_cli("score", "-m", trained, write(content), *field)
    assert outcome.status == 1
    assert float(outcome.out) == pytest.approx(first, abs=1e-5)
    assert "line 2" in outcome.err


@with_a_bad_record
def test_a_skipped_record_keeps_its_place_in_every_format(content, field, trained):
    first, last = score_numbers(trained, "w1\nw2\n")
    options = [*field, "--errors", "skip"]
    scores = score_numbers(trained, content, *options)
    np.testing.assert_allclose(scores, [first, math.nan, last], atol=1e-5)

    objects = score_json(trained, content, *options)
    assert [entry is None for entry in objects] == [False, True, False]

    kenlm = score_lines(trained, content, *options, "--format", "kenlm")
    assert kenlm[1] == "Total: nan OOV: 0"
    assert kenlm[2].startswith("w2=")
    assert kenlm[-1] == "Tokens:\t4"

    assert score_lines(trained, content, *options, "--format", "surprisal")[3] == "2\t1\t</s>\tnan"
    assert "skipped 1" in run_cli("score", "-m", trained, "lines.txt", *options).err


@pytest.mark.parametrize("bad_line", [b"w1 \xff\n", b"w1 " * 200 + b"\n"])
def test_reading_ahead_loses_no_line_before_a_bad_one(bad_line, trained, monkeypatch):
    monkeypatch.setattr(records, "BATCH_BYTES", 64)
    monkeypatch.setattr(records, "MAX_LINE_BYTES", 500)
    good_text = TEXT * 20
    path = write(good_text.encode() + bad_line * 2)
    outcome = run_cli("score", "-m", trained, path, "--threads", 2)
    assert outcome.status == 1
    assert outcome.out.split() == score_lines(trained, good_text, "--threads", 1)
    assert "line 81" in outcome.err


# The ways to find ln Z.


def test_the_measured_errors_are_those_of_the_quick_ways(monkeypatch):
    for module in ("backends.calibration", "backends.log_z", "scoring.memorisation"):
        monkeypatch.setattr(f"nce_lm.lm.{module}.SHORTLIST_SIZE", 20)
    # With this limit, the core takes the tokens in pieces of a different size for each way.
    monkeypatch.setattr("nce_lm.lm.backends.core_threads._MAX_WORK", 1.6e7)
    options = ["--epochs", 20, "--ngrams", 0, *PLAIN_CPU]
    run_cli("train", SAMPLE, "--valid", SAMPLE, *options, "--out", "run").succeeded()

    def token_nats(*options):
        rows = score_lines("run", Path("run/valid.txt").read_text(), "--format=surprisal", *options)
        return np.array([float(row.split("\t")[3]) for row in rows[1:]]) * math.log(2)

    def info():
        return run_cli("info", "-m", "run", "--json").json()

    exact = token_nats("--log-z", "exact")
    measured = info()["calibration"]
    assert info()["default_log_z"] == "learnt"
    assert measured["shortlist_size"] == 20

    # The shortlist is the default for surprisal.
    errors = token_nats() - exact
    assert errors.std() == pytest.approx(measured["shortlist_error_sd"], rel=1e-3)
    assert errors.mean() == pytest.approx(measured["shortlist_error_mean"], rel=1e-3)
    assert f"{math.expm1(errors.mean()):+.2%}" in run_cli("info", "-m", "run").out

    # If the ln Z head's error counts as too large, it is no longer the default, but still works.
    monkeypatch.setattr("nce_lm.lm.backends.log_z._MAX_BIAS", 0)
    assert info()["default_log_z"] == "shortlist"
    assert "--log-z exact" in run_cli("score", "-m", "run", "lines.txt").err
    errors = token_nats("--log-z", "learnt") - exact
    assert errors.mean() == pytest.approx(measured["learnt_error_mean"], abs=1e-5)
    assert errors.std() == pytest.approx(measured["learnt_error_sd"], abs=1e-5)

    errors = token_nats("--log-z", "mean") - exact
    assert errors.mean() == pytest.approx(0, abs=1e-4)
    assert errors.std() == pytest.approx(measured["log_z_sd"], abs=1e-4)

    # An unfinished run has no report, so the errors are measured again.
    Path("run/report.json").unlink()
    unfinished = info()
    assert unfinished["finished"] is False
    assert unfinished["calibration"] == pytest.approx(measured)
    assert "unfinished" in run_cli("info", "-m", "run").succeeded().out


# Messages.


def test_warnings_come_only_with_cause(trained, sample_run):
    def warnings(run, text, *options):
        return run_cli("score", "-m", run, write(text), *options).succeeded().err

    assert warnings(trained, "w1 w2\n") == ""
    assert warnings(trained, "") == ""
    assert "not self-normalised" in warnings(trained, "w1\n", "--log-z", "mean")
    assert warnings(sample_run("--objective=binary"), "the\n", "--log-z", "mean") == ""
    assert "--context stream" in warnings(sample_run("--context=stream"), "the\n")
    assert warnings(trained, "W1 W2\n" * 100_000).count("letter case") == 1


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("--format arpa", "Choose from"),
        ("--log-z exakt", "Did you mean 'exact'"),
        ("--name x", "--field"),
        ("--against RUN --format surprisal", "whole lines"),
        ("--against RUN", "two different models"),
    ],
)
def test_bad_usage_is_refused(options, reason, trained):
    options = options.replace("RUN", str(trained)).split()
    run_cli("score", "-m", trained, write(TEXT), *options).refused(2, reason)


@pytest.mark.parametrize(
    "command", ["score x", "filter x --keep 1%", "rescore x --format kaldi", "generate", "info"]
)
def test_every_command_explains_a_bad_run_folder(command, trained):
    def assert_refused(phrase):
        run_cli(*command.split(), "-m", "run").refused(1, phrase)

    write(TEXT, "x")
    assert_refused("does not exist")

    shutil.copytree(trained, "run")
    for report in ('{"steps": ', "[]"):
        write(report, "run/report.json")
        assert_refused("report.json is damaged")
    shutil.copy(trained / "report.json", "run")

    weights = Path("run/best.safetensors")
    data = bytearray(weights.read_bytes())
    data[-100] ^= 1
    weights.write_bytes(data)
    assert_refused("best.safetensors is damaged")
    weights.write_bytes(data[:-100])
    assert_refused("best.safetensors is damaged")

    write('{"format_version": 99}', "run/run.json")
    assert_refused("Upgrade")


@pytest.mark.parametrize("key", ["tokens_trained", "perplexity", "log_z_sd", "shortlist_size"])
def test_info_explains_a_report_that_lacks_a_figure(key, trained):
    report = shutil.copytree(trained, Path("run")) / "report.json"
    report.write_text(report.read_text().replace(f'"{key}"', '"other"'))
    run_cli("info", "-m", "run").refused(1, "report.json is damaged")
