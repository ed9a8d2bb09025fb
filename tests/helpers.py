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
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import typer
from safetensors.numpy import load_file
from torch.nn.functional import logsigmoid
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from typer.testing import CliRunner

from nce_lm.cli.app import app
from nce_lm.cli.settings import parse_assignments
from nce_lm.config.keys import with_settings
from nce_lm.config.loading import read_settings
from nce_lm.config.schema import Config, ModelConfig
from nce_lm.devices.torch_runtime import TorchRuntime
from nce_lm.io.files import find_sources
from nce_lm.lm.backends.base import Compute
from nce_lm.lm.backends.compiled import CoreBackend
from nce_lm.lm.backends.pytorch import TorchBackend
from nce_lm.lm.model import LanguageModel
from nce_lm.lm.ngrams.counting import count_ngrams
from nce_lm.lm.ngrams.counts import NONE
from nce_lm.lm.nn.architectures import ARCHITECTURES
from nce_lm.lm.nn.gate import gate_features
from nce_lm.lm.nn.model import Batch, TorchModel
from nce_lm.lm.nn.networks import NETWORKS
from nce_lm.lm.training.learner import LanguageLearner
from nce_lm.lm.training.step import Step
from nce_lm.nce.noise import NOISES, ContextFreeNoise, CorpusStatistics
from nce_lm.nce.objectives import LOSSES
from nce_lm.text.encoded_text import EncodedText
from nce_lm.text.preparation import prepare_corpus
from nce_lm.text.vocabulary import Vocabulary

COMMAND = [sys.executable, "-m", "nce_lm"]
CPU = TorchRuntime(torch.device("cpu"))
ROOT = Path(__file__).parents[1]
SAMPLE = ROOT / "data" / "sample.txt"
PLAIN_CPU = "--device", "cpu", "--precision", "fp32"
CONTEXT_FREE = [name for name, noise in NOISES.items() if issubclass(noise, ContextFreeNoise)]
# Every valid pair of objective and sampling method, as assignments.
SAMPLERS = [
    ("noise.name=batch", "noise.shared=yes"),
    ("noise.name=bigram", "noise.shared=no"),
    *(
        (f"noise.name={name}", f"noise.shared={shared}")
        for name in CONTEXT_FREE
        for shared in ("yes", "no")
    ),
]
NCE_PAIRS = [(f"objective.name={name}", *sampler) for name in LOSSES for sampler in SAMPLERS]
PAIRS = [*NCE_PAIRS, ("objective.name=softmax", "noise.shared=yes")]
PLAN = [
    "model.dim=8",
    "model.layers=1",
    "noise.samples=40",
    "noise.shared=yes",
    "train.learning_rate=0.01",
    "train.row_learning_rate=0.03",
    "train.weight_decay=0.5",
    "train.row_weight_decay=0.2",
    "train.activation_penalty=0.1",
]


def shape_of(arch):
    span = 4 if ARCHITECTURES[arch].default_span else None
    return {"layers": 1 if arch == "log-bilinear" else 2, "span": span}


NETWORK_CHOICES = [
    *(
        (f"model.arch={arch}", *(f"model.{key}={x}" for key, x in shape_of(arch).items() if x))
        for arch in NETWORKS
        if arch != "lstm"
    ),
    ("model.ngrams=3",),
]
SMALL_VECTORS = "--dim", 20, "--epochs", 5, "--subsample", 0, "--threads", 1, "--device", "cpu"
TINY = "--dim", "8", "--epochs", "0.2"


def commands_under(command, *path):
    yield path, command
    for name, child in getattr(command, "commands", {}).items():
        yield from commands_under(child, *path, name)


COMMANDS = dict(commands_under(typer.main.get_command(app)))


@dataclass
class Outcome:
    status: int
    data: bytes
    err: str

    @property
    def out(self):
        return self.data.decode()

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


def with_defaults(options, defaults):
    """Return the options, and any `defaults` (names and values in turn) that they lack."""
    given = {str(option).partition("=")[0] for option in options}
    pairs = zip(defaults[::2], defaults[1::2], strict=True)
    return [*options, *(x for name, value in pairs if name not in given for x in (name, value))]


def run_cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return Outcome(result.exit_code, result.stdout_bytes, result.stderr)


