"""`--out`: a file for each shard, one cut-off for all, and a second run that finishes the first."""

import bz2
import gzip
import json
import lzma
import os
import shutil
import subprocess
import time
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import COMMAND, run_cli, write

from nce_lm.pipelines.output import commits
from nce_lm.pipelines.pipeline import LanguageModelPipeline


def files_in(folder):
    """Return the contents of each file outside the state folder, by its relative path."""
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in Path(folder).rglob("*")
        if path.is_file() and ".nce-lm" not in path.parts
    }


def concatenated(folder):
    return b"".join(data for _, data in sorted(files_in(folder).items()))


def run_filter(model, source, *options, keep="30%"):
    return run_cli("filter", "-m", model, source, "--keep", keep, *options)


@pytest.fixture
def shards(chain):
    """A folder of four files. Many lines repeat, so that a cut-off falls among equal ones."""
    for number in range(4):
        write(chain.text(60, number), f"in/{number}.txt")
    return "in"


def test_each_output_has_its_inputs_name_and_compression(trained):
    codecs = {"a.gz": gzip, "deep/a.bz2": bz2, "no-ending": lzma}
    for name, codec in codecs.items():
        write(codec.compress(b"w1 w2\nblorf\n"), f"in/{name}")
    write("", "in/empty.gz")
    for _ in range(2):  # The second run must not read the first's outputs, which are inside `in`.
        run_filter(trained, "in", "--out", "in/out", "--rejected", "bad", keep="50%").succeeded()
        for folder, line in (("in/out", b"w1 w2\n"), ("bad", b"blorf\n")):
            contents = {
                name: codecs.get(name, gzip).decompress(data)
                for name, data in files_in(folder).items()
            }
            assert contents == dict.fromkeys(codecs, line) | {"empty.gz": b""}


def test_inputs_with_one_name_keep_their_folders(trained):
    files = [write('{"t": "w1"}', "en/0.jsonl"), write('{"t": "w2"}', "de/0.jsonl")]
    options = ["--field", "t", "--format=junk", "--out", "o"]
    run_cli("score", "-m", trained, *files, *options).succeeded()
    assert sorted(files_in("o")) == ["de/0.jsonl.txt", "en/0.jsonl.txt"]


def test_keep_and_buckets_rank_all_shards_as_one_text(shards, trained):
    command = ["filter", "-m", trained, shards]
    run_cli(*command, "--keep", "25%", "--out", "kept").succeeded()
    best_quarter = concatenated("kept")
    assert best_quarter == run_cli(*command, "--keep", "25%").data
    run_cli(*command, "--keep=75%", "--rejected=worst")
    worst_quarter = Path("worst").read_bytes()

    assert "Bucket 4 has 60 lines" in run_cli(*command, "--buckets", 4, "--out", "b").err
    assert concatenated("b/1") == best_quarter
    assert concatenated("b/4") == worst_quarter

    run_cli(*command, "--buckets", 2, "--keep", "50%", "--out", "b", "--overwrite").succeeded()
    assert concatenated("b/1") == best_quarter
    assert {name[0] for name in files_in("b")} == {"1", "2"}


@pytest.mark.parametrize("command", ["score", "filter --max 5", "filter --keep 30%"])
def test_a_second_run_does_only_what_is_missing_or_changed(command, shards, trained, monkeypatch):
    def run_into(folder):
        return run_cli(*command.split(), "-m", trained, shards, "--out", folder).succeeded()

    run_into("out")
    Path("out/1.txt").unlink()
    assert "Wrote 1 of 4" in run_into("out").err

    write("w1 w2\n" * 50, "in/2.txt")
    write("w1\n", "in/new.txt")
    resumed = run_into("out")
    fresh = run_into("fresh")
    assert files_in("out") == files_in("fresh")
    assert resumed.err.partition("Kept")[2] == fresh.err.partition("Kept")[2]

    monkeypatch.delattr(LanguageModelPipeline, "scored")  # From here on, any scoring would fail.
    assert "Wrote 0 of 5" in run_into("out").err


def test_an_input_is_never_replaced(shards, trained):
    inputs = files_in(shards)
    Path("link").symlink_to(shards)
    for options in (["--out", "link"], ["--out", "o", "--rejected", shards]):
        outcome = run_filter(trained, shards, *options, "--overwrite")
        outcome.refused(2, "would be replaced by its output")
    assert files_in(shards) == inputs


def test_an_earlier_bucket_that_is_now_the_input_is_not_removed(shards, trained):
    run_filter(trained, shards, "--buckets", 2, "--out", "b").succeeded()
    run_filter(trained, "b/1", "--out", "b", "--overwrite").refused(2, "replaced")


def test_unsuitable_inputs_and_folders_are_refused(shards, trained):
    inputs = files_in(shards)
    run_filter(trained, shards, "--out", "o", "--rejected", "./o").refused(2, "two folders")
    run_cli("score", "-m", trained, "/dev/null", "--out", "o").refused(2, "is not a file")
    assert files_in(shards) == inputs
    assert files_in("o") == {}
    single_file = write("w1\n", "other/0.txt")
    run_filter(trained, single_file, "--out", "a.txt").refused(2, "looks like a file")
    run_filter(trained, ".", "--out", "other").refused(2, "is an input")


def test_a_file_with_no_receipt_is_replaced_only_with_overwrite(shards, trained):
    inputs = files_in(shards)
    write("mine", "o/3.txt")
    run_filter(trained, shards, "--out", "o").refused(1, "o/3.txt exists", "--overwrite")
    assert files_in(shards) == inputs
    assert files_in("o") == {"3.txt": b"mine"}
    run_filter(trained, shards, "--out", "o", "--overwrite").succeeded()


