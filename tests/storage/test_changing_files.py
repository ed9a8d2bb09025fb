"""A model whose file changes while it is in use gives its old answers, or says that it changed.

A large file is read through a snapshot: a private copy, which processes share and map into memory.
The first tests here use whole models, and the later ones use the snapshots directly.
"""

import gc
import multiprocessing
import os
import pickle
import resource
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from helpers import COMMAND, STORED, run_cli, write

import nce_lm
from nce_lm.io import snapshots
from nce_lm.storage.layout import BEST
from nce_lm.storage.run_folder import RunFolder
from nce_lm.storage.tensors import Tensors, read_tensors, write_tensors

LINE = "the keeper of the lighthouse w1 w2"
DATA = bytes(range(256)) * 64
# This program holds a snapshot of the file "model" until its standard input is closed.
HOLDER = """
import sys
from pathlib import Path
from nce_lm.io import snapshots
snapshots.MIN_SHARED_BYTES = 1
data = snapshots.map_snapshot(Path("model"))
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def snapshot_folder(tmp_path, monkeypatch):
    """Give even tiny files a snapshot, and return the folder that holds the snapshots."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(snapshots, "MIN_SHARED_BYTES", 1)
    snapshot_folder = snapshots._snapshot_folders()[0]
    monkeypatch.setattr(snapshots, "_snapshot_folders", lambda: [snapshot_folder])
    return snapshot_folder


def score(model):
    return model.score(LINE).log_prob, model.next_words("the", 3)


def predict(classifier):
    return classifier.predict([LINE, "k0w1 m1w2"], 2)


def look_up(vectors):
    return vectors.matrix.tolist(), vectors.embed([LINE, "keeperish"]).tolist()


def copy_of(name):
    """Put a stored model, or else a mixture of KenLM files, at "live", and return that path."""
    if name == "with-kenlm":
        binary = STORED / "lm.kenlm"
        run_cli("interpolate", binary, binary, "--weights", "1,1", "--out", "live").succeeded()
    elif (STORED / name).is_dir():
        shutil.copytree(STORED / name, "live")
    else:
        shutil.copyfile(STORED / name, "live")
    return Path("live")


def overwrite(path):
    """Write other bytes in place, leaving the size and the time of modification as they were."""
    before = path.stat()
    with path.open("rb+") as file:
        file.write(b"\x3f" * before.st_size)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def truncate(path):
    os.truncate(path, 0)


@pytest.mark.parametrize("has_room", [True, False])
@pytest.mark.parametrize(
    ("name", "load", "use"),
    [
        ("exported-v6.ncelm", nce_lm.load, score),
        ("v6-counts", nce_lm.load, score),
        ("mixture-v5", nce_lm.load, score),
        ("with-kenlm", nce_lm.load, score),
        ("classifier-v6", nce_lm.load_classifier, predict),
        ("classifier-v6.ncelm", nce_lm.load_classifier, predict),
        ("fasttext/hs.bin", nce_lm.load_classifier, predict),
        ("fasttext/hs.ftz", nce_lm.load_classifier, predict),
        ("fasttext/hs.bin", nce_lm.load_vectors, look_up),
        ("vectors-v5", nce_lm.load_vectors, look_up),
    ],
)
def test_every_kind_of_model_keeps_its_answers(name, load, use, has_room, snapshot_folder):
    live = copy_of(name)
    if not has_room:
        shutil.rmtree(snapshot_folder, ignore_errors=True)
        write("a file is in the way", snapshot_folder)
    expected = use(load(live))
    model = load(live)
    files = list(live.iterdir()) if live.is_dir() else [live]
    for change in (overwrite, truncate):
        for file in files:
            change(file)
        assert use(model) == expected


