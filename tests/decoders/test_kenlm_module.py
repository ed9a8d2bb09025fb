"""`nce_lm.kenlm`, which stands in for the `kenlm` module."""

import copy
import math
import pickle

import kenlm as real_kenlm
import pytest
from helpers import SAMPLE

import nce_lm
from nce_lm import kenlm

LINE = "the keeper of the lighthouse wakes before the sun"
ORDER = 5


@pytest.fixture
def run(sample_run):
    return sample_run("--min-count=1")


def test_it_has_every_name_of_the_real_module(run):
    pairs = [
        (kenlm, real_kenlm),
        (kenlm.Model(run, kenlm.Config()), real_kenlm.Model),
        (kenlm.Config(), real_kenlm.Config),
        (kenlm.LoadMethod, real_kenlm.LoadMethod),
    ]
    for ours, theirs in pairs:
        # The real module has `os` only because it imports it.
        public_names = [name for name in dir(theirs) if not name.startswith("_") and name != "os"]
        assert [name for name in public_names if not hasattr(ours, name)] == []


def test_a_model_has_its_order_and_path_and_can_be_pickled(run):
    model = kenlm.Model(run, kenlm.Config())
    assert model.order == ORDER
    assert model.path == bytes(run)
    assert pickle.loads(pickle.dumps(model)).score(LINE) == model.score(LINE)


def test_a_missing_model_is_an_os_error():
    with pytest.raises(OSError, match="nowhere"):
        kenlm.Model("nowhere")


@pytest.mark.parametrize("bos", [True, False])
@pytest.mark.parametrize("eos", [True, False])
class TestALineWithUnknownWords:
    line = "the keeper of the sea wakes oops <unk> sun"

    def test_its_scores_are_those_of_the_model(self, bos, eos, run):
        model = kenlm.LanguageModel(str(run))
        native_model = nce_lm.load(run)
        log10_probs, _, are_oov = zip(*model.full_scores(self.line.encode(), bos, eos), strict=True)
        expected = native_model.score(self.line, bos=bos, eos=eos).token_log_probs
        assert [log10_prob * math.log(10) for log10_prob in log10_probs] == pytest.approx(expected)

        expected_oov = [word in ("oops", "<unk>") for word in self.line.split()]
        if eos:
            expected_oov.append(False)
        assert list(are_oov) == expected_oov

        with_line_break = self.line.replace(" ", "\n\t", 1)
        assert model.score(with_line_break, bos, eos) == pytest.approx(sum(log10_probs))
        perplexity = native_model.score(self.line).perplexity
        assert model.perplexity(self.line) == pytest.approx(perplexity)

    def test_stepping_through_it_gives_its_full_scores(self, bos, eos, run):
        model = kenlm.LanguageModel(str(run))
        words = self.line.split()
        if eos:
            words.append("</s>")
        state = kenlm.State()
        out_state = kenlm.State()
        if bos:
            model.BeginSentenceWrite(state)
        else:
            model.NullContextWrite(state)
        full_scores = model.full_scores(self.line.encode(), bos, eos)
        for word, (log10_prob, ngram_length, is_oov) in zip(words, full_scores, strict=True):
            state_before = copy.copy(state)
            result = model.BaseFullScore(state, word, out_state)
            assert result.log_prob == log10_prob
            assert result.ngram_length == ngram_length
            assert result.oov == is_oov
            # A state may be advanced in place, which leaves a copy of it alone.
            assert model.BaseScore(state, word, state) == log10_prob
            assert state == out_state
            assert hash(state) == hash(out_state)
            assert state_before != state


def test_line_marks_that_are_written_out_count_once(run):
    model = kenlm.Model(run)
    marked = f"<s> {LINE} </s>"
    assert model.score(marked) == model.score(marked, False, False) == model.score(LINE)
    assert list(model.full_scores(marked)) == list(model.full_scores(LINE))
    assert model.perplexity(marked) == model.perplexity(LINE)


def test_states_can_be_sorted(run):
    start = kenlm.State()
    kenlm.Model(run).BeginSentenceWrite(start)
    assert sorted([start, kenlm.State()]) == sorted([kenlm.State(), start])


@pytest.mark.parametrize("line", ["the </s> sea", "the <s> sea", "<s> <s> the </s> </s>", "a</s>"])
@pytest.mark.parametrize("tokenizer", ["whitespace", "bpe"])
def test_a_mark_inside_a_sentence_is_the_same_to_every_call(line, tokenizer, sample_run):
    model = kenlm.Model(sample_run(f"--tokenizer={tokenizer}"))
    total = sum(log10_prob for log10_prob, _, _ in model.full_scores(line))
    assert total == pytest.approx(model.score(line), abs=1e-4)


def test_the_ngram_length_is_that_of_the_longest_in_the_corpus(run):
    held_out = (run / "valid.txt").read_text().splitlines()
    training_lines = [line for line in SAMPLE.read_text().splitlines() if line not in held_out]
    corpus = "".join(f" <s> {line} </s> " for line in training_lines)

    def longest_ngram_at_end(words):
        lengths = range(1, min(len(words), ORDER) + 1)
        return max(length for length in lengths if f" {' '.join(words[-length:])} " in corpus)

    sentence = f"{LINE} she counts the green book ."
    words = ["<s>", *sentence.split(), "</s>"]
    expected = [longest_ngram_at_end(words[:stop]) for stop in range(2, len(words) + 1)]
    assert [length for _, length, _ in kenlm.Model(run).full_scores(sentence)] == expected
    assert len(set(expected)) > 3
