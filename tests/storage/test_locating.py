"""Models on the Hub, models that are alone in a folder, and model cards."""

import shutil
from pathlib import Path

import huggingface_hub
import pytest
import yaml
from helpers import SAMPLE, STORED, run_cli, write

import nce_lm
from nce_lm import fasttext, kenlm


@pytest.fixture
def hub(monkeypatch):
    """Serve the folders under hub/ as repositories. It gives the list of the files downloaded."""
    downloads = []

    def list_files(repository, revision):
        folder = Path("hub", repository)
        if not folder.exists():
            raise OSError("404 Not Found")
        return [str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()]

    def download_file(repository, name, revision):
        downloads.append((name, revision))
        return f"hub/{repository}/{name}"

    def download_folder(repository, revision, **_):
        list_files(repository, revision)
        return f"hub/{repository}"

    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_folder)
    write("A card.", "hub/owner/model/README.md")
    return downloads


@pytest.mark.parametrize("name", ["hf:owner/model", "hub/owner/model"])
def test_a_language_model(name, hub):
    file = shutil.copy(STORED / "exported-v6.ncelm", "hub/owner/model")
    for command in (
        ["score", SAMPLE],
        ["filter", SAMPLE, "--keep", "9%"],
        ["generate", "--seed", 1],
    ):
        assert run_cli(*command, "-m", name).succeeded().out == run_cli(*command, "-m", file).out
    expected = nce_lm.load(file).score("the lamp").log10_prob
    assert nce_lm.load(name).score("the lamp").log10_prob == expected
    assert kenlm.Model(name).score("the lamp") == pytest.approx(expected)


def test_run_folders(hub, classifier_run, vector_run):
    shutil.copytree(classifier_run, "hub/owner/classifier")
    shutil.copytree(vector_run(), "hub/owner/vectors")
    assert sorted(nce_lm.load_classifier("hf:owner/classifier").labels) == ["c0", "c1", "c2"]
    assert "rivera" in nce_lm.load_vectors("hf:owner/vectors")
    run_cli("vectors", "nearest", "-m", "hf:owner/vectors", "rivera").succeeded()


def test_of_several_models_only_the_named_one_is_downloaded(hub):
    for name in ("hs.ftz", "softmax.bin"):
        shutil.copy(STORED / "fasttext" / name, "hub/owner/model")
    for name in ("hf:owner/model", "hub/owner/model"):
        run_cli("info", "-m", name).refused(2, "2 models", "hs.ftz", "softmax.bin")
    assert fasttext.load_model("hf:owner/model@v2/hs.ftz").labels
    assert hub == [("hs.ftz", "v2")]


def test_what_is_no_model_is_refused(hub):
    run_cli("info", "-m", "hf:model").refused(2, "hf:OWNER/NAME")
    run_cli("info", "-m", "hf:owner/other").refused(1, "hf:owner/other", "404")
    run_cli("info", "-m", "hf:owner/model").refused(1, "no model that nce-lm reads", "README.md")


def test_a_card_describes_any_model_and_names_no_path(
    sample_run, classifier_run, scorer_run, vector_run, taught_run
):
    stored = STORED / "mixture-v5", STORED / "exported-v6.ncelm", STORED / "fasttext/hs.ftz"
    for model in (sample_run(), classifier_run, scorer_run, vector_run(), taught_run, *stored):
        card = run_cli("info", "--card", "-m", model).succeeded().out
        assert yaml.safe_load(card.split("---\n")[1])["library_name"] == "nce-lm"
        assert "-m hf:OWNER/NAME" in card
        assert "/" not in card.replace("OWNER/NAME", "")
    assert "Spearman" in run_cli("info", "--card", "-m", scorer_run).out


def test_a_label_stays_text_in_a_card():
    nce_lm.train_classifier(texts=["a b", "c d"], labels=["```", "<img src=x>"], out="run")
    card = run_cli("info", "--card", "-m", "run").succeeded().out
    assert "````text\n```\n<img src=x>\n````" in card