def test_a_command_on_a_pipe_keeps_its_answers(sample_run):
    run_cli("export", "-m", sample_run(), "--out", "other.ncelm").succeeded()
    command = [*COMMAND, "score", "-m", copy_of("exported-v6.ncelm")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        print(LINE, file=process.stdin, flush=True)
        first = process.stdout.readline()
        shutil.copyfile("other.ncelm", "live")
        second, _ = process.communicate(f"{LINE}\n")
        assert second == first
    assert process.returncode == 0


def test_what_is_read_later_is_never_from_another_model(sample_run):
    model = nce_lm.load(copy_of("exported-v6.ncelm"))
    run_cli("export", "-m", sample_run(), "--out", "live").succeeded()
    with pytest.raises(nce_lm.NceLmError, match="has been replaced"):
        _ = model.vectors

    model = nce_lm.load(shutil.copytree(sample_run(), "run"))
    overwrite(Path("run/valid.txt"))
    with pytest.raises(nce_lm.NceLmError, match="it has changed"):
        model.evaluate()
    shutil.rmtree("run")
    with pytest.raises(nce_lm.NceLmError, match="has been replaced"):
        model.export("late.ncelm", valid=write(LINE))


def test_held_out_text_that_changes_while_it_is_read_is_noticed(sample_run):
    run = RunFolder(shutil.copytree(sample_run(), Path("run")))
    with pytest.raises(nce_lm.NceLmError, match=r"valid\.txt changed"), run.open_text("valid"):
        truncate(Path("run/valid.txt"))


def test_a_pickle_does_not_take_a_later_checkpoint():
    pickled = pickle.dumps(nce_lm.load(copy_of("unfinished-v5-counts")))
    arrays, facts = read_tensors(Path("live", BEST))
    write_tensors(Path("live", BEST), Tensors(arrays, facts | {"step": facts["step"] + 1}))
    with pytest.raises(nce_lm.NceLmError, match="has been replaced"):
        pickle.loads(pickled)


def test_a_pool_passes_the_error_on_and_does_not_hang():
    model = nce_lm.load(copy_of("exported-v6.ncelm"), threads=1)
    shutil.copyfile(STORED / "exported-v5.ncelm", "live")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        answer = pool.apply_async(score, [model])
        with pytest.raises(nce_lm.NceLmError, match="has been replaced"):
            answer.get(timeout=60)


def test_a_file_that_changes_while_it_is_copied_is_refused(snapshot_folder, monkeypatch):
    path = write(DATA, "model")
    real_copy = shutil.copyfileobj

    def copy_and_change(*arguments):
        real_copy(*arguments)
        path.write_bytes(DATA[::2])

    monkeypatch.setattr(shutil, "copyfileobj", copy_and_change)
    with pytest.raises(nce_lm.NceLmError, match="model changed while it was being read"):
        snapshots.map_snapshot(path)
    gc.collect()
    assert not any(snapshot_folder.iterdir())


@contextmanager
def another_process_with_a_snapshot():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER], **pipes) as process:
        process.stdout.readline()  # It prints a line once it has the snapshot.
        yield process


def test_processes_share_one_private_snapshot_until_the_last_has_finished(snapshot_folder):
    path = write(DATA, "model")
    with another_process_with_a_snapshot():
        (snapshot,) = snapshot_folder.iterdir()
        inode = snapshot.stat().st_ino
        for private_path in (snapshot_folder, snapshot):
            assert private_path.stat().st_mode & 0o077 == 0  # Nobody but its owner has access.
        data = snapshots.map_snapshot(path)
    assert [file.stat().st_ino for file in snapshot_folder.iterdir()] == [inode]
    assert data[:] == DATA
    del data
    assert not any(snapshot_folder.iterdir())


def test_the_next_command_deletes_what_a_killed_process_left(snapshot_folder):
    write(DATA, "model")
    with another_process_with_a_snapshot() as process:
        process.kill()
    assert any(snapshot_folder.iterdir())
    run_cli("info", "-m", "missing")
    assert not any(snapshot_folder.iterdir())


def test_threads_that_load_at_once_make_one_snapshot(snapshot_folder):
    path = write(DATA * 200, "model")
    with ThreadPoolExecutor(8) as pool:
        copies = list(pool.map(snapshots.map_snapshot, [path] * 8))
    assert all(data[:] == DATA * 200 for data in copies)
    assert len(list(snapshot_folder.iterdir())) == 1


def test_a_snapshot_is_not_reused_after_a_change_that_the_times_do_not_show():
    path = write(DATA, "model")
    old = snapshots.map_snapshot(path)
    overwrite(path)
    assert snapshots.map_snapshot(path)[:] == path.read_bytes()
    assert old[:] == DATA


def test_a_full_disk_or_a_folder_that_others_can_read_means_a_copy_in_memory(snapshot_folder):
    path = write(DATA, "model")
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, hard_limit))  # as if the disk were full
    try:
        without_room = snapshots.map_snapshot(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    snapshot_folder.chmod(0o755)
    without_privacy = snapshots.map_snapshot(path)
    assert not any(snapshot_folder.iterdir())
    truncate(path)
    assert without_room[:] == without_privacy[:] == DATA
