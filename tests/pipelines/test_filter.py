"""`filter` keeps the right records, passes them on unchanged, and reports what it did."""

import gzip
import math
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import SAMPLE, run_cli, run_process, write

import nce_lm
from nce_lm.io import records
from nce_lm.pipelines.filter import ranking
from nce_lm.pipelines.filter.criteria import Criteria

GOOD = "w1 w2"
BAD = "blorf snee é"


@pytest.fixture(scope="module")
def limit(trained):
    """A perplexity between GOOD's and BAD's."""
    good, bad = nce_lm.load(trained).score([GOOD, BAD])
    assert bad.perplexity > 4 * good.perplexity
    return 2 * good.perplexity


@pytest.mark.parametrize("criterion", ["--max", "--keep"])
@pytest.mark.parametrize(
    ("encoding", "end", "options"),
    [
        ("utf-8", "\r\n", []),
        ("utf-8", "\r", []),
        ("latin-1", "\n", ["--encoding", "latin-1"]),
        ("utf-16", "\r\n", []),
    ],
)
def test_lines_pass_byte_for_byte(encoding, end, options, criterion, trained, limit):
    lines = [BAD + end, f"  {GOOD}\xa0\t{end}", BAD + end, f"<s> {GOOD}"]
    path = write(gzip.compress("".join(lines).encode(encoding)))
    amount = "50%" if criterion == "--keep" else limit
    options = [*options, criterion, amount, "--rejected", "bad"]
    outcome = run_cli("filter", "-m", trained, path, *options).succeeded()
    assert outcome.data == "".join(lines[1::2]).encode(encoding)
    assert Path("bad").read_bytes() == "".join(lines[::2]).encode(encoding)
    assert "Kept 2 of 4 lines" in outcome.err


def test_files_stay_apart_and_unreadable_lines_are_dropped_or_kept_as_they_are(trained):
    files = [write(b"w1 \xff\nw1", "a"), write("w2\n", "b")]
    command = ["filter", "-m", trained, *files, "--keep", "100%", "--rejected", "bad"]
    assert run_cli(*command, "--errors", "skip").succeeded().data == b"w1\nw2\n"
    assert Path("bad").read_bytes() == b"w1 \xff\n"
    assert run_cli(*command, "--errors", "replace").succeeded().data == b"w1 \xff\nw1\nw2\n"


def test_records_are_judged_by_their_field(trained, limit):
    good = f'{{"a": "{BAD}",  "t": "{GOOD}\\n{GOOD}"}}\n'
    bad = f'{{"t": "{BAD}"}}\n'
    command = ["filter", "-m", trained, write(good + bad + "oops\n"), "--field", "t"]
    assert run_cli(*command, "--errors=skip", "--max", limit).out == good
    assert run_cli(*command, "--errors=skip", "--min", limit).out == bad
    stopped = run_cli(*command, "--min", 1)
    assert stopped.status == 1
    assert stopped.out == good + bad


@pytest.mark.parametrize(
    ("by", "has_against"),
    [
        ("perplexity", False),
        ("bits-per-byte", False),
        ("junk", False),
        ("perplexity", True),
        ("bits-per-byte", True),
    ],
)
def test_keep_takes_the_best_fraction_and_its_cutoff_repeats_that(
    by, has_against, sample_run, monkeypatch
):
    monkeypatch.setattr(records, "BATCH_BYTES", 500)
    monkeypatch.setattr(ranking, "_BLOCK_VALUES", 7)
    lines = sorted({line for line in SAMPLE.read_text().splitlines() if line})[:80]
    options = ["-m", sample_run(), write("\n".join(lines) + "\n")]
    if has_against:
        options += ["--against", sample_run("--arch=gru")]
    scored = run_cli("score", *options, "--leave-out", "--no-memory", "--format", by)
    values = np.array(scored.out.split(), float)

    def lines_with_ranks(start, stop):
        return [lines[index] for index in np.sort(values.argsort()[start:stop])]

    kept = run_cli("filter", *options, "--by", by, "--keep", "30%").succeeded()
    assert kept.out.splitlines() == lines_with_ranks(0, 24)
    cutoff = re.search("Kept 24 of 80 lines .30.0%., with the cut-off (.*)", kept.err)[1]
    assert run_cli("filter", *options, *cutoff.split()).out == kept.out
    if not has_against:
        above_best_five = np.sort(values)[4:6].mean()
        bounded = run_cli("filter", *options, "--by", by, "--keep", "30%", "--min", above_best_five)
        assert bounded.out.splitlines() == lines_with_ranks(5, 29)


