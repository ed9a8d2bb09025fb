"""Training on a program's own sentences, in place of files."""

from pathlib import Path

import pytest
import torch
from helpers import SAMPLE, run_cli, same_weights, write

import nce_lm

SHORT = {"model.dim": 8, "train.epochs": 0.2}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_sentences_give_the_weights_that_their_file_gives(precision):
    lines = SAMPLE.read_text().splitlines()
    options = "--precision", precision, "--threads", torch.get_num_threads()
    run_cli("train", SAMPLE, "--dim", 8, "--epochs", 2, *options, "--out", "file").succeeded()
    settings = SHORT | {"train.epochs": 2, "runtime.precision": precision}
    token_iterators = [iter(line.split()) for line in lines[9:]]
    forms = {
        "strings": (f"{line}\r\n" for line in lines),
        "lists": ([*line.split(), "", "\n"] for line in lines),
        "paragraphs": ["\n".join(lines[:9]), *token_iterators],
    }
    for name, sentences in forms.items():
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
    mistakes = {"out": trained}, {"valid": "gone"}, {"settings": {"vocabulary.file": "gone"}}
    for mistake in mistakes:
        with pytest.raises(nce_lm.NceLmError):
            nce_lm.train(sentences=sentences, **mistake)
    assert list(sentences) == ["a b"]


@pytest.mark.parametrize("error", [KeyError("mine"), OSError(28, "mine"), RuntimeError("alloc")])
def test_a_failure_in_the_callers_iterable_is_the_callers(error):
    def sentences():
        yield "a b"
        raise error from EOFError()

    with pytest.raises(type(error)) as raised:
        nce_lm.train(sentences=sentences())
    assert raised.value is error
    assert isinstance(error.__cause__, EOFError)
    assert not Path("runs").exists()
