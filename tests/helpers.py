"""What most tests need: ways to run the commands, to make text, and to look at a finished run.

`model_helpers.py` has small models and reference formulas, and `conftest.py` has the fixtures.
Every test starts in an empty working folder, so a relative path is private to that test.
"""

import importlib.util
import itertools
import json
import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import typer
from safetensors.numpy import load_file
from typer.testing import CliRunner

from nce_lm.cli.app import make_app
from nce_lm.cli.settings import parse_assignments
from nce_lm.config.keys import with_settings
from nce_lm.config.loading import read_settings
from nce_lm.config.schema import Config
from nce_lm.devices.torch_runtime import TorchRuntime
from nce_lm.io.files import find_sources
from nce_lm.lm.training.learner import LanguageLearner
from nce_lm.text.preparation import prepare_corpus

ROOT = Path(__file__).parents[1]
SAMPLE = ROOT / "data" / "sample.txt"  # a little real prose
STORED = ROOT / "tests" / "stored"  # models that each released format wrote
CPU = TorchRuntime(torch.device("cpu"))
COMMAND = [sys.executable, "-m", "nce_lm"]

# Groups of options for the training commands.
PLAIN_CPU = "--device", "cpu", "--precision", "fp32"
SMALL_VECTORS = "--dim", 20, "--epochs", 5, "--subsample", 0, "--threads", 1, "--device", "cpu"
TINY = "--dim", "8", "--epochs", "0.2"  # for when the model's quality does not matter


# Running the commands.


def _walk_commands(command, *path):
    yield path, command
    for name, child in getattr(command, "commands", {}).items():
        yield from _walk_commands(child, *path, name)


APP = make_app()
# Every command and group of commands, by its words, such as ("vectors", "train").
COMMANDS = dict(_walk_commands(typer.main.get_command(APP)))


@dataclass
class Outcome:
    """What a finished command left behind."""

    status: int  # the exit status
    data: bytes  # standard output
    err: str  # standard error

    @property
    def out(self):
        """Standard output, as text."""
        return self.data.decode()

    def succeeded(self):
        """Assert that the command succeeded, and return this outcome."""
        assert self.status == 0, self.err
        return self

    def json(self):
        """Assert that the command succeeded, and return its output parsed as JSON."""
        return json.loads(self.succeeded().out)

    def refused(self, status, *phrases):
        """Assert that the command failed cleanly, with no output and each phrase in its message."""
        assert (self.status, self.out) == (status, ""), self.err
        assert "Traceback" not in self.err
        for phrase in phrases:
            assert phrase in self.err


def run_cli(*arguments):
    """Run `nce-lm` inside this process, which is fast and lets a test patch it."""
    result = CliRunner().invoke(APP, list(map(str, arguments)), catch_exceptions=False)
    return Outcome(result.exit_code, result.stdout_bytes, result.stderr)


def run_process(*arguments, stdin=b"", env=None):
    """Run `nce-lm` in a new process, with real pipes."""
    command = [*COMMAND, *map(str, arguments)]
    result = subprocess.run(command, input=stdin, env=env, capture_output=True, timeout=120)
    return Outcome(result.returncode, result.stdout, result.stderr.decode())


def on_terminal(*arguments, env=None):
    """Run `nce-lm` with a terminal as standard error. Return its exit status and what it drew."""
    reading_end, terminal = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "80"} | (env or {})
    command = [*COMMAND, *arguments]
    screen = b""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=terminal, env=env) as process:
        os.close(terminal)
        with suppress(OSError):  # which is how Linux reports that the terminal has closed
            while data := os.read(reading_end, 4096):
                screen += data
    os.close(reading_end)
    return process.returncode, screen.decode()


def torchrun(*arguments):
    """Return the command line that starts a program as two ranks on this machine."""
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    return [sys.executable, *launcher, "--nproc-per-node=2", *map(str, arguments)]


