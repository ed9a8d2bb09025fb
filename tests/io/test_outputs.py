"""Outputs appear whole, stay as private as their inputs, and replace only earlier outputs."""

import errno
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import SAMPLE, TINY, run_cli, run_process, stopping_after, write

import nce_lm
from nce_lm.io.atomic import list_drafts
from nce_lm.io.outputs import OutputFile
from nce_lm.storage.layout import NEXT

# For each kind of output, a name for it, and the command that writes it up to that name.
WRITERS = {
    "mine.txt": ["filter", SAMPLE, "--keep", "40%", "--rejected"],
    "mine.ncelm": ["export", "--keep-rare", "--out"],
    "mine.arpa": ["export", "--order", 2, "--out"],
    "mine.vec": ["vectors", "export", "--out"],
    "mine.svg": ["plot", "--out"],
}


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def write_output(name, run, out=None, *options):
    """Run the command that writes that kind of output, to `out` or else to its usual name."""
    return run_cli(*WRITERS[name], out or name, *model_arguments(name, run), *options)


def model_arguments(name, run):
    return [run] if name == "mine.svg" else ["-m", run]


def shared_permissions(*roots):
    """Return the distinct read and write bits, for group and others, of all under those paths."""
    paths = [path for root in map(Path, roots) for path in (root, *root.rglob("*"))]
    return {stat.S_IMODE(path.stat().st_mode) & 0o066 for path in paths if path.suffix != ".lock"}


@pytest.mark.parametrize("name", WRITERS)
def test_only_an_earlier_output_is_replaced(name, sample_run):
    run = shutil.copytree(sample_run(), "run")
    mine = write("precious", name)
    write_output(name, run).refused(2, "--overwrite")
    assert mine.read_text() == "precious"
    write_output(name, run, name, "--overwrite").succeeded()
    first_inode = mine.stat().st_ino
    write_output(name, run).succeeded()
    assert mine.stat().st_ino != first_inode
    mine.write_text("edited")
    write_output(name, run).refused(2, "--overwrite")
    mine.write_text("")
    write_output(name, run).succeeded()
    link = f"link{mine.suffix}"
    Path(link).symlink_to("run/vocabulary.tsv")
    write_output(name, run, link, "--overwrite").refused(2, "one of a run's files")
    run_cli("info", "-m", run, "--verify").succeeded()


def test_an_output_of_another_kind_is_not_replaced(sample_run):
    write_output("mine.vec", sample_run()).succeeded()
    write_output("mine.txt", sample_run(), "mine.vec").refused(2, "--overwrite")


def test_a_failed_filter_leaves_the_earlier_rejects(sample_run):
    write_output("mine.txt", sample_run()).succeeded()
    before = Path("mine.txt").read_bytes()
    write_output("mine.txt", sample_run(), "mine.txt", "--field", "nope").refused(1)
    assert Path("mine.txt").read_bytes() == before
    assert not list_drafts(Path())


@pytest.mark.parametrize("size", [0, 100, 100_000])
def test_a_shard_that_was_cut_short_is_done_again(sample_run, size):
    command = "filter", "-m", sample_run(), SAMPLE, "--keep", "50%", "--out", "w"
    run_cli(*command).succeeded()
    shard = Path("w/sample.txt")
    whole = shard.read_bytes()
    os.truncate(shard, size)
    assert "Wrote 1 of 1" in run_cli(*command).succeeded().err
    assert shard.read_bytes() == whole
    os.utime(shard, (0, 0))
    assert "Wrote 0 of 1" in run_cli(*command).succeeded().err
    shard.write_bytes(whole.swapcase())
    run_cli(*command).refused(1, "has changed")


def test_an_old_model_lasts_through_a_failure_at_any_write(sample_run, monkeypatch):
    """The disk fills at ever later moments, and the run is always the old model or the new one."""
    old_score = nce_lm.load(sample_run()).score("the lamp").log_prob
    real_fsync = os.fsync
    scores = []
    for good_syncs in range(1, 200, 5):
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree(sample_run(), "run")
        syncs_left = iter(range(good_syncs, -1000, -1))

        def fsync(file, syncs_left=syncs_left):
            if next(syncs_left) <= 0:
                raise OSError(errno.ENOSPC, "No space left on device")
            real_fsync(file)

        with monkeypatch.context() as patch:
            patch.setattr("os.fsync", fsync)
            outcome = run_cli("train", SAMPLE, *TINY, "--out", "run", "--overwrite")
        run_cli("info", "-m", "run", "--verify").succeeded()
        scores.append(nce_lm.load("run").score("the lamp").log_prob)
        if not outcome.status:
            break
    assert scores == sorted(scores, key=lambda score: score != old_score)  # Old ones first.
    assert (scores[0], len(set(scores)), outcome.status) == (old_score, 2, 0)
    assert not Path("run", NEXT).exists()


def test_a_replacement_that_was_stopped_can_be_resumed(sample_run):
    shutil.copytree(sample_run(), "run")
    command = "train", SAMPLE, "--dim", 8, "--epochs", 2, "--out", "run"
    with stopping_after(2):
        assert "--resume in place of --overwrite" in run_cli(*command, "--overwrite").err
    assert nce_lm.load("run").info()["config"]["model"]["dim"] == 16
    assert "Resuming at step 2" in run_cli(*command, "--resume").succeeded().err
    assert nce_lm.load("run").info()["config"]["model"]["dim"] == 8
    run_cli("info", "-m", "run", "--verify").succeeded()


