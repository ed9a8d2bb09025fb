"""`filter --lines` drops lines from inside records, and leaves the rest of each record alone."""

import csv
import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import SAMPLE, run_cli, with_defaults, write

FIRST, SECOND, THIRD = SAMPLE.read_text().splitlines()[:3]
JUNK = 'xq7 "zzé" kkjw,qq'
PAGES = [
    f"{JUNK}\n{FIRST}\n\n{JUNK}\n{SECOND}\n",
    f"{JUNK}\n{JUNK}",
    f" {FIRST}\r\n{THIRD}",
    f"{THIRD}\r\n{JUNK}",
]
# What is left of each page without its junk. None is a record that is dropped.
CLEAN_PAGES = [f"{FIRST}\n\n{SECOND}\n", None, PAGES[2], THIRD]


@pytest.fixture
def filter_lines(sample_run):
    def run(path, *options, field="text"):
        options = with_defaults([*options, "--lines"], ["--field", field, "--by", "bits-per-byte"])
        return run_cli("filter", "-m", sample_run(), path, *options).succeeded()

    return run


@pytest.mark.parametrize("criterion", [("--max", 3), ("--keep", "50%")])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_json_keeps_all_else_to_the_byte(filter_lines, criterion, encoding):
    template = (
        '{ "raw":%s, "n": 1.50e0,"doc" : {"a":[{"text":1}], "text"  :%s}, "\\u00e9":null }\r\n'
    )
    other_field = json.dumps(PAGES[0], ensure_ascii=False)

    def as_json_lines(pages):
        records = [template % (other_field, json.dumps(page)) for page in pages if page]
        return "".join(records).encode(encoding)

    path = write(as_json_lines(PAGES))
    outcome = filter_lines(path, *criterion, "--rejected", "others", field="doc.text")
    assert outcome.data == as_json_lines(CLEAN_PAGES)
    assert "5 of 10 lines" in outcome.err
    rejected = map(json.loads, Path("others").read_text(encoding).splitlines())
    assert [record["doc"]["text"] for record in rejected] == [f"{JUNK}\n\n{JUNK}\n", PAGES[1], JUNK]


@pytest.mark.parametrize(
    "text_type",
    [pa.string(), pa.large_string(), pa.binary(), pa.dictionary(pa.int32(), pa.string())],
)
def test_parquet_keeps_its_schema_and_its_other_columns(filter_lines, text_type):
    schema = pa.schema({"id": pa.int8(), "doc": pa.struct({"url": pa.string(), "text": text_type})})

    def as_rows(pages):
        rows = [
            {"id": index, "doc": {"url": "u", "text": page}}
            for index, page in enumerate(pages)
            if page
        ]
        return pa.Table.from_pylist(rows, schema).to_pylist()

    row_without_text = {"id": 9}
    pq.write_table(pa.Table.from_pylist([*as_rows(PAGES), row_without_text], schema), "p")
    filter_lines("p", "--max", 3, "--out", "out", field="doc.text")
    result = pq.read_table("out/p")
    assert result.schema == schema
    assert result.to_pylist() == as_rows(CLEAN_PAGES)


def test_csv_keeps_its_other_cells(filter_lines):
    def as_rows(pages):
        rows = [[f'"{index}', page, "y,z"] for index, page in enumerate(pages) if page]
        return [["a", "text", "b"], *rows]

    file = io.StringIO()
    csv.writer(file).writerows(as_rows(PAGES))
    output = filter_lines(write(file.getvalue(), "t.csv"), "--max", 3).out
    assert list(csv.reader(io.StringIO(output, newline=""))) == as_rows(CLEAN_PAGES)


def test_a_lines_neighbours_are_those_of_its_own_record(filter_lines):
    def row_in_preview(*pages):
        """Return the row that shows FIRST with its value."""
        path = write("".join(json.dumps({"text": page}) + "\n" for page in pages))
        preview = filter_lines(path, "--by", "junk", "--preview").out
        return next(row for row in preview.splitlines() if FIRST[:20] in row)

    alone = row_in_preview(FIRST)
    assert row_in_preview(JUNK, FIRST, JUNK) == alone
    assert row_in_preview(f"{JUNK}\n{FIRST}") != alone


def test_it_needs_records(sample_run):
    run_cli("filter", "-m", sample_run(), SAMPLE, "--lines", "--max", 3).refused(2, "--field")


@pytest.mark.parametrize("criterion", [("--max", 3), ("--keep", "34%")])
def test_it_passes_over_bad_records(filter_lines, criterion):
    path = write(f'{{"text": 1}}\n\n{json.dumps({"text": PAGES[3]})}\n')
    assert json.loads(filter_lines(path, *criterion, "--errors", "skip").out) == {"text": THIRD}
