"""The core against the torch model, and as many threads and processes use it."""

import dataclasses
import math
import multiprocessing
import pickle
import random
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, SAMPLE, run_cli, write
from model_helpers import (
    core_backend,
    encoded,
    language_model,
    random_model,
    torch_backend,
    vocabulary_of,
    zipf,
)

import nce_lm
from nce_lm import core
from nce_lm.config.schema import ModelConfig, TextConfig
from nce_lm.io.cleaning import clean_string
from nce_lm.lm.backends import core_threads
from nce_lm.lm.backends.base import LogZMethod
from nce_lm.lm.ngrams.counting import count_ngrams
from nce_lm.lm.ngrams.pruning import NgramRanking
from nce_lm.storage.quantisation import quantise_weights
from nce_lm.text import token_encoder
from nce_lm.text.file_encoder import tokenise_segments
from nce_lm.text.tokenizers import WhitespaceTokenizer

METHODS = (
    LogZMethod("exact", True),
    LogZMethod("shortlist", False, 30),
    LogZMethod("learnt", True),
    LogZMethod("mean", constant=0.7),
)
STORED = ROOT / "tests/stored"


def random_case(seed):
    """A model of any shape, with a text that has unknown words, blank lines and long ones."""
    rng, draw = np.random.default_rng(seed), random.Random(seed).choice
    size, dim, order = draw([5, 70, 200]), draw([1, 7, 16, 32, 48, 70]), draw([0, 2, 3, 5, 8])
    shape = draw([{"layers": 1}, {"layers": 1}, {"layers": 3}, {"span": 1}, {"span": 6}])
    shape = {"arch": "log-bilinear", "layers": 1} | shape if "span" in shape else shape
    config = ModelConfig(dim=dim, tied=draw([True, False]), ngrams=order, **shape)
    vocabulary = vocabulary_of(["</s>", "<unk>", *map(str, range(2, size))], 1e4 * zipf(size))

    def lines(count):
        lengths = rng.choice([0, 1, 3, 8, 20, 300], count, p=[0.1, 0.2, 0.3, 0.2, 0.18, 0.02])
        return [np.append(rng.zipf(1.6, n) % (size - 1) + 1, 0).astype(np.int32) for n in lengths]

    model = random_model(config, vocabulary.unigram())
    weights = {name: x.numpy() for name, x in model.state_dict().items()}
    for name, array in weights.items():  # or a wide network would be chaotic
        array *= min(1, 3 / dim**0.5) if name.startswith("network") else 1
    counts = count_ngrams(np.concatenate(lines(300)), order, 0, size) if order else None
    if counts:
        weights["gate.sharpness"] = np.array(0.8, "f")
        weights["gate.corrections"] = rng.normal(size=(order, 2 * order - 1)).astype("f")
    if draw([True, False]):
        weights = quantise_weights(weights, sorted(rng.integers(size, size=3)))
        counts = counts and NgramRanking(counts).keep_best(counts.num_ngrams / 3)
    words = draw([3, 100])
    head = {"vectors": rng.normal(size=(words, dim)) / 3, "offsets": rng.normal(size=words) - 3}
    head = {name: array.astype("f") for name, array in head.items()}
    (unknown,) = vocabulary.encode_for_scoring(["unknown"])
    text = [np.where((rng.random(len(x)) < 0.1) & (x > 0), unknown, x) for x in lines(60)]
    return language_model(config, vocabulary, weights, counts, head), text


