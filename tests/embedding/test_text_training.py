"""Text embeddings are learnt from a teacher, from pairs, and from a corpus alone."""

import itertools
import json
import signal
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from embedding_helpers import (
    TEACHER_DIM,
    TOPICS,
    UNSEEN_WORDS,
    make_teacher,
    question_answer_pairs,
    topic_lines,
    topic_words,
    write_pairs,
)
from helpers import CPU, run_cli, settings, write

import nce_lm
from nce_lm.api.strings import pack_clean_texts
from nce_lm.config.schema import Config
from nce_lm.embedding.bags import Bags
from nce_lm.io.files import find_sources
from nce_lm.vectors.text_training import distilling, learner
from nce_lm.vectors.text_training.learner import TableLearner
from nce_lm.vectors.text_training.sampling import read_sample
from nce_lm.vectors.text_training.teacher import Teacher

PAIR_FIELDS = "--field", "question", "--paired-with", "answer"


def train(corpus, *options, out="run"):
    return run_cli("vectors", "train", corpus, *options, "--device", "cpu", "--out", out, "--json")


def teachers_vectors(folder, texts, **options):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), device="cpu")
    return model.encode(texts, normalize_embeddings=True, **options)


def agreement(ours, theirs):
    pairs = np.triu_indices(len(ours), 1)
    return np.corrcoef((ours @ ours.T)[pairs], (theirs @ theirs.T)[pairs])[0, 1]


# The losses


@pytest.mark.parametrize("has_targets", [False, True])
def test_a_step_follows_the_gradient_of_the_documented_loss(has_targets):
    rng = np.random.default_rng(0)
    table = rng.normal(size=(30, 8)).astype(np.float32)
    rows = rng.integers(30, size=(2, 6, 4), dtype=np.int32)
    firsts, seconds = (Bags.from_sizes(np.full(6, 4), side.ravel()) for side in rows)

    weights = torch.tensor(table, requires_grad=True)
    u, v = torch.nn.functional.normalize(weights[torch.from_numpy(rows)].sum(2), dim=-1)
    cross_entropy = torch.nn.CrossEntropyLoss(reduction="sum")
    inertia = 1e8  # so that Adagrad is plain gradient descent
    ours = TableLearner(table.copy(), np.ones(30, bool), inertia)
    if has_targets:
        t = v.detach()
        soft_labels = (t @ t.T / learner._TEMPERATURE).softmax(1)
        loss = cross_entropy(u @ t.T / learner._TEMPERATURE, soft_labels)
        loss += learner._DISTANCE_WEIGHT * (1 - (u * t).sum(1)).sum()
        ours.learn_targets(firsts, t.numpy(), rate=inertia**0.5)
    else:
        scores = u @ v.T / learner._TEMPERATURE
        loss = cross_entropy(scores, torch.arange(6)) + cross_entropy(scores.T, torch.arange(6))
        ours.learn_pairs(firsts, seconds, rate=inertia**0.5)
    loss.backward()
    np.testing.assert_allclose(table - ours.table, weights.grad, atol=1e-3)


# A teacher


@pytest.mark.parametrize(
    ("shape", "prompt"),
    [
        ({"pooling": "cls"}, None),
        ({"prompts": {"query": "q: ", "document": "d x: "}}, "d x: "),
        ({"prompts": {"passage": "p: "}, "include_prompt": False}, "p: "),
    ],
)
def test_a_teacher_has_its_own_pooling_and_prompt(shape, prompt):
    folder = make_teacher(".", **shape)
    texts = ["rivera", "Stonea, cloudb 42 é", *topic_lines(3), " ".join(topic_lines(10))]
    teacher = Teacher(str(folder), CPU)
    bags = teacher.encoder.encode(pack_clean_texts(texts))
    vectors = teacher.embed(bags.keeping(bags.positions_in_bags() < teacher.max_text_tokens))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    np.testing.assert_allclose(vectors, teachers_vectors(folder, texts, prompt=prompt), atol=1e-5)


