"""`filter --lines`."""

import csv
import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import SAMPLE, run_cli, with_defaults, write

A, B, C = SAMPLE.read_text().splitlines()[:3]
JUNK = 'xq7 "zzé" kkjw,qq'
PAGES = [f"{JUNK}\n{A}\n\n{JUNK}\n{B}\n", f"{JUNK}\n{JUNK}", f" {A}\r\n{C}", f"{C}\r\n{JUNK}"]
KEPT = [f"{A}\n\n{B}\n", None, PAGES[2], C]
CUTS = [("--max", 3), ("--keep", "50%")]


@pytest.fixture
def filtered(sample_run):
    def run(path, *options, field="text"):
        options = with_defaults([*options, "--lines"], ["--field", field, "--by", "bits-per-byte"])
        return run_cli("filter", "-m", sample_run(), path, *options).succeeded()

    return run


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_json_keeps_all_else_to_the_byte(filtered, cut, encoding):
    def records(pages):
        same = json.dumps(PAGES[0], ensure_ascii=False)
        form = (
            '{ "raw":%s, "n": 1.50e0,"doc" : {"a":[{"text":1}], "text"  :%s}, "\\u00e9":null }\r\n'
        )
        return "".join(form % (same, json.dumps(x)) for x in pages if x).encode(encoding)

    outcome = filtered(write(records(PAGES)), *cut, "--rejected", "others", field="doc.text")
    assert outcome.data == records(KEPT) and "5 of 10 lines" in outcome.err
    others = [json.loads(x)["doc"]["text"] for x in Path("others").read_text(encoding).splitlines()]
    assert others == [f"{JUNK}\n\n{JUNK}\n", PAGES[1], JUNK]


@pytest.mark.parametrize(
    "kind", [pa.string(), pa.large_string(), pa.binary(), pa.dictionary(pa.int32(), pa.string())]
)
def test_parquet_keeps_its_schema_and_its_other_columns(filtered, kind):
    schema = pa.schema({"id": pa.int8(), "doc": pa.struct({"url": pa.string(), "text": kind})})

    def table(pages):
        rows = [{"id": at, "doc": {"url": "u", "text": x}} for at, x in enumerate(pages) if x]
        return pa.Table.from_pylist(rows, schema)

    pq.write_table(pa.Table.from_pylist([*table(PAGES).to_pylist(), {"id": 9}], schema), "p")
    filtered("p", "--max", 3, "--out", "out", field="doc.text")
    result = pq.read_table("out/p")
    assert (result.schema, result.to_pylist()) == (schema, table(KEPT).to_pylist())


def test_csv_keeps_its_other_cells(filtered):
    def rows(pages):
        return [["a", "text", "b"], *([f'"{at}', x, "y,z"] for at, x in enumerate(pages) if x)]

    csv.writer(file := io.StringIO()).writerows(rows(PAGES))
    out = filtered(write(file.getvalue(), "t.csv"), "--max", 3).out
    assert [*csv.reader(io.StringIO(out, newline=""))] == rows(KEPT)


def test_a_lines_neighbours_are_those_of_its_own_record(filtered):
    def preview(*pages):
        path = write("".join(json.dumps({"text": x}) + "\n" for x in pages))
        out = filtered(path, "--by", "junk", "--preview").out
        return next(line for line in out.splitlines() if A[:20] in line)

    assert preview(A) == preview(JUNK, A, JUNK) != preview(f"{JUNK}\n{A}")


def test_it_needs_records_and_passes_over_bad_ones(filtered, sample_run):
    run_cli("filter", "-m", sample_run(), SAMPLE, "--lines", "--max", 3).refused(2, "--field")
    path = write(f'{{"text": 1}}\n\n{json.dumps({"text": PAGES[3]})}\n')
    for cut in ("--max", 3), ("--keep", "34%"):
        assert json.loads(filtered(path, *cut, "--errors", "skip").out) == {"text": C}
