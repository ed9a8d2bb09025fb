"""A model as one file, and the checks on what is stored."""

import errno
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, SAMPLE, TINY, run_cli, write
from safetensors.numpy import load_file

import nce_lm
from nce_lm.base import units
from nce_lm.storage.quantisation import dequantise_weights, quantise_weights

STORED = ROOT / "tests/stored"


def export(run, *more, out="m.ncelm"):
    return run_cli("export", "-m", run, "--out", out, "--json", *more)


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("dim", [1, 7, 64])
def test_quantising_loses_what_theory_says(dim):
    table = np.random.default_rng(0).normal(3, 1, (4000, dim)).astype(np.float32)
    packed = quantise_weights({"words.weight": table}, [1000, 2000, 3000])
    errors = np.square(dequantise_weights(packed, np.ones(1))["words.weight"] - table)
    assert (errors.reshape(4, -1).mean(1) < [1e-4, 0.0125, 0.125, 1.1]).all()
    codes = sum(x.nbytes for name, x in packed.items() if name.endswith("codes"))
    assert codes == 1000 * sum(-(-dim * bits // 8) for bits in (8, 4, 2))


@pytest.mark.parametrize(
    "options",
    [
        (),
        ("--ngrams", 0),
        ("--tokenizer=bpe",),
        ("--arch", "transformer", "--set", "model.tied=no"),
    ],
)
def test_an_exported_model_serves_every_command(options, sample_run):
    run = sample_run(*options)
    facts, valid = export(run, "--keep-rare").json(), run / "valid.txt"
    assert facts["bytes"] == Path("m.ncelm").stat().st_size
    assert facts["before"] == nce_lm.load(run).info()["valid"]
    assert facts["after"] == pytest.approx(facts["before"], rel=0.01, abs=0.01)
    assert run_cli("eval", "-m", "m.ncelm", valid, "--json").json() == pytest.approx(facts["after"])
    assert run_cli("info", "-m", "m.ncelm", "--verify", "--json").json()["valid"] == facts["after"]
    for command in (["score", valid], ["generate"], ["vectors", "nearest", "a"], ["info"]):
        assert run_cli(*command, "-m", "m.ncelm").succeeded().out
    run_cli("train", SAMPLE, "--init-from", "m.ncelm", "--epochs", 0.1).succeeded()
    run_cli("eval", "-m", "m.ncelm").refused(1, "no held-out text")
    run_cli("plot", "m.ncelm").refused(1, "no metrics")
    export("m.ncelm", out="again").refused(2, "--valid")
    export("m.ncelm", "--valid", valid, out="again").succeeded()
    assert not any("valid" in name for name in load_file("m.ncelm"))


@pytest.mark.parametrize("name", ["v1-bpe-stream", "v2-gru", "v4-counts", "unfinished-v4-counts"])
def test_an_older_or_unfinished_run_is_exported(name):
    safe = export(STORED / name).json()
    assert safe["ngrams"] <= safe["ngrams_before"] / 2
    facts = export(STORED / name, "--keep-rare").json()
    assert facts["after"]["perplexity"] == pytest.approx(facts["before"]["perplexity"], rel=0.01)
    assert ("unfinished;" in run_cli("info", "-m", "m.ncelm").succeeded().out) == ("unfin" in name)


@pytest.mark.parametrize("options", [(), ("--ngrams", 0)])
def test_any_size_from_the_smallest_is_met(options, sample_run):
    model = nce_lm.load(sample_run(*options))
    whole = model.export("m.ncelm")
    advice = set()
    for _ in range(20):  # each draws another id
        with pytest.raises(nce_lm.ConfigError, match="`max_size` to at least") as refusal:
            model.export("m.ncelm", max_size=1000)
        advice.add(re.search(r"at least (\S+),", str(refusal.value))[1])
    assert Path("m.ncelm").stat().st_size == whole["bytes"]
    (least,) = map(units.parse_size, advice)
    for size in np.linspace(least, whole["bytes"], 4).astype(int).tolist():
        facts = model.export("m.ncelm", max_size=size)
        assert 0.85 * size < facts["bytes"] <= size
    assert facts["after"]["perplexity"] < 1.05 * whole["after"]["perplexity"]


def test_a_pruned_models_probabilities_sum_to_one(trained):
    whole = export(trained).json()
    facts = export(trained, "--max-size", whole["bytes"] - 4000).json()
    assert 0 < facts["ngrams"] < 0.7 * facts["ngrams_before"]
    text = write("".join(f"w2 w1 w3 {x}\n" for x in [*(f"w{n}" for n in range(1, 7)), "<unk>", ""]))
    rows = run_cli("score", "-m", "m.ncelm", text, "--format", "surprisal").out.splitlines()
    assert "are pruned" in run_cli("score", "-m", "m.ncelm", text, "--leave-out").err
    assert "are pruned" not in run_cli("score", "-m", trained, text, "--leave-out").succeeded().err
    bits = [float(row.split("\t")[3]) for row in rows if row.split("\t")[1] == "4"]
    assert sum(2**-x for x in bits) == pytest.approx(1, abs=1e-3)


def test_sizes_are_read_as_people_write_them():
    sizes = {"100MB": 10**8, "1.5 gb": 15 * 10**8, "2MiB": 2 << 20, "4.35k": 4350, "77": 77}
    assert {text: units.parse_size(text) for text in sizes} == sizes
    for text in ("0", "-1MB", "big", "1,5MB", "1e99", ""):
        export("run", "--max-size", text).refused(2, "such as 100MB")


def test_an_export_replaces_nothing_that_is_needed(trained, vector_run):
    run, valid = shutil.copytree(trained, Path("run")), write("w1 w2\n")
    for out in (run / "best.safetensors", valid):
        export(run, "--valid", valid, out=out).refused(2, "is an input")
    export(run, out=valid).refused(2, "not an earlier model")
    export(run, out=run).refused(2, "is a folder")
    export(run, out="no/folder").refused(1, "cannot write")
    export(vector_run()).refused(1, "holds word vectors")
    for other in (valid, run / "best.safetensors", write("", "empty")):
        run_cli("info", "-m", other).refused(1, "is not a model")


def test_a_kill_or_a_full_disk_leaves_the_earlier_file_and_nothing_else(trained, monkeypatch):
    earlier = write("earlier", "out/m.ncelm")
    killing = "import os; os.fsync = lambda _: os.kill(os.getpid(), 9); "
    killing += "from nce_lm.cli.app import main; main()"
    command = [sys.executable, "-c", killing, "export", "-m", trained, "--out", earlier]
    command.append("--overwrite")
    assert subprocess.run(command).returncode == -signal.SIGKILL

    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    size = export(trained).json()["bytes"] - 4000
    for place in ("os.fsync", "nce_lm.lm.ngrams.trie.tempfile.TemporaryFile"):
        with monkeypatch.context() as patch:
            patch.setattr(place, full)
            export(trained, "--max-size", size, "--overwrite", out=earlier).refused(
                1, "No space left"
            )
        assert ([*Path("out").iterdir()], earlier.read_text()) == ([earlier], "earlier")


def test_a_full_disk_while_counting_leaves_the_earlier_run(trained, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    shutil.copytree(trained, "run")
    monkeypatch.setattr("nce_lm.lm.ngrams.counting.build_trie", full)
    run_cli("train", SAMPLE, *TINY, "--out", "run", "--overwrite").refused(1, "No space", "CACHE")
    run_cli("info", "-m", "run", "--verify").succeeded()


def test_damage_anywhere_in_an_exported_file_is_noticed(trained):
    export(trained).succeeded()
    data = Path("m.ncelm").read_bytes()
    for at in np.random.default_rng(0).integers(len(data), size=60).tolist():
        flip(write(data, "copy"), at)
        run_cli("score", "-m", "copy", SAMPLE).refused(1)
    run_cli("score", "-m", write(data[:-1], "copy"), SAMPLE).refused(1, "copy is damaged")


def test_verifying_finds_a_change_in_any_file(sample_run, vector_run):
    for source in (sample_run("--tokenizer=bpe"), vector_run()):
        run_cli("info", "-m", source, "--verify").succeeded()
        for path in source.iterdir():
            for share in (0.1, 0.5, 0.99):
                shutil.rmtree("run", ignore_errors=True)
                flip(
                    shutil.copytree(source, Path("run")) / path.name,
                    int(share * path.stat().st_size),
                )
                run_cli("info", "-m", "run", "--verify").refused(1, path.name)
    assert "a sample" in run_cli("info", "-m", STORED / "v4-counts", "--verify").succeeded().err


@pytest.mark.parametrize(
    "name", ["ngrams.safetensors", "best.safetensors", "report.json", "run.json"]
)
def test_another_runs_file_is_refused(name, sample_run):
    for other in (sample_run("--seed", 1), STORED / "v4-counts"):
        shutil.copytree(sample_run(), "run", dirs_exist_ok=True)
        shutil.copy(other / name, "run")
        run_cli("score", "-m", "run", SAMPLE).refused(1, "another run")


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("run.json", '"folded": ', '"folded": 1'),
        ("run.json", '"format_version": 7', '"format_version": 4'),
        ("report.json", r'"log_z_constant": -?', '"log_z_constant": 1'),
        ("config.yaml", "lowercase: false", "lowercase: true"),
        ("config.yaml", "context: line", "context: stream"),
    ],
)
def test_what_scores_depend_on_cannot_change_in_silence(name, before, after, trained):
    path = shutil.copytree(trained, Path("run")) / name
    path.write_text(re.sub(before, after, path.read_text()))
    run_cli("score", "-m", "run", SAMPLE).refused(1, name, "changed")
