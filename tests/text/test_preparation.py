"""Preparing a corpus: the text that is held out, and the corpus cache."""

import io
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import prepared, words_of, write

from nce_lm.base.errors import NceLmError
from nce_lm.io.documents import CleanText, Span
from nce_lm.io.files import find_sources
from nce_lm.text import building, cache, preparation


def numbered_lines(lengths):
    """Return lines of those many words. Every word is different, and tells its position."""
    numbers = iter(range(10**9))
    return [" ".join(f"w{next(numbers)}" for _ in range(length)) for length in lengths]


@pytest.mark.parametrize(
    ("length", "num_lines"), [(1, 400), (8, 60), (8, 5000), (300, 200), (1500, 150), (60_000, 1)]
)
def test_held_out_text_is_spread_over_the_corpus_and_apart_from_it(length, num_lines):
    rng = random.Random(0)
    text = numbered_lines(rng.randint(1 + length // 2, length) for _ in range(num_lines))
    path = write("\n".join(text) + "\n")
    corpus = prepared(path, hold_out=True)
    held_out = corpus.held_out_path.read_text()
    all_words = path.read_text().split()
    trained = [word for word in words_of(corpus) if word != "</s>"]
    assert sorted(trained + held_out.split()) == sorted(all_words)
    assert not set(held_out.split()) & set(corpus.vocabulary.words)
    assert 0.02 < len(held_out) / path.stat().st_size <= 0.0505
    if length <= 1500:
        assert set(held_out.splitlines()) <= set(text)
    if len(all_words) > 10_000:
        thirds_of_corpus = {int(word[1:]) * 3 // len(all_words) for word in held_out.split()}
        assert len(thirds_of_corpus) == 3


def test_held_out_text_is_capped_and_the_same_for_every_tokenizer_and_seed(monkeypatch):
    monkeypatch.setattr(building, "MAX_HELD_OUT_BYTES", 2000)
    path = write("\n".join(numbered_lines([8] * 5000)))
    held_out = prepared(path, hold_out=True).held_out_path.read_bytes()
    assert 1800 < len(held_out) <= 2000
    other = prepared(path, "text.tokenizer=char", "train.seed=5", hold_out=True)
    assert other.held_out_path.read_bytes() == held_out


@pytest.mark.parametrize("size", [334, 400, 5000, 100_000])
def test_holding_out_from_one_line_without_spaces(size):
    line = "".join(chr(0x4E00 + index % 3000) for index in range(size))
    corpus = prepared(write(line), "text.tokenizer=char", hold_out=True)
    held_out = corpus.held_out_path.read_text().replace("\n", "")
    assert held_out
    assert sorted("".join(words_of(corpus)).replace("</s>", "") + held_out) == sorted(line)


@pytest.mark.parametrize("seed", range(10))
def test_a_sample_is_never_empty_or_over_budget_and_loses_nothing(seed):
    rng = random.Random(seed)
    for _ in range(30):
        mean_line_words = rng.choice([1, 10, 500, 9000])
        joiner = rng.choice([" ", "é"])
        words = [f"w{index}" for index in range(rng.choice([300, 3000, 20_000]))]
        endings = ["\n" if rng.random() < 1 / mean_line_words else joiner for _ in words]
        data = "".join(word + ending for word, ending in zip(words, endings, strict=True)).encode()
        data += b"end\n"
        text = CleanText(io.BytesIO(data), [Span(0, len(data))])
        budget = int(len(data) * rng.choice([0.05, 0.5, 0.99]))
        sample = text.sample(budget, rng.randint(1, 1 + budget // 100))
        assert 0 < sample.size <= budget
        assert sample.size + text.without(sample).size == len(data)
        for part in (sample, text.without(sample)):
            lines = b"".join(part.blocks()).decode().splitlines()
            assert all(line and line == line.strip() for line in lines)


@pytest.fixture
def no_settling_time(monkeypatch):
    """Let the cache trust the times of a file that has only just been written."""
    monkeypatch.setattr(cache, "SETTLING_SECONDS", 0)


def forbid(monkeypatch, name):
    """Fail the test if preparation calls the function of that name."""
    monkeypatch.setattr(preparation, name, lambda *_: pytest.fail(f"{name} was called"))


def test_second_run_reads_nothing_and_repeats_the_warnings(no_settling_time, monkeypatch, caplog):
    path = write(b"a b\n\xff\n")
    prepared(path, "input.errors=skip")
    caplog.clear()
    forbid(monkeypatch, "read_clean_text")
    assert words_of(prepared(path, "input.errors=skip", "model.dim=8")) == ["a", "b", "</s>"]
    assert "skipped 1" in caplog.text
    assert os.environ["NCE_LM_CACHE"] in caplog.text


def test_the_same_text_elsewhere_is_not_tokenised_again(monkeypatch):
    prepared(write("a b\n"))
    forbid(monkeypatch, "build_corpus")
    assert words_of(prepared(write("a  b\r\n", "copy.txt"))) == ["a", "b", "</s>"]


def test_a_change_that_keeps_the_size_and_the_time_is_noticed(monkeypatch):
    monkeypatch.setattr(cache, "SETTLING_SECONDS", 0.02)  # longer than a tick of the file clock
    for word in "abab":
        path = write(f"{word}\n")
        os.utime(path, (1, 1))
        assert words_of(prepared(path)) == [word, "</s>"]
        while not cache.make_files_key(find_sources([path])):
            pass
        assert words_of(prepared(path)) == [word, "</s>"]


def test_every_setting_that_matters_is_in_the_key(no_settling_time):
    path = write('{"t": "É, b b", "u": "z"}\n')
    write("b", "list.txt")
    variants = [
        [],
        ["input.field=u"],
        ["input.encoding=latin-1"],
        ["text.tokenizer=words"],
        ["text.lowercase=true"],
        ["text.unk=UNK"],
        ["vocabulary.min_count=2"],
        ["vocabulary.max_size=3"],
        ["vocabulary.file=list.txt"],
    ]
    keys = {prepared(path, "input.field=t", *variant).entry_key for variant in variants}
    write("z", "list.txt")
    keys.add(prepared(path, "input.field=t", *variants[-1]).entry_key)
    assert len(keys) == len(variants) + 1


@pytest.mark.parametrize("damage", ["remove", "truncate", "zero"])
def test_damage_to_any_cached_file_is_repaired(damage, no_settling_time):
    path = write("\n".join(numbered_lines([8] * 100)))
    expected = words_of(prepared(path, hold_out=True))
    files = [file for file in Path("cache").rglob("*") if file.is_file()]
    assert len(files) > 5
    for file in files:
        data = file.read_bytes()
        file.unlink()
        if damage == "truncate":
            file.write_bytes(data[: len(data) // 2])
        elif damage == "zero":
            file.write_bytes(bytes(len(data)))
        assert words_of(prepared(path, hold_out=True)) == expected
        assert file.read_bytes() == data


def test_a_failed_preparation_leaves_nothing(monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(building, "format_json", full_disk)
    with pytest.raises(NceLmError, match="No space left.*NCE_LM_CACHE"):
        prepared(write("a b\n"))
    assert not list(Path("cache").iterdir())


def test_threads_that_prepare_the_same_text_share_one_entry(no_settling_time):
    lines = numbered_lines([8] * 3000)
    path = write("\n".join(lines))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: words_of(prepared(path)), range(4)))
    assert results == [[word for line in lines for word in (*line.split(), "</s>")]] * 4
    assert len([entry for entry in Path("cache").iterdir() if entry.is_dir()]) == 1