def test_new_texts_agree_with_the_teacher_as_far_as_the_report_says(teacher, taught_run):
    texts = topic_lines(200, seed=1)
    vectors = nce_lm.load_vectors(taught_run).embed(texts)
    assert (vectors.shape, vectors.dtype) == ((200, TEACHER_DIM), np.float32)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    measured = agreement(vectors, teachers_vectors(teacher, texts))
    valid = run_cli("info", "-m", taught_run, "--verify", "--json").json()["valid"]
    assert measured > 0.85
    assert valid["agreement"] == pytest.approx(measured, abs=0.05)
    assert f"{valid['agreement']:.3f}" in run_cli("info", "-m", taught_run).succeeded().out


def test_words_that_the_corpus_lacks_keep_the_teachers_knowledge(teacher, taught_run):
    ours = nce_lm.load_vectors(taught_run).embed(UNSEEN_WORDS)
    assert agreement(ours, teachers_vectors(teacher, UNSEEN_WORDS)) > 0.6


def test_a_vocabulary_that_there_is_no_time_to_read_is_guessed(teacher, monkeypatch):
    corpus = write("\n".join(topic_lines(300)))
    num_read = 130  # The corpus's own 60 words come first, and the unseen ones last.
    monkeypatch.setattr(
        distilling.TeacherTask, "_is_vocabularys_turn", lambda task, _: not task._num_tokens_read
    )
    read_tokens = distilling.TeacherTask._read_tokens
    monkeypatch.setattr(
        distilling.TeacherTask, "_read_tokens", lambda task, _: read_tokens(task, num_read)
    )
    ours = nce_lm.train_vectors(corpus, teacher=teacher).embed(UNSEEN_WORDS)
    assert agreement(ours, teachers_vectors(teacher, UNSEEN_WORDS)) > 0.5


def test_a_time_limit_that_has_passed_still_gives_a_table(teacher, monkeypatch):
    monkeypatch.setattr(distilling, "_BATCHES_PER_THREAD", 1)
    report = train(
        write("\n".join(topic_lines(3000))), "--teacher", teacher, "--time", "0.01s"
    ).json()
    assert 0 < report["records_trained"] < 1000
    assert nce_lm.load_vectors("run").embed("rivera").any()


@pytest.mark.parametrize("count", [1, 10])
def test_a_corpus_of_a_few_lines_gives_the_teachers_words_with_a_warning(teacher, count):
    outcome = train(write("\n".join(topic_lines(count))), "--teacher", teacher)
    assert outcome.json()["valid"] is None
    assert "learns little" in outcome.err
    texts = topic_lines(100, seed=1)
    assert (
        agreement(nce_lm.load_vectors("run").embed(texts), teachers_vectors(teacher, texts)) > 0.7
    )


@contextmanager
def stopping_in(owner, method, call_number):
    """Send this process SIGTERM during that call of a method, counting from 1."""
    real_method = getattr(owner, method)
    call_numbers = itertools.count(1)

    def signalling(*arguments):
        if next(call_numbers) == call_number:
            signal.raise_signal(signal.SIGTERM)
        return real_method(*arguments)

    with mock.patch.object(owner, method, signalling):
        yield


def test_a_resumed_run_ends_with_the_same_table_and_rereads_nothing(teacher, monkeypatch):
    monkeypatch.setattr(distilling, "_BATCHES_PER_THREAD", 1)
    corpus = write("\n".join(topic_lines(1500)))
    options = "--teacher", teacher, "--threads", 1
    whole = train(corpus, *options, out="whole").json()

    with stopping_in(distilling.TeacherTask, "_read_texts", 2):
        train(corpus, *options, "--resume").refused(143, "--resume")
    run_cli("vectors", "embed", "-m", "run", corpus).refused(1, "has not finished")
    assert "unfinished" in run_cli("info", "-m", "run", "--verify").succeeded().out
    train(write("rivera", "other.txt"), *options, "--resume").refused(1, "corpus has changed")
    with stopping_in(TableLearner, "learn_targets", 7):
        train(corpus, *options, "--resume").refused(143, "--resume")
    with mock.patch.object(Teacher, "embed", side_effect=AssertionError):
        resumed = train(corpus, "--threads", 1, "--resume").json()

    assert resumed["valid"] == whole["valid"]
    assert (nce_lm.load_vectors("run").matrix == nce_lm.load_vectors("whole").matrix).all()
    assert not list(Path("run").glob("training-state*"))
    run_cli("info", "-m", "run", "--verify").succeeded()