def answered(backend, lines, method, context="line"):
    documents = np.cumsum([0, *map(len, lines)])[[0, 1, len(lines) // 2]]
    text = encoded(np.concatenate(lines), documents)
    figures, novelty = np.full((3, len(text.ids)), math.nan), np.full(len(text.ids), -1)
    for answers in backend.score_in_batches(text, method, context):
        figures[:, answers.positions] = answers[1:4]
        novelty[answers.positions] = answers.longest_ngram_counts
    return figures, novelty.tolist()


def check_against_torch(seed):
    parts, lines = random_case(seed)
    backends = core_backend(parts, 1 + seed % 3), torch_backend(parts)
    for method in METHODS:
        for context in ("line", "stream"):
            ours, theirs = (answered(backend, lines, method, context) for backend in backends)
            np.testing.assert_allclose(ours[0], theirs[0], rtol=2e-5, atol=2e-4, equal_nan=False)
            assert ours[1] == theirs[1]


@pytest.fixture
def small_shares(monkeypatch):
    monkeypatch.setattr(core_threads, "_MIN_WORK", 1)
    monkeypatch.setattr(core_threads, "_MAX_CHUNKS", 1)
    monkeypatch.setattr(token_encoder, "_MIN_BYTES_PER_THREAD", 1)


@pytest.mark.parametrize("seed", range(40))
def test_the_core_gives_what_the_torch_model_gives(seed, small_shares):
    check_against_torch(seed)


@pytest.mark.parametrize("seed", range(40))
def test_int8_stays_near_fp32_and_only_a_learnt_ln_z_takes_it(seed):
    parts, lines = random_case(seed)
    backends = core_backend(parts, 1, allows_int8=True), core_backend(parts, 1)
    may_round = parts.config.model.dim >= 32 and core.INSTRUCTION_SET != "plain"
    may_round &= len(parts.log_z_head["offsets"]) < len(parts.vocabulary)
    for method in METHODS:
        ours, exact = (answered(backend, lines, method)[0][0] for backend in backends)
        assert (ours != exact).any() == (may_round and method.log_z == "learnt")
        assert abs(ours - exact).mean() < 0.06 and abs((ours - exact).mean()) < 0.03


def test_a_narrow_models_ln_z_is_not_rounded_to_int8():
    parts, lines = next(x for x in map(random_case, range(40)) if x[0].config.model.dim == 48)
    # Every hidden vector is then the projection's bias, which is never rounded.
    parts.weights["network.projection.weight"][:] = 0
    head = {"vectors": parts.log_z_head["vectors"][:3], "offsets": np.full(3, 9, "f")}
    parts = dataclasses.replace(parts, log_z_head=head)
    ours, exact = (
        answered(core_backend(parts, 1, x), lines, METHODS[2])[0][1] for x in (True, False)
    )
    assert (ours == exact).all()


def test_a_text_of_many_spans_is_scored_as_torch_scores_it():
    parts, lines = random_case(3)
    lines = [*lines * 12, np.append(np.concatenate([x[:-1] for x in lines * 16]), np.int32(0))]
    assert len(lines[-1]) > 8192 and parts.config.model.arch == "lstm"
    ours, theirs = (
        answered(x, lines, METHODS[2])[0] for x in (core_backend(parts, 1), torch_backend(parts))
    )
    np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=5e-4)


@pytest.mark.parametrize("seed", range(24))
def test_a_lines_score_is_the_same_to_the_bit_wherever_it_stands(seed, small_shares):
    (parts, lines), method = random_case(seed), METHODS[seed % 4]
    order, alone = (
        np.random.default_rng(0).permutation(len(lines)),
        core_backend(parts, 1, allows_int8=True),
    )
    shuffled = [lines[index] for index in order]
    together = answered(core_backend(parts, 5, allows_int8=True), shuffled, method)[0][0]
    words = [*parts.vocabulary.words, "unknown"]
    texts = (" ".join(words[max(x, -1)] for x in line[:-1]) + "\n" for line in shuffled)
    apart = [alone.short_text_function(method)(text.encode()) for text in texts]
    assert b"".join(figures[3] for figures in apart) == together.tobytes()
    assert sum(figures[0] for figures in apart) == together.sum()


@pytest.mark.parametrize("seed", range(6))
def test_words_get_the_ids_that_python_gives_them(seed, small_shares):
    rng, letters = random.Random(seed), ["a", "a", "a", "a", "b", "é", "灯", "\x01", "1", "<"]
    lengths = [*range(1, 20), 31, 32, 33, 100]
    words = [*{"".join(rng.choices(letters, k=rng.choice(lengths))): 0 for _ in range(900)}]
    vocabulary = vocabulary_of([*words[:200], "</s>", *words[200:400], "<unk>"])
    words += ["</s>", "<s>", "<unk>", "a" * 70_000, *(x[:-1] + "b" for x in words[:200])]
    lines = (" ".join(rng.choices(words, k=rng.choice([0, 1, 5, 600]))) for _ in range(30))
    text = b"".join(clean_string(line, "") or b"\n" for line in lines)
    ids = token_encoder.TokenEncoder(WhitespaceTokenizer(TextConfig()), vocabulary, 1 + seed)(text)
    expected = map(
        vocabulary.encode_for_scoring, tokenise_segments(text, WhitespaceTokenizer(TextConfig()))
    )
    np.testing.assert_array_equal(ids, np.concatenate([*expected]))


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_a_weight_that_is_no_number_or_of_another_shape_is_noticed(seed):
    parts, lines = random_case(seed)
    for name, array in parts.weights.items():
        if array.dtype.kind == "f" and "/" not in name:
            damaged = dataclasses.replace(parts, weights=parts.weights | {name: array * math.nan})
            assert np.isnan(answered(core_backend(damaged, 1), lines, METHODS[0])[0][0].sum()), name
        if array.size and not name.endswith("scales"):
            with pytest.raises(ValueError):
                core_backend(
                    dataclasses.replace(
                        parts, weights=parts.weights | {name: np.stack([array] * 2)}
                    ),
                    1,
                )


def test_using_a_model_needs_no_torch(trained):
    nce_lm.load(trained).export("m.ncelm")
    program = f"""if True:
        import sys, nce_lm
        from nce_lm.cli.app import app
        for path in ({str(trained)!r}, "m.ncelm", {str(STORED / "v4-counts")!r}):
            model = nce_lm.load(path, device="cpu")
            model.score("w1"), model.score(["w1"]), model.info(), model.evaluate("text")
            model.next_words("w1"), model.generate("w1")
            exports = [f"export --valid text --overwrite --out n.{{x}}" for x in ("ncelm", "arpa")]
            uses = "score text", "filter text --keep 50%", "eval text", "info", "generate"
            for command in (*uses, *exports):
                arguments = [*command.split(), "-m", path, "--device=cpu"]
                assert not app(arguments, standalone_mode=False), command
        assert "torch" not in sys.modules
    """
    write("w1 w2\n", "text")
    subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.DEVNULL)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("options", [(), ("--lowercase",), ("--tokenizer=bpe",)])
