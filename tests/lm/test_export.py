"""`export` in its default format: a language model as one file."""

import errno
import math
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import SAMPLE, STORED, run_cli, run_process, write
from safetensors.numpy import load_file

import nce_lm
from nce_lm.base import units
from nce_lm.storage.quantisation import dequantise_weights, quantise_weights
from nce_lm.storage.tensors import read_tensors

EXPORT = "m.ncelm"

# Runs the command line, which kills itself just as it is about to put its output in place.
KILLED_AT_FSYNC = """
import os, signal
os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
from nce_lm.cli.app import main
main()
"""


def export(model, *options, out=EXPORT):
    return run_cli("export", "-m", model, "--out", out, "--json", *options)


@pytest.mark.parametrize("dim", [1, 7, 64])
def test_quantising_loses_what_theory_says(dim):
    table = np.random.default_rng(0).normal(3, 1, (4000, dim)).astype(np.float32)
    quantised = quantise_weights({"words.weight": table}, [1000, 2000, 3000])
    restored = dequantise_weights(quantised, np.ones(1))["words.weight"]
    error_of_each_tier = np.square(restored - table).reshape(4, -1).mean(1)
    assert (error_of_each_tier < [1e-4, 0.0125, 0.125, 1.1]).all()  # For 8, 4, 2 and 0 bits.

    code_bytes = sum(array.nbytes for name, array in quantised.items() if name.endswith("codes"))
    assert code_bytes == 1000 * sum(math.ceil(dim * bits / 8) for bits in (8, 4, 2))


@pytest.fixture(
    params=[
        (),
        ("--ngrams", 0),
        ("--tokenizer=bpe",),
        ("--arch", "transformer", "--set", "model.tied=no"),
    ]
)
def run(request, sample_run):
    """A run of each kind that is stored differently."""
    return sample_run(*request.param)


def test_an_export_scores_as_it_says_and_nearly_as_its_run(run):
    facts = export(run, "--keep-rare").json()
    assert facts["bytes"] == Path(EXPORT).stat().st_size
    assert facts["before"] == nce_lm.load(run).info()["valid"]
    assert facts["after"] == pytest.approx(facts["before"], rel=0.01, abs=0.01)
    evaluation = run_cli("eval", "-m", EXPORT, run / "valid.txt", "--json").json()
    assert evaluation == pytest.approx(facts["after"])
    assert run_cli("info", "-m", EXPORT, "--verify", "--json").json()["valid"] == facts["after"]


def test_an_export_serves_every_command(run):
    export(run, "--keep-rare").succeeded()
    commands = [["score", run / "valid.txt"], ["generate"], ["vectors", "nearest", "a"], ["info"]]
    for command in commands:
        assert run_cli(*command, "-m", EXPORT).succeeded().out
    run_cli("train", SAMPLE, "--init-from", EXPORT, "--epochs", 0.1).succeeded()


def test_an_export_has_no_held_out_text_and_no_metrics(run):
    export(run, "--keep-rare").succeeded()
    assert not any("valid" in name for name in load_file(EXPORT))
    run_cli("eval", "-m", EXPORT).refused(1, "no held-out text")
    run_cli("plot", EXPORT).refused(1, "no metrics")
    export(EXPORT, out="again").refused(2, "--valid")
    export(EXPORT, "--valid", run / "valid.txt", out="again").succeeded()


@pytest.mark.parametrize("name", ["v1-bpe-stream", "v2-gru", "v4-counts", "unfinished-v4-counts"])
def test_an_older_or_unfinished_run_is_exported(name):
    redacted = export(STORED / name).json()
    assert redacted["ngrams"] <= redacted["ngrams_before"] / 2
    whole = export(STORED / name, "--keep-rare").json()
    assert whole["after"]["perplexity"] == pytest.approx(whole["before"]["perplexity"], rel=0.01)
    is_called_unfinished = "unfinished;" in run_cli("info", "-m", EXPORT).succeeded().out
    assert is_called_unfinished == name.startswith("unfinished")


def advised_size(model):
    """Ask for an impossible size, and return the smallest one that the refusal names."""
    with pytest.raises(nce_lm.ConfigError, match="`max_size` to at least") as refusal:
        model.export(EXPORT, max_size=1000)
    return units.parse_size(re.search(r"at least (\S+),", str(refusal.value))[1])