@pytest.mark.parametrize(("percentage", "count"), [("0%", 0), ("25 %", 3), ("100%", 10)])
def test_keep_is_exact_among_equal_lines(percentage, count, trained):
    outcome = run_cli("filter", "-m", trained, write("w1\n" * 10), "--keep", percentage)
    assert outcome.succeeded().out == "w1\n" * count
    assert run_cli("filter", "-m", trained, write(""), "--keep", percentage).succeeded().out == ""


def test_keeping_nothing_reports_no_cutoff(trained):
    outcome = run_cli("filter", "-m", trained, write("w1\n"), "--keep", "5%", "--min", 1)
    assert outcome.err.endswith("(0.0%)\n")


def test_two_encodings_cannot_share_an_output(trained):
    files = [write("w1\n", "a"), write("w1\n".encode("utf-16"), "b")]
    run_cli("filter", "-m", trained, *files, "--keep", "100%").refused(1, "b is in utf-16")


def test_keep_can_read_a_pipe_twice(trained):
    stdin = gzip.compress(f"{BAD}\n{GOOD}\n".encode())
    assert run_process("filter", "-m", trained, "--keep", "50%", stdin=stdin).out == f"{GOOD}\n"


def test_a_carriage_return_ends_no_line_in_a_pipe_that_is_read_twice(trained):
    outcome = run_process("filter", "-m", trained, "--keep", "100%", stdin=b"w1\rw2\r")
    assert "1 of 1 line (" in outcome.err


def test_keep_notices_a_file_that_changes_between_its_passes(trained, monkeypatch):
    find_cuts = Criteria.find_cuts

    def change_file_and_find_cuts(*arguments):
        write("w3\n" * 5)
        return find_cuts(*arguments)

    monkeypatch.setattr(Criteria, "find_cuts", change_file_and_find_cuts)
    outcome = run_cli("filter", "-m", trained, write("w1\nw2\n"), "--keep", "50%")
    assert outcome.status == 1
    assert "changed while" in outcome.err


@pytest.mark.parametrize(
    ("options", "status", "reason"),
    [
        ("", 2, "which lines"),
        ("--keep 30", 2, "% sign"),
        ("--keep 130%", 2, "to 100%"),
        ("--max nan", 2, "finite"),
        ("--min 9 --max 3", 2, "no line could pass"),
        ("--by junk --against x --max 9", 2, "cannot compare two models"),
        ("--buckets 3", 2, "--out"),
        ("--buckets 1 --out o", 2, "from 2"),
        ("--keep 5% --rejected ./corpus.txt", 2, "both an input and --rejected"),
        ("--keep 5% --rejected -", 2, "needs a file"),
        ("--keep 5% --rejected no/folder", 1, "cannot write to no/folder"),
    ],
)
def test_bad_usage_is_refused_and_loses_nothing(options, status, reason, trained):
    run_cli("filter", "-m", trained, write("w1\n"), *options.split()).refused(status, reason)
    assert Path("corpus.txt").read_text() == "w1\n"


def test_bits_per_byte_is_what_eval_gives(sample_run):
    run = sample_run()
    path = write("  the  kéeper\u00a0lit the lamp \r\n")
    bits_per_byte = run_cli("eval", "-m", run, path, "--json").json()["bits_per_byte"]
    expected = pytest.approx(bits_per_byte, rel=1e-5)

    command = ["score", "-m", run, path, "--log-z", "exact"]
    assert float(run_cli(*command, "--format", "bits-per-byte").out) == expected
    assert run_cli(*command, "--format=jsonl").json()["bits_per_byte"] == expected
    score = nce_lm.load(run).score(path.read_text(), log_z="exact")
    assert pickle.loads(pickle.dumps(score)).bits_per_byte == expected


