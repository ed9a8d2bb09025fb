"""`filter`."""

import gzip
import math
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import SAMPLE, run_cli, run_process, write

import nce_lm
from nce_lm.io import records as reader
from nce_lm.pipelines.filter import Criteria, ranking
from nce_lm.pipelines.measures import MEASURES

GOOD, BAD = "w1 w2", "blorf snee é"


@pytest.fixture(scope="module")
def limit(trained):
    """A perplexity between GOOD's and BAD's."""
    good, bad = (score.perplexity for score in nce_lm.load(trained).score([GOOD, BAD]))
    assert bad > 4 * good
    return 2 * good


@pytest.mark.parametrize("criterion", ["--max-perplexity", "--keep"])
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
    options = [*options, criterion, "50%" if criterion == "--keep" else limit, "--rejected", "bad"]
    outcome = run_cli("filter", "-m", trained, path, *options).succeeded()
    assert outcome.data == "".join(lines[1::2]).encode(encoding)
    assert Path("bad").read_bytes() == "".join(lines[::2]).encode(encoding)
    assert "Kept 2 of 4 lines" in outcome.err


def test_files_stay_apart_and_unreadable_lines_are_dropped_or_kept_as_they_are(trained):
    files = write(b"w1 \xff\nw1", "a"), write("w2\n", "b")
    options = "filter", "-m", trained, *files, "--keep", "100%", "--rejected", "bad"
    assert run_cli(*options, "--errors", "skip").succeeded().data == b"w1\nw2\n"
    assert Path("bad").read_bytes() == b"w1 \xff\n"
    assert run_cli(*options, "--errors", "replace").succeeded().data == b"w1 \xff\nw1\nw2\n"


def test_records_are_judged_by_their_field(trained, limit):
    lines = [f'{{"a": "{BAD}",  "t": "{GOOD}\\n{GOOD}"}}\n', f'{{"t": "{BAD}"}}\n', "oops\n"]
    options = "filter", "-m", trained, write("".join(lines)), "--field", "t"
    assert run_cli(*options, "--errors=skip", "--max-perplexity", limit).out == lines[0]
    assert run_cli(*options, "--errors=skip", "--min-perplexity", limit).out == lines[1]
    stopped = run_cli(*options, "--min-perplexity", 1)
    assert (stopped.status, stopped.out) == (1, "".join(lines[:2]))


@pytest.mark.parametrize(
    ("by", "against"), [*((by, False) for by in MEASURES), *((by, True) for by in MEASURES[:2])]
)
def test_keep_takes_the_best_share_and_its_cutoff_repeats_that(
    by, against, sample_run, monkeypatch
):
    monkeypatch.setattr(reader, "BATCH_BYTES", 500)
    monkeypatch.setattr(ranking, "_BLOCK_VALUES", 7)
    lines = sorted({line for line in SAMPLE.read_text().splitlines() if line})[:80]
    options = ["-m", sample_run(), write("\n".join(lines) + "\n")]
    options += ["--against", sample_run("--arch=gru")] if against else []
    values = np.array(run_cli("score", *options, "--leave-out", "--format", by).out.split(), float)
    kept = run_cli("filter", *options, "--by", by, "--keep", "30%").succeeded()
    assert kept.out.splitlines() == [lines[at] for at in np.sort(values.argsort()[:24])]
    cutoff = re.search("Kept 24 of 80 lines .30.0%., with the cut-off (.*)", kept.err)[1]
    assert run_cli("filter", *options, *cutoff.split()).out == kept.out
    if not against:
        low = np.sort(values)[4:6].mean()
        both = run_cli("filter", *options, "--by", by, "--keep", "30%", "--min", low)
        assert both.out.splitlines() == [lines[at] for at in np.sort(values.argsort()[5:29])]


@pytest.mark.parametrize(("share", "count"), [("0%", 0), ("25 %", 3), ("100%", 10)])
def test_keep_is_exact_among_equal_lines(share, count, trained):
    outcome = run_cli("filter", "-m", trained, write("w1\n" * 10), "--keep", share)
    assert outcome.succeeded().out == "w1\n" * count
    assert run_cli("filter", "-m", trained, write(""), "--keep", share).succeeded().out == ""