@pytest.mark.parametrize("options", [(), ("--ngrams", 0)])
def test_any_size_from_the_smallest_is_met(options, sample_run):
    model = nce_lm.load(sample_run(*options))
    whole = model.export(EXPORT)
    advised_sizes = {advised_size(model) for _ in range(20)}  # Each attempt draws another id.
    assert len(advised_sizes) == 1
    assert Path(EXPORT).stat().st_size == whole["bytes"]  # The refusals have left it alone.

    for max_bytes in np.linspace(advised_sizes.pop(), whole["bytes"], 4).astype(int).tolist():
        facts = model.export(EXPORT, max_size=max_bytes)
        assert 0.85 * max_bytes < facts["bytes"] <= max_bytes
    # The last of those sizes is that of the whole export.
    assert facts["after"]["perplexity"] < 1.05 * whole["after"]["perplexity"]


def test_every_process_lays_a_file_out_alike(trained):
    """Otherwise the smallest size that one process names could be refused by the next."""
    orders = []
    for hash_seed in ("1", "2"):
        env = os.environ | {"PYTHONHASHSEED": hash_seed}
        run_process("export", "-m", trained, "--out", EXPORT, env=env).succeeded()
        orders.append(list(read_tensors(Path(EXPORT)).arrays))
    assert orders[0] == orders[1]


def size_that_needs_pruning(run):
    return export(run).json()["bytes"] - 4000


@pytest.fixture
def every_fourth_token():
    """A text whose lines start with the same three words, and go on with each possible token."""
    endings = ["w1", "w2", "w3", "w4", "w5", "w6", "<unk>", ""]
    return write("".join(f"w2 w1 w3 {ending}\n" for ending in endings))


def test_a_pruned_models_probabilities_sum_to_one(trained, every_fourth_token):
    facts = export(trained, "--max-size", size_that_needs_pruning(trained)).json()
    assert 0 < facts["ngrams"] < 0.7 * facts["ngrams_before"]
    table = run_cli("score", "-m", EXPORT, every_fourth_token, "--format", "surprisal").out
    total = 0
    for row in table.splitlines():
        _line, position, _token, bits, *_ = row.split("\t")
        if position == "4":
            total += 2 ** -float(bits)
    assert total == pytest.approx(1, abs=1e-3)


def test_leaving_out_warns_only_of_a_pruned_model(trained, every_fourth_token):
    export(trained, "--max-size", size_that_needs_pruning(trained)).succeeded()
    score = "score", every_fourth_token, "--leave-out"
    assert "are pruned" in run_cli(*score, "-m", EXPORT).err
    assert "are pruned" not in run_cli(*score, "-m", trained).succeeded().err


def test_sizes_are_read_as_people_write_them():
    sizes = {"100MB": 10**8, "1.5 gb": 15 * 10**8, "2MiB": 2 << 20, "4.35k": 4350, "77": 77}
    assert {text: units.parse_size(text) for text in sizes} == sizes
    for text in ("0", "-1MB", "big", "1,5MB", "1e99", ""):
        export("run", "--max-size", text).refused(2, "such as 100MB")


def test_an_export_replaces_nothing_that_is_needed(trained):
    run = shutil.copytree(trained, Path("run"))
    valid = write("w1 w2\n")
    for out in (run / "best.safetensors", valid):
        export(run, "--valid", valid, out=out).refused(2, "is an input")
    export(run, out=valid).refused(2, "not an unchanged model")
    export(run, out=run).refused(2, "is a folder")
    export(run, out="no/folder").refused(1, "cannot write")


def test_word_vectors_are_not_exported_as_a_language_model(vector_run):
    export(vector_run()).refused(1, "holds word vectors")


def test_other_files_are_not_taken_for_exports(trained):
    for other in (write("w1 w2\n"), trained / "best.safetensors", write("", "empty")):
        run_cli("info", "-m", other).refused(1, "is not a model")


def test_a_kill_or_a_full_disk_leaves_the_earlier_file_and_nothing_else(trained, monkeypatch):
    def fill_disk(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    earlier = write("earlier", "out/m.ncelm")
    arguments = "export", "-m", trained, "--out", earlier, "--overwrite"
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_FSYNC, *arguments])
    assert killed.returncode == -signal.SIGKILL

    # The next export must also clear away the draft that the killed one has left.
    max_bytes = size_that_needs_pruning(trained)
    for function in ("os.fsync", "nce_lm.lm.ngrams.trie.tempfile.TemporaryFile"):
        with monkeypatch.context() as patch:
            patch.setattr(function, fill_disk)
            outcome = export(trained, "--max-size", max_bytes, "--overwrite", out=earlier)
        outcome.refused(1, "No space left")
        assert list(earlier.parent.iterdir()) == [earlier]
        assert earlier.read_text() == "earlier"
