"""`score`: its formats, its ways to normalise, and its manners."""

import gzip
import json
import math
import os
import pty
import random
import re
import select
import shutil
import signal
import subprocess
import tracemalloc
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from helpers import COMMAND, PLAIN_CPU, ROOT, SAMPLE, run_cli, run_process, write

from nce_lm.io import cleaning
from nce_lm.io import records as reader

LINES = ["w1 w2 w3", "", "w4 zzz w1 <unk>", "w2"]
TEXT = "".join(f"{line}\n" for line in LINES)


def answers(run, content, *options):
    outcome = run_cli("score", "-m", run, write(content, "lines.txt"), *options).succeeded()
    return outcome.out.splitlines()


def numbers(run, content, *options):
    return np.array(answers(run, content, *options), float)


def objects(run, content, *options):
    return list(map(json.loads, answers(run, content, "--json", *options)))


@pytest.mark.parametrize("penalty", [[], ["--no-oov-penalty"]])
@pytest.mark.parametrize("tokenizer", ["whitespace", "words", "char", "bpe"])
def test_exact_scores_add_up_to_evals_perplexity(tokenizer, penalty, sample_run):
    run, text = sample_run(f"--tokenizer={tokenizer}"), SAMPLE.read_text() + "Zwölf € <unk>\n"
    text = re.sub("\n+", "\n", text) + "long line, " * 5000 + "\n"
    scores = objects(run, text, "--log-z", "exact", *penalty)
    total = {key: sum(score[key] for score in scores) for key in scores[0]}
    expected = run_cli("eval", "-m", run, "lines.txt", "--json", *penalty).json()
    assert (total["tokens"], total["oov"]) == (expected["tokens"], expected["oov"])
    perplexity = 10 ** (-total["log10_prob"] / total["tokens"])
    assert perplexity == pytest.approx(expected["perplexity"], rel=1e-5)
    blanks = objects(run, "\n\n\nthe\n\n \n", *penalty)
    assert [score["tokens"] == 1 for score in blanks] == [True] * 3 + [False] + [True] * 2


def test_every_format_gives_the_same_scores(trained):
    scores = objects(trained, TEXT)
    assert [(x["tokens"], x["oov"]) for x in scores] == [(4, 0), (1, 0), (5, 1), (2, 0)]
    log10 = numbers(trained, TEXT)
    assert log10.tolist() == [score["log10_prob"] for score in scores]
    perplexities = numbers(trained, TEXT, "--format", "perplexity")
    np.testing.assert_allclose(perplexities, 10 ** (-log10 / [4, 1, 5, 2]), rtol=1e-5)
    assert perplexities.tolist() == [score["perplexity"] for score in scores]
    header, *rows = (row.split("\t") for row in answers(trained, TEXT, "--format", "surprisal"))
    assert header == ["sentence_id", "token_id", "token", "surprisal"]
    assert [row[:3] for row in rows] == [
        [str(sentence), str(place), word]
        for sentence, line in enumerate(LINES, 1)
        for place, word in enumerate([*line.split(), "</s>"], 1)
    ]
    bits = np.bincount([int(row[0]) - 1 for row in rows], [float(row[3]) for row in rows])
    np.testing.assert_allclose(bits, -log10 / math.log10(2), atol=1e-4)


def parse_kenlm(lines):
    """Checks that the output adds up. Returns each line's (word, id, order, log₁₀ p)."""
    sentences, unknown = [], 0
    for line in lines[:-4]:
        *cells, closing = line.split("\t")
        cells = [re.fullmatch(r"(\S+)=(\d+) (\d+) (-?[\d.e-]+)", cell).groups() for cell in cells]
        sentences.append([(word, int(i), int(n), float(x)) for word, i, n, x in cells])
        total, oov = re.fullmatch(r"Total: (\S+) OOV: (\d+)", closing).groups()
        assert float(total) == pytest.approx(sum(cell[3] for cell in sentences[-1]), abs=1e-4)
        unknown += int(oov)
    cells = [cell for sentence in sentences for cell in sentence]
    known = [cell for cell in cells if cell[1] or cell[0] == "<unk>"]
    summary = {label: float(value) for label, value in (line.split("\t") for line in lines[-4:])}
    assert list(summary.items()) == [
        ("Perplexity including OOVs:", pytest.approx(10 ** -np.mean([c[3] for c in cells]), 1e-5)),
        ("Perplexity excluding OOVs:", pytest.approx(10 ** -np.mean([c[3] for c in known]), 1e-5)),
        ("OOVs:", unknown),
        ("Tokens:", len(cells)),
    ]
    assert unknown == len(cells) - len(known)
    return sentences


