"""The fast path from records to clean text gives what the slow path does, or else gives up."""

import json
import random

import numpy as np
import pytest

from nce_lm import core
from nce_lm.base.errors import NceLmError
from nce_lm.config.schema import InputConfig
from nce_lm.io.chunks import Chunk
from nce_lm.io.cleaning import clean_record, try_clean_packed
from nce_lm.io.delimited import Header, split_rows
from nce_lm.io.normalising import without_invisibles
from nce_lm.io.packed import PackedTexts
from nce_lm.io.raw_chunks import ErrorCounts, RawChunk
from nce_lm.io.regular_rows import RegularRows
from nce_lm.pipelines.score.figures import BatchFigures

PIECES = [
    *'aé語😀 \t\r\f\b\x1c\x85\xa0\u3000\u2000\ufeff\xad\u200b\u0301\u0323\x7f/"\\',
    *["  ", "<s>", "</s>", "\\u00e9", "word", "a long run of words that fills blocks ", "日本語"],
]
DAMAGE = [*map(str.encode, '\\"{}[],: u\0'), b"\\u", b"\\ud83d", b"\\ude00", b"\xff", b"\xe4", b""]


def random_text(rng, pieces=PIECES):
    return "".join(rng.choices(pieces, k=rng.randrange(12)))


def random_record(rng):
    fields = {"id": [{}], "text": random_text(rng, [*PIECES, "\n", "\n\n"]), "é": random_text(rng)}
    record = json.dumps(fields, ensure_ascii=rng.random() < 0.5)
    return record.encode() + rng.choice([b"", b"", b"\r", b" "])


def damaged(rng, record):
    offset = rng.randrange(len(record) + 1)
    return record[:offset] + rng.choice(DAMAGE) + record[offset + rng.randrange(3) :]


def clean_slowly(records, field):
    config = InputConfig(field=field)
    try:
        return [
            clean_record(RawChunk(Chunk(data), "", 1, config), ErrorCounts()) for data in records
        ]
    except NceLmError:
        return None


def clean_quickly(records, field):
    texts = try_clean_packed(PackedTexts.from_unended(records), field)
    if texts is None:
        return None
    if not texts.may_have_invisibles:
        assert without_invisibles(texts.data.decode()) == texts.data.decode()
    return list(texts)


def test_good_lines_take_the_fast_path():
    rng = random.Random(0)
    lines = [random_text(rng).encode() for _ in range(20_000)]
    assert clean_quickly(lines, None) == clean_slowly(lines, None) is not None
    for line in lines[:2000]:
        assert clean_quickly([line], None) == clean_slowly([line], None)


@pytest.mark.parametrize("field", ["text", "é"])
def test_good_records_take_the_fast_path(field):
    rng = random.Random(0)
    for _ in range(2000):
        records = [random_record(rng) for _ in range(3)]
        assert clean_quickly(records, field) == clean_slowly(records, field) is not None


@pytest.mark.parametrize("field", [None, "text"])
def test_damaged_records_never_get_another_text(field):
    rng = random.Random(0)
    num_accepted = 0
    for _ in range(10_000):
        record = random_record(rng)
        records = [random_record(rng), damaged(rng, record), random_record(rng)]
        texts = clean_quickly(records, field)
        if texts is not None:
            assert texts == clean_slowly(records, field)
            num_accepted += 1
    assert num_accepted > 1000


@pytest.mark.parametrize(
    "records",
    [
        [b'{"text": "a"} {"text": "b"}'],
        [b'{"text":', b'"a"}{"text": "b"}'],
        [b'{"text": "a}', b'{b"}{"text": "c"}'],
        [b'{"text": "a", "b": "}', b'{"}{"text": "c"}'],
        [b'{"text": "a"}', b'{"text": 1}'],
        [b'{"text": ["a"]}'],
        [b'{"text": null}', b'{"text": "a"}'],
        [b'{"text": "\\ud83d"}'],
        [b'{"text": "\\ude00\\ud83d"}'],
        [b'{"text": "a", "b": "\xff"}'],
    ],
)
def test_bad_records_are_left_to_the_slow_path(records):
    assert clean_quickly(records, "text") is None


def test_every_escape_is_undone():
    characters = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]
    text = "".join(characters)
    literal = json.dumps(text).encode()
    assert json.loads(core.expand_unicode_escapes(literal).tobytes()) == text
    data, ends = core.unquote_json_strings(literal + b'"""\\/\\u00E9"')
    assert list(PackedTexts(data.tobytes(), ends)) == [f"{text}\n".encode(), b"\n", "/é\n".encode()]


