"""A stored model that has been damaged or changed is refused, and a failed write damages none."""

import errno
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import SAMPLE, STORED, TINY, run_cli, write

from nce_lm.base.checksums import checksum_file
from nce_lm.storage.manifest import seal_manifest
from nce_lm.storage.tensors import Tensors, read_tensors, write_tensors


def flip_bit(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def test_a_full_disk_while_counting_leaves_the_earlier_run(trained, monkeypatch):
    def fill_disk(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    shutil.copytree(trained, "run")
    monkeypatch.setattr("nce_lm.lm.ngrams.counting.build_trie", fill_disk)
    run_cli("train", SAMPLE, *TINY, "--out", "run", "--overwrite").refused(1, "No space", "CACHE")
    run_cli("info", "-m", "run", "--verify").succeeded()


def test_damage_anywhere_in_an_exported_file_is_noticed(trained):
    run_cli("export", "-m", trained, "--out", "m.ncelm").succeeded()
    data = Path("m.ncelm").read_bytes()
    for offset in np.random.default_rng(0).integers(len(data), size=60).tolist():
        copy = write(data, "copy")
        flip_bit(copy, offset)
        run_cli("score", "-m", copy, SAMPLE).refused(1)
    truncated = write(data[:-1], "copy")
    run_cli("score", "-m", truncated, SAMPLE).refused(1, "copy is damaged")


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("vectors.safetensors", "matrix"),
        ("vectors.safetensors", "centre"),
        ("best.safetensors", "ngrams.weight"),
    ],
)
def test_word_vectors_of_the_wrong_shape_are_refused_despite_their_checksum(file, name):
    run = shutil.copytree(STORED / "vectors-v7", Path("run"))
    arrays, facts = read_tensors(run / file)
    write_tensors(run / file, Tensors(arrays | {name: arrays[name][1:]}, facts))
    run_cli("vectors", "embed", "-m", run, SAMPLE).refused(1, f"{file} is damaged")


@pytest.mark.parametrize("name", ["vocabulary.tsv", "run.json"])
def test_a_file_that_cannot_be_parsed_is_refused_despite_its_checksum(name):
    run = shutil.copytree(STORED / "v7-cache", Path("run"))
    manifest = json.loads((run / "run.json").read_text())
    if name == "run.json":
        manifest["fixed"] = True
    else:
        manifest["checksums"][name] = checksum_file(write(b"\xff", run / name))
    write(json.dumps(seal_manifest(manifest)), run / "run.json")
    run_cli("score", "-m", run, SAMPLE).refused(1, f"{name} is damaged")


def test_verifying_finds_a_change_in_any_file(sample_run, vector_run):
    for original in (sample_run("--tokenizer=bpe"), vector_run()):
        run_cli("info", "-m", original, "--verify").succeeded()
        for file in original.iterdir():
            for fraction in (0.1, 0.5, 0.99):
                copy = shutil.copytree(original, Path("run"))
                flip_bit(copy / file.name, int(fraction * file.stat().st_size))
                run_cli("info", "-m", copy, "--verify").refused(1, file.name)
                shutil.rmtree(copy)


def test_verifying_an_older_run_says_that_only_a_sample_is_checked():
    assert "a sample" in run_cli("info", "-m", STORED / "v4-counts", "--verify").succeeded().err


@pytest.mark.parametrize(
    "name", ["ngrams.safetensors", "best.safetensors", "report.json", "run.json"]
)
def test_another_runs_file_is_refused(name, sample_run):
    for other_run in (sample_run("--seed", 1), STORED / "v4-counts"):
        shutil.copytree(sample_run(), "run", dirs_exist_ok=True)
        shutil.copy(other_run / name, "run")
        run_cli("score", "-m", "run", SAMPLE).refused(1, "another run")


@pytest.mark.parametrize(
    ("name", "pattern", "replacement"),
    [
        ("run.json", '"folded": ', '"folded": 1'),
        ("run.json", '"format_version": 7', '"format_version": 4'),
        ("report.json", r'"log_z_constant": -?', '"log_z_constant": 1'),
        ("config.yaml", "lowercase: false", "lowercase: true"),
        ("config.yaml", "context: line", "context: stream"),
    ],
)
def test_what_scores_depend_on_cannot_change_in_silence(name, pattern, replacement, trained):
    file = shutil.copytree(trained, Path("run")) / name
    file.write_text(re.sub(pattern, replacement, file.read_text()))
    run_cli("score", "-m", "run", SAMPLE).refused(1, name, "changed")
