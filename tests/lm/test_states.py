"""Scoring a word at a time: states, fragments, the next words, and surprisal by word."""

import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import NamedTuple

import numpy as np
import pytest
from helpers import ROOT, SAMPLE, run_cli, walked, write

import nce_lm

LINES = [
    *SAMPLE.read_text().splitlines()[:3],
    "The zwölf <unk> lamp's € <s> lit Zq-7 o'zz",
    "the",
    "",
]
TRAINING_OPTIONS = [
    (),
    ("--arch=gru",),
    ("--arch=log-bilinear",),
    ("--tokenizer=bpe",),
    ("--tokenizer=char",),
]
STORED_MODELS = ["v2-transformer", "v3-lstm", "v4-counts", "exported-v5.ncelm"]


@pytest.fixture(params=[*TRAINING_OPTIONS, *STORED_MODELS], ids=str)
def model(request, sample_run):
    if request.param in STORED_MODELS:
        return nce_lm.load(ROOT / "tests/stored" / request.param, device="cpu")
    return nce_lm.load(sample_run(*request.param), device="cpu")


class WordRow(NamedTuple):
    """A row of the table of surprisal by word."""

    sentence_id: int
    position: int
    word: str
    surprisal: float  # In bits.
    is_oov: bool

    @property
    def probability(self):
        return 2**-self.surprisal


def surprisal_by_word(run, path, *options):
    outcome = run_cli("score", "-m", run, path, "--format", "surprisal", "--by", "word", *options)
    header, *lines = outcome.succeeded().out.splitlines()
    assert header.split("\t") == ["sentence_id", "token_id", "token", "surprisal", "oov"]
    rows = []
    for line in lines:
        sentence_id, position, word, surprisal, oov = line.split("\t")
        rows.append(WordRow(int(sentence_id), int(position), word, float(surprisal), oov == "1"))
    return rows


# States


def test_words_add_up_to_the_line(model):
    for line, bos in product(LINES, (True, False)):
        log_probs = walked(model, line, bos)
        whole = model.score(line, bos=bos)
        assert sum(log_probs) == pytest.approx(whole.log_prob, abs=1e-4)

        open_ended = model.score(line, bos=bos, eos=False)
        assert open_ended.log_prob == pytest.approx(sum(log_probs[:-1]), abs=1e-4)
        assert open_ended.token_log_probs == whole.token_log_probs[:-1]
        assert open_ended.words == whole.words[:-1]
        assert open_ended.tokens == whole.tokens - 1


def test_the_next_tokens_sum_to_one_and_agree_with_an_exact_score(model):
    line = "the keeper of the"
    tokens = [*model._backend.model.tokenizer.split(line), "</s>"]
    ids = [model.tokens.index(token) for token in tokens]
    states = [model.start()]
    for token_id in ids[:-1]:
        _, state = model.advance(states[-1], token_id)
        states.append(state)

    log_probs = model.next_log_probs([*states, model.start(bos=False)])
    assert log_probs.dtype == np.float32
    assert log_probs.shape == (len(ids) + 1, len(model.tokens))
    assert np.exp(log_probs).sum(1) == pytest.approx(1, abs=1e-5)
    exact = model.score(line, log_z="exact").token_log_probs
    assert log_probs[range(len(ids)), ids] == pytest.approx(exact, abs=1e-4)
    assert model.next_log_probs(states[2:3]) == pytest.approx(log_probs[2:3], abs=1e-5)
    assert model.next_log_probs([]).shape == (0, len(model.tokens))


def test_an_id_outside_the_vocabulary_is_refused(model):
    for token_id in (-1, len(model.tokens)):
        with pytest.raises(nce_lm.NceLmError, match="no token"):
            model.advance(model.start(), token_id)


def test_a_state_is_a_value(model):
    start = model.start()
    log_prob, after_the = model.advance(start, "the")
    log_prob_again, after_the_again = model.advance(start, "the")
    _, after_keeper = model.advance(start, "keeper")
    assert (log_prob, after_the) == (log_prob_again, after_the_again)
    assert len({start, after_the, after_the_again, after_keeper}) == 3

    _, after_end = model.advance(after_the, "</s>")
    assert after_end == start
    unpickled = pickle.loads(pickle.dumps(after_the))
    assert model.advance(unpickled, "sea") == model.advance(after_the, "sea")