def test_one_parser_reads_both_kenlms_output_and_ours(trained):
    real = parse_kenlm((ROOT / "tests/kenlm-query.txt").read_text().splitlines())
    text = "".join(" ".join(cell[0] for cell in line[:-1]) + "\n" for line in real)
    ours = parse_kenlm(answers(trained, text, "--format", "kenlm"))
    assert [[(c[0], c[1] == 0) for c in line] for line in ours] == [
        [(c[0], c[1] == 0) for c in line] for line in real
    ]
    assert [cell[2] for cell in ours[0]] == [2, 3, 4, 5]
    totals = [sum(cell[3] for cell in line) for line in ours]
    np.testing.assert_allclose(totals, numbers(trained, text), atol=1e-4)
    assert parse_kenlm(answers(trained, "<unk> x=1\n", "--format", "kenlm"))[0][0][1] == 0


def test_kenlms_order_stops_at_the_networks_reach(sample_run):
    run = sample_run("--arch=log-bilinear")
    (line,) = parse_kenlm(answers(run, "the " * 7, "--format", "kenlm"))
    assert [cell[2] for cell in line] == [2, 3, 4, 5, 6, 6, 6, 6]


@pytest.mark.parametrize("arch", ["lstm", "gru", "transformer", "log-bilinear"])
def test_a_score_depends_on_neither_neighbours_nor_batch_nor_threads(arch, sample_run, monkeypatch):
    run, lines = sample_run(f"--arch={arch}"), SAMPLE.read_text().splitlines(keepends=True)
    lines += ["".join(lines).replace("\n", " ") + "\n"]
    together = numbers(run, "".join(lines), "--threads", 2)
    order = np.random.default_rng(0).permutation(len(lines))
    monkeypatch.setattr(reader, "BATCH_BYTES", 300)
    apart = numbers(run, "".join(lines[index] for index in order), "--threads", 1)
    np.testing.assert_allclose(apart, together[order], rtol=1e-6, atol=2e-6)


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
def test_forms_of_the_same_text_get_the_same_answers(content, trained, monkeypatch):
    expected = numbers(trained, TEXT, "--no-oov-penalty")
    monkeypatch.setattr(reader, "BATCH_BYTES", 7)
    np.testing.assert_allclose(numbers(trained, content, "--no-oov-penalty"), expected, atol=1e-5)


def test_a_very_long_line_is_cleaned_in_pieces_and_has_a_limit(trained, monkeypatch):
    text = "w1\n<s>  " + "w1  w2\tw3 " * 100 + "</s>\nw2\n"
    expected = answers(trained, text)
    for module in (reader, cleaning):
        monkeypatch.setattr(module, "CHUNK_BYTES", 64)
    assert answers(trained, text) == expected
    monkeypatch.setattr(reader, "BATCH_BYTES", 64)
    monkeypatch.setattr(reader, "MAX_LINE_BYTES", 500)
    outcome = run_cli("score", "-m", trained, "lines.txt")
    assert (outcome.status, len(outcome.out.split())) == (1, 1)
    assert "line 2 is over" in outcome.err


