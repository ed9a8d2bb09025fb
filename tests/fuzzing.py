"""Damages files at random, and gives them to the commands: python fuzzing.py KIND SEED COUNT RUN…

It is a process of its own, with caps on its memory and on each command's time, since what it looks
for is a crash. A command may succeed or refuse, and nothing else.
"""

import faulthandler
import json
import os
import resource
import sys
import traceback
import zlib
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from helpers import run_cli, write
from model_helpers import core_backend, encoded

from nce_lm.base.errors import NceLmError
from nce_lm.lm.backends.base import LogZMethod
from nce_lm.lm.loading import load_language_model
from nce_lm.lm.ngrams.trie import Trie
from nce_lm.storage.exported import ExportedFile
from nce_lm.storage.layout import CONFIG, MANIFEST, REPORT, TOKENIZER
from nce_lm.storage.manifest import seal_manifest, seal_report
from nce_lm.storage.tensors import Tensors, read_tensors, write_tensors

MEMORY, SECONDS = 3 << 30, 100
TEXT = "the lamp is lit\nand the keeper of it is not\n"
BYTES = (
    b"\0",
    b"\xff",
    b" ",
    b"\n",
    b"\r",
    b"\t",
    b"|||",
    b"-",
    b"nan",
    b"1e999",
    b"9" * 30,
    b"=",
    b"0",
)
VALUES = None, -1, 0, 1, 2**40, 1e300, "x", "", [], {}, [1], True


def pick(random, choices):
    return choices[random.integers(len(choices))]


def damaged_bytes(data, random):
    for _ in range(random.integers(1, 4)):
        at = random.integers(min(len(data), pick(random, [120, len(data)])) + 1)
        middle = pick(random, [b"", random.bytes(2), pick(random, BYTES), data[at : at + 20] * 3])
        data = data[:at] + middle + data[at + pick(random, [0, 1, 1, 4, 4, 10**9]) :]
    return data