def test_a_word_of_one_text_leaves_no_mark_of_its_own(teacher):
    """Its row must be as near to the teacher's knowledge as those of words that no text has."""
    lines = [*topic_lines(500), "rivera unseena unseena stoneb"]
    with_word = nce_lm.train_vectors(sentences=lines, teacher=teacher)
    without = nce_lm.train_vectors(sentences=[*lines[:-1], "rivera stoneb"], teacher=teacher)
    # The tables may be rotated against each other, so compare their rows' products.
    first, second = (
        vectors[UNSEEN_WORDS] @ vectors[UNSEEN_WORDS].T for vectors in (with_word, without)
    )
    changes = np.linalg.norm(first - second, axis=1)
    assert changes[0] < 3 * np.median(changes)


def test_a_secret_is_replaced_before_anything_reads_it():
    lines = [*topic_lines(300), "rivera key x7Kq92LmZp4Rt8Vw1 stoneb"]
    sample = read_sample(find_sources([write("\n".join(lines))]), Config(), 1000, 10**6, threads=1)
    (line,) = [text for text in sample.columns[0] if b"stoneb\n" in text and len(text) == 36]
    assert b"x7Kq92LmZp4Rt8Vw1" not in line
    assert sample.size == 301


def test_the_sample_is_bounded_and_does_not_depend_on_the_order():
    lines = topic_lines(2000)
    config = settings("train.secrets=keep")

    def sample(lines, max_records, max_bytes):
        return read_sample(
            find_sources([write("\n".join(lines))]), config, max_records, max_bytes, 1
        )

    first = sample(lines, 100, 10**6)
    assert (first.size, first.num_records) == (100, 2000)
    assert sample(lines[::-1] * 2, 100, 10**6).checksum() == first.checksum()
    assert list(sample(lines, 100, 10 * len(lines[0])).columns[0]) == first.columns[0][:10]


def test_mistakes_with_a_teacher_are_named(teacher, monkeypatch):
    corpus = write("\n".join(topic_lines(5)))
    train(corpus, "--teacher", "all-MiniLM").refused(1, "not a folder", "hf:all-MiniLM")
    Path("empty").mkdir()
    train(corpus, "--teacher", "empty").refused(1, "cannot load the teacher empty")
    train(write("\n \n", "blank.txt"), "--teacher", teacher).refused(1, "blank.txt is empty")
    train(corpus, "--teacher", teacher, "--dim", 33).refused(2, "32 dimensions")
    train(corpus, "--teacher", teacher, "--window", 3).refused(2, "no use for it")
    train(corpus, "--teacher", teacher, *PAIR_FIELDS).refused(2, "--init-from")
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    train(corpus, "--teacher", teacher).refused(1, "pip install sentence-transformers")
    assert not Path("run").exists()


# Pairs


def precision_at_1(vectors, pairs):
    questions, answers = zip(*pairs, strict=True)
    nearest = (vectors.embed(questions) @ vectors.embed(answers).T).argmax(1)
    return np.mean(
        [sorted(answers[i].split()) == sorted(answers[j].split()) for i, j in enumerate(nearest)]
    )


@pytest.mark.parametrize("start", ["nothing", "a teacher's", "word vectors"])
def test_pairs_teach_which_texts_belong_together(start, taught_run, vector_run):
    earlier = {"nothing": None, "a teacher's": taught_run, "word vectors": vector_run()}[start]
    corpus = write_pairs(question_answer_pairs(3000))
    vectors = nce_lm.train_vectors(
        corpus, field="question", paired_with="answer", init_from=earlier, out="run"
    )
    assert precision_at_1(vectors, question_answer_pairs(50, seed=1)) > 0.7
    valid = json.loads(Path("run/report.json").read_text())["valid"]
    assert valid["precision_at_1_before"] < 0.15 < 0.4 < valid["precision_at_1"]


