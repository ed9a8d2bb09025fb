"""A word at a time, fragments, and surprisal by word."""

import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
from helpers import ROOT, SAMPLE, run_cli, walked, write

import nce_lm

STORED = ROOT / "tests/stored"
LINES = [*SAMPLE.read_text().splitlines()[:3], "The zwölf <unk> lamp's € <s> lit", "the", ""]
KINDS = [(), ("--arch=gru",), ("--arch=log-bilinear",), ("--tokenizer=bpe",), ("--tokenizer=char",)]


@pytest.fixture(
    params=[*KINDS, "v2-transformer", "v3-lstm", "v4-counts", "exported-v5.ncelm"], ids=str
)
def model(request, sample_run):
    kind = request.param
    return nce_lm.load(STORED / kind if isinstance(kind, str) else sample_run(*kind), device="cpu")


def by_word(run, text, *options):
    outcome = run_cli("score", "-m", run, text, "--format", "surprisal", "--by", "word", *options)
    header, *rows = (line.split("\t") for line in outcome.succeeded().out.splitlines())
    assert header == ["sentence_id", "token_id", "token", "surprisal", "oov"]
    return rows


def test_words_add_up_to_the_line(model):
    for line, bos in product(LINES, (True, False)):
        steps, whole = walked(model, line, bos), model.score(line, bos=bos)
        assert sum(steps) == pytest.approx(whole.log_prob, abs=1e-4)
        open_ended = model.score(line, bos=bos, eos=False)
        assert open_ended.log_prob == pytest.approx(sum(steps[:-1]), abs=1e-4)
        assert open_ended.token_log_probs == whole.token_log_probs[:-1]
        assert (open_ended.words, open_ended.tokens) == (whole.words[:-1], whole.tokens - 1)


def test_the_next_tokens_sum_to_one_and_agree_with_an_exact_score(model):
    ids = [*map(model.tokens.index, model._backend.model.tokenizer.split("the keeper of the")), 0]
    ids[-1], states = model.tokens.index("</s>"), [model.start()]
    for index in ids[:-1]:
        states.append(model.advance(states[-1], index)[1])
    rows = model.next_log_probs([*states, model.start(bos=False)])
    assert (rows.dtype, rows.shape) == (np.float32, (len(ids) + 1, len(model.tokens)))
    assert np.exp(rows).sum(1) == pytest.approx(1, abs=1e-5)
    exact = model.score("the keeper of the", log_z="exact").token_log_probs
    assert rows[range(len(ids)), ids] == pytest.approx(exact, abs=1e-4)
    assert model.next_log_probs(states[2:3]) == pytest.approx(rows[2:3], abs=1e-5)
    assert model.next_log_probs([]).shape == (0, len(model.tokens))
    for wrong in (-1, len(model.tokens)):
        with pytest.raises(nce_lm.NceLmError, match="no token"):
            model.advance(model.start(), wrong)
    with pytest.raises(nce_lm.NceLmError, match="state"):
        model.next_log_probs([3])


def test_next_words_are_the_likeliest_with_their_exact_probabilities(model):
    best = model.next_words("the keeper of", count=5)
    assert [chance for _, chance in best] == sorted((x for _, x in best), reverse=True)
    tokenizer, vocabulary = model._backend.model.tokenizer, model._backend.model.vocabulary
    before = len(tokenizer.split("the keeper of"))

    def exactly(word):
        line = "the keeper of " + word.removesuffix("</s>")
        figures = model.score(line, log_z="exact", eos=word == "</s>").token_log_probs
        return math.exp(sum(figures[before:]))

    if tokenizer.has_word_tokens:
        chances = {word: exactly(word) for word in vocabulary.words}
        assert dict(best) == pytest.approx({x: chances[x] for x, _ in best}, rel=1e-4)
        assert best[-1][1] == pytest.approx(sorted(chances.values())[-5], rel=1e-4)
    else:
        lines = write("".join(f"the keeper of {word.removesuffix('</s>')}\n" for word, _ in best))
        rows = [x for x in by_word(model.path, lines, "--log-z", "exact") if x[1] == "4"]
        assert [(x[2], pytest.approx(2 ** -float(x[3]), rel=1e-3)) for x in rows] == best


def test_whole_words_of_characters_have_the_probability_that_they_end():
    model = nce_lm.train(
        sentences=["ab ab abc", "ab abc b"] * 200,
        valid=write("ab ab abc\n"),
        settings={"text.tokenizer": "char", "model.dim": 8, "train.repeats": "keep"},
    )

    def chance(text, eos):
        return math.exp(model.score(text, log_z="exact", eos=eos).log_prob)

    def ended(text):
        return chance(text, True) + chance(f"{text}▁", False) + chance(f"{text}<unk>", False)

    def whole(word):
        return ended(f"ab {word}") / ended("ab")

    words = ["".join(x) for n in (1, 2, 3) for x in product("abc", repeat=n)]
    expected = {
        word: pytest.approx(whole(word), rel=1e-3) for word in sorted(words, key=whole)[-2:]
    }
    assert dict(model.next_words("ab", count=2)) == expected
    assert set(expected) == {"ab", "abc"}


