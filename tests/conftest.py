"""The fixtures: a private folder for each test, and small corpora and runs that tests share.

A shared corpus or run is made once in a session, so copy it before changing it.
"""

import logging
import os
from functools import cache

import pytest
import torch
from embedding_helpers import make_teacher, topic_lines
from helpers import (
    PLAIN_CPU,
    SAMPLE,
    SMALL_VECTORS,
    Chain,
    labelled,
    rated,
    run_cli,
    topic_text,
    with_defaults,
    write,
    write_labelled,
    write_rated,
)

from nce_lm.devices.limits import allowed_cores


def pytest_configure():
    """Give each parallel worker its own cores, since threads that share them crawl."""
    worker_name = os.environ.get("PYTEST_XDIST_WORKER")  # "gw0", "gw1" and so on
    if not worker_name or not hasattr(os, "sched_setaffinity"):
        return
    worker_index = int(worker_name.removeprefix("gw"))
    num_workers = int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    cores = sorted(os.sched_getaffinity(0))
    worker_cores = cores[worker_index % len(cores) :: num_workers]
    cores_per_worker = max(allowed_cores() // num_workers, 1)
    os.sched_setaffinity(0, worker_cores[:cores_per_worker])
    torch.set_num_threads(allowed_cores())


def pytest_make_parametrize_id(val, argname):
    """Keep bytes out of the tests' names, which the parallel workers must agree on.

    Compressed bytes hold the time, so they differ from one worker to the next.
    """
    return argname if isinstance(val, bytes) else None


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the session's fixtures, which run before `isolated`, out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCE_LM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Give each test its own working folder, cache and random state."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NCE_LM_CACHE", str(tmp_path / "cache"))
    logging.getLogger("nce_lm").setLevel(logging.INFO)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def chain():
    """The Markov chain that wrote `chain_files`."""
    return Chain()


@pytest.fixture(scope="session")
def chain_files(chain, tmp_path_factory):
    """A folder with train.txt, valid.txt and small.txt, whose words are w1 to w6."""
    folder = tmp_path_factory.mktemp("chain")
    for seed, (name, lines) in enumerate([("train", 6000), ("valid", 600), ("small", 400)]):
        (folder / f"{name}.txt").write_text(chain.text(lines, seed))
    return folder


@pytest.fixture(scope="session")
def trained(chain_files, tmp_path_factory):
    """The run folder of a language model that was trained on `chain_files`."""
    run = tmp_path_factory.mktemp("trained") / "run"
    files = chain_files / "train.txt", "--valid", chain_files / "valid.txt"
    run_cli("train", *files, "--dim", 32, "--epochs", 1, "--out", run, *PLAIN_CPU).succeeded()
    return run


@pytest.fixture(scope="session")
def sample_run(tmp_path_factory):
    """A function from training options to the run folder of a language model of `SAMPLE`."""

    @cache
    def train(*options):
        run = tmp_path_factory.mktemp("sample") / "run"
        defaults = "--dim", 16, "--epochs", 5, "--tokenizer", "whitespace"
        options = with_defaults(options, defaults)
        run_cli("train", SAMPLE, *options, "--out", run, *PLAIN_CPU).succeeded()
        return run

    return train


@pytest.fixture(scope="session")
def topics(tmp_path_factory):
    """The path of a file of `topic_text`."""
    path = tmp_path_factory.mktemp("topics") / "topics.txt"
    path.write_text(topic_text())
    return path


@pytest.fixture(scope="session")
def vector_run(topics, tmp_path_factory):
    """A function from training options to the run folder of word vectors of `topics`."""

    @cache
    def train(*options):
        run = tmp_path_factory.mktemp("vectors") / "run"
        options = with_defaults(options, SMALL_VECTORS)
        run_cli("vectors", "train", topics, *options, "--out", run).succeeded()
        return run

    return train


@pytest.fixture(scope="session")
def classifier_run(tmp_path_factory):
    """The run folder of a classifier that was trained on `labelled` texts."""
    folder = tmp_path_factory.mktemp("classifier")
    text = write_labelled(labelled(600), folder / "train.txt")
    run_cli("classifier", "train", text, "--out", folder / "run").succeeded()
    return folder / "run"


@pytest.fixture(scope="session")
def scorer_run(tmp_path_factory):
    """The run folder of a scorer that was trained on `rated` texts."""
    folder = tmp_path_factory.mktemp("scorer")
    file = write_rated(rated(600), folder / "rated.jsonl")
    options = "--field", "text", "--score", "score", "--out", folder / "run"
    run_cli("classifier", "train", file, *options).succeeded()
    return folder / "run"


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    """The folder of a tiny sentence-transformers model."""
    return make_teacher(tmp_path_factory.mktemp("teacher"))


@pytest.fixture(scope="session")
def taught_run(teacher, tmp_path_factory):
    """The run folder of text embeddings that `teacher` has taught, on `topic_lines`."""
    folder = tmp_path_factory.mktemp("taught")
    corpus = write("\n".join(topic_lines(1500)), folder / "corpus.txt")
    options = "--teacher", teacher, "--device", "cpu", "--out", folder / "run"
    run_cli("vectors", "train", corpus, *options).succeeded()
    return folder / "run"