def test_a_state_belongs_to_its_model(model, trained):
    for foreign_state in (nce_lm.load(trained).start(), None, b""):
        with pytest.raises(nce_lm.NceLmError, match="not a state of this model"):
            model.advance(foreign_state, "the")
    with pytest.raises(nce_lm.NceLmError, match="state"):
        model.next_log_probs([3])


def test_a_step_does_not_depend_on_the_step_before(sample_run):
    model = nce_lm.load(sample_run())
    words = SAMPLE.read_text().replace("\n", " oops </s> ").split()[:400]
    results = {}
    state = model.start()
    for word in words:
        log_prob, next_state = model.advance(state, word)
        results[state, word] = (log_prob, next_state)
        state = next_state
    # Take the same steps again, in the alphabetical order of their words.
    for state, word in sorted(results, key=lambda step: step[1]):
        assert model.advance(state, word) == results[state, word]


def test_threads_can_step_at_once(trained, chain):
    model = nce_lm.load(trained)
    lines = chain.text(200, 3).splitlines()
    with ThreadPoolExecutor(4) as pool:
        log_probs = list(pool.map(lambda line: walked(model, line), lines))
    assert log_probs == [score.token_log_probs for score in model.score(lines)]


# Fragments


def test_a_fragments_first_word_is_scored_by_its_frequency(trained):
    model = nce_lm.load(trained)
    rows = [line.split("\t") for line in (trained / "vocabulary.tsv").read_text().splitlines()]
    total = sum(int(count) for _, count in rows)
    for word, count in rows[:-1]:
        log_prob, _ = model.advance(model.start(bos=False), word)
        assert log_prob == pytest.approx(math.log(int(count) / total), abs=1e-3)


def test_the_command_scores_fragments(trained):
    model = nce_lm.load(trained)
    lines = ["w1 w2 oops", "", "w3"]
    command = ["score", "-m", trained, write("\n".join(lines) + "\n"), "--no-bos", "--no-eos"]
    expected = [sum(walked(model, line, bos=False)[:-1]) / math.log(10) for line in lines]
    printed = [float(figure) for figure in run_cli(*command).out.split()]
    assert printed == pytest.approx(expected, abs=1e-5)

    empty_lines_record = run_cli(*command, "--format=jsonl").out.splitlines()[1]
    assert '"perplexity": 1.0, "tokens": 0' in empty_lines_record
    assert "Tokens:\t4" in run_cli(*command, "--format", "kenlm").out
    assert "</s>" not in run_cli(*command, "--format", "surprisal").succeeded().out
    run_cli(*command, "--leave-out").refused(2, "whole lines")


# The next words


def test_next_words_are_the_likeliest_with_their_exact_probabilities(model):
    prefix = "the keeper of"
    best = model.next_words(prefix, count=5)
    best_probabilities = [probability for _, probability in best]
    assert best_probabilities == sorted(best_probabilities, reverse=True)
    if model._backend.model.tokenizer.has_word_tokens:
        assert_best_of_vocabulary(model, prefix, best)
    else:
        assert_same_as_surprisal(model, prefix, best)


def line_ending_in(prefix, word):
    return f"{prefix} " if word == "</s>" else f"{prefix} {word}"


def assert_best_of_vocabulary(model, prefix, best):
    num_prefix_tokens = len(model._backend.model.tokenizer.split(prefix))
    exact = {}
    for word in model.tokens:
        score = model.score(line_ending_in(prefix, word), log_z="exact", eos=word == "</s>")
        exact[word] = math.exp(sum(score.token_log_probs[num_prefix_tokens:]))
    assert dict(best) == pytest.approx({word: exact[word] for word, _ in best}, rel=1e-4)
    _, fifth_probability = best[-1]
    assert fifth_probability == pytest.approx(sorted(exact.values())[-5], rel=1e-4)


def assert_same_as_surprisal(model, prefix, best):
    path = write("".join(f"{line_ending_in(prefix, word)}\n" for word, _ in best))
    rows = surprisal_by_word(model.path, path, "--log-z", "exact")
    position = len(prefix.split()) + 1
    next_word_rows = [row for row in rows if row.position == position]
    assert best == [(row.word, pytest.approx(row.probability, rel=1e-3)) for row in next_word_rows]


