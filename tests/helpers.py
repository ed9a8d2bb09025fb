import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from typer.testing import CliRunner

from nce_lm.cli.app import app
from nce_lm.config import loading
from nce_lm.corpus.encoding import EncodedText
from nce_lm.corpus.preparation import prepare
from nce_lm.corpus.reading.sources import find_sources
from nce_lm.models.language_model import LanguageModel
from nce_lm.runtime.device import Runtime

COMMAND = [sys.executable, "-m", "nce_lm"]
CPU = Runtime(torch.device("cpu"))
SAMPLE = Path(__file__).parents[1] / "data" / "sample.txt"
PLAIN_CPU = "--device", "cpu", "--precision", "fp32"
TINY = "--dim", "8", "--epochs", "0.2"


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def succeeded(self):
        assert self.status == 0, self.err
        return self

    def json(self):
        return json.loads(self.succeeded().out)

    def refused(self, status, *phrases):
        assert (self.status, self.out) == (status, ""), self.err
        assert "Traceback" not in self.err
        for phrase in phrases:
            assert phrase in self.err


def run_cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return Outcome(result.exit_code, result.stdout, result.stderr)


def run_process(*arguments, stdin=b"", env=None):
    command = [*COMMAND, *map(str, arguments)]
    result = subprocess.run(command, input=stdin, env=env, capture_output=True, timeout=120)
    return Outcome(result.returncode, result.stdout.decode(), result.stderr.decode())


def write(content, name="corpus.txt"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def settings(*assignments):
    return loading.load(None, assignments)


def prepared(paths, *assignments, hold_out=False, workers=1):
    sources = find_sources(paths if isinstance(paths, list) else [paths])
    config = settings("vocabulary.min_count=1", *assignments)
    return prepare(sources, config, hold_out=hold_out, workers=workers)


def words_of(corpus):
    return [corpus.vocabulary.words[index] for index in corpus.text.ids]


def encoded(ids, documents=(0,)):
    return EncodedText(np.array(ids, np.int32), np.array(documents), byte_count=len(ids))


def zipf(size):
    weights = 1 / np.arange(1, size + 1)
    return weights / weights.sum()


def random_model(config, unigram):
    """Unlike an untrained model, one whose every weight matters."""
    model = LanguageModel.untrained(config, unigram, seed=0)
    generator = torch.Generator().manual_seed(1)
    for weight in (model.words.weight, *model.parameters()):
        weight.data.normal_(0, 0.4, generator=generator)
    return model


class Chain:
    """A second-order Markov chain, so that a model needs its memory. State 0 ends a line."""

    def __init__(self, size=7):
        self.transitions = np.random.default_rng(7).dirichlet(np.full(size, 0.3), (size, size))
        self.transitions[..., 0] = self.transitions[..., 0] * 0.5 + 0.05
        self.transitions[0, 0] = [0, *[1] * (size - 1)]  # no blank lines
        self.transitions /= self.transitions.sum(-1, keepdims=True)

    def text(self, lines, seed):
        random, cumulative = np.random.default_rng(seed), self.transitions.cumsum(-1)
        result = []
        for _ in range(lines):
            line = [0, 0]
            while word := int(cumulative[line[-2], line[-1]].searchsorted(random.random())):
                line.append(word)
            result.append(" ".join(f"w{word}" for word in line[2:]) + "\n")
        return "".join(result)

    def perplexity(self, text):
        """Of the chain itself on that text: its entropy, with that text's sampling error."""
        costs = []
        for line in text.splitlines():
            states = np.array([0, 0, *(int(word[1:]) for word in line.split()), 0])
            costs += list(-np.log(self.transitions[states[:-2], states[1:-1], states[2:]]))
        return float(np.exp(np.mean(costs)))
