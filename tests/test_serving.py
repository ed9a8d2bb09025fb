"""Runs the recipes of docs/serving.md as they stand: the web service, and the client of a pipe."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import pytest
from helpers import COMMAND, ROOT, write

import nce_lm

TEXTS = ["the keeper of the lighthouse", "", "two\nlines"]
TIMEOUT_SECONDS = 120


def read_recipe(title, language):
    """Return the first code block in that language after the recipe's heading."""
    _, section = (ROOT / "docs/serving.md").read_text().split(f"# Recipe: {title}\n")
    return re.search(rf"```{language}\n(.*?)```", section, re.DOTALL)[1]


def expected_answer(path, texts=TEXTS):
    scores = nce_lm.load(path).score(texts)
    return [{"log10_prob": score.log10_prob, "tokens": score.tokens} for score in scores]


@pytest.fixture
def exported(sample_run):
    nce_lm.load(sample_run()).export("model.ncelm")


@pytest.fixture
def post(exported):
    """A function that sends a body to the recipe's service, and returns the status and answer."""
    write(read_recipe("serve scores over HTTP", "python"), "server.py")
    write("raise ImportError('the service must not need torch')\n", "torch.py")
    env = os.environ | {"PORT": "0"}  # The system chooses a free port.
    command = [sys.executable, "server.py"]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = int(server.stdout.readline().split()[-1])
            yield lambda body: send(port, body)
        finally:
            server.terminate()


def send(port, body):
    connection = HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS)
    connection.request("POST", "/", body)
    with connection.getresponse() as response:
        return response.status, json.load(response)


def test_the_service_answers_concurrent_requests(post):
    requests = [TEXTS * copies for copies in range(20)]
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(post, map(json.dumps, requests)))
    assert replies == [(200, expected_answer("model.ncelm", texts)) for texts in requests]


def test_the_service_refuses_bad_requests(post):
    for body in (b"", b"not json", b'["\xff"]', b'"a string"', b"[null]", rb'["\ud800"]'):
        status, answer = post(body)
        assert (status, list(answer)) == (400, ["error"])


def test_the_service_takes_a_new_model_only_when_it_is_whole(post, sample_run):
    nce_lm.load(sample_run("--tokenizer", "char")).export("new.ncelm")
    old_answer = expected_answer("model.ncelm")
    new_answer = expected_answer("new.ncelm")
    assert old_answer != new_answer
    served_file = Path("model.ncelm")
    new_bytes = Path("new.ncelm").read_bytes()
    body = json.dumps(TEXTS)

    served_file.write_bytes(new_bytes[: len(new_bytes) // 2])
    assert post(body) == (200, old_answer)
    served_file.unlink()
    assert post(body) == (200, old_answer)
    served_file.write_bytes(new_bytes)
    assert post(body) == (200, new_answer)


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
def test_the_client_gets_each_answer_before_it_sends_the_next_text(exported):
    write(read_recipe("call nce-lm from Node.js", "js"), "client.mjs")
    write(f'#!/bin/sh\nexec {shlex.join(COMMAND)} "$@"\n', "bin/nce-lm").chmod(0o755)
    env = os.environ | {"PATH": f"{Path('bin').resolve()}:{os.environ['PATH']}"}
    env.pop("PYTHONUNBUFFERED", None)  # The command must flush its answers by itself.
    printed = subprocess.check_output(
        ["node", "client.mjs"], env=env, text=True, timeout=TIMEOUT_SECONDS
    )

    model = nce_lm.load("model.ncelm")
    rows = [line.split(" ", 1) for line in printed.splitlines()]
    assert len(rows) == 2
    for log10_prob, text in rows:
        assert float(log10_prob) == pytest.approx(model.score(text).log10_prob)