def damaged_array(array, random):
    flat = array.copy().reshape(-1)
    if len(flat) and random.random() < 0.6:
        raw = flat.view(np.uint8)
        places = random.integers(len(raw), size=pick(random, [1, 4, len(raw)]))
        raw[places] = pick(random, [255, 127, 0, random.integers(256, size=len(places))])
        return flat.reshape(array.shape)
    others = flat[: len(flat) // 2], flat[:0], flat[None], np.atleast_1d(array)[:-1], array.T
    with np.errstate(all="ignore"):
        return pick(random, [*others, array.astype(pick(random, ["u1", "i4", "i8", "f8"]))])


def damaged_json(value, random):
    if not (value and isinstance(value, dict)) or random.random() < 0.05:
        return pick(random, VALUES)
    key = pick(random, [*value, *["calibration"] * 20 * ("calibration" in value)])
    if random.random() < 0.2:
        return {name: x for name, x in value.items() if name != key}
    return value | {key: damaged_json(value[key], random)}


def damaged_record(name, data, run_id, random):
    """With its own checksums put right."""
    if name == CONFIG and random.random() < 0.7:
        lines = data.split(b"\n")
        at = random.integers(len(lines))
        lines[at] = lines[at].partition(b":")[0] + b": " + pick(random, b"0 1 8 null true".split())
        return b"\n".join(lines)
    if not name.endswith(".json") or name == TOKENIZER:
        return damaged_bytes(data, random)
    if isinstance(value := damaged_json(json.loads(data), random), dict):
        is_report = name == REPORT
        value = seal_report(value, run_id) if is_report else seal_manifest(value)
    return json.dumps(value).encode()


def models(random, files):
    """As if by hand, since any other damage is found by the checksum."""
    arrays, facts = read_tensors(pick(random, files))
    run_id = json.loads(zlib.decompress(arrays[MANIFEST]))["id"]
    file = pick(random, sorted({name.partition("/")[0] for name in arrays}))
    name = pick(random, [name for name in arrays if name.startswith(file)])
    if random.random() < 0.05:
        del arrays[name]
    elif "/" in name or random.random() < 0.1:
        arrays[name] = damaged_array(arrays[name], random)
    else:
        data = damaged_record(name, zlib.decompress(arrays[name]), run_id, random)
        arrays[name] = np.frombuffer(zlib.compress(data), np.uint8)
    write_tensors(Path("draft"), Tensors(arrays, facts))
    Path("draft").replace("model")
    text = write(TEXT)
    ways = [["--log-z", x] for x in ("learnt", "shortlist", "exact", "mean")]
    yield name, "score", "-m", "model", text, *pick(random, [*ways, ["--leave-out"]])
    export = "export", "--valid", text, "--out"
    others = ["info"], ["eval", text], ["generate", "--max-tokens", 3], ["vectors", "export"]
    others += [*export, "small.ncelm", "--max-size", "20kB"], [*export, "small.arpa"]
    yield name, *pick(random, others), "-m", "model"


def lists(random, files):
    lines = [(at // 2, at, words) for at, words in enumerate(TEXT.splitlines() * 2)]
    texts = {
        "kaldi": "".join(f"u{u}-{n} {words}\n" for u, n, words in lines),
        "moses": "".join(f"{u} ||| {words} ||| LM0= -1 ||| -{n}\n" for u, n, words in lines),
        "scores": "".join(f"u{u}-{n} -{n}.5\n" for u, n, _ in lines),
        "kaldi.ref": "u0 the lamp\nu1 is lit\n",
        "moses.ref": "the lamp\nis lit\n",
    }
    layout = pick(random, ["kaldi", "moses"])
    chosen = pick(random, [layout, layout, "scores", f"{layout}.ref"])
    for name, text in texts.items():
        write(damaged_bytes(text.encode(), random) if name == chosen else text, name)
    scores = ["--scores", "scores"] * (layout == "kaldi")
    more = [], ["--best", *scores], ["--references", f"{layout}.ref", "--json", *scores]
    others = [], ["--errors", "skip"], ["--errors", "replace"], ["--context", "stream"]
    options = "--format", layout, *pick(random, more), *pick(random, others)
    yield chosen, "rescore", "-m", files[0], layout, *options


def vectors(random, files):
    data = damaged_bytes((file := pick(random, files)).read_bytes(), random)
    write(data, "draft").replace("vectors")
    commands = ["nearest", "riverb", "riverx"], ["export"], ["export", "--format", "fasttext"]
    errors = pick(random, ["strict", "replace", "skip"])
    yield file.name, "vectors", *pick(random, commands), "-m", "vectors", "--errors", errors


@cache
def parts_of(file):
    parts = load_language_model(ExportedFile(file))
    return parts, encoded(parts.vocabulary.core_lexicon.encode(TEXT.encode() + b"the zzz\n"))


def arrays(random, files):
    """What `models` does to the arrays, but straight to the core, which is far quicker."""
    parts, text = parts_of(pick(random, files))
    groups = [dict(x) for x in (parts.weights, parts.log_z_head, parts.counts.arrays)]
    group = groups[pick(random, [0, 0, 1, 2, 2, 2])]
    name = pick(random, [*group])
    group[name] = np.ascontiguousarray(damaged_array(group[name], random))
    method = LogZMethod(pick(random, ["learnt", "shortlist", "exact", "mean"]), True, 20)
    try:
        with np.errstate(all="ignore"):
            trie = Trie(groups[2], parts.counts.end_id)
            backend = core_backend(
                replace(parts, weights=groups[0], log_z_head=groups[1], counts=trie)
            )
            [*backend.score_in_batches(text, method)]
            backend.step_function(method)(backend.start_state, 2), trie.list_successors(2)
            if group is groups[2]:
                trie.validated_core.grade_ngrams(), [*trie.iterate()]
    except (ValueError, TypeError, LookupError, NceLmError):
        return 1
    return 0


def main(kind, seed, count, *files):
    if "libasan" not in os.environ.get("LD_PRELOAD", ""):  # which maps terabytes
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    statuses = []
    for case in range(int(seed), int(seed) + int(count)):
        random = np.random.default_rng(case)
        if kind == "arrays":
            write(f"case {case}", "latest")
            statuses.append(arrays(random, [*map(Path, files)]))
            continue
        for damaged, *arguments in globals()[kind](random, [*map(Path, files)]):
            write(what := f"case {case}, with {damaged} damaged: {arguments}", "latest")
            faulthandler.dump_traceback_later(SECONDS, exit=True)
            try:
                statuses.append(run_cli(*arguments).status)
            except Exception:
                print(what, traceback.format_exc(-5), file=sys.stderr)
                statuses.append(-1)
    print(json.dumps(statuses))


if __name__ == "__main__":
    main(*sys.argv[1:])
