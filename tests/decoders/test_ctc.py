"""`PyctcdecodeLM` and `FlashlightLM`, inside the real decoders."""

import math
import multiprocessing
import pickle
import subprocess
import sys
from unittest import mock

import numpy as np
import pyctcdecode
import pytest
from flashlight.lib.text import decoder as flashlight
from flashlight.lib.text.dictionary import Dictionary, create_word_dict, load_words
from helpers import write

import nce_lm
from nce_lm import kenlm
from nce_lm.decoders import FlashlightLM, PyctcdecodeLM

LINE = "the keeper of the lighthouse wakes before the sun"
LABELS = ["", " ", *"abcdefghijklmnopqrstuvwxyz"]
BLANK = LABELS.index("")
SPACE = LABELS.index(" ")


@pytest.fixture
def run(sample_run):
    return sample_run("--min-count=1")


def misheard_frames():
    """Return a recogniser's log-probabilities for `LINE`, as [frames, labels].

    Each character has one frame, and then a blank one. "of" sounds more like "on", and "wakes" more
    like "waves".
    """
    frames = np.full((2 * len(LINE), len(LABELS)), 1e-4, np.float32)
    for position, character in enumerate(LINE):
        frames[2 * position, LABELS.index(character)] = 1
        frames[2 * position + 1, BLANK] = 1
    frames[2 * LINE.index("f the"), LABELS.index("n")] = 1.5
    frames[2 * LINE.index("kes"), LABELS.index("v")] = 1.5
    return np.log(frames / frames.sum(1, keepdims=True))


@pytest.mark.parametrize("in_decoders_case", [str.lower, str.upper])
def test_pyctcdecode_mends_what_was_misheard(in_decoders_case, run):
    alphabet = pyctcdecode.Alphabet.build_alphabet([in_decoders_case(label) for label in LABELS])
    frames = misheard_frames()
    truth = in_decoders_case(LINE)
    assert pyctcdecode.BeamSearchDecoderCTC(alphabet).decode(frames) != truth

    lm = PyctcdecodeLM(nce_lm.load(run), alpha=0.5, beta=1.5)
    decoder = pyctcdecode.BeamSearchDecoderCTC(alphabet, pickle.loads(pickle.dumps(lm)))
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert decoder.decode_batch(pool, [frames, frames], beam_width=8) == [truth, truth]

    decoder.reset_params(alpha=0.0, beta=0.0, unk_score_offset=0.0)
    assert decoder.decode(frames) != truth


def test_pyctcdecode_scores_an_unfinished_word_as_its_own_class_would(run):
    ours = PyctcdecodeLM(kenlm.Model(run))
    theirs = pyctcdecode.LanguageModel(kenlm.Model(run), nce_lm.load(run).tokens)
    for prefix in ("kee", "keeper", "keepers", "xylophones"):
        assert ours.score_partial_token(prefix) == pytest.approx(theirs.score_partial_token(prefix))


def test_pyctcdecode_weights_the_score_and_adds_the_bonus_and_the_penalty(run):
    lm = PyctcdecodeLM(kenlm.Model(run))
    first_score, state = lm.score(lm.get_start_state(), "the")
    last_score, _ = lm.score(state, "oops", is_last_word=True)
    default_alpha, default_beta = 0.5, 1.5
    unknown_word_penalty = 10 * math.log(10)
    log_prob = nce_lm.load(run).score("the oops").log_prob
    expected = default_alpha * (log_prob - unknown_word_penalty) + 2 * default_beta
    assert first_score + last_score == pytest.approx(expected)


def test_pyctcdecode_refuses_a_files_name_as_its_unigrams(run):
    with pytest.raises(nce_lm.NceLmError, match="list of words"):
        PyctcdecodeLM(run, unigrams="words.txt")