def test_a_record_gets_the_sum_of_its_lines_and_is_otherwise_unchanged(trained):
    first = r'{"id":1.10, "text": "w1 w2 w3\n\nw2", "é": "\u00e9", "perplexity": 1e400 }'
    out = answers(trained, f'{first}\r\n\n{{"text": ""}}', "--field", "text", "--json")
    assert out[0].startswith(first[:-1] + ', "nce_lm": {')
    scores, plain = [json.loads(line)["nce_lm"] for line in out], numbers(trained, TEXT)
    assert [score["tokens"] for score in scores] == [6, 1, 1]
    expected = [plain[0] + plain[3], plain[1], plain[1]]
    assert [score["log10_prob"] for score in scores] == pytest.approx(expected, abs=1e-5)
    again = write('{"text": "w1"}\n' + out[0], "again"), "--field", "text", "--json"
    outcome = run_cli("score", "-m", trained, *again)
    assert (outcome.status, outcome.out.count("\n")) == (1, 1)
    assert "line 2 already has the key 'nce_lm'" in outcome.err
    renamed = run_cli("score", "-m", trained, *again, "--name", 'a"b').succeeded()
    assert json.loads(renamed.out.splitlines()[1])['a"b'] == pytest.approx(scores[0], abs=1e-5)


@pytest.mark.parametrize(
    ("content", "field"),
    [(b"w1\nw2 \xff\nw2\n", []), (b'{"t": "w1"}\n{"t": 5}\n{"t": "w2"}\n', ["--field", "t"])],
)
def test_a_bad_line_stops_after_the_lines_before_it_or_gets_a_null(content, field, trained):
    good = answers(trained, "w1\nw2\n")
    outcome = run_cli("score", "-m", trained, write(content), *field)
    assert (outcome.status, float(outcome.out)) == (1, pytest.approx(float(good[0]), abs=1e-5))
    assert "line 2" in outcome.err
    options = *field, "--errors", "skip"
    expected = [float(good[0]), math.nan, float(good[1])]
    np.testing.assert_allclose(numbers(trained, content, *options), expected, atol=1e-5)
    assert [x is None for x in objects(trained, content, *options)] == [False, True, False]
    kenlm = answers(trained, content, *options, "--format", "kenlm")
    assert (kenlm[1], kenlm[2][:3], kenlm[-1]) == ("Total: nan OOV: 0", "w2=", "Tokens:\t4")
    assert answers(trained, content, *options, "--format", "surprisal")[3] == "2\t1\t</s>\tnan"
    assert "skipped 1" in run_cli("score", "-m", trained, "lines.txt", *options).err


@pytest.mark.parametrize("bad", [b"w1 \xff\n", b"w1 " * 200 + b"\n"])
def test_reading_ahead_loses_no_line_before_a_bad_one(bad, trained, monkeypatch):
    monkeypatch.setattr(reader, "BATCH_BYTES", 64)
    monkeypatch.setattr(reader, "MAX_LINE_BYTES", 500)
    good = TEXT * 20
    outcome = run_cli("score", "-m", trained, write(good.encode() + bad * 2), "--threads", 2)
    assert (outcome.status, outcome.out.split()) == (1, answers(trained, good, "--threads", 1))
    assert "line 81" in outcome.err


def test_against_gives_the_cross_entropy_difference(sample_run):
    ours, other, text = sample_run(), sample_run("--tokenizer=char"), "the sea\n\nThe lamp\n"
    first, second = objects(ours, text), objects(other, text)
    expected = [
        (b["log10_prob"] - a["log10_prob"]) / a["tokens"]
        for a, b in zip(first, second, strict=True)
    ]
    assert numbers(ours, text, "--against", other) == pytest.approx(expected, abs=1e-5)
    ratios = numbers(ours, text, "--against", other, "--format", "perplexity")
    assert np.log10(ratios) == pytest.approx(expected, abs=1e-5)
    extra = {"against": second[0], "difference": pytest.approx(expected[0], abs=1e-5)}
    assert objects(ours, text, "--against", other)[0] == first[0] | extra


