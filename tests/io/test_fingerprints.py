"""A file is recognised by a fingerprint that says next to nothing about any one of its lines."""

import gzip
import json

import pytest
from helpers import write

from nce_lm.config.schema import InputConfig
from nce_lm.io.files import find_sources
from nce_lm.io.fingerprints import Recogniser, fingerprints_of


def text_of(numbers):
    return "".join(f"line {number}\n" for number in numbers)


def fingerprints(*paths, **reading):
    return fingerprints_of(find_sources(paths), InputConfig(**reading), bytes)


def is_found(wanted, text, lines_in_batch=10_000):
    recogniser, lines = Recogniser(wanted), text.encode().splitlines(keepends=True)
    starts = range(0, len(lines), lines_in_batch)
    return any(recogniser.finds_file_in(b"".join(lines[x : x + lines_in_batch])) for x in starts)


@pytest.mark.parametrize("count", [64, 400, 3000])
@pytest.mark.parametrize("lines_in_batch", [7, 10_000])
def test_a_file_is_found_among_other_text(count, lines_in_batch):
    own, other = text_of(range(count)), text_of(range(5000, 5333))
    wanted = fingerprints(write(own))
    assert is_found(wanted, other + own + other, lines_in_batch)
    assert not is_found(wanted, text_of(range(count, 2 * count + 2000)), lines_in_batch)


def test_the_form_of_a_file_does_not_matter():
    text = text_of(range(200))
    records = "".join(json.dumps({"text": line}) + "\n" for line in text.splitlines())
    expected = fingerprints(write(text))
    assert len(expected) == 1
    assert fingerprints(write(gzip.compress(text.replace("\n", " \r\n\n").encode()))) == expected
    assert fingerprints(write(records), field="text") == expected


def test_a_shared_heading_or_repetition_does_not_make_files_alike():
    wanted = fingerprints(write(text_of(range(1000))))
    assert not is_found(wanted, text_of([*range(300), *range(2000, 2700)]))
    assert fingerprints(write("the same line\n" * 500)) == []


def test_short_files_are_known_together_and_never_alone():
    paths = [write(text_of(range(10 * x, 10 * x + 10)), f"{x}.txt") for x in range(7)]
    assert fingerprints(paths[0]) == []
    assert is_found(fingerprints(*paths), text_of(range(70)))


def test_a_line_cannot_be_confirmed_even_if_all_the_others_are_known():
    known = text_of(range(63))
    wanted = fingerprints(write(f"the password is 1234\n{known}"))
    fitting = sum(is_found(wanted, f"the password is {guess}\n{known}") for guess in range(200))
    assert 70 < fitting < 130
