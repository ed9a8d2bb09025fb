"""A loaded model that reads more of its files later finds the same ones, or says they have gone."""

import pickle
import shutil
from pathlib import Path

import pytest

import nce_lm


def test_a_model_finds_its_files_after_the_program_changes_folder(trained, monkeypatch):
    shutil.copytree(trained, "run")
    model = nce_lm.load("run")
    expected = nce_lm.load("run").evaluate()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert model.evaluate() == expected
    assert model.export("m.ncelm")["before"]["perplexity"] == pytest.approx(expected.perplexity)
    assert model.path == Path("run")


def test_a_folder_that_was_trained_again_is_not_called_damaged(trained, sample_run):
    model = nce_lm.load(shutil.copytree(trained, "run"))
    shutil.rmtree("run")
    shutil.copytree(sample_run(), "run")
    with pytest.raises(nce_lm.NceLmError, match="has been replaced since the model was loaded"):
        model.evaluate()


def test_a_pickled_model_does_not_turn_into_another(trained):
    nce_lm.load(trained).export("m.ncelm")
    pickled = pickle.dumps(nce_lm.load("m.ncelm"))
    nce_lm.load(trained).export("m.ncelm")
    with pytest.raises(nce_lm.NceLmError, match="has been replaced"):
        pickle.loads(pickled)
