"""`--out`: a file for each shard, one cut-off for all, and a second run that finishes the first."""

import bz2
import gzip
import io
import json
import lzma
import shutil
import subprocess
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import COMMAND, run_cli, write

from nce_lm.pipelines.pipeline import Pipeline


def files_in(folder):
    paths = (x for x in Path(folder).rglob("*") if x.is_file() and ".nce-lm" not in x.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@pytest.fixture
def shards(chain):
    """Many lines come again, so that a cut-off falls among equal ones."""
    for number in range(4):
        write(chain.text(60, number), f"in/{number}.txt")
    return "in"


def test_each_output_has_its_inputs_name_and_compression(trained):
    packers = {"a.gz": gzip, "deep/a.bz2": bz2, "no-ending": lzma}
    for name, packer in packers.items():
        write(packer.compress(b"w1 w2\nblorf\n"), f"in/{name}")
    write("", "in/empty.gz")
    options = "-m", trained, "in", "--keep", "50%", "--out", "in/out", "--rejected", "bad"
    for _ in range(2):  # the second does not read the first's outputs
        run_cli("filter", *options).succeeded()
        for folder, line in (("in/out", b"w1 w2\n"), ("bad", b"blorf\n")):
            found = {x: packers.get(x, gzip).decompress(y) for x, y in files_in(folder).items()}
            assert found == dict.fromkeys(packers, line) | {"empty.gz": b""}
    files = write('{"t": "w1"}', "en/0.jsonl"), write('{"t": "w2"}', "de/0.jsonl")
    run_cli(
        "score", "-m", trained, *files, "--field", "t", "--format=junk", "--out", "o"
    ).succeeded()
    assert sorted(files_in("o")) == ["de/0.jsonl.txt", "en/0.jsonl.txt"]


def test_keep_and_buckets_rank_all_shards_as_one_text(shards, trained):
    def joined(folder):
        return b"".join(data for _, data in sorted(files_in(folder).items()))

    options = "filter", "-m", trained, shards
    run_cli(*options, "--keep", "25%", "--out", "kept").succeeded()
    assert joined("kept") == run_cli(*options, "--keep", "25%").data
    assert "Bucket 4 has 60 lines" in run_cli(*options, "--buckets", 4, "--out", "b").err
    assert joined("b/1") == joined("kept")
    assert (
        joined("b/4")
        == (run_cli(*options, "--keep=75%", "--rejected=r"), Path("r").read_bytes())[1]
    )
    run_cli(*options, "--buckets", 2, "--keep", "50%", "--out", "b", "--overwrite").succeeded()
    assert joined("b/1") == joined("kept")
    assert {name[0] for name in files_in("b")} == {"1", "2"}


@pytest.mark.parametrize("command", ["score", "filter --max 5", "filter --keep 30%"])
def test_a_second_run_does_only_what_is_missing_or_changed(command, shards, trained, monkeypatch):
    options = *command.split(), "-m", trained, shards
    run_cli(*options, "--out", "out").succeeded()
    Path("out/1.txt").unlink()
    assert "Wrote 1 of 4" in run_cli(*options, "--out", "out").err
    write("w1 w2\n" * 50, "in/2.txt"), write("w1\n", "in/new.txt")
    again, fresh = (run_cli(*options, "--out", out).succeeded() for out in ("out", "fresh"))
    assert files_in("out") == files_in("fresh")
    assert again.err.partition("Kept")[2] == fresh.err.partition("Kept")[2]
    monkeypatch.delattr(Pipeline, "scored")
    assert "Wrote 0 of 5" in run_cli(*options, "--out", "out").err


def test_nothing_is_replaced_unasked(shards, trained, sample_run):
    before, options = files_in(shards), ["filter", "-m", trained, shards, "--keep", "30%"]
    Path("link").symlink_to(shards)
    for out in (["--out", "link"], ["--out", "o", "--rejected", shards]):
        run_cli(*options, *out, "--overwrite").refused(2, "would be replaced by its output")
    run_cli(*options, "--out", "o", "--rejected", "./o").refused(2, "two folders")
    run_cli("score", "-m", trained, "/dev/null", "--out", "o").refused(2, "is no file")
    write("mine", "o/3.txt")
    run_cli(*options, "--out", "o").refused(1, "o/3.txt exists", "--overwrite")
    assert (files_in(shards), files_in("o")) == (before, {"3.txt": b"mine"})
    run_cli(*options, "--out", "o", "--overwrite").succeeded()
    run_cli(*options[:-1], "40%", "--out", "o").refused(1, "--keep changed", "--overwrite")
    run_cli(*options[:2], sample_run(), *options[3:], "--out", "o").refused(1, "the model changed")
    shutil.copytree(trained, "moved")
    assert "Wrote 0" in run_cli(*options[:2], "moved", *options[3:], "--out", "o").err
    other = write("w1\n", "other/0.txt")
    run_cli(*options[:3], other, *options[4:], "--out", "o").refused(1, "was made from")
    run_cli(*options[:3], other, *options[4:], "--out", "a.txt").refused(2, "looks like a file")
    run_cli(*options[:3], ".", *options[4:], "--out", "other").refused(2, "is an input")
    write("mine", "o/0.txt"), write("w1\n", "in/0.txt")
    run_cli(*options, "--out", "o").refused(1, "o/0.txt has changed")
    run_cli(*options, "--buckets", 2, "--out", "b").succeeded()
    run_cli(*options[:3], "b/1", *options[4:], "--out", "b", "--overwrite").refused(2, "replaced")


def test_a_bad_shard_leaves_no_output_of_its_own(shards, trained):
    write(b"w1\n\xff\n", "in/2.txt")
    run_cli("score", "-m", trained, shards, "--out", "out").refused(1, "in/2.txt, line 2")
    assert sorted(files_in("out")) == ["0.txt", "1.txt"]
    again = run_cli("score", "-m", trained, shards, "--out", "out", "--errors", "skip")
    assert "Wrote 2 of 4" in again.succeeded().err


def test_kills_among_a_hundred_shards_and_then_two_commands_give_one_runs_bytes(trained, chain):
    for number in range(50):
        records = [{"text": line} for line in chain.text(20, number).splitlines()]
        write(gzip.compress("\n".join(map(json.dumps, records)).encode()), f"in/{number}.jsonl.gz")
        pq.write_table(pa.Table.from_pylist(records), file := io.BytesIO())
        write(file.getvalue(), f"in/{number}.parquet")
    options = "filter", "-m", trained, "in", "--field", "text", "--keep", "30%", "--out"
    run_cli(*options, "whole").succeeded()
    for pattern, count in ((".nce-lm/*.values", 30), ("*.gz", 10)):
        with subprocess.Popen([*COMMAND, *options, "out"]) as process:
            while len([*Path("out").glob(pattern)]) < count and process.poll() is None:
                time.sleep(0.001)
            process.kill()
        assert process.returncode < 0
    both = [subprocess.Popen([*COMMAND, *options, "out"]) for _ in range(2)]
    assert [process.wait() for process in both] == [0, 0]
    assert files_in("out") == files_in("whole")
    assert not [*Path("out").rglob("*.tmp")]
