"""Parquet, CSV, TSV and nested fields, against what the csv module and pyarrow write and read."""

import csv
import datetime
import gzip
import io
import json
import random
import sys
from itertools import chain, combinations, repeat
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import run_cli, run_process, write

import nce_lm
from nce_lm.config.schema import InputConfig, TextConfig
from nce_lm.io import records
from nce_lm.io import rows as row_reading
from nce_lm.io.cleaning import clean_string, try_clean_records
from nce_lm.io.files import Source, find_sources
from nce_lm.io.whole_files import read_clean_text

TEXTS = ["w1 w2", 'blorf, "snee";\té|', "w1 w2\n\nw1  w2", "", '"zork']
ROWS = [["id", "text", "note"], *([str(n), text, f"a,\n{n}"] for n, text in enumerate(TEXTS))]


def delimited(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


def parquet(columns, **options):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, **options)
    return file.getvalue()


def read_all_text(path, field="text"):
    with read_clean_text(find_sources([path]), InputConfig(field=field), TextConfig()) as (text, _):
        return b"".join(text.blocks())


def limit_records_to(max_bytes, monkeypatch):
    for module in (records, row_reading):
        monkeypatch.setattr(module, "MAX_RECORD_BYTES", max_bytes)


# Each of these holds TEXTS. The field is "a.b" if the name says so, and otherwise "text".
FORMS = {
    "csv": delimited(ROWS),
    "tsv": delimited(ROWS, delimiter="\t", lineterminator="\n"),
    "all quoted": "\ufeff" + delimited(ROWS, delimiter=";", quoting=csv.QUOTE_ALL).rstrip(),
    "utf-16": delimited(ROWS, delimiter="\t").encode("utf-16"),
    "titled": "A crawl\n\n" + delimited([["id", " Text", "note"], [], *ROWS[1:], [""] * 3]),
    "gzip": gzip.compress(delimited(ROWS).encode()),
    "parquet": parquet({"text": [text or None for text in TEXTS]}, row_group_size=2),
    "gzipped parquet": gzip.compress(parquet({"text": pa.array(TEXTS).dictionary_encode()})),
    "binary": parquet({"text": pa.array(TEXTS, pa.large_binary())}),
    "a.b struct": parquet({"a": [{"b": text} if text else None for text in TEXTS]}),
    "a.b json": "".join(json.dumps({"a": {"b": text}}) + "\n" for text in TEXTS),
    "a.b key": "".join(json.dumps({"a": {"b": "no"}, "a.b": text}) + "\n" for text in TEXTS),
    "odd json": "".join(
        f'{{"n": {"9" * 5000}, "s": "\\ud800", "text": {json.dumps(text)}}}\n' for text in TEXTS
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("batch_bytes", [6, 1000])
def test_every_form_gives_the_same_text_and_scores(form, batch_bytes, trained, monkeypatch):
    monkeypatch.setattr(records, "BATCH_BYTES", batch_bytes)
    path = write(FORMS[form], "data")
    field = "a.b" if "a.b" in form else "text"
    assert read_all_text(path, field) == clean_string("\n".join(TEXTS), "")
    printed = run_cli("score", "-m", trained, path, "--field", field).succeeded().out.split()
    expected = [score.log10_prob for score in nce_lm.load(trained).score(TEXTS)]
    assert list(map(float, printed)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_random_cells_are_read_as_the_csv_module_wrote_them(seed, monkeypatch):
    rng = random.Random(seed)
    pieces = [*'ab ,;"\n', "é", "\r\n", "<s>", "</s>", "e\u0301", "\xa0"]
    monkeypatch.setattr(records, "BATCH_BYTES", rng.randint(1, 60))

    def random_cell():
        return "".join(rng.choices(pieces, k=rng.randrange(7)))

    rows = [[random_cell() for _ in range(3)] for _ in range(80)]
    rows = [row for row in rows if "".join(row).strip(" \r\n")]
    path = write(delimited([["a", "text", "c"], *rows], delimiter=",;\t"[seed % 3]))
    batches = list(records.read_batches(find_sources([path]), InputConfig(field="text"), ""))
    assert [[cell.decode() for cell in row] for batch in batches for row in batch.cells] == rows
    raw_rows = [line for batch in batches for line in batch.raw_records]
    assert b"".join([batches[0].raw_header, *raw_rows]) == path.read_bytes()
    cells = [cell for row in rows for cell in row]
    expected = [clean_string(cell, "") for cell in cells]
    assert try_clean_records([cell.encode() for cell in cells], None) == expected


def test_quotations_in_tsv_that_quotes_nothing_are_text():
    lines = ['"Go," he said', '"It opens here', "goes on", 'and ends."', '"Never closed']
    path = write("id\ttext\n" + "".join(f"1\t{line}\n\n" for line in lines))
    assert read_all_text(path).decode().splitlines() == lines
    assert (
        read_all_text(write('id\ttext\n1\t"quoted, and\n\tindented"\n'))
        == b"quoted, and\nindented\n"
    )


@pytest.mark.parametrize(("opens", "closes"), [*combinations(range(6), 2), (1, None)])
def test_a_quotation_may_open_and_close_in_any_cells_of_tsv(opens, closes, monkeypatch):
    monkeypatch.setattr(records, "BATCH_BYTES", 16)
    limit_records_to(400, monkeypatch)
    cells = [f"w{n}" for n in range(300)]
    cells[opens] = f'"{cells[opens]}'
    if closes is not None:
        cells[closes] += '"'
    rows = (f"{n}\t{cells[2 * n]}\t{cells[2 * n + 1]}\n" for n in range(150))
    assert (
        read_all_text(write("id\tsource\ttext\n" + "".join(rows))).decode().split() == cells[1::2]
    )


def test_parquets_bytes_are_in_the_encoding_that_is_named(trained):
    data = parquet({"text": ["w1 é\nzork blorf é".encode("cp1252")], "plain": ["w1 é"]})
    options = "-m", trained, write(data), "--encoding", "cp1252", "--field"
    for field, text in ("text", "w1 é\nzork blorf é"), ("plain", "w1 é"):
        printed = float(run_cli("score", *options, field).succeeded().out)
        assert printed == pytest.approx(nce_lm.load(trained).score(text).log10_prob, abs=1e-5)
    kept = run_cli("filter", *options, "text", "--lines", "--keep", "50%").succeeded().data
    assert pq.read_table(io.BytesIO(kept))["text"].to_pylist() == ["w1 é".encode("cp1252")]


def test_hadoops_lz4_is_written_as_lz4(trained):
    """pyarrow cannot write that codec, so its number is patched into the file's metadata."""
    data = parquet({"text": ["w1"]}, compression="lz4").replace(b"text\x15\x0e", b"text\x15\x0a")
    assert pq.read_metadata(io.BytesIO(data)).row_group(0).column(0).compression == "UNKNOWN"
    outcome = run_cli("filter", "-m", trained, write(data), "--field", "text", "--keep", "100%")
    kept = pq.ParquetFile(io.BytesIO(outcome.succeeded().data))
    assert kept.metadata.row_group(0).column(0).compression == "LZ4"


@pytest.mark.parametrize(
    ("data", "companions"),
    [
        ("a.parquet x=1/b.parquet", "_metadata _committed_1 _SUCCESS _temporary/c.parquet"),
        ("_a.jsonl data/b.jsonl.gz", "README.md LICENSE dataset_info.json"),
        ("part-0 part-1", "_SUCCESS _logs/history"),
        ("_notes _posts/b.md a.txt", "README.md _SUCCESS"),
        ("README.md a.md", ""),
        ("README.md", ""),
    ],
)
def test_a_folders_companions_are_left_out(data, companions):
    for name in f"{data} {companions}".split():
        write("", f"folder/{name}")
    names = [source.name for source in find_sources(["folder/"])]
    assert names == [f"folder/{name}" for name in data.split()]


def test_added_columns_suit_one_column_and_doubled_carriage_returns(trained):
    options = write("text\r\r\nw1\r\r\n"), "--field", "text", "--format", "records"
    rows = csv.DictReader(run_cli("score", "-m", trained, *options).out.split("\r\r\n"))
    assert [(row["text"], row["nce_lm_tokens"]) for row in rows] == [("w1", "2")]


def test_sparks_timestamps_pass_whatever_their_year(trained):
    columns = {"text": ["w1"], "until": [datetime.datetime(9999, 12, 31)]}
    data = parquet(columns, use_deprecated_int96_timestamps=True, store_schema=False)
    outcome = run_cli("filter", "-m", trained, write(data), "--field", "text", "--keep", "100%")
    kept = pq.ParquetFile(io.BytesIO(outcome.data), coerce_int96_timestamp_unit="us")
    assert (kept.read().to_pydict(), kept.schema.column(1).physical_type) == (columns, "INT96")


@pytest.mark.parametrize(("encoding", "delimiter"), [("utf-8-sig", ","), ("utf-16", "\t")])
def test_rows_pass_as_they_were_under_one_header(encoding, delimiter, trained):
    def saved(rows):
        return delimited(rows, delimiter=delimiter).encode(encoding)

    options = "-m", trained, write(saved(ROWS), "a"), write(saved(ROWS[:2]), "b"), "--field", "text"
    outcome = run_cli("filter", *options, "--keep", "50%", "--rejected", "bad").succeeded()
    assert outcome.data == saved([ROWS[index] for index in (0, 1, 3, 1)])
    assert Path("bad").read_bytes() == saved([ROWS[index] for index in (0, 2, 4, 5)])
    scored = run_cli("score", *options, "--format", "records").succeeded().data.decode(encoding)
    rows = list(csv.DictReader(io.StringIO(scored, newline=""), delimiter=delimiter))
    assert [list(row.values())[:3] for row in rows] == [*ROWS[1:], ROWS[1]]
    objects = map(json.loads, run_cli("score", *options, "--format=jsonl").out.splitlines())
    for row, record in zip(rows, objects, strict=True):
        assert {key: float(row[f"nce_lm_{key}"]) for key in record["nce_lm"]} == record["nce_lm"]


def test_parquet_keeps_its_columns_its_metadata_and_its_codec(trained):
    columns = {
        "text": pa.array(TEXTS, pa.string_view()),
        "when": [datetime.datetime(2020, 1, n + 1, tzinfo=datetime.UTC) for n in range(5)],
        "kind": pa.array(list("abcab")).dictionary_encode(),
        "more": [{"ids": [2**60 + n, None]} for n in range(5)],
    }
    data = parquet(pa.table(columns, metadata={"made": "here"}), compression="zstd")
    table = pq.read_table(io.BytesIO(data))
    options = ["-m", trained, "--field", "text"]
    kept = io.BytesIO(run_process("filter", *options, "--keep", "40%", stdin=data).succeeded().data)
    assert pq.read_table(kept).to_pylist() == table.to_pylist()[0:3:2]
    assert pq.read_schema(kept).equals(table.schema, check_metadata=True)
    assert pq.read_metadata(kept).row_group(0).column(0).compression == "ZSTD"
    files = write(data, "a.parquet"), write(parquet(table[:0]), "empty.parquet")
    run_cli("score", *options, *files, "--out", "out").succeeded()
    scored = pq.read_table("out/a.parquet")
    assert scored.select(table.column_names).to_pylist() == table.to_pylist()
    expected = [score.perplexity for score in nce_lm.load(trained).score(TEXTS)]
    assert scored["nce_lm_perplexity"].to_pylist() == pytest.approx(expected, rel=1e-6)
    assert pq.read_schema("out/empty.parquet") == scored.schema
    run_cli("score", *options, "out/a.parquet", "--format", "records").refused(1, "--name")


def test_skipped_records_stay_with_no_score(trained):
    files = {
        "a.jsonl": 'cut, text, a\n{"id": 1}\n{}\n\n',
        "b.csv": b"id,text\n1,\xff\n",
        "c.parquet": parquet({"text": [b"\xff", b"w1"]}),
    }
    options = "--field", "text", "--errors", "skip", "--format=jsonl", "--out", "out"
    paths = [write(content, name) for name, content in files.items()]
    outcome = run_cli("score", "-m", trained, *paths, *options)
    assert "a.jsonl: skipped 3" in outcome.succeeded().err
    assert (
        Path("out/a.jsonl").read_text()
        == 'cut, text, a\n{"id": 1, "nce_lm": null}\n{"nce_lm": null}\n\n'
    )
    assert Path("out/b.csv").read_bytes().endswith(b"\n1,\xff,,,,,\n")
    assert pq.read_table("out/c.parquet")["nce_lm_tokens"].to_pylist() == [None, 2]


@pytest.mark.parametrize(
    ("data", "field", "reason"),
    [
        (FORMS["csv"], "body", "its columns are: 'id', 'text', 'note'"),
        (FORMS["a.b json"], "b", "Its fields are: 'a.b'"),
        (FORMS["a.b struct"], "text", "Its fields are: 'a.b'"),
        (FORMS["a.b struct"], "a", "no text in the field 'a'"),
        (FORMS["parquet"], None, "--field. Its fields are: 'text'"),
        (FORMS["parquet"][:-20], "text", "damaged Parquet"),
        ("id,kind,body\n1,text,w1\n", "text", "no column 'text'"),
        ("text,text\nw1,w2\n", "text", "2 columns named"),
        ("id,text\n\n1,w1, w2\n", "text", "line 3 has 3 cells"),
        ('id,text\n1,"w1\n2,w2\n', "text", "line 2 opens a quote"),
        (b"id,text\n1,caf\xe9\n", "text", "line 2 has the byte 0xE9"),
    ],
    ids=range(11),
)
@pytest.mark.parametrize("command", ["score", "eval"])
def test_a_bad_table_is_refused_with_its_cause(command, data, field, reason, trained):
    options = ["--field", field] if field else []
    run_cli(command, "-m", trained, write(data, "data"), *options).refused(1, reason)


def test_unlike_tables_cannot_share_an_output(trained):
    files = write(FORMS["csv"], "a"), write(FORMS["parquet"], "b")
    options = "filter", "-m", trained, *files, "--field", "text", "--keep", "50%"
    run_cli(*options).refused(1, "b has another format", "--out")


def test_parquet_names_its_extra(trained, monkeypatch):
    monkeypatch.delitem(sys.modules, "nce_lm.io.parquet", raising=False)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    run_cli("eval", "-m", trained, write(FORMS["parquet"]), "--field", "t").refused(1, "[parquet]")


def test_a_quotation_over_rows_with_empty_first_cells_is_text(trained):
    table = write('who\tsaid\tn\nann\t"it rose\t2\n\tit fell\t1\n\tit sank"\t0\n')
    printed = run_cli("score", "-m", trained, table, "--field", "said").succeeded().out.split()
    expected = nce_lm.load(trained).score(['"it rose', "it fell", 'it sank"'])
    assert list(map(float, printed)) == pytest.approx(
        [score.log10_prob for score in expected], abs=1e-5
    )


def test_quotes_that_fit_both_readings_are_refused(trained):
    table = write('who\tsaid\nann\t"it rose\n\tit fell\n\tit sank"\n')
    run_cli("score", "-m", trained, table, "--field", "said").refused(1, "line 2 has ambiguous")
    assert read_all_text(write('n\ttext\n1\t"a ""b""\n\tc\n\td"\n')) == b'a "b"\nc\nd\n'


def read_piped_rows(blocks):
    """Return the rows of a table that arrives in those blocks, as from a pipe."""
    pipe = mock.Mock(read=lambda _: next(blocks, b""))
    source = Source("pipe", copy=pipe)
    return records.RecordReader(source, InputConfig(field="text")).batches()


@pytest.mark.parametrize(
    ("delimiter", "line"),
    [(b",", b"2,more\n"), (b",", b'2,""\n'), (b",", b'","\n'), (b"\t", b"x\n")],
)
def test_an_endless_row_is_refused_after_linear_work(delimiter, line, monkeypatch):
    limit = 1 << 19
    real_split_rows = row_reading.split_rows
    sizes = []

    def counting_split_rows(data, *arguments):
        sizes.append(len(data))
        return real_split_rows(data, *arguments)

    monkeypatch.setattr(row_reading, "split_rows", counting_split_rows)
    limit_records_to(limit, monkeypatch)
    monkeypatch.setattr(row_reading, "_SHORT_ROW_BYTES", 100)
    start = b'id,text\n1,"stray\n'.replace(b",", delimiter)
    with pytest.raises(nce_lm.NceLmError, match="line 2 starts a row of over"):
        list(read_piped_rows(chain([start], repeat(line * 200))))
    assert sum(sizes) < 4 * limit


def test_a_long_row_is_answered_as_soon_as_it_has_arrived():
    def blocks():
        yield b'id,text\n1,"'
        yield from [b'a ""long"" cell\n' * 1000] * 20
        yield b'ends"\n'
        pytest.fail("It waited for more input.")

    rows = next(batch for batch in read_piped_rows(blocks()) if batch.cells)
    assert rows.contents() == [b'a "long" cell\n' * 20_000 + b"ends"]
