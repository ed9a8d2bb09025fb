"""One loaded model can be used from many threads and from forked processes at once."""

import multiprocessing
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import SAMPLE

import nce_lm

# Python warns of a fork in a process that has threads, which is just what is tested here.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def with_details(scores):
    """Return each score with the fields that comparing scores leaves out."""
    return [(score, score.words, score.token_log_probs) for score in scores]


@pytest.mark.parametrize("options", [(), ("--lowercase",), ("--tokenizer=bpe",)])
def test_a_model_gives_one_answer_in_any_thread_or_process(options, sample_run, monkeypatch):
    shutil.copytree(sample_run(*options), "run")
    model = nce_lm.load("run", device="cpu")
    lines = SAMPLE.read_text().splitlines(keepends=True)
    lines += ["", " <s> ÉTÉ\t a\x00b </s>", "two\nlines", "the lamp " * 3000]
    expected = model.score(lines)

    # A pickle says only where the model is, and must find it from another working folder.
    assert len(pickle.dumps(model)) < 500
    monkeypatch.chdir("/")
    with ThreadPoolExecutor(4) as threads:
        by_threads = threads.map(model.score, lines * 3)
        with multiprocessing.get_context("fork").Pool(2) as processes:
            by_processes = processes.map(model.score, lines)
    assert with_details(by_processes) == with_details(expected)
    assert with_details(list(by_threads)[-len(lines) :]) == with_details(expected)


def test_a_fork_does_not_wait_for_another_threads_work(trained, monkeypatch):
    """The child would hang if it inherited a lock that the other thread held at the fork."""
    model = nce_lm.load(trained)
    thread_is_inside = threading.Event()
    has_forked = threading.Event()

    def block_unless_in_main_thread(*_):
        if threading.current_thread() is not threading.main_thread():
            thread_is_inside.set()
            has_forked.wait()
        return ["word"]

    def read_words():
        return model.score("a").words

    monkeypatch.setattr("nce_lm.api.scores.iterate_tokens", block_unless_in_main_thread)
    child = multiprocessing.get_context("fork").Process(target=read_words)
    with ThreadPoolExecutor(1) as threads:
        threads.submit(read_words)
        thread_is_inside.wait(30)
        child.start()
        has_forked.set()
    child.join(30)
    child.kill()
    assert child.exitcode == 0
