import logging
import os
from functools import cache

import pytest
import torch
from helpers import (
    PLAIN_CPU,
    SAMPLE,
    SMALL_VECTORS,
    Chain,
    labelled,
    run_cli,
    topic_text,
    with_defaults,
    write_labelled,
)

from nce_lm.devices.limits import allowed_cores


def pytest_configure():
    """Gives each parallel worker its own cores, since threads that share them crawl."""
    if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
        cores, count = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        share = cores[int(worker.removeprefix("gw")) % len(cores) :: count]
        os.sched_setaffinity(0, share[: max(allowed_cores() // count, 1)])
        torch.set_num_threads(allowed_cores())


def pytest_make_parametrize_id(val, argname):
    """Compressed bytes hold the time, and the workers must agree on the tests' names."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCE_LM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working folder, cache and random state."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NCE_LM_CACHE", str(tmp_path / "cache"))
    logging.getLogger("nce_lm").setLevel(logging.INFO)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def chain():
    return Chain()


@pytest.fixture(scope="session")
def chain_files(chain, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chain")
    for seed, (name, lines) in enumerate([("train", 6000), ("valid", 600), ("small", 400)]):
        (folder / f"{name}.txt").write_text(chain.text(lines, seed))
    return folder


@pytest.fixture(scope="session")
def trained(chain_files, tmp_path_factory):
    """A finished run. Copy it before changing it."""
    run = tmp_path_factory.mktemp("trained") / "run"
    files = chain_files / "train.txt", "--valid", chain_files / "valid.txt"
    run_cli("train", *files, "--dim", 32, "--epochs", 1, "--out", run, *PLAIN_CPU).succeeded()
    return run


@pytest.fixture(scope="session")
def sample_run(tmp_path_factory):
    """A function from options to a finished run on real prose, which is trained only once."""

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
    path = tmp_path_factory.mktemp("topics") / "topics.txt"
    path.write_text(topic_text())
    return path


@pytest.fixture(scope="session")
def vector_run(topics, tmp_path_factory):
    """The same for word vectors."""

    @cache
    def train(*options):
        run = tmp_path_factory.mktemp("vectors") / "run"
        run_cli(
            "vectors", "train", topics, *with_defaults(options, SMALL_VECTORS), "--out", run
        ).succeeded()
        return run

    return train


@pytest.fixture(scope="session")
def classifier_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    text = write_labelled(labelled(600), folder / "train.txt")
    run_cli("classifier", "train", text, "--out", folder / "run").succeeded()
    return folder / "run"