@pytest.mark.parametrize("word", ["keeper", "sea", "oops", "unlisted"])
def test_pyctcdecode_penalises_a_word_that_the_list_or_the_model_lacks(word, run):
    unigrams = ["keeper", "oops"]
    ours = PyctcdecodeLM(run, unigrams=unigrams)
    theirs = pyctcdecode.LanguageModel(kenlm.Model(run), unigrams)
    with mock.patch("pyctcdecode.language_model.kenlm", kenlm):
        expected, _ = theirs.score(theirs.get_start_state(), word)
    score, _ = ours.score(ours.get_start_state(), word)
    assert score == pytest.approx(expected, rel=1e-5)
    assert ours.score_partial_token(word[:2]) == theirs.score_partial_token(word[:2])


def test_flashlight_numbers_a_lexicons_words_as_torchaudio_does(run):
    words = ["the", "keeper", "sea", "sun", "lighthouse"]
    lexicon = write("".join(f"{word} {' '.join(word)} |\n" for word in words), "lexicon.txt")
    lm = FlashlightLM(run, lexicon)
    torchaudio_dictionary = create_word_dict(load_words(str(lexicon)))
    model = kenlm.Model(run)
    for word in words:
        _, score = lm.score(lm.start(False), torchaudio_dictionary.get_index(word))
        assert score == pytest.approx(model.score(word, eos=False), rel=1e-4)


def test_flashlight_refuses_a_plain_list_of_words(run):
    with pytest.raises(nce_lm.NceLmError, match="lexicon"):
        FlashlightLM(run, ["the", "keeper", "sea", "sun", "lighthouse"])


def make_flashlight_decoder(lm, words):
    """Return a decoder for those words. Its dictionary must have them in order, and then <unk>."""
    trie = flashlight.Trie(len(LABELS), SPACE)
    start = lm.start(False)
    for index, word in enumerate(words):
        spelling = [LABELS.index(letter) for letter in word] + [SPACE]
        _, score = lm.score(start, index)
        trie.insert(spelling, index, score)
    trie.smear(flashlight.SmearingMode.MAX)
    options = flashlight.LexiconDecoderOptions(
        beam_size=20,
        beam_size_token=len(LABELS),
        beam_threshold=30,
        lm_weight=1.0,
        word_score=0,
        unk_score=-math.inf,
        sil_score=0,
        log_add=False,
        criterion_type=flashlight.CriterionType.CTC,
    )
    unk_index = len(words)
    return flashlight.LexiconDecoder(options, trie, lm, SPACE, BLANK, unk_index, [], False)


def test_flashlight_mends_what_was_misheard_and_lets_go_of_its_states(run):
    model = nce_lm.load(run)
    words = [word for word in model.tokens if word.isalpha() and word.isascii()]
    lm = FlashlightLM(model, Dictionary([*words, "<unk>"]))
    decoder = make_flashlight_decoder(lm, words)
    # The decoder needs a space after the last word too.
    space_frame = 2 * LINE.index(" ")
    frames = misheard_frames()
    frames = np.vstack([frames, frames[space_frame : space_frame + 2]])
    num_states = []
    for _ in range(2):
        best = decoder.decode(frames.ctypes.data, *frames.shape)[0]
        assert " ".join(words[index] for index in best.words if index >= 0) == LINE
        assert best.lmScore == pytest.approx(model.score(LINE).log10_prob, abs=1e-3)
        num_states.append(len(lm._thread_local.states))
    assert num_states[1] < 1.5 * num_states[0]


def test_a_decoder_that_is_not_installed_is_named_and_torch_is_not_imported(run):
    script = f"""
import sys
sys.modules["pyctcdecode"] = None  # This makes its import fail.
from nce_lm import NceLmError, decoders, kenlm
assert len(list(kenlm.Model({str(run)!r}).full_scores("the sea"))) == 3
try:
    decoders.PyctcdecodeLM({str(run)!r})
except NceLmError as error:
    print(error, "torch" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.endswith("`pip install pyctcdecode`. False\n")