def test_a_word_of_characters_includes_the_probability_that_it_ends():
    model = nce_lm.train(
        sentences=["ab ab abc", "ab abc b"] * 200,
        valid=write("ab ab abc\n"),
        settings={"text.tokenizer": "char", "model.dim": 8, "train.repeats": "keep"},
    )

    def probability(text, eos=False):
        return math.exp(model.score(text, log_z="exact", eos=eos).log_prob)

    def probability_with_word_end(text):
        """A word is ended by the end of the line, by a space (▁), or by <unk>."""
        return probability(text, eos=True) + probability(f"{text}▁") + probability(f"{text}<unk>")

    def probability_after_ab(word):
        return probability_with_word_end(f"ab {word}") / probability_with_word_end("ab")

    words = []
    for length in (1, 2, 3):
        words += map("".join, product("abc", repeat=length))
    best_words = sorted(words, key=probability_after_ab)[-2:]
    assert set(best_words) == {"ab", "abc"}
    expected = {word: probability_after_ab(word) for word in best_words}
    assert dict(model.next_words("ab", count=2)) == pytest.approx(expected, rel=1e-3)


# Surprisal by word


@pytest.mark.parametrize("tokenizer", ["bpe", "char", "words", "whitespace"])
@pytest.mark.parametrize("bos", [True, False])
def test_a_lines_words_add_up_to_its_surprisal(tokenizer, bos, sample_run):
    run = sample_run(f"--tokenizer={tokenizer}")
    model = nce_lm.load(run)
    lines = LINES[2:]
    path = write("\n".join(lines) + "\n")
    options = [] if bos else ["--no-bos"]
    all_rows = surprisal_by_word(run, path, "--log-z", "learnt", *options)
    for sentence_id, line in enumerate(lines, 1):
        rows = [row for row in all_rows if row.sentence_id == sentence_id]
        words = [*line.split(), "</s>"]
        assert [row.word for row in rows] == words
        expected_oov = [word not in model and word != "<unk>" for word in words]
        assert [row.is_oov for row in rows] == expected_oov

        log_probs = [-row.surprisal * math.log(2) for row in rows]
        step_log_probs = walked(model, line, bos)
        assert sum(log_probs) == pytest.approx(sum(step_log_probs), abs=1e-4)
        if tokenizer in ("words", "whitespace"):
            assert log_probs == pytest.approx(step_log_probs, abs=1e-5)
    run_cli("score", "-m", run, path, "--by", "word").refused(2, "--format surprisal")


@pytest.mark.parametrize("tokenizer", ["auto", "char"])
def test_in_a_script_without_spaces_each_token_is_a_word(tokenizer):
    places = ["中华人民", "北京", "上海人民"]
    institutions = ["共和国", "政府", "银行 GDP"]
    verbs = ["成立了。", "宣布。"]
    sentences = ["".join(parts) for parts in product(places, institutions, verbs)] * 30
    settings = {
        "text.tokenizer": tokenizer,
        "model.dim": 16,
        "train.repeats": "keep",
        "vocabulary.max_size": 300,
        "train.epochs": 20,
    }
    model = nce_lm.train(sentences=sentences, valid=write("北京政府宣布。"), settings=settings)

    first_tokens = model.score("中华人民政府宣布。").words[:2]
    prefix = "".join(first_tokens).lstrip("▁")
    (word, probability), *others = model.next_words(prefix, count=3)
    assert word not in dict(others)
    matching_lines = [line for line in sentences if line.startswith(prefix + word)]
    assert matching_lines

    line = matching_lines[0]
    path = write(f"{line}\n上海人民银行 GDP宣布。\n")
    rows = surprisal_by_word(model.path, path, "--log-z", "exact")
    words = [row.word for row in rows]
    assert "".join(words) == f"{line}</s>上海人民银行GDP宣布。</s>"
    assert "GDP" in words
    assert len(words) > 6
    assert rows[words.index(word)].probability == pytest.approx(probability, rel=1e-3)