def test_keeping_nothing_reports_no_cutoff(trained):
    options = "--keep", "5%", "--min-perplexity", 1
    assert run_cli("filter", "-m", trained, write("w1\n"), *options).err.endswith("(0.0%)\n")


def test_two_encodings_cannot_share_an_output(trained):
    files = write("w1\n", "a"), write("w1\n".encode("utf-16"), "b")
    run_cli("filter", "-m", trained, *files, "--keep", "100%").refused(1, "b is in utf-16")


def test_keep_spools_a_pipe(trained):
    stdin = gzip.compress(f"{BAD}\n{GOOD}\n".encode())
    one_line = run_process("filter", "-m", trained, "--keep", "100%", stdin=b"w1\rw2\r")
    assert "1 of 1 lines" in one_line.err
    assert run_process("filter", "-m", trained, "--keep", "50%", stdin=stdin).out == f"{GOOD}\n"


def test_keep_notices_a_file_that_changes_between_its_passes(trained, monkeypatch):
    def changing(*arguments, cuts=Criteria.find_cuts):
        write("w3\n" * 5)
        return cuts(*arguments)

    monkeypatch.setattr(Criteria, "find_cuts", changing)
    outcome = run_cli("filter", "-m", trained, write("w1\nw2\n"), "--keep", "50%")
    assert outcome.status == 1
    assert "changed while" in outcome.err


@pytest.mark.parametrize("seed", range(8))
def test_selection_in_blocks_equals_a_stable_sort(seed, monkeypatch):
    monkeypatch.setattr(ranking, "_BLOCK_VALUES", 16)
    random = np.random.default_rng(seed)
    close = 1 + np.arange(5) * 2.0**-52
    pool = [*random.normal(0, 100, 10), *close, *-close, 0.0, -0.0, 1e-300, math.inf, math.nan]
    values = random.choice(pool, 60)
    available = np.count_nonzero(~np.isnan(values))
    for count in {0, 1, available, *random.integers(available, size=4).tolist()}:
        parts = np.split(values, 3)
        files = [write(part.tobytes(), str(at)) for at, part in enumerate(parts)]
        best = ranking.Ranking(files).cut(count)
        picked = np.concatenate([best.for_part(20 * n, 20).takes(parts[n], 0) for n in range(3)])
        assert np.flatnonzero(picked).tolist() == sorted(values.argsort(kind="stable")[:count])
        assert ((values <= best.cutoff) == (values <= values[picked].max(initial=-math.inf))).all()


@pytest.mark.parametrize(
    ("options", "status", "reason"),
    [
        ("", 2, "which lines"),
        ("--keep 30", 2, "% sign"),
        ("--keep 130%", 2, "to 100%"),
        ("--max-perplexity nan", 2, "finite"),
        ("--min-perplexity 9 --max-perplexity 3", 2, "no line could pass"),
        ("--by junk --max-perplexity 9", 2, "--max or --min"),
        ("--by junk --against x --max 9", 2, "one model"),
        ("--buckets 3", 2, "--out"),
        ("--buckets 1 --out o", 2, "from 2"),
        ("--max-difference 0", 2, "--against"),
        ("--against x --max-perplexity 9", 2, "--max-difference"),
        ("--keep 5% --rejected ./corpus.txt", 2, "both an input and --rejected"),
        ("--keep 5% --rejected -", 2, "needs a file"),
        ("--keep 5% --rejected no/folder", 1, "cannot write to no/folder"),
    ],
)
def test_bad_usage_is_refused_and_loses_nothing(options, status, reason, trained):
    run_cli("filter", "-m", trained, write("w1\n"), *options.split()).refused(status, reason)
    assert Path("corpus.txt").read_text() == "w1\n"


