"""The speed of `filter` on each file format, and its memory on many shards. There is no peer.

A `fast` model is trained on the start of the corpus. The lines that follow are written in each
format and filtered, with start-up included. Then 20 and 200 shards are filtered by `--keep`, which
should take the same memory.
"""

import csv
import gzip
import json
import shutil
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.commands import NCE_LM, Command, run_command, time_command
from benchmarks.harness import Bench
from benchmarks.report import show
from benchmarks.timing import measure_in_turns
from nce_lm.base import units

TITLE = "`filter` with the `fast` preset, on each format and on many shards"

Record = Mapping[str, object]

_NUM_LINES = 350_000  # to train on, and again to filter
_LINES_PER_PAGE = 20
_LINES_PER_SHARD = 20_000
_MAX_PERPLEXITY = 150
_PLAIN_TEXT = "plain text"


def run(bench: Bench) -> None:
    with bench.train.open(encoding="utf-8") as file:
        training_lines = [line.rstrip() for line in islice(file, _NUM_LINES)]
        lines = [line.rstrip() for line in islice(file, _NUM_LINES)]
    if not lines:  # The corpus is too short for both.
        lines = training_lines
    training_text = bench.write_lines("a", training_lines)
    model = bench.train_model("--config=fast", "--epochs", 0.2, text=training_text)
    filter_command = [*NCE_LM, "filter", "-m", model.folder]
    records = [
        {"id": index, "text": line, "url": f"https://example.org/{index}"}
        for index, line in enumerate(lines)
    ]
    _show_speeds(filter_command, _write_each_format(bench, lines, records), lines)
    _show_shards(bench, filter_command, records[:_LINES_PER_SHARD])


def _write_each_format(
    bench: Bench, lines: list[str], records: Sequence[Record]
) -> dict[str, Path]:
    """Write the same text in each format, and return the files by their labels."""
    plain_file = bench.write_lines("plain", lines)

    lines_file = bench.scratch / "lines.jsonl.gz"
    lines_file.write_bytes(_encode_jsonl_gz(records))

    pages = [
        {"text": "\n\n".join(lines[start : start + _LINES_PER_PAGE])}
        for start in range(0, len(lines), _LINES_PER_PAGE)
    ]
    pages_file = bench.scratch / "pages.jsonl.gz"
    pages_file.write_bytes(_encode_jsonl_gz(pages))

    parquet_file = bench.scratch / "a.parquet"
    pq.write_table(pa.Table.from_pylist(records), parquet_file)

    csv_file = bench.scratch / "a.csv"
    with csv_file.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, fieldnames=list(records[0]))
        writer.writeheader()
        writer.writerows(records)

    return {
        _PLAIN_TEXT: plain_file,
        "JSON Lines of lines, gzip": lines_file,
        "JSON Lines of pages, gzip": pages_file,
        "Parquet": parquet_file,
        "CSV": csv_file,
    }


def _show_speeds(filter_command: Command, files: dict[str, Path], lines: list[str]) -> None:
    timings = []
    for label, path in files.items():
        field = [] if label == _PLAIN_TEXT else ["--field", "text"]
        command = [*filter_command, "--max", _MAX_PERPLEXITY, *field, path]
        timings.append(partial(time_command, command))
    seconds_by_label = dict(zip(files, measure_in_turns(timings, num_rounds=3), strict=True))

    num_words = sum(len(line.split()) for line in lines)
    for label, seconds in seconds_by_label.items():
        relative_speed = seconds_by_label[_PLAIN_TEXT] / seconds
        show(label, f"{num_words / seconds:12,.0f} words/s, {relative_speed:.0%} of plain text's")


def _show_shards(bench: Bench, filter_command: Command, records: Sequence[Record]) -> None:
    """Show the time and the memory of filtering folders of copies of one shard."""
    shard = _encode_jsonl_gz(records)
    shards = bench.scratch / "shards"
    shards.mkdir()
    out = bench.scratch / "clean"
    for num_shards in (20, 200):
        for index in range(num_shards):
            (shards / f"{index}.jsonl.gz").write_bytes(shard)
        options = ["--field", "text", "--keep", "30%", shards, "--out", out]
        result = run_command([*filter_command, *options])
        show(
            f"{num_shards} shards, --keep 30%",
            f"{result.seconds:.1f} s, {units.format_size(result.peak_memory)}",
        )
        shutil.rmtree(out)


def _encode_jsonl_gz(records: Sequence[Record]) -> bytes:
    text = "".join(json.dumps(record) + "\n" for record in records)
    return gzip.compress(text.encode(), compresslevel=6)