def test_the_measured_errors_are_those_of_the_quick_ways(monkeypatch):
    for module in ("calibration", "scorer"):
        monkeypatch.setattr(f"nce_lm.lm.scoring.{module}.SHORTLIST_SIZE", 20)
    monkeypatch.setattr(
        "nce_lm.lm.backends.compiled._MOST_WORK", 1.6e7
    )  # so that the ways' paces differ
    run_cli(
        "train",
        SAMPLE,
        "--valid",
        SAMPLE,
        "--epochs",
        20,
        "--ngrams",
        0,
        "--out",
        "run",
        *PLAIN_CPU,
    ).succeeded()

    def nats(*options):
        rows = answers("run", Path("run/valid.txt").read_text(), "--format=surprisal", *options)
        return np.array([float(row.split("\t")[3]) for row in rows[1:]]) * math.log(2)

    facts, exact = run_cli("info", "-m", "run", "--json").json(), nats("--log-z", "exact")
    measured, errors = facts["calibration"], nats() - exact
    assert (facts["default_log_z"], measured["shortlist_size"]) == ("learnt", 20)
    assert errors.std() == pytest.approx(measured["shortlist_error_sd"], rel=1e-3)
    assert errors.mean() == pytest.approx(measured["shortlist_error_mean"], rel=1e-3)
    assert f"{math.expm1(errors.mean()):+.2%}" in run_cli("info", "-m", "run").out
    monkeypatch.setattr("nce_lm.lm.scoring.scorer._LARGEST_BIAS", 0)
    assert run_cli("info", "-m", "run", "--json").json()["default_log_z"] == "shortlist"
    assert "--log-z exact" in run_cli("score", "-m", "run", "lines.txt").err
    errors = nats("--log-z", "learnt") - exact
    expected = measured["learnt_error_mean"], measured["learnt_error_sd"]
    assert (errors.mean(), errors.std()) == pytest.approx(expected, abs=1e-5)
    errors = nats("--log-z", "mean") - exact
    assert (errors.mean(), errors.std()) == pytest.approx((0, measured["log_z_sd"]), abs=1e-4)
    Path("run/report.json").unlink()
    unfinished = run_cli("info", "-m", "run", "--json").json()
    assert (unfinished["finished"], unfinished["calibration"]) == (False, pytest.approx(measured))
    assert "unfinished" in run_cli("info", "-m", "run").succeeded().out


def test_warnings_come_only_with_cause(trained, sample_run):
    def warnings(run, text, *options):
        return run_cli("score", "-m", run, write(text), *options).succeeded().err

    assert warnings(trained, "w1 w2\n") == warnings(trained, "") == ""
    assert "not self-normalised" in warnings(trained, "w1\n", "--log-z", "mean")
    assert warnings(sample_run("--objective=binary"), "the\n", "--log-z", "mean") == ""
    assert "--context stream" in warnings(sample_run("--context=stream"), "the\n")
    assert warnings(trained, "W1 W2\n" * 100_000).count("letter case") == 1


def test_invented_words_are_worse_than_real_lines(trained, chain_files):
    real = numbers(trained, (chain_files / "valid.txt").read_text(), "--format", "perplexity")
    assert numbers(trained, "blorf snee grawp\n", "--format", "perplexity") > real.max()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("--format arpa", "Choose from"),
        ("--log-z exakt", "Did you mean 'exact'"),
        ("--json --format kenlm", "only one"),
        ("--name x", "--field"),
        ("--against RUN --format surprisal", "whole lines"),
        ("--against RUN", "two runs"),
    ],
)
def test_bad_usage_is_refused(options, reason, trained):
    options = options.replace("RUN", str(trained)).split()
    run_cli("score", "-m", trained, write(TEXT), *options).refused(2, reason)