def test_bits_per_byte_is_what_eval_gives(sample_run):
    path, run = write("  the  kéeper\u00a0lit the lamp \r\n"), sample_run()
    expected = run_cli("eval", "-m", run, path, "--json").json()["bits_per_byte"]
    options = "score", "-m", run, path, "--log-z", "exact"
    score = nce_lm.load(run).score(path.read_text(), log_z="exact")
    found = (
        float(run_cli(*options, "--format", "bits-per-byte").out),
        run_cli(*options, "--json").json()["bits_per_byte"],
        pickle.loads(pickle.dumps(score)).bits_per_byte,
    )
    assert found == pytest.approx([expected] * 3, rel=1e-5)


@pytest.mark.parametrize("batch_bytes", [9, 100, 10_000])
def test_junk_is_its_formula_within_each_file(batch_bytes, trained, chain, monkeypatch):
    monkeypatch.setattr(reader, "BATCH_BYTES", batch_bytes)
    parts, expected = [chain.text(count, count).splitlines() for count in (30, 2)], []
    for lines in parts:
        bits = [40 - x.log_prob / math.log(2) for x in nce_lm.load(trained).score(lines)]
        sizes = [len(line) + 1 for line in lines]
        for at in range(len(lines)):
            weights = [0.5 ** abs(n - at) * (abs(n - at) <= 4) for n in range(len(lines))]
            near = np.dot(weights, bits) / np.dot(weights, sizes)
            expected.append((bits[at] / sizes[at]) ** 0.3 * near**0.7)
    files = [write("\n\n".join(x) + "\n\n", str(len(x))) for x in parts]  # blanks change nothing
    found = run_cli("score", "-m", trained, *files, "--format", "junk").succeeded().out.split()
    assert [*map(float, found[::2])] == pytest.approx(expected, rel=1e-5)


def test_blank_records_rank_last(trained):
    path = write(f'{{"t": ""}}\n\n{{"t": "{BAD}"}}\n')
    outcome = run_cli("filter", "-m", trained, path, "--field", "t", "--keep", "34%")
    assert outcome.succeeded().out == f'{{"t": "{BAD}"}}\n'
    options = "filter", "-m", trained, path, "--field", "t", "--keep", "100%", "--max", 1e30
    for more in ([], ["--preview"]):
        outcome = run_cli(*options, *more)
        assert re.search(r"3 of 3 lines.* --max-perplexity [\d.]+\n", outcome.out + outcome.err)


def test_rejected_lines_are_compressed_as_their_files_name_says(trained, limit):
    options = write(f"{GOOD}\n{BAD}\n"), "--max", limit, "--rejected", "bad.gz"
    run_cli("filter", "-m", trained, *options).succeeded()
    assert gzip.decompress(Path("bad.gz").read_bytes()).decode() == f"{BAD}\n"


def test_a_preview_shows_the_lines_at_the_ends_and_around_the_cut(trained, chain):
    lines = sorted({x for x in chain.text(400, 3).splitlines() if len(x) < 50})
    lines = [x for x in lines if nce_lm.load(trained).judge([x]) < [np.inf]][:99]
    lines.append("[red]\x1b[2J" + "".join(map(chr, range(ord("東"), ord("東") + 90))))
    ranked = sorted(lines, key=lambda line: nce_lm.load(trained).judge([line]))
    options = "filter", "-m", trained, write("\n".join(lines * 2)), "--keep", "30%"
    shown = run_cli(*options, "--preview", "--rejected", "bad").succeeded().out
    histogram, *groups, summary = (x.splitlines() for x in shown.split("\n\n"))
    texts = [[row[12:] for row in group[1:]] for group in groups]
    assert texts[:3] == [ranked[:3], ranked[27:30], ranked[30:33]]
    assert texts[3][-1].startswith("[red]\\x1b[2J東") and texts[3][-1].endswith("…")
    counts = [sum(int(x.split()[1]) for x in histogram if bar in x) for bar in "█░"]
    assert counts == [60, 140]
    assert summary[0].replace("Would keep", "Kept") in run_cli(*options).err
    assert not Path("bad").exists()
    assert "In the middle" in run_cli(*options[:-2], "--preview").succeeded().out