@pytest.mark.parametrize("literals", [b'"', b'"a', b'"a\\', b'"a\\"', b'"\\u12"', b'"\\x"', b'""1'])
def test_bad_literals_are_refused(literals):
    with pytest.raises(ValueError, match="string"):
        core.unquote_json_strings(literals)


def test_the_check_of_utf_8_agrees_with_python():
    rng = random.Random(0)
    edge_bytes = bytes.fromhex("00 7f 80 8f 90 9f a0 bf c0 c1 c2 df e0 e1 ed ef f0 f1 f4 f5 ff")
    for _ in range(50_000):
        padding = b"a" * rng.choice([0, 40])
        data = padding + bytes(rng.choices(edge_bytes, k=rng.randrange(5))) + padding[::2]
        assert core.is_utf8(data) == (data.decode(errors="ignore").encode() == data)


@pytest.mark.parametrize(
    ("notation", "precision"), [("f", 0), ("f", 1), ("f", 6), ("g", 6), ("g", 7)]
)
def test_numbers_are_printed_as_python_prints_them(notation, precision):
    rng = np.random.default_rng(0)
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1e308, 5e-324, 999999.95, -1e-9]
    ties = np.append(np.arange(1000) / 128, (np.arange(999_000, 1_001_000) + 0.5) / 1e6)
    ordinary = rng.normal(size=10_000) * 10.0 ** rng.integers(-9, 15, 10_000)
    numbers = np.concatenate([special, ties, ordinary])
    expected = "".join(f"{number:.{precision}{notation}}\n" for number in numbers.tolist())
    assert core.format_numbers(numbers, notation, precision).tobytes().decode() == expected


@pytest.mark.parametrize(
    "record",
    [
        {"a": {"b": {"c": "nested"}, "x": 1}},
        {"a": {"b": {"c": "nested"}}, "a.b.c": "flat"},
        {"a": {"b": {"c": "nested"}}, "a.b": {"c": "half flat"}},
        {"a": {"b": {"c": "nested"}, "b.c": "half flat"}},
        {"a": {"b": {"c": "nested"}}, "a.b": 1},
        {"a": {"b": {"c": "nested"}}, "a.b.c": None},
        {"a": {"b": "too shallow"}},
        {"": {"a": "empty key"}, ".a": "dotted"},
        {"": {"a": "empty key"}},
    ],
)
@pytest.mark.parametrize("field", ["a.b.c", ".a"])
def test_a_dotted_field_means_the_same_on_both_paths(record, field):
    records = [json.dumps(record).encode()]
    assert clean_quickly(records, field) == clean_slowly(records, field)


@pytest.mark.parametrize("delimiter", [b",", b"\t", b"|"])
@pytest.mark.parametrize("num_columns", [1, 3])
def test_regular_rows_are_split_as_any_rows_are(delimiter, num_columns):
    rng = random.Random(0)
    pieces = [b"a", b"b", b"c", b" ", b'"', b'""', b"\r", b"\t", b",", b"\n", b"\0"]
    num_regular = 0
    for _ in range(20_000):
        cells = [b"".join(rng.choices(pieces, k=rng.randrange(3))) for _ in range(num_columns)]
        cells = [rng.choice([b"%b", b'"%b"']) % cell for cell in cells]
        data = delimiter.join(cells) + rng.choice([b"\n", b"\r\n"])
        header = Header(delimiter, ["name"] * num_columns, rng.randrange(num_columns), 1)
        rows = RegularRows.try_to_read(data, data.count(b"\n"), header)
        if rows:
            expected = list(split_rows(data, delimiter, num_columns, is_at_end=False))
            assert [(1, cells) for cells in rows] == expected
            assert list(rows.texts) == [cells[header.column] + b"\n" for _, cells in expected]
            assert all(len(cells) == num_columns and b"".join(cells).strip() for cells in rows)
            num_regular += 1
    assert num_regular > 1000


def test_figures_are_written_as_the_json_module_writes_them():
    rng = np.random.default_rng(0)
    special = [0.0, -0.0, 1e-4, 9.9e-5, 1e15, 1e16, 1e300, np.inf, -np.inf, np.nan, 5.0]
    numbers = np.append(special, rng.normal(size=5000) * 10.0 ** rng.integers(-9, 20, 5000))
    counts = np.arange(len(numbers))
    columns = {"a": numbers, "b.c": counts, "b.d": np.full(len(numbers), 'é, "%s"')}
    expected = [
        json.dumps({"a": number, "b": {"c": count, "d": 'é, "%s"'}}).encode()
        for number, count in zip(numbers.tolist(), counts.tolist(), strict=True)
    ]
    expected[20] = b"null"
    assert BatchFigures(None, columns, counts == 20).as_json() == expected