def run_process(*arguments, stdin=b"", env=None):
    command = [*COMMAND, *map(str, arguments)]
    result = subprocess.run(command, input=stdin, env=env, capture_output=True, timeout=120)
    return Outcome(result.returncode, result.stdout, result.stderr.decode())


def on_terminal(*arguments, env=None):
    """The exit status, and what standard error drew."""
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "80"} | (env or {})
    command, screen = [*COMMAND, *arguments], b""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=theirs, env=env) as process:
        os.close(theirs)
        with suppress(OSError):
            while data := os.read(ours, 4096):
                screen += data
    os.close(ours)
    return process.returncode, screen.decode()


def torchrun(*arguments):
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    return [sys.executable, *launcher, "--nproc-per-node=2", *map(str, arguments)]


def example(name):
    spec = importlib.util.spec_from_file_location(name, ROOT / "examples" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def write(content, name="corpus.txt"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def model_config(arch="lstm", **more):
    return ModelConfig(**{"arch": arch, "dim": 8} | shape_of(arch) | more)


def assigned_in_turn(assignments):
    """Return the settings that the assignments give, where a later one overrides an earlier."""
    choices = {}
    for assignment in assignments:
        choices |= parse_assignments([assignment])
    return choices


def settings(*assignments):
    return with_settings(Config(), assigned_in_turn(assignments))


def read_config(path):
    return with_settings(Config(), read_settings(path))


def prepared(paths, *assignments, hold_out=False, workers=1):
    sources = find_sources(paths if isinstance(paths, list) else [paths])
    config = settings("vocabulary.min_count=1", "text.tokenizer=whitespace", *assignments)
    return prepare_corpus(sources, config, hold_out=hold_out, workers=workers)


def words_of(corpus):
    return [corpus.vocabulary.words[index] for index in corpus.text.ids]


def walked(model, line, bos=True):
    """Each word's log-probability and then the end mark's, a step at a time."""
    state, log_probs = model.start(bos=bos), []
    for word in [*line.split(), "</s>"]:
        log_prob, state = model.advance(state, word)
        log_probs.append(log_prob)
    return log_probs


def encoded(ids, documents=(0,)):
    return EncodedText(np.array(ids, np.int32), np.array(documents), byte_count=len(ids))


def vocabulary_of(words, counts=None, folded=0):
    rows = zip(words, np.ones(len(words)) if counts is None else counts, strict=True)
    return Vocabulary("".join(f"{w}\t{n:.0f}\n" for w, n in rows).encode(), "<unk>", folded)


def zipf(size):
    weights = 1 / np.arange(1, size + 1)
    return weights / weights.sum()


def random_model(config, unigram):
    """Unlike an untrained model, one whose every weight matters."""
    model = TorchModel(config, unigram, seed=0)
    generator = torch.Generator().manual_seed(1)
    for weight in (*(table.weight for table in model.tables), *model.parameters()):
        weight.data.normal_(0, 0.4, generator=generator)
    return model


def zipf_ids(size):
    return np.random.default_rng(0).choice(size, 3000, p=zipf(size)).astype(np.int32)


@cache
def zipf_counts(size):
    return count_ngrams(zipf_ids(size), 3, 0, size)


def make_step(size, *assignments, runtime=CPU):
    plan = settings(*PLAN, *assignments)
    model = random_model(plan.model, zipf(size)).to(runtime.device)
    model.configure_gamma(plan.objective)
    return Step(
        model, CorpusStatistics(zipf(size), zipf_counts(size).bigram_counts()), plan, runtime
    )


def language_model(settings, vocabulary, weights, counts=None, log_z_head=None):
    """Return a model that was never stored, and has no tokenizer."""
    config = Config(model=settings)
    return LanguageModel(None, config, None, vocabulary, weights, counts, log_z_head)


def core_backend(model, threads=1, allows_int8=False):
    return CoreBackend(model, Compute(threads, allows_int8=allows_int8))


def torch_backend(model, module=None):
    return TorchBackend(model, Compute(CPU.threads, CPU), module)


def random_batch(size, seed):
    random, ids = np.random.default_rng(seed), zipf_ids(size)
    places = random.integers(1, len(ids), (6, 4))
    starts = random.random((6, 4)) < 0.2
    counts = zipf_counts(size)
    found = without_tokens(counts, counts.look_up_at(ids, places), random.random(24) < 0.8)
    features = gate_features(found, CPU.device).numpy().reshape(6, 4, -1)
    inputs, targets = ids[[places - 1, places]].astype(np.int64)
    return Batch(*map(torch.from_numpy, (inputs, starts, targets, features)))


def plain_loss(name, penalty, target, noise, target_log_q, noise_log_q, hits, ratio=None):
    """Straight from the formulas, with a column for every draw."""
    k = noise.shape[1]
    y, n = (x - np.log(ratio or k) for x in (target - target_log_q, noise - noise_log_q))
    log_z = torch.cat([target[:, None], n.where(~hits, -torch.inf)], 1).logsumexp(1)
    losses = {
        "binary": -logsigmoid(y) - (ratio or k) * logsigmoid(-n).mean(1),
        "ranking": -torch.cat([y[:, None], n], 1).log_softmax(1)[:, 0],
        "sampled-softmax": log_z - target,
    }
    return losses[name] + penalty * log_z**2


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.whole = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        self.calls.append((operator, tensors))
        self.whole.append((operator, args, kwargs or {}, result))
        return result


def topic_text(lines=3000, seed=0):
    """Each line keeps to one of five topics, whose words share a stem, among common words."""
    random, stems = np.random.default_rng(seed), ["river", "stone", "cloud", "plant", "music"]
    words = (
        [
            f"{stem}{'abcdefghijkl'[word]}" if word < 12 else f"the{word}"
            for word in random.integers(16, size=10)
        ]
        for stem in random.choice(stems, lines)
    )
    return "".join(" ".join(line) + "\n" for line in words)


class Chain:
    """A second-order Markov chain, so that a model needs its memory. State 0 ends a line."""

    def __init__(self, size=7, log_linear=False):
        random = np.random.default_rng(7)
        self.transitions = random.dirichlet(np.full(size, 0.3), (size, size))
        if log_linear:  # the two words do not interact, so even log-bilinear can learn it
            first, second = random.dirichlet(np.ones(size), (2, size))
            self.transitions = first[:, None] * second * size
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


def same_weights(first, second, names=("last", "best")):
    """Bit for bit."""
    one, other = (
        [
            {key: array.tobytes() for key, array in load_file(f"{run}/{name}.safetensors").items()}
            for name in names
        ]
        for run in (first, second)
    )
    return one == other


def metrics_of(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def wait_for(path, process):
    while not Path(path).exists():
        assert process.poll() is None
        time.sleep(0.01)


@contextmanager
def stopping_after(steps, learner=LanguageLearner, number=signal.SIGTERM):
    """Sends this process a signal during that step."""
    real, taken = learner.learn, itertools.count(1)

    def learn(self, spent):
        if next(taken) == steps:
            signal.raise_signal(number)
        return real(self, spent)

    with mock.patch.object(learner, "learn", learn):
        yield


def without_tokens(counts, found, is_counted):
    """As if each token had not been counted: the reference for `core/lm/leave_one_out.cpp`."""
    own = is_counted & (found.context_id != NONE)
    is_lost = own & (found.ngram_count == counts.min_counts[found.context_length + 1])
    times = np.where(is_lost, 0, found.ngram_count - (own & (found.ngram_count > 0)))
    total, occurrences = (
        found.total - found.ngram_count + times,
        found.total + found.pruned_total - own,
    )
    pruned = np.where(occurrences < counts.min_counts[found.context_length], 0, occurrences - total)
    return found._replace(
        ngram_count=times,
        total=total,
        num_successors=found.num_successors - is_lost,
        pruned_total=pruned,
    )


def labelled(count, seed=0, labels=3, several=1):
    """Pairs of a text and its labels. Each label has words of its own, among shared ones."""
    random, pairs = np.random.default_rng(seed), []
    for _ in range(count):
        own = random.choice(labels, random.integers(several) + 1, replace=False).tolist()
        words = [f"{'kmpt'[x % 4]}{x}w{random.integers(6)}" for x in own for _ in range(2)]
        words += [f"filler{x}" for x in random.integers(30, size=5)]
        pairs.append((" ".join(random.permutation(words)), [f"c{x}" for x in own]))
    return pairs


def write_labelled(pairs, name="labelled.txt"):
    lines = (" ".join([*(f"__label__{x}" for x in labels), text]) + "\n" for text, labels in pairs)
    return write("".join(lines), name)
