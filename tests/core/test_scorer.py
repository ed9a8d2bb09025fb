"""The core's scores of random models, held against those of the torch model."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
from model_helpers import (
    core_backend,
    torch_backend,
    vocabulary_of,
)
from random_models import (
    END,
    EXACT,
    LEARNT,
    METHODS,
    random_case,
    score_lines,
)

from nce_lm import core
from nce_lm.config.schema import TextConfig
from nce_lm.io.cleaning import clean_string
from nce_lm.lm.backends import core_threads
from nce_lm.text import token_encoder
from nce_lm.text.file_encoder import tokenise_segments
from nce_lm.text.tokenizers import WhitespaceTokenizer


def assert_scores_close(actual, expected, atol):
    for field in ("log_probs", "log_zs", "softmax_posteriors"):
        np.testing.assert_allclose(
            getattr(actual, field), getattr(expected, field), rtol=2e-5, atol=atol, equal_nan=False
        )
    assert actual.longest_ngram_counts.tolist() == expected.longest_ngram_counts.tolist()


@pytest.fixture
def eager_threads(monkeypatch):
    """Make even a short text be divided among all the threads, in small pieces."""
    monkeypatch.setattr(core_threads, "_MIN_WORK", 1)
    monkeypatch.setattr(core_threads, "_MAX_CHUNKS", 1)
    monkeypatch.setattr(token_encoder, "_MIN_BYTES_PER_THREAD", 1)


@pytest.mark.parametrize("seed", range(40))
def test_the_core_gives_what_the_torch_model_gives(seed, eager_threads):
    model, lines = random_case(seed)
    compiled = core_backend(model, threads=1 + seed % 3)
    reference = torch_backend(model)
    for method in METHODS:
        for context in ("line", "stream"):
            actual = score_lines(compiled, lines, method, context)
            expected = score_lines(reference, lines, method, context)
            assert_scores_close(actual, expected, atol=2e-4)


def test_a_long_text_with_a_very_long_line_is_scored_as_torch_scores_it():
    model, lines = random_case(3)
    without_end_marks = [line[:-1] for line in lines]
    long_line = np.append(np.concatenate(without_end_marks * 16), np.int32(END))
    assert len(long_line) > 8192
    assert model.config.model.arch == "lstm"
    lines = [*lines * 12, long_line]
    actual = score_lines(core_backend(model), lines, LEARNT)
    expected = score_lines(torch_backend(model), lines, LEARNT)
    assert_scores_close(actual, expected, atol=5e-4)


@pytest.mark.parametrize("seed", range(40))
def test_int8_stays_near_fp32_and_only_a_learnt_ln_z_takes_it(seed):
    model, lines = random_case(seed)
    int8_backend = core_backend(model, allows_int8=True)
    fp32_backend = core_backend(model)
    can_use_int8 = (
        model.config.model.dim >= 32
        and core.INSTRUCTION_SET != "plain"
        and len(model.log_z_head["offsets"]) < len(model.vocabulary)
    )
    for method in METHODS:
        rounded = score_lines(int8_backend, lines, method).log_probs
        precise = score_lines(fp32_backend, lines, method).log_probs
        assert (rounded != precise).any() == (can_use_int8 and method is LEARNT)
        errors = rounded - precise
        assert abs(errors).mean() < 0.06
        assert abs(errors.mean()) < 0.03


def test_a_narrow_models_ln_z_is_not_rounded_to_int8():
    cases = map(random_case, range(40))
    model, lines = next((model, lines) for model, lines in cases if model.config.model.dim == 48)
    # Every hidden vector is then the projection's bias, which is never rounded.
    model.weights["network.projection.weight"][:] = 0
    head = {"vectors": model.log_z_head["vectors"][:3], "offsets": np.full(3, 9, np.float32)}
    model = replace(model, log_z_head=head)
    with_int8 = score_lines(core_backend(model, allows_int8=True), lines, LEARNT)
    with_fp32 = score_lines(core_backend(model, allows_int8=False), lines, LEARNT)
    assert (with_int8.log_zs == with_fp32.log_zs).all()


def spell_line(line, vocabulary):
    """Return a line of ids as clean text."""
    words = [vocabulary.words[word_id] if word_id >= 0 else "unknown" for word_id in line[:-1]]
    return (" ".join(words) + "\n").encode()


@pytest.mark.parametrize("seed", range(24))
def test_a_lines_score_is_the_same_to_the_bit_wherever_it_stands(seed, eager_threads):
    model, lines = random_case(seed)
    method = METHODS[seed % 4]
    shuffled = [lines[index] for index in np.random.default_rng(0).permutation(len(lines))]
    threaded_backend = core_backend(model, threads=5, allows_int8=True)
    together = score_lines(threaded_backend, shuffled, method).log_probs

    score_alone = core_backend(model, allows_int8=True).short_text_function(method)
    totals = []
    log_prob_bytes = b""
    for line in shuffled:
        total, _, _, line_log_prob_bytes = score_alone(spell_line(line, model.vocabulary))
        totals.append(total)
        log_prob_bytes += line_log_prob_bytes
    assert log_prob_bytes == together.tobytes()
    assert sum(totals) == together.sum()


@pytest.mark.parametrize("seed", range(6))
def test_words_get_the_ids_that_python_gives_them(seed, eager_threads):
    rng = random.Random(seed)
    letters = ["a", "a", "a", "a", "b", "é", "灯", "\x01", "1", "<"]
    word_lengths = [*range(1, 20), 31, 32, 33, 100]
    drawn_words = ["".join(rng.choices(letters, k=rng.choice(word_lengths))) for _ in range(900)]
    words = list(dict.fromkeys(drawn_words))
    vocabulary = vocabulary_of([*words[:200], "</s>", *words[200:400], "<unk>"])

    near_misses = [word[:-1] + "b" for word in words[:200]]
    words += ["</s>", "<s>", "<unk>", "a" * 70_000, *near_misses]
    lines = [" ".join(rng.choices(words, k=rng.choice([0, 1, 5, 600]))) for _ in range(30)]
    text = b"".join(clean_string(line, "") or b"\n" for line in lines)

    tokenizer = WhitespaceTokenizer(TextConfig())
    threads = 1 + seed
    ids = token_encoder.TokenEncoder(tokenizer, vocabulary, threads)(text)
    segments = tokenise_segments(text, tokenizer)
    expected = np.concatenate([vocabulary.encode_for_scoring(tokens) for tokens in segments])
    np.testing.assert_array_equal(ids, expected)


def with_weight(model, name, array):
    return replace(model, weights=model.weights | {name: array})


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_a_weight_that_is_no_number_reaches_the_score(seed):
    model, lines = random_case(seed)
    for name, array in model.weights.items():
        is_quantised = "/" in name
        if array.dtype.kind == "f" and not is_quantised:
            backend = core_backend(with_weight(model, name, array * math.nan))
            assert np.isnan(score_lines(backend, lines, EXACT).log_probs.sum()), name


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_a_weight_of_another_shape_is_refused(seed):
    model, _ = random_case(seed)
    for name, array in model.weights.items():
        if array.size and not name.endswith("scales"):
            with pytest.raises(ValueError):
                core_backend(with_weight(model, name, np.stack([array] * 2)))