def with_defaults(options, defaults):
    """Return the options, and any `defaults` (names and values in turn) that they lack."""
    given_names = {str(option).partition("=")[0] for option in options}
    combined = list(options)
    for name, value in zip(defaults[::2], defaults[1::2], strict=True):
        if name not in given_names:
            combined += [name, value]
    return combined


def wait_for(path, process):
    """Wait until the file exists, and fail if the process ends first."""
    while not Path(path).exists():
        assert process.poll() is None
        time.sleep(0.01)


@contextmanager
def stopping_after(steps, learner=LanguageLearner, number=signal.SIGTERM):
    """Send this process the signal `number` during training step `steps`, counting from 1."""
    real_learn = learner.learn
    step_numbers = itertools.count(1)

    def learn(self, spent):
        if next(step_numbers) == steps:
            signal.raise_signal(number)
        return real_learn(self, spent)

    with mock.patch.object(learner, "learn", learn):
        yield


def example(name):
    """Import a script from the examples folder, and return it as a module."""
    spec = importlib.util.spec_from_file_location(name, ROOT / "examples" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


# Settings and prepared text. An assignment is a setting written as "section.key=value".


def settings(*assignments):
    """Return the default settings with the assignments applied. A later one wins."""
    choices = {}
    for assignment in assignments:
        choices |= parse_assignments([assignment])
    return with_settings(Config(), choices)


def read_config(path):
    """Return the default settings with those of a YAML file applied."""
    return with_settings(Config(), read_settings(path))


def prepared(paths, *assignments, hold_out=False, workers=1):
    """Return the corpus of a file or a list of files, by default split at spaces and unpruned."""
    sources = find_sources(paths if isinstance(paths, list) else [paths])
    config = settings("vocabulary.min_count=1", "text.tokenizer=whitespace", *assignments)
    return prepare_corpus(sources, config, hold_out=hold_out, workers=workers)


def words_of(corpus):
    """Return the tokens of a prepared corpus, as strings."""
    return [corpus.vocabulary.words[word_id] for word_id in corpus.text.ids]


# Looking at runs and models.


def metrics_of(run):
    """Return the rows of a run folder's metrics.jsonl."""
    lines = Path(run, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def same_weights(first, second, names=("last", "best")):
    """Return whether two run folders' checkpoints are the same, bit for bit."""

    def read_checkpoint(run, name):
        arrays = load_file(f"{run}/{name}.safetensors")
        return {key: array.tobytes() for key, array in arrays.items()}

    first_checkpoints = [read_checkpoint(first, name) for name in names]
    second_checkpoints = [read_checkpoint(second, name) for name in names]
    return first_checkpoints == second_checkpoints


def walked(model, line, bos=True):
    """Return the log-probabilities of a line's words and end mark, by `advance` on each in turn."""
    state = model.start(bos=bos)
    log_probs = []
    for word in [*line.split(), "</s>"]:
        log_prob, state = model.advance(state, word)
        log_probs.append(log_prob)
    return log_probs


# Making text.


def write(content, name="corpus.txt"):
    """Write text or bytes to a file, making its folder if necessary, and return its path."""
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


class Chain:
    """A second-order Markov chain: a source of text whose true perplexity is known.

    Each word depends on the two before it, so a model has to use its history. State 0 ends a line
    and pads its start. The others are the words "w1", "w2" and so on.
    """

    def __init__(self, size=7, log_linear=False):
        rng = np.random.default_rng(7)
        # transitions[a, b, c] is the probability that c follows a and b.
        self.transitions = rng.dirichlet(np.full(size, 0.3), (size, size))
        if log_linear:  # the two words do not interact, so even log-bilinear can learn it
            first, second = rng.dirichlet(np.ones(size), (2, size))
            self.transitions = first[:, None] * second * size
        self.transitions[..., 0] = self.transitions[..., 0] * 0.5 + 0.05  # a line can end anywhere
        self.transitions[0, 0] = 1  # every word is equally likely to start a line
        self.transitions[0, 0, 0] = 0  # and no line is blank
        self.transitions /= self.transitions.sum(-1, keepdims=True)

    def text(self, lines, seed):
        """Return that many random lines."""
        rng = np.random.default_rng(seed)
        cumulative = self.transitions.cumsum(-1)
        return "".join(self._draw_line(cumulative, rng) for _ in range(lines))

    @staticmethod
    def _draw_line(cumulative, rng):
        states = [0, 0]
        while True:
            state = int(cumulative[states[-2], states[-1]].searchsorted(rng.random()))
            if state == 0:
                return " ".join(f"w{word}" for word in states[2:]) + "\n"
            states.append(state)

    def perplexity(self, text):
        """Return the chain's perplexity on a text: e^entropy, with that text's sampling error."""
        log_probs = []
        for line in text.splitlines():
            words = [int(word.removeprefix("w")) for word in line.split()]
            states = np.array([0, 0, *words, 0])
            log_probs.extend(np.log(self.transitions[states[:-2], states[1:-1], states[2:]]))
        return float(np.exp(-np.mean(log_probs)))


def topic_text(lines=3000, seed=0):
    """Return text for word vectors to learn from, in which each line keeps to one of five topics.

    A topic has twelve words that share a stem, such as "rivera" to "riverl". The four words "the12"
    to "the15" are common to all topics.
    """
    rng = np.random.default_rng(seed)
    common_words = ["the12", "the13", "the14", "the15"]
    text = []
    for stem in rng.choice(["river", "stone", "cloud", "plant", "music"], lines):
        choices = [f"{stem}{letter}" for letter in "abcdefghijkl"] + common_words
        words = [choices[index] for index in rng.integers(len(choices), size=10)]
        text.append(" ".join(words) + "\n")
    return "".join(text)


def labelled(count, seed=0, labels=3, several=1):
    """Return `count` pairs of a text and its labels, for a classifier to learn from.

    The labels are "c0", "c1" and so on, and a text has between one and `several` of them. For each
    it has two words that only that label uses, shuffled among five that any text can have.
    """
    rng = np.random.default_rng(seed)
    pairs = []
    for _ in range(count):
        num_labels = rng.integers(several) + 1
        label_ids = rng.choice(labels, num_labels, replace=False).tolist()
        words = []
        for label_id in label_ids:
            stem = f"{'kmpt'[label_id % 4]}{label_id}"
            words += [f"{stem}w{rng.integers(6)}" for _ in range(2)]
        words += [f"filler{number}" for number in rng.integers(30, size=5)]
        text = " ".join(rng.permutation(words))
        pairs.append((text, [f"c{label_id}" for label_id in label_ids]))
    return pairs


def rated(count, seed=0):
    """Return `count` pairs of a text and a score from 0 to 5, for a scorer to learn from.

    A text has three words such as "grade4", among five others. Its score is near their mean.
    """
    rng = np.random.default_rng(seed)
    pairs = []
    for _ in range(count):
        grades = rng.choice(6, 3, replace=False)
        words = [f"grade{grade}" for grade in grades]
        words += [f"filler{number}" for number in rng.integers(30, size=5)]
        score = round(float(grades.mean() + rng.normal(0, 0.1)), 2)
        pairs.append((" ".join(rng.permutation(words)), score))
    return pairs


def write_rated(pairs, name="rated.jsonl"):
    """Write pairs of a text and its score as records, and return the file's path."""
    return write("".join(json.dumps({"text": t, "score": s}) + "\n" for t, s in pairs), name)


def write_labelled(pairs, name="labelled.txt"):
    """Write pairs of a text and its labels in fastText's format, and return the file's path."""
    lines = []
    for text, labels in pairs:
        marked_labels = [f"__label__{label}" for label in labels]
        lines.append(" ".join([*marked_labels, text]) + "\n")
    return write("".join(lines), name)