def junk_by_formula(model, lines):
    bits = [40 - score.log_prob / math.log(2) for score in model.score(lines, memory=False)]
    num_bytes = [len(line) + 1 for line in lines]
    values = []
    for index in range(len(lines)):
        distances = np.abs(np.arange(len(lines)) - index)
        weights = np.where(distances <= 4, 0.5**distances, 0)
        alone = bits[index] / num_bytes[index]
        nearby = np.dot(weights, bits) / np.dot(weights, num_bytes)
        values.append(alone**0.3 * nearby**0.7)
    return values


@pytest.mark.parametrize("batch_bytes", [9, 100, 10_000])
def test_junk_is_its_formula_within_each_file(batch_bytes, trained, chain, monkeypatch):
    monkeypatch.setattr(records, "BATCH_BYTES", batch_bytes)
    files = []
    expected = []
    for num_lines in (30, 2):
        lines = chain.text(num_lines, seed=num_lines).splitlines()
        expected += junk_by_formula(nce_lm.load(trained), lines)
        # A blank line follows each line, which must change nothing.
        files.append(write("\n\n".join(lines) + "\n\n", str(num_lines)))
    outcome = run_cli("score", "-m", trained, *files, "--format", "junk").succeeded()
    values = [float(number) for number in outcome.out.split()]
    assert values[::2] == pytest.approx(expected, rel=1e-5)


def test_blank_records_rank_last(trained):
    path = write(f'{{"t": ""}}\n\n{{"t": "{BAD}"}}\n')
    command = ["filter", "-m", trained, path, "--field", "t"]
    assert run_cli(*command, "--keep", "34%").succeeded().out == f'{{"t": "{BAD}"}}\n'
    # If they are kept, the cut-off is still an ordinary number.
    for preview in ([], ["--preview"]):
        outcome = run_cli(*command, "--keep", "100%", "--max", 1e30, *preview)
        assert re.search(r"3 of 3 records.* --max [\d.]+\n", outcome.out + outcome.err)


def test_rejected_lines_are_compressed_as_their_files_name_says(trained, limit):
    path = write(f"{GOOD}\n{BAD}\n")
    run_cli("filter", "-m", trained, path, "--max", limit, "--rejected", "bad.gz").succeeded()
    assert gzip.decompress(Path("bad.gz").read_bytes()).decode() == f"{BAD}\n"


def test_a_preview_shows_the_lines_at_the_ends_and_around_the_cut(trained, chain):
    model = nce_lm.load(trained)
    short_lines = sorted({line for line in chain.text(400, 3).splitlines() if len(line) < 50})
    lines = [line for line in short_lines if model.judge([line])[0] < math.inf][:99]
    wide_characters = "".join(map(chr, range(ord("東"), ord("東") + 90)))
    lines.append(f"[red]\x1b[2J{wide_characters}")
    ranked = sorted(lines, key=lambda line: model.judge([line]))
    command = ["filter", "-m", trained, write("\n".join(lines * 2))]

    preview = run_cli(*command, "--keep", "30%", "--preview", "--rejected", "bad").succeeded().out
    histogram, *groups, summary = (section.splitlines() for section in preview.split("\n\n"))
    # A group has a title, and then each row has 12 characters for the value before the text.
    best, last_kept, first_dropped, worst = ([row[12:] for row in group[1:]] for group in groups)
    assert best == ranked[:3]
    assert last_kept == ranked[27:30]
    assert first_dropped == ranked[30:33]
    assert worst[-1].startswith("[red]\\x1b[2J東")
    assert worst[-1].endswith("…")
    assert sum(int(row.split()[1]) for row in histogram if "█" in row) == 60
    assert sum(int(row.split()[1]) for row in histogram if "░" in row) == 140
    assert summary[0].replace("Would keep", "Kept") in run_cli(*command, "--keep", "30%").err
    assert not Path("bad").exists()
    assert "In the middle" in run_cli(*command, "--preview").succeeded().out