def test_a_state_is_a_value_and_belongs_to_its_model(model, trained):
    start = model.start()
    first, again = (model.advance(start, "the") for _ in range(2))
    other = model.advance(start, "keeper")
    assert first == again
    assert len({start, first[1], again[1], other[1]}) == 3
    assert model.advance(first[1], "</s>")[1] == start
    assert model.advance(pickle.loads(pickle.dumps(first[1])), "sea") == model.advance(
        first[1], "sea"
    )
    for wrong in (nce_lm.load(trained).start(), None, b""):
        with pytest.raises(nce_lm.NceLmError, match="not a state of this model"):
            model.advance(wrong, "the")


def test_a_step_does_not_depend_on_the_step_before(sample_run):
    model, steps = nce_lm.load(sample_run()), {}
    state = model.start()
    for word in SAMPLE.read_text().replace("\n", " oops </s> ").split()[:400]:
        steps[state, word] = answer = model.advance(state, word)
        state = answer[1]
    for (state, word), answer in sorted(steps.items(), key=lambda x: x[0][1]):
        assert model.advance(state, word) == answer


def test_threads_can_step_at_once(trained, chain):
    model, lines = nce_lm.load(trained), chain.text(200, 3).splitlines()
    with ThreadPoolExecutor(4) as pool:
        stepped = list(pool.map(lambda line: walked(model, line), lines))
    assert stepped == [score.token_log_probs for score in model.score(lines)]


def test_a_fragment_begins_by_the_words_frequencies(trained):
    model = nce_lm.load(trained)
    rows = [line.split("\t") for line in (trained / "vocabulary.tsv").read_text().splitlines()]
    total = sum(int(count) for _, count in rows)
    for word, count in rows[:-1]:
        log_prob = model.advance(model.start(bos=False), word)[0]
        assert log_prob == pytest.approx(math.log(int(count) / total), abs=1e-3)


def test_the_command_scores_fragments(trained):
    model, text = nce_lm.load(trained), write("w1 w2 oops\n\nw3\n")
    options = "score", "-m", trained, text, "--no-bos", "--no-eos"
    expected = [sum(walked(model, x, False)[:-1]) / math.log(10) for x in ("w1 w2 oops", "", "w3")]
    assert np.array(run_cli(*options).out.split(), float) == pytest.approx(expected, abs=1e-5)
    assert (
        '"perplexity": 1.0, "tokens": 0' in run_cli(*options, "--format=jsonl").out.splitlines()[1]
    )
    assert "Tokens:\t4" in run_cli(*options, "--format", "kenlm").out
    assert "</s>" not in run_cli(*options, "--format", "surprisal").succeeded().out
    run_cli(*options, "--leave-out").refused(2, "whole lines")


@pytest.mark.parametrize("kind", ["bpe", "char", "words", "whitespace"])
@pytest.mark.parametrize("bos", [True, False])
def test_a_lines_words_add_up_to_its_surprisal(kind, bos, sample_run):
    run, text = sample_run(f"--tokenizer={kind}"), write("\n".join(LINES[2:]) + "\n")
    rows, model = (
        by_word(run, text, "--log-z", "learnt", *["--no-bos"] * (not bos)),
        nce_lm.load(run),
    )
    for number, line in enumerate(LINES[2:], 1):
        own, words = [x for x in rows if x[0] == str(number)], [*line.split(), "</s>"]
        oov = (word not in model and word != "<unk>" for word in words)
        assert [(x[2], x[4] == "1") for x in own] == [*zip(words, oov, strict=True)]
        nats, steps = [-float(x[3]) * math.log(2) for x in own], walked(model, line, bos)
        assert sum(nats) == pytest.approx(sum(steps), abs=1e-4)
        if kind in ("words", "whitespace"):
            assert nats == pytest.approx(steps, abs=1e-5)
    run_cli("score", "-m", run, text, "--by", "word").refused(2, "--format surprisal")


@pytest.mark.parametrize("kind", ["auto", "char"])
def test_in_a_script_without_spaces_each_token_is_a_word(kind):
    slots = ["中华人民", "北京", "上海人民"], ["共和国", "政府", "银行 GDP"], ["成立了。", "宣布。"]
    sentences = [*map("".join, product(*slots))] * 30
    settings = {"text.tokenizer": kind, "model.dim": 16, "train.repeats": "keep"}
    settings |= {"vocabulary.max_size": 300, "train.epochs": 20}
    model = nce_lm.train(sentences=sentences, valid=write("北京政府宣布。"), settings=settings)
    prefix = "".join(model.score("中华人民政府宣布。").words[:2]).lstrip("▁")
    (word, chance), *others = model.next_words(prefix, count=3)
    assert any(x.startswith(prefix + word) for x in sentences) and word not in dict(others)
    line = next(x for x in sentences if x.startswith(prefix + word))
    rows = by_word(model.path, write(f"{line}\n上海人民银行 GDP宣布。\n"), "--log-z", "exact")
    assert "".join(x[2] for x in rows) == f"{line}</s>上海人民银行GDP宣布。</s>"
    assert "GDP" in [x[2] for x in rows] and len(rows) > 6
    assert next(2 ** -float(x[3]) for x in rows if x[2] == word) == pytest.approx(chance, rel=1e-3)
