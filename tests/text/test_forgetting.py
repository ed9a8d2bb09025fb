"""The corpus cache holds a text only while its files exist, or while a run needs it."""

import os
import pickle
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from helpers import ROOT, SAMPLE, prepared, run_cli, settings, write

import nce_lm
from nce_lm.io.files import find_sources
from nce_lm.text import cache
from nce_lm.text.preparation import prepare_corpus

SMALL_RUN = {"model.dim": 16, "train.epochs": 0.1}


def cached_files():
    return [path for path in Path("cache").rglob("*") if path.is_file()]


def entry_count():
    return len(list(Path("cache").glob(f"*/{cache.IDS_FILE}")))


def test_any_command_drops_a_corpus_whose_file_is_gone(monkeypatch):
    monkeypatch.setattr(cache, "SETTLING_SECONDS", 0)
    path = write("a b\n")
    prepared(path)
    assert entry_count() == 1
    path.unlink()
    run_cli("info", "-m", ROOT / "tests/stored/v6-counts").succeeded()
    assert cached_files() == []


def move_away(path):
    path.rename("moved")


def rewrite_in_place(path):
    """Change a file, but keep its size and its time of modification."""
    status = path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        path.write_text("x y\n")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("change", [Path.unlink, move_away, rewrite_in_place])
@pytest.mark.parametrize("changed", ["first.txt", "second.txt", "words.txt"])
def test_an_entry_goes_with_any_of_its_files(change, changed, monkeypatch):
    monkeypatch.setattr(cache, "SETTLING_SECONDS", 0)
    prepared(write("other text\n", "other.txt"))
    files_of_the_other = sorted(cached_files())
    write("a\nb\n", "words.txt")
    paths = [write("a b\n", "first.txt"), write("c d\n", "second.txt")]
    prepared(paths, "vocabulary.file=words.txt")
    cache.remove_stale_entries()
    assert entry_count() == 2
    change(Path(changed))
    cache.remove_stale_entries()
    assert sorted(cached_files()) == files_of_the_other


def test_an_entry_that_does_not_name_its_files_goes_even_if_it_is_damaged():
    prepared(write("a b\n"))
    for path in Path("cache").rglob("*.json"):
        path.unlink()
    users_file = write("mine", f"cache/{'0' * 32}/notes.txt")
    cache.remove_stale_entries()
    assert cached_files() == [users_file]


def test_an_entry_stays_while_a_run_uses_it():
    path = write(SAMPLE.read_text())
    with ExitStack() as stack:
        corpus = prepare_corpus(find_sources([path]), settings(), hold_out=True, stack=stack)
        path.unlink()
        cache.remove_stale_entries()
        assert corpus.held_out_path.exists()
    assert not cached_files()


@pytest.mark.parametrize("train", [nce_lm.train, nce_lm.train_vectors])
def test_a_list_of_lines_is_kept_only_for_its_run(train):
    train(sentences=SAMPLE.read_text().splitlines(), settings=SMALL_RUN)
    assert not cached_files()


def test_piped_text_does_not_outlast_a_killed_process():
    program = (
        "import contextlib, os\n"
        "from nce_lm.config.schema import Config\n"
        "from nce_lm.text.preparation import prepare_corpus\n"
        "from nce_lm.io.files import find_sources\n"
        "stack = contextlib.ExitStack()\n"
        "prepare_corpus(find_sources(['-']), Config(), hold_out=True, stack=stack)\n"
        "os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", program], input=SAMPLE.read_bytes(), check=True)
    assert entry_count() == 1
    cache.remove_stale_entries()
    assert not cached_files()


def test_pythons_entry_points_drop_stale_text_even_after_pickling():
    path = write("a b\n")
    prepared(path)
    path.unlink()
    pickle.loads(pickle.dumps(nce_lm.load))(ROOT / "tests/stored/v4-counts")
    assert not cached_files()


def test_forgetting_makes_no_cache_and_never_fails():
    cache.remove_stale_entries()
    assert not Path("cache").exists()
    write("a file in the folder's place", "cache")
    cache.remove_stale_entries()
