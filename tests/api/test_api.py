"""The Python API does what the command line does."""

import ast
import json
import logging
import os
import random
import re
import signal
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from helpers import ROOT, SAMPLE, TINY, run_cli, same_weights, write

import nce_lm
from nce_lm.base.names import python_names

SHORT = {"model.dim": 8, "train.epochs": 0.2}


def test_every_public_name_exists_and_is_documented():
    page = (ROOT / "docs/python.md").read_text()
    for name in nce_lm.__all__:
        assert getattr(nce_lm, name).__doc__
        assert f"`{name}" in page
    assert not hasattr(nce_lm, "Step")


def test_training_gives_the_command_lines_model():
    settings = {"model.dim": 8, "train.epochs": 0.2, "text.lowercase": True}
    model = nce_lm.train(SAMPLE, test=SAMPLE, config="raw-text", settings=settings)
    assert nce_lm.load().path == model.path
    options = *TINY, "--lowercase", "--config", "raw-text", "--threads", torch.get_num_threads()
    report = run_cli("train", SAMPLE, "--test", SAMPLE, *options, "--json").json()
    assert model.info()["test"] == report["test"] == pytest.approx(asdict(model.evaluate(SAMPLE)))
    assert asdict(model.evaluate()) == pytest.approx(report["valid"])
    assert model.info() == run_cli("info", "-m", model.path, "--json").json()
    assert model.info()["sources"] == str(SAMPLE)


def test_scoring_and_generating_give_the_command_lines_answers(trained):
    model, lines = nce_lm.load(str(trained)), ["w1  w2", "", "<s> w3 oops"]
    printed = run_cli("score", "-m", trained, write("\n".join(lines)), "--json").out.splitlines()
    for score, expected in zip(model.score(iter(lines)), map(json.loads, printed), strict=True):
        assert {key: getattr(score, key) for key in expected} == pytest.approx(expected, rel=1e-5)
    first, _, third = model.score(lines, oov_penalty=False)
    both = model.score("w1 w2\n\nw3 <unk>\n")
    assert (both.log_prob, both.tokens) == (pytest.approx(first.log_prob + third.log_prob), 6)
    assert model.score([]) == []
    printed = run_cli("generate", "-m", trained, "w1", "-n", 3, "--seed", 5).out.splitlines()
    assert model.generate("w1", 3, seed=5) == printed


def process_state():
    return {
        "threads": torch.get_num_threads(),
        "flushes denormals": sys.float_info.min / 2 == 0,
        "random": (torch.get_rng_state().tolist(), random.getstate()),
        "environment": dict(os.environ),
        "signals": [signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)],
        "logging": [(x.level, x.handlers[:]) for x in map(logging.getLogger, (None, "nce_lm"))],
    }


@pytest.mark.parametrize("threads", [None, 3])
def test_the_process_is_left_as_it_was(threads, trained, monkeypatch):
    monkeypatch.delenv("RAYON_NUM_THREADS", raising=False)
    before, seen = process_state(), []
    with monkeypatch.context() as patch:
        patch.setattr("nce_lm.devices.runtime.tuned_for", pytest.fail)
        model = nce_lm.load(trained, threads=threads)
        assert process_state() == before
        model.score(["w1"]), model.evaluate(), model.generate(), model.info()
        model = nce_lm.load(trained, threads=threads, precision="bf16")  # which torch runs
        model.score(seen.append(torch.get_num_threads()) or line for line in ["w1"])
    assert seen == [threads or before["threads"]]
    nce_lm.train(SAMPLE, settings=SHORT | {"runtime.threads": threads})
    assert process_state() == before


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_sentences_give_the_weights_that_their_file_gives(precision):
    lines = SAMPLE.read_text().splitlines()
    options = "--precision", precision, "--threads", torch.get_num_threads()
    run_cli("train", SAMPLE, "--dim", 8, "--epochs", 2, *options, "--out", "file").succeeded()
    settings = SHORT | {"train.epochs": 2, "runtime.precision": precision}
    for name, sentences in {
        "strings": (f"{line}\r\n" for line in lines),
        "lists": ([*line.split(), "", "\n"] for line in lines),
        "paragraphs": ["\n".join(lines[:9]), *map(iter, map(str.split, lines[9:]))],
    }.items():
        model = nce_lm.train(sentences=sentences, out=name, settings=settings)
        assert same_weights("file", name)
    assert model.info()["sources"] == "sentences"


@pytest.mark.parametrize("first", ['{"a": 1}', "%PDF-1.7", "\x1f\x8b \0 é"])
def test_sentences_are_text_whatever_they_look_like_and_whatever_the_files_are(first):
    valid = write('{"t": "é"}'.encode("latin-1"))
    settings = SHORT | {"input.field": "t", "input.encoding": "latin-1"}
    model = nce_lm.train(sentences=[first] * 2, valid=valid, settings=settings)
    assert model.score(first).oov == 0


def test_sentences_are_not_consumed_by_a_call_that_cannot_work(trained):
    sentences = iter(["a b"])
    for more in ({"out": trained}, {"valid": "gone"}, {"settings": {"vocabulary.file": "gone"}}):
        with pytest.raises(nce_lm.NceLmError):
            nce_lm.train(sentences=sentences, **more)
    assert list(sentences) == ["a b"]


@pytest.mark.parametrize("error", [KeyError("mine"), OSError(28, "mine"), RuntimeError("alloc")])
def test_a_failure_in_the_callers_iterable_is_the_callers(error):
    def sentences():
        yield "a b"
        raise error from EOFError()

    with pytest.raises(type(error)) as raised:
        nce_lm.train(sentences=sentences())
    assert raised.value is error and isinstance(error.__cause__, EOFError)
    assert not Path("runs").exists()