def test_the_outputs_of_another_command_are_not_replaced(shards, trained, sample_run):
    run_filter(trained, shards, "--out", "o").succeeded()
    run_filter(trained, shards, "--out", "o", keep="40%").refused(
        1, "--keep changed", "--overwrite"
    )
    run_filter(sample_run(), shards, "--out", "o").refused(1, "the model changed")
    run_filter(trained, write("w1\n", "other/0.txt"), "--out", "o").refused(1, "was made from")
    shutil.copytree(trained, "moved")  # A copy is the same model.
    assert "Wrote 0" in run_filter("moved", shards, "--out", "o").err


def test_an_edited_output_is_not_replaced(shards, trained):
    run_filter(trained, shards, "--out", "o").succeeded()
    write("mine", "o/0.txt")
    write("w1\n", "in/0.txt")
    run_filter(trained, shards, "--out", "o").refused(1, "o/0.txt has changed")


def test_outputs_with_receipts_of_format_1_are_made_again(shards, trained):
    run_filter(trained, shards, "--out", "o").succeeded()
    expected = files_in("o")
    for path in Path("o/.nce-lm").glob("*.json"):
        receipt = json.loads(path.read_text())
        receipt["format_version"] = 1
        receipt["settings"]["--leave-out"] = False
        receipt["sizes"] = [size for size, _, _ in receipt.pop("written")]
        path.write_text(json.dumps(receipt))
    write(expected["0.txt"].upper(), "o/0.txt")  # The earlier release gave other bytes.

    assert "Wrote 4 of 4" in run_filter(trained, shards, "--out", "o").succeeded().err
    assert files_in("o") == expected


def test_a_bad_shard_leaves_no_output(shards, trained):
    write(b"w1\n\xff\n", "in/2.txt")
    run_cli("score", "-m", trained, shards, "--out", "out").refused(1, "in/2.txt, line 2")
    assert sorted(files_in("out")) == ["0.txt", "1.txt"]
    again = run_cli("score", "-m", trained, shards, "--out", "out", "--errors", "skip")
    assert "Wrote 2 of 4" in again.succeeded().err


@pytest.mark.parametrize("max_shards", [1, 3])
def test_files_reach_the_disk_in_the_order_that_a_power_cut_needs(
    max_shards, shards, trained, monkeypatch
):
    synced_inodes = set()
    unsynced_renames = []
    num_files_by_ending = Counter()
    real_fsync = os.fsync
    real_replace = os.replace

    def fsync(descriptor):
        real_fsync(descriptor)
        inode = os.fstat(descriptor).st_ino
        synced_inodes.add(inode)
        for path in [path for path in unsynced_renames if path.parent.stat().st_ino == inode]:
            unsynced_renames.remove(path)
            num_files_by_ending[path.suffix] += 1

    def replace(draft, path):
        synced_inodes.remove(Path(draft).stat().st_ino)
        needed_ending = {".txt": ".json", ".scored": ".values"}.get(path.suffix)
        if needed_ending:
            num_so_far = num_files_by_ending[path.suffix] + len(unsynced_renames)
            assert num_files_by_ending[needed_ending] > num_so_far
        real_replace(draft, path)
        unsynced_renames.append(path)

    monkeypatch.setattr(commits, "_MAX_SHARDS", max_shards)
    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(os, "replace", replace)
    run_filter(trained, shards, "--out", "out").succeeded()
    assert num_files_by_ending == dict.fromkeys([".values", ".scored", ".json", ".txt"], 4)


def test_each_output_is_as_private_as_its_own_input(shards, trained):
    Path("in/1.txt").chmod(0o600)
    write("w1\n", "closed/secret.txt")
    Path("closed").chmod(0o700)
    Path("in/link.txt").symlink_to("../closed/secret.txt")
    shutil.copytree(trained, "model")
    for path in (Path("model"), *Path("model").iterdir()):
        path.chmod(0o755)
    run_cli("score", "-m", "model", shards, "--out", "out").succeeded()
    private = {path.name for path in Path("out").glob("*.txt") if not path.stat().st_mode & 0o004}
    assert private == {"1.txt", "link.txt"}


def kill_after_files(arguments, pattern, count):
    """Start a command, and kill it once the folder `out` has that many files of that pattern."""
    with subprocess.Popen([*COMMAND, *arguments]) as process:
        while len(list(Path("out").glob(pattern))) < count and process.poll() is None:
            time.sleep(0.001)
        process.kill()
    assert process.returncode < 0


def test_kills_among_a_hundred_shards_and_then_two_commands_give_one_runs_bytes(trained, chain):
    for number in range(50):
        records = [{"text": line} for line in chain.text(20, number).splitlines()]
        json_lines = "\n".join(map(json.dumps, records))
        write(gzip.compress(json_lines.encode()), f"in/{number}.jsonl.gz")
        pq.write_table(pa.Table.from_pylist(records), f"in/{number}.parquet")
    command = ["filter", "-m", trained, "in", "--field", "text", "--keep", "30%"]
    run_cli(*command, "--out", "whole").succeeded()

    command += ["--out", "out"]
    kill_after_files(command, ".nce-lm/*.values", 30)  # This is during the first pass.
    kill_after_files(command, "*.gz", 10)  # This is during the second.
    processes = [subprocess.Popen([*COMMAND, *command]) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert files_in("out") == files_in("whole")
    assert not list(Path("out").rglob("*.tmp"))