@pytest.mark.parametrize(
    ("mode", "folder_mode", "expected"),
    [(0o600, 0o755, 0), (0o640, 0o755, 0o040), (0o644, 0o700, 0), (0o644, 0o755, 0o044)],
)
def test_nothing_is_easier_to_read_than_its_corpus(mode, folder_mode, expected):
    corpus = write(SAMPLE.read_text(), "in/corpus.txt")
    corpus.chmod(mode)
    corpus.parent.chmod(folder_mode)
    run_cli("train", corpus, *TINY, "--out", "run", "--tensorboard").succeeded()
    run_cli("vectors", "train", corpus, *TINY, "--out", "vectors").succeeded()
    shutil.copy(SAMPLE, "public.txt")
    run_cli(
        "train", "public.txt", "--init-from", "run", "--epochs", 0.2, "--out", "continued"
    ).succeeded()
    run_cli("interpolate", "run", "continued", "--weights", "1,1", "--out", "mixed").succeeded()
    run_cli(
        "filter", "-m", "run", corpus, "--keep", "50%", "--out", "a", "--rejected", "b"
    ).succeeded()
    for name, command in WRITERS.items():
        public_command = ["public.txt" if argument == SAMPLE else argument for argument in command]
        run_cli(*public_command, name, *model_arguments(name, "run")).succeeded()
    assert shared_permissions("run", "vectors", "continued", "mixed", "a", "b", *WRITERS) == {
        expected
    }
    assert shared_permissions("cache") == {0}


def test_what_is_made_from_a_pipe_is_private():
    run_process("train", "-", *TINY, "--out", "run", stdin=SAMPLE.read_bytes()).succeeded()
    assert shared_permissions("run") == {0}


def test_the_cache_drops_what_has_been_unused_for_longest(monkeypatch):
    def train(name):
        """Train on a corpus of that name, and return the files of ids that this newly cached."""
        before = set(Path("cache").glob("*/ids.int32"))
        run_cli("vectors", "train", write(f"{name} {SAMPLE.read_text()}", name), *TINY).succeeded()
        return set(Path("cache").glob("*/ids.int32")) - before

    mine = write("mine", f"cache/{'0' * 32}/notes.txt")
    (first,) = train("a")
    (second,) = train("b")
    entry_size = sum(path.stat().st_size for path in first.parent.iterdir())
    monkeypatch.setenv("NCE_LM_CACHE_SIZE", str(int(2.5 * entry_size)))
    assert not train("a")
    (third,) = train("c")
    assert [path.exists() for path in (first, second, third, mine)] == [True, False, True, True]
    monkeypatch.setenv("NCE_LM_CACHE_SIZE", "much")
    run_cli("train", SAMPLE).refused(2, "NCE_LM_CACHE_SIZE")


def test_a_replacement_with_no_checkpoint_starts_again(sample_run):
    shutil.copytree(sample_run(), "run")
    write(Path("run/run.json").read_bytes(), Path("run", NEXT, "run.json"))
    options = "--dim", 8, "--epochs", 0.1, "--out", "run", "--resume", "--json"
    assert run_cli("train", SAMPLE, *options).json()["config"]["model"]["dim"] == 8


def test_rejects_go_through_a_descriptor_after_what_it_has(sample_run):
    with write("before\n", "log").open("a") as log:
        options = "--max", 1, "--rejected", f"/dev/fd/{log.fileno()}"
        run_cli("filter", "-m", sample_run(), write("the lamp\n"), *options).succeeded()
        log.write("after\n")
    assert Path("log").read_text() == "before\nthe lamp\nafter\n"


def test_an_export_of_another_kind_of_model_is_not_replaced(sample_run, classifier_run):
    out = Path("model.ncelm")
    run_cli("export", "-m", sample_run(), "--out", out).succeeded()
    for model in (classifier_run, sample_run()):
        before = out.read_bytes()
        run_cli("export", "-m", model, "--out", out).refused(2, "--overwrite")
        assert out.read_bytes() == before
        run_cli("export", "-m", model, "--out", out, "--overwrite").succeeded()
        run_cli("export", "-m", model, "--out", out).succeeded()


@pytest.mark.parametrize("name", WRITERS)
def test_two_commands_may_write_one_output_at_once(name, sample_run, monkeypatch):
    """The second command runs whole at the moment before the first puts its draft in place."""
    run = sample_run()
    replace = os.replace
    outcomes = []

    def replace_after_a_rival(draft, target):
        if Path(target).name == name:
            monkeypatch.setattr(os, "replace", replace)
            outcomes.append(write_output(name, run))
        replace(draft, target)

    monkeypatch.setattr(os, "replace", replace_after_a_rival)
    outcomes.append(write_output(name, run))
    outcomes.append(write_output(name, run))  # The file that won is known as an earlier output.
    assert [outcome.status for outcome in outcomes] == [0, 0, 0]
    assert not list_drafts(Path())


def test_the_draft_of_a_killed_process_is_removed():
    script = "import os, pathlib; from nce_lm.io.atomic import write_atomically\n"
    script += "with write_atomically(pathlib.Path('out').absolute(), []): os.kill(os.getpid(), 9)"
    subprocess.run([sys.executable, "-c", script], check=False)
    assert list_drafts(Path())
    with OutputFile(Path("out"), "note", []).writing() as draft:
        draft.write_text("whole")
    assert not list_drafts(Path())