def test_the_callers_autocast_and_gradient_mode_have_no_say(sample_run):
    model = nce_lm.load(sample_run("--arch=gru"))
    plain = model.score("w1 w2"), model.evaluate()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert (model.score("w1 w2"), model.evaluate()) == plain
        assert nce_lm.train(SAMPLE, settings={"train.epochs": 0.1}).info()["finished"]


def test_mistakes_raise_errors_with_the_reason(trained):
    model = nce_lm.load(trained)
    for call, error, reason in [
        (lambda: nce_lm.load("no.ncelm"), nce_lm.NceLmError, "no.ncelm does not exist"),
        (lambda: nce_lm.train([]), nce_lm.ConfigError, "empty"),
        (lambda: nce_lm.train(SAMPLE, settings={"dim": 8}), nce_lm.ConfigError, "model.dim"),
        (lambda: model.score("w1", log_z="exakt"), nce_lm.ConfigError, "'exact'"),
        (lambda: model.score([["w1"]]), TypeError, "strings"),
        (lambda: model.evaluate(settings={"model.dim": 8}), nce_lm.ConfigError, "only input"),
        (lambda: nce_lm.train(), nce_lm.ConfigError, "either `corpus`"),
        (lambda: nce_lm.train(SAMPLE, sentences=[]), nce_lm.ConfigError, "either `corpus`"),
        (lambda: nce_lm.train([["a", "b"]]), nce_lm.ConfigError, "as `sentences`"),
        (lambda: nce_lm.train(["a b", "c d"]), nce_lm.ConfigError, "as `sentences`"),
        (lambda: nce_lm.train(SAMPLE, valid=["a b"]), TypeError, "`valid` takes a file"),
        (lambda: nce_lm.train(""), nce_lm.ConfigError, r"is empty\.$"),
        (lambda: nce_lm.train(sentences=[["a --out b"]]), nce_lm.NceLmError, "'a --out b'"),
        (lambda: nce_lm.load("go to null.txt"), nce_lm.NceLmError, "go to null.txt"),
        (lambda: nce_lm.train(sentences="a.txt"), nce_lm.ConfigError, "as `corpus`"),
        (lambda: nce_lm.train(sentences=[]), nce_lm.NceLmError, "sentences is empty"),
        (lambda: nce_lm.train(sentences=["a", None]), TypeError, "sentence 1 has None"),
        (lambda: nce_lm.train(sentences=[[7]]), TypeError, "sentence 0 has 7"),
        (lambda: nce_lm.train(sentences=[["new york"]]), nce_lm.NceLmError, "'new york'"),
        (lambda: nce_lm.train(sentences=["\udce9"]), nce_lm.NceLmError, "sentence 0 is not"),
    ]:
        with pytest.raises(error, match=reason):
            call()


def test_errors_and_warnings_name_pythons_arguments(trained, caplog):
    model = nce_lm.load(trained)
    for call, names in [
        (lambda: nce_lm.load("nowhere"), "Give `path` a folder that `train` made"),
        (lambda: nce_lm.load(trained, threads=0), "`threads` cannot be 0"),
        (lambda: nce_lm.load(trained, device="cuda:99"), '`device="cuda:99"`: '),
        (lambda: nce_lm.train(SAMPLE, out=trained), "another `out`, or add `resume=True`"),
        (lambda: nce_lm.train(SAMPLE, init_from="nowhere"), "Give `init_from`"),
        (lambda: nce_lm.train(SAMPLE, config="quik"), "`config` quik"),
        (lambda: nce_lm.train(write("a b")), "held-out text with `valid`."),
        (
            lambda: model.evaluate(write(b"\xff")),
            '`input.encoding` (such as cp1252), or read on with `input.errors="replace"`',
        ),
        (lambda: model.evaluate(context="lines"), "`context` cannot be 'lines'"),
        (lambda: model.evaluate("my--out/--out.txt"), "cannot read my--out/--out.txt"),
        (lambda: model.generate(top_p=0), "`top_p` must be"),
        (lambda: model.generate(seed=-1), "`seed` must be"),
        (
            lambda: nce_lm.NceOutput(4, [1], gamma=1),
            '`gamma` cancels out of ranking. Leave it out, choose `objective="binary"`',
        ),
    ]:
        with pytest.raises(nce_lm.NceLmError, match=re.escape(names)):
            call()
    model.score("w1", log_z="mean")
    assert 'Use `log_z="shortlist"`, or train with `objective.name="binary"`.' in caplog.text
    assert "Use --log-z shortlist" in run_cli("score", "-m", trained, SAMPLE, "--log-z", "mean").err


def test_every_option_in_a_message_that_python_can_get_has_a_python_name():
    torchruns = {"--nproc-per-node", "--nnodes", "--rdzv-endpoint", "--ipc", "--shm-size"}
    for path in (ROOT / "nce_lm").rglob("*.py"):
        if not {"cli", "pipelines", "vectors", "names.py"} & {*path.relative_to(ROOT).parts}:
            nodes = [*ast.walk(ast.parse(path.read_text()))]
            docstrings = [node.value for node in nodes if isinstance(node, ast.Expr)]
            texts = [x.value for x in nodes if isinstance(x, ast.Constant) and x not in docstrings]
            with pytest.raises(nce_lm.NceLmError) as raised, python_names():
                raise nce_lm.NceLmError(" ".join(x for x in texts if isinstance(x, str)))
            assert set(re.findall(r"--[a-z][\w-]*", str(raised.value))) <= torchruns, path