@pytest.mark.parametrize(
    "command", ["score x", "filter x --keep 1%", "rescore x --format kaldi", "generate", "info"]
)
def test_every_command_explains_a_bad_run_folder(command, trained):
    def refused(*phrases):
        run_cli(*command.split(), "-m", "run").refused(1, *phrases)

    write(TEXT, "x")
    refused("does not exist")
    weights = shutil.copytree(trained, Path("run")) / "best.safetensors"
    for report in ('{"steps": ', "[]"):
        write(report, "run/report.json")
        refused("report.json is damaged")
    shutil.copy(trained / "report.json", "run")
    data = bytearray(weights.read_bytes())
    data[-100] ^= 1
    weights.write_bytes(data)
    refused("best.safetensors is damaged")
    weights.write_bytes(data[:-100])
    refused("best.safetensors is damaged")
    write('{"format_version": 99}', "run/run.json")
    refused("Upgrade")


@pytest.mark.parametrize("key", ["tokens_trained", "perplexity", "log_z_sd", "shortlist_size"])
def test_info_explains_a_report_that_lacks_a_figure(key, trained):
    report = shutil.copytree(trained, Path("run")) / "report.json"
    report.write_text(report.read_text().replace(f'"{key}"', '"other"'))
    run_cli("info", "-m", "run").refused(1, "report.json is damaged")


@pytest.mark.parametrize(
    "command", ["score", "filter --max-perplexity 1e9", "rescore --format kaldi"]
)
def test_a_program_that_waits_gets_its_answer_and_a_closed_pipe_ends_quietly(command, trained):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*COMMAND, *command.split(), "-m", trained], bufsize=0, **pipes) as child:
        for _ in range(3):
            child.stdin.write(b"w1 w2\n")
            assert select.select([child.stdout], [], [], 60)[0]
            assert child.stdout.read(4096).count(b"\n") == 1
        child.stdout.close()
        with suppress(BrokenPipeError):
            while True:
                child.stdin.write(b"w1 w2\n" * 1000)
        assert (child.wait(), child.stderr.read()) == (128 + signal.SIGPIPE, b"")


def test_memory_does_not_grow_with_the_input(trained, monkeypatch):
    monkeypatch.setattr(reader, "BATCH_BYTES", 20_000)
    monkeypatch.setattr("nce_lm.io.files.BUFFER_BYTES", 20_000)
    monkeypatch.setattr("nce_lm.io.files._HEAD_BYTES", 20_000)
    monkeypatch.setattr("nce_lm.text.coverage._SAMPLE_SIZE", 100)
    monkeypatch.setattr("nce_lm.cli.streams.write_out", len)
    peaks = []
    for count in (1, 2000, 16_000):
        path = write("".join(f"w1 {random.random()} {random.random()}\n" for _ in range(count)))
        tracemalloc.start()
        run_cli("score", "-m", trained, path).succeeded()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


def test_a_full_disk_and_an_output_that_is_the_input_get_messages(trained):
    def refusal(output):
        with Path(output).open("ab") as file:
            command = [*COMMAND, "score", "-m", trained, path]
            return subprocess.run(command, stdout=file, stderr=subprocess.PIPE, text=True).stderr

    path = write("w1\n")
    assert "both an input and the output" in refusal(path)
    if Path("/dev/full").exists():
        assert re.fullmatch("error: cannot write to standard output: .*\n", refusal("/dev/full"))


def test_a_long_job_draws_a_bar_on_standard_error_only(trained):
    ours, theirs = pty.openpty()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": theirs, "bufsize": 0}
    env, screen = os.environ | {"TERM": "xterm", "COLUMNS": "80"}, b""
    with subprocess.Popen([*COMMAND, "score", "-m", trained], env=env, **pipes) as child:
        while "━" not in screen.decode(errors="ignore"):
            child.stdin.write(b"w1\n")
            assert float(child.stdout.readline()) < 0
            screen += os.read(ours, 4096) if select.select([ours], [], [], 0.1)[0] else b""
        child.stdin.close()
    os.close(ours)
    os.close(theirs)
    assert b"Scoring" in screen


def test_standard_input_is_the_default_and_the_locale_has_no_say(trained):
    env = os.environ | {"LC_ALL": "C", "PYTHONIOENCODING": "ascii"}
    outcome = run_process("score", "-m", trained, "--format=kenlm", stdin="é".encode(), env=env)
    assert outcome.succeeded().out.startswith("é=0 2 ")