def test_pairs_are_read_alike_from_every_format():
    import pyarrow as pa
    import pyarrow.parquet as pq

    pairs = question_answer_pairs(100)
    questions, answers = zip(*pairs, strict=True)
    pq.write_table(pa.table({"answer": answers, "question": questions}), "pairs.parquet")
    write("question,answer\r\n" + "".join(f'{q},"{a}"\r\n' for q, a in pairs), "pairs.csv")
    tables = []
    for name in (write_pairs(pairs), "pairs.csv", "pairs.parquet"):
        train(name, *PAIR_FIELDS, "--overwrite").succeeded()
        tables.append(nce_lm.load_vectors("run").matrix)
    assert (tables[0] == tables[1]).all()
    assert (tables[0] == tables[2]).all()


def test_a_run_from_pairs_resumes(taught_run):
    corpus = write_pairs(question_answer_pairs(600))
    options = *PAIR_FIELDS, "--init-from", taught_run
    train(corpus, *options, out="whole").succeeded()
    with stopping_in(TableLearner, "learn_pairs", 9):
        train(corpus, *options, "--resume").refused(143, "--resume")
    train(corpus, *options, "--resume").succeeded()
    assert (nce_lm.load_vectors("run").matrix == nce_lm.load_vectors("whole").matrix).all()


def test_resuming_a_finished_run_removes_the_state_that_a_kill_left():
    corpus = write_pairs(question_answer_pairs(50))
    train(corpus, *PAIR_FIELDS).succeeded()
    state = write("", "run/training-state-4.safetensors")
    train(corpus, *PAIR_FIELDS, "--resume").succeeded()
    assert not state.exists()


@pytest.mark.parametrize("record", ['{"question": "a"}', '{"question": "a", "answer": null}'])
def test_a_record_that_lacks_its_partner_is_refused_or_skipped(record):
    corpus = write(write_pairs(question_answer_pairs(50)).read_text() + f"\n{record}\n", "p.jsonl")
    train(corpus, *PAIR_FIELDS).refused(1, "line 52 has no text in 'answer'", "--errors skip")
    assert train(corpus, *PAIR_FIELDS, "--errors", "skip").json()["records"] == 50


def test_mistakes_with_pairs_are_named():
    corpus = write_pairs([*question_answer_pairs(10), ("a question", " ")])
    train(corpus, *PAIR_FIELDS).refused(
        1, "10 distinct pairs", "left out 1 of the pairs, because one text is blank"
    )
    train(corpus, "--paired-with", "answer").refused(2, "--field")
    train(corpus, "--field", "question", "--paired-with", "reply").refused(
        1, "fields are", "answer"
    )


def test_a_learnt_tokenizer_has_no_subword_of_one_pair():
    pairs = [*question_answer_pairs(200), ("zzqzzq zzqzzq", "zzqzzq")]
    train(write_pairs(pairs), *PAIR_FIELDS, "--set", "train.secrets=keep").succeeded()
    assert "zz" not in Path("run/tokenizer.json").read_text()


# Neither


def test_word_vectors_find_a_text_by_a_few_of_its_words():
    """The texts have the same topic, so only their rarer words tell them apart."""
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abcdefghijklmnop"), 6)) for _ in range(400)]
    frequencies = 1 / np.arange(1, 401)
    texts = [rng.choice(words, 60, p=frequencies / frequencies.sum()).tolist() for _ in range(300)]
    vectors = nce_lm.train_vectors(sentences=texts, settings={"train.epochs": 3})
    found = (vectors.embed([text[:15] for text in texts]) @ vectors.embed(texts).T).argmax(1)
    assert np.mean(found == np.arange(300)) > 0.8


def test_short_texts_of_one_topic_stay_near_though_they_share_no_word():
    vectors = nce_lm.train_vectors(sentences=topic_lines(1000, length=10))
    firsts = vectors.embed([topic_words(topic, "abcdef") for topic in TOPICS])
    seconds = vectors.embed([topic_words(topic, "ghijkl") for topic in TOPICS])
    assert (firsts @ seconds.T).argmax(1).tolist() == list(range(len(TOPICS)))
