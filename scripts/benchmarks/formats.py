"""`filter` with the `fast` preset, on each format and on many shards"""

import csv
import gzip
import json
import shutil
import statistics
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import NCE_LM, Bench, execute, seconds_of, show
from nce_lm.base import units

_LINES, _PAGE_LINES, _SHARD_LINES = 350_000, 20, 20_000


def run(bench: Bench) -> None:
    with bench.train.open(encoding="utf-8") as file:
        model_lines = [line.rstrip() for line in islice(file, _LINES)]
        lines = [line.rstrip() for line in islice(file, _LINES)] or model_lines
    trained = bench.train_model(
        "--config=fast", "--epochs", 0.2, corpus=bench.write("a", model_lines)
    )
    command = [*NCE_LM, "filter", "-m", trained.report["run"]]
    records = [{"id": n, "text": x, "url": f"https://example.org/{n}"} for n, x in enumerate(lines)]
    pages = ("\n\n".join(lines[n : n + _PAGE_LINES]) for n in range(0, len(lines), _PAGE_LINES))
    files = {"plain text": bench.write("plain", lines)}
    for name, rows in {"lines": records, "pages": [{"text": page} for page in pages]}.items():
        files[f"JSON Lines of {name}, gzip"] = path = bench.scratch / f"{name}.jsonl.gz"
        path.write_bytes(_packed(rows))
    files |= {"Parquet": bench.scratch / "a.parquet", "CSV": bench.scratch / "a.csv"}
    pq.write_table(pa.Table.from_pylist(records), files["Parquet"])
    with files["CSV"].open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([records[0], *(record.values() for record in records)])
    times: dict[str, list[float]] = {name: [] for name in files}
    for _ in range(3):
        for name, path in files.items():
            field = ["--field", "text"] * (name != "plain text")
            times[name].append(seconds_of([*command, "--max", 150, *field, path], path))
    words, plain = sum(len(x.split()) for x in lines), statistics.median(times["plain text"])
    for name, seconds in zip(times, map(statistics.median, times.values()), strict=True):
        show(name, f"{words / seconds:12,.0f} words/s, {plain / seconds:.0%} of plain text's")

    (shards := bench.scratch / "shards").mkdir()
    shard, out = _packed(records[:_SHARD_LINES]), bench.scratch / "clean"
    for count in (20, 200):
        for number in range(count):
            (shards / f"{number}.jsonl.gz").write_bytes(shard)
        finished = execute([*command, "--field", "text", "--keep", "30%", shards, "--out", out])
        show(
            f"{count} shards, --keep 30%",
            f"{finished.seconds:.1f} s, {units.size(finished.memory)}",
        )
        shutil.rmtree(out)


def _packed(records: list[dict[str, object]]) -> bytes:
    return gzip.compress("".join(json.dumps(record) + "\n" for record in records).encode(), 6)
