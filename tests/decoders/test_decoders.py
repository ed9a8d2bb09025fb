"""`nce_lm.kenlm` beside the real module, and the models inside the real decoders."""

import copy
import math
import multiprocessing
import pickle
import subprocess
import sys
from unittest import mock

import kenlm as real
import numpy as np
import pytest
from flashlight.lib.text import decoder as flashlight
from flashlight.lib.text.dictionary import Dictionary, create_word_dict, load_words
from helpers import SAMPLE, write
from pyctcdecode import Alphabet, BeamSearchDecoderCTC, LanguageModel

import nce_lm
from nce_lm import kenlm
from nce_lm.decoders import FlashlightLM, PyctcdecodeLM

LINE = "the keeper of the lighthouse wakes before the sun"
LABELS = ["", " ", *"abcdefghijklmnopqrstuvwxyz"]


@pytest.fixture
def run(sample_run):
    return sample_run("--min-count=1")


def heard():
    """Log-probabilities for `LINE`, by which two of its letters sound more like others."""
    frames = np.full((2 * len(LINE), len(LABELS)), 1e-4, np.float32)
    frames[range(0, len(frames), 2), [LABELS.index(letter) for letter in LINE]] = 1
    frames[1::2, 0] = 1
    frames[2 * LINE.index("of") + 2, LABELS.index("n")] = 1.5
    frames[2 * LINE.index("kes"), LABELS.index("v")] = 1.5
    return np.log(frames / frames.sum(1, keepdims=True))


def test_it_has_every_name_of_the_real_module(run):
    model = kenlm.Model(run, kenlm.Config())
    pairs = [(kenlm, real), (model, real.Model), (kenlm.Config(), real.Config)]
    for ours, theirs in [*pairs, (kenlm.LoadMethod, real.LoadMethod)]:
        assert [x for x in dir(theirs) if x[0] != "_" and x != "os" and not hasattr(ours, x)] == []
    assert (model.order, model.path) == (5, bytes(run))
    assert pickle.loads(pickle.dumps(model)).score(LINE) == model.score(LINE)
    with pytest.raises(OSError, match="nowhere"):
        kenlm.Model("nowhere")


@pytest.mark.parametrize("bos", [True, False])
@pytest.mark.parametrize("eos", [True, False])
def test_its_calls_agree_with_each_other_and_with_the_model(bos, eos, run):
    model, line = kenlm.LanguageModel(str(run)), "the keeper of the sea wakes oops <unk> sun"
    expected = nce_lm.load(run).score(line, bos=bos, eos=eos).token_log_probs
    full = list(model.full_scores(line.encode(), bos, eos))
    assert [x[0] * math.log(10) for x in full] == pytest.approx(expected)
    assert model.score(line.replace(" ", "\n\t", 1), bos, eos) == pytest.approx(
        sum(x[0] for x in full)
    )
    assert [x[2] for x in full] == [False] * 6 + [True, True, False] + [False] * eos
    state, out = kenlm.State(), kenlm.State()
    (model.BeginSentenceWrite if bos else model.NullContextWrite)(state)
    for word, figures in zip([*line.split(), "</s>"], full, strict=False):
        kept = copy.copy(state)
        answer = model.BaseFullScore(state, word, out)
        assert (answer.log_prob, answer.ngram_length, answer.oov) == figures
        assert model.BaseScore(state, word, state) == figures[0]
        assert (state, hash(state)) == (out, hash(out))
        assert kept != state
    assert model.perplexity(line) == pytest.approx(nce_lm.load(run).score(line).perplexity)


def test_marks_that_are_spelt_out_count_once_and_states_can_be_sorted(run):
    model, marked = kenlm.Model(run), f"<s> {LINE} </s>"
    assert model.score(marked) == model.score(marked, False, False) == model.score(LINE)
    assert [*model.full_scores(marked)] == [*model.full_scores(LINE)]
    assert model.perplexity(marked) == model.perplexity(LINE)
    model.BeginSentenceWrite(start := kenlm.State())
    assert sorted([start, kenlm.State()]) == sorted([kenlm.State(), start])


@pytest.mark.parametrize("line", ["the </s> sea", "the <s> sea", "<s> <s> the </s> </s>", "a</s>"])
@pytest.mark.parametrize("tokenizer", ["whitespace", "bpe"])
def test_a_mark_inside_a_sentence_is_the_same_to_every_call(line, tokenizer, sample_run):
    model = kenlm.Model(sample_run(f"--tokenizer={tokenizer}"))
    assert sum(x[0] for x in model.full_scores(line)) == pytest.approx(model.score(line), abs=1e-4)


def test_the_ngram_that_is_found_is_the_longest_in_the_corpus(run):
    held_out = (run / "valid.txt").read_text().splitlines()
    lines = [x for x in SAMPLE.read_text().splitlines() if x not in held_out]
    corpus = "".join(f" <s> {line} </s> " for line in lines)
    words = f"<s> {LINE} she counts the green book . </s>".split()
    expected = [
        max(n for n in range(1, min(end, 5) + 1) if f" {' '.join(words[end - n : end])} " in corpus)
        for end in range(2, len(words) + 1)
    ]
    assert [x[1] for x in kenlm.Model(run).full_scores(" ".join(words[1:-1]))] == expected
    assert len(set(expected)) > 3


