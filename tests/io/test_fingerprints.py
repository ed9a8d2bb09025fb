"""A file is recognised by a fingerprint that says next to nothing about any one of its lines."""

import gzip
import json

import pytest
from helpers import write

from nce_lm.config.schema import InputConfig
from nce_lm.io.files import find_sources
from nce_lm.io.fingerprints import FingerprintMatcher, make_fingerprints


def numbered_lines(numbers):
    return "".join(f"line {number}\n" for number in numbers)


def fingerprints(*paths, **input_settings):
    config = InputConfig(**input_settings)
    return make_fingerprints(find_sources(paths), config, remove_invisibles=bytes)


def is_found(wanted, text, lines_in_batch=10_000):
    recogniser = FingerprintMatcher(wanted)
    lines = text.encode().splitlines(keepends=True)
    starts = range(0, len(lines), lines_in_batch)
    batches = (b"".join(lines[start : start + lines_in_batch]) for start in starts)
    return any(recogniser.finds_file_in(batch) for batch in batches)


@pytest.mark.parametrize("count", [64, 400, 3000])
@pytest.mark.parametrize("lines_in_batch", [7, 10_000])
def test_a_file_is_found_among_other_text(count, lines_in_batch):
    training_text = numbered_lines(range(count))
    other = numbered_lines(range(5000, 5333))
    wanted = fingerprints(write(training_text))
    assert is_found(wanted, other + training_text + other, lines_in_batch)
    assert not is_found(wanted, numbered_lines(range(count, 2 * count + 2000)), lines_in_batch)


def test_the_form_of_a_file_does_not_matter():
    text = numbered_lines(range(200))
    records = "".join(json.dumps({"text": line}) + "\n" for line in text.splitlines())
    expected = fingerprints(write(text))
    assert len(expected) == 1
    assert fingerprints(write(gzip.compress(text.replace("\n", " \r\n\n").encode()))) == expected
    assert fingerprints(write(records), field="text") == expected


def test_a_shared_heading_or_repetition_does_not_make_files_alike():
    wanted = fingerprints(write(numbered_lines(range(1000))))
    assert not is_found(wanted, numbered_lines([*range(300), *range(2000, 2700)]))
    assert fingerprints(write("the same line\n" * 500)) == []


def test_short_files_are_known_together_and_never_alone():
    paths = [
        write(numbered_lines(range(start, start + 10)), f"{start}.txt")
        for start in range(0, 70, 10)
    ]
    assert fingerprints(paths[0]) == []
    assert is_found(fingerprints(*paths), numbered_lines(range(70)))


def test_a_line_cannot_be_confirmed_even_if_all_the_others_are_known():
    """About half of all guesses at the remaining line fit the fingerprint."""
    known = numbered_lines(range(63))
    wanted = fingerprints(write(f"the password is 1234\n{known}"))
    num_fitting = sum(is_found(wanted, f"the password is {guess}\n{known}") for guess in range(200))
    assert 70 < num_fitting < 130