def test_a_model_gives_one_answer_in_any_thread_or_process(options, sample_run, monkeypatch):
    shutil.copytree(sample_run(*options), "run")
    model, lines = nce_lm.load("run", device="cpu"), SAMPLE.read_text().splitlines(keepends=True)
    lines += ["", " <s> ÉTÉ\t a\x00b </s>", "two\nlines", "the lamp " * 3000]
    expected = model.score(lines)
    assert len(pickle.dumps(model)) < 500
    monkeypatch.chdir("/")
    with ThreadPoolExecutor(4) as threads:
        by_threads = threads.map(model.score, lines * 3)
        with multiprocessing.get_context("fork").Pool(2) as processes:
            by_processes = processes.map(model.score, lines)
    for scores in (by_processes, list(by_threads)[-len(lines) :]):
        assert [(x, x.words, x.token_log_probs) for x in scores] == [
            (x, x.words, x.token_log_probs) for x in expected
        ]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_does_not_wait_for_another_threads_work(trained, monkeypatch):
    model, entered, forked = nce_lm.load(trained), threading.Event(), threading.Event()

    def slow_in_a_thread(*_):
        if threading.current_thread() is not threading.main_thread():
            entered.set()
            forked.wait()
        return ["word"]

    monkeypatch.setattr("nce_lm.api.scores.iterate_tokens", slow_in_a_thread)
    child = multiprocessing.get_context("fork").Process(target=lambda: model.score("a").words)
    with ThreadPoolExecutor(1) as threads:
        threads.submit(lambda: model.score("a").words)
        entered.wait(30)
        child.start()
        forked.set()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def test_a_model_finds_its_files_after_the_program_changes_folder(trained, monkeypatch):
    shutil.copytree(trained, "run")
    model, expected = nce_lm.load("run"), nce_lm.load("run").evaluate()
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


def test_a_score_has_each_tokens_figure(trained):
    score = nce_lm.load(trained).score("w1 oops\nw2", log_z="exact")
    rows = run_cli("score", "-m", trained, write("w1 oops\nw2"), "--format=surprisal").out
    _, _, words, bits = zip(*map(str.split, rows.splitlines()[1:]), strict=True)
    assert score.words == list(words) == ["w1", "oops", "</s>", "w2", "</s>"]
    assert score.token_log_probs == pytest.approx(-math.log(2) * np.array(bits, float), abs=1e-5)
    assert dataclasses.astuple(score)[:3] == (sum(score.token_log_probs), 5, 1)


def test_learnt_is_the_default_where_there_is_a_head_but_not_for_surprisal(sample_run):
    def printed(run, *options):
        return run_cli("score", "-m", run, SAMPLE, *options).succeeded().out

    run, old = shutil.copytree(sample_run(), Path("run")), STORED / "v4-counts"
    assert printed(run) == printed(run, "--log-z=learnt") != printed(run, "--log-z=exact")
    assert printed(run, "--format=surprisal") == printed(run, "--format=surprisal", "--log-z=exact")
    assert "a line's perplexity is off by" in run_cli("info", "-m", run).out
    assert printed(old) == printed(old, "--log-z=exact")
    run_cli("score", "-m", old, SAMPLE, "--log-z=learnt").refused(2, "`nce-lm export` fits one")
    nce_lm.load(old).export("old.ncelm")
    assert printed("old.ncelm") == printed("old.ncelm", "--log-z=learnt")
    (run / "log-z.safetensors").unlink()
    run_cli("score", "-m", run, SAMPLE).refused(1, "log-z.safetensors is missing")