@pytest.mark.parametrize("capitals", [False, True])
def test_pyctcdecode_mends_what_was_misheard(capitals, run):
    case = str.upper if capitals else str
    alphabet = Alphabet.build_alphabet([*map(case, LABELS)])
    lm = pickle.loads(pickle.dumps(PyctcdecodeLM(nce_lm.load(run), alpha=0.5, beta=1.5)))
    assert BeamSearchDecoderCTC(alphabet).decode(heard()) != case(LINE)
    decoder = BeamSearchDecoderCTC(alphabet, lm)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert decoder.decode_batch(pool, [heard()] * 2, beam_width=8) == [case(LINE)] * 2
    decoder.reset_params(alpha=0.0, beta=0.0, unk_score_offset=0.0)
    assert decoder.decode(heard()) != case(LINE)


def test_pyctcdecode_scores_as_its_own_class_would(run):
    words = nce_lm.load(run)._backend.model.vocabulary.words
    ours, theirs = PyctcdecodeLM(kenlm.Model(run)), LanguageModel(kenlm.Model(run), words)
    with pytest.raises(nce_lm.NceLmError, match="list of words"):
        PyctcdecodeLM(run, unigrams="words.txt")
    for start in ("kee", "keeper", "keepers", "xylophones"):
        assert ours.score_partial_token(start) == pytest.approx(theirs.score_partial_token(start))
    model, state = nce_lm.load(run), ours.get_start_state()
    first, state = ours.score(state, "the")
    last, _ = ours.score(state, "oops", is_last_word=True)
    expected = 0.5 * (model.score("the oops").log_prob - 10 * math.log(10)) + 2 * 1.5
    assert first + last == pytest.approx(expected)


@pytest.mark.parametrize("word", ["keeper", "sea", "oops", "unlisted"])
def test_pyctcdecode_penalises_a_listed_word_that_the_model_lacks(word, run):
    listed = ["keeper", "oops"]
    ours, theirs = PyctcdecodeLM(run, unigrams=listed), LanguageModel(kenlm.Model(run), listed)
    with mock.patch("pyctcdecode.language_model.kenlm", kenlm):
        expected = theirs.score(theirs.get_start_state(), word)[0]
    assert ours.score(ours.get_start_state(), word)[0] == pytest.approx(expected, 1e-5)
    assert ours.score_partial_token(word[:2]) == theirs.score_partial_token(word[:2])


def test_flashlight_numbers_a_lexicons_words_as_torchaudio_does(run):
    words = ["the", "keeper", "sea", "sun", "lighthouse"]
    lexicon = write("".join(f"{x} {' '.join(x)} |\n" for x in words), "lexicon.txt")
    lm, theirs = FlashlightLM(run, lexicon), create_word_dict(load_words(str(lexicon)))
    found = [lm.score(lm.start(False), theirs.get_index(x))[1] for x in words]
    assert found == pytest.approx([kenlm.Model(run).score(x, eos=False) for x in words], 1e-4)
    with pytest.raises(nce_lm.NceLmError, match="lexicon"):
        FlashlightLM(run, words)


def test_flashlight_mends_what_was_misheard_and_lets_go_of_its_states(run):
    model = nce_lm.load(run)
    words = [x for x in model._backend.model.vocabulary.words if x.isalpha() and x.isascii()]
    dictionary, trie = Dictionary([*words, "<unk>"]), flashlight.Trie(len(LABELS), 1)
    lm = FlashlightLM(model, dictionary)
    start = lm.start(False)
    for index, word in enumerate(words):
        trie.insert([*map(LABELS.index, word), 1], index, lm.score(start, index)[1])
    trie.smear(flashlight.SmearingMode.MAX)
    options = flashlight.LexiconDecoderOptions(
        20, len(LABELS), 30, 1.0, 0, -math.inf, 0, False, flashlight.CriterionType.CTC
    )
    decoder = flashlight.LexiconDecoder(options, trie, lm, 1, 0, len(words), [], False)
    frames, sizes = np.vstack([heard(), heard()[6:8]]), []  # with a space after the last word
    for _ in range(2):
        best = decoder.decode(frames.ctypes.data, *frames.shape)[0]
        assert " ".join(words[index] for index in best.words if index >= 0) == LINE
        assert best.lmScore == pytest.approx(model.score(LINE).log10_prob, abs=1e-3)
        sizes.append(len(lm._local.known))
    assert sizes[1] < 1.5 * sizes[0]


def test_a_decoder_that_is_not_installed_is_named_and_torch_is_not_imported(run):
    script = f"""
import sys
sys.modules["pyctcdecode"] = None
from nce_lm import NceLmError, decoders, kenlm
assert len(list(kenlm.Model({str(run)!r}).full_scores("the sea"))) == 3
try:
    decoders.PyctcdecodeLM({str(run)!r})
except NceLmError as error:
    print(error, "torch" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.endswith("`pip install pyctcdecode`. False\n")
