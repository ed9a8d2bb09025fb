"""Damages files at random, and checks that nce-lm either uses them or refuses them cleanly.

    python fuzzing.py KIND FIRST_SEED COUNT FILE...

KIND is "models", "arrays", "lists" or "vectors". Each of the COUNT cases has its own seed, so a
failure can be repeated alone. The script prints the exit statuses as JSON, with -1 for an uncaught
exception. It keeps a description of the current case in the file "latest", which survives a crash.

It is a process of its own, with caps on its memory and on each command's time, since what it looks
for is a crash. tests/core/test_fuzz.py runs it.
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
from typing import NamedTuple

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

MAX_MEMORY_BYTES = 3 << 30
MAX_COMMAND_SECONDS = 100
TEXT = "the lamp is lit\nand the keeper of it is not\n"
LOG_Z_METHODS = "learnt", "shortlist", "exact", "mean"
# Bytes and JSON values that are likely to trip a parser.
ODD_BYTES = (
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
ODD_VALUES = None, -1, 0, 1, 2**40, 1e300, "x", "", [], {}, [1], True


class Case(NamedTuple):
    """Something that has been damaged, and the commands that should read it."""

    damaged_name: str
    commands: list[list]


def pick(rng, choices):
    """Return one of the choices. Unlike `rng.choice`, this does not turn them into an array."""
    return choices[rng.integers(len(choices))]


# Ways to damage a value. Each returns a new one.


def damage_bytes(data, rng):
    """Make up to three edits, each of which inserts some bytes and deletes those that follow."""
    for _ in range(rng.integers(1, 4)):
        reach = pick(rng, [120, len(data)])  # Half of the edits are aimed at the header.
        position = rng.integers(min(len(data), reach) + 1)
        stutter = data[position : position + 20] * 3
        inserted = pick(rng, [b"", rng.bytes(2), pick(rng, ODD_BYTES), stutter])
        num_deleted = pick(rng, [0, 1, 1, 4, 4, 10**9])
        data = data[:position] + inserted + data[position + num_deleted :]
    return data


def damage_array(array, rng):
    """Overwrite some of the array's bytes, or else change its shape or its type."""
    flat = array.copy().reshape(-1)
    if len(flat) and rng.random() < 0.6:
        raw = flat.view(np.uint8)
        num_overwritten = pick(rng, [1, 4, len(raw)])
        positions = rng.integers(len(raw), size=num_overwritten)
        random_bytes = rng.integers(256, size=num_overwritten)
        raw[positions] = pick(rng, [255, 127, 0, random_bytes])
        return flat.reshape(array.shape)
    reshaped = flat[: len(flat) // 2], flat[:0], flat[None], np.atleast_1d(array)[:-1], array.T
    with np.errstate(all="ignore"):
        converted = array.astype(pick(rng, ["u1", "i4", "i8", "f8"]))
    return pick(rng, [*reshaped, converted])


def damage_json(value, rng):
    """Delete or replace one value, at any depth."""
    has_keys = isinstance(value, dict) and len(value) > 0
    if not has_keys or rng.random() < 0.05:
        return pick(rng, ODD_VALUES)
    keys = list(value)
    if "calibration" in value:
        keys += ["calibration"] * 20  # Scoring reads this part of a report, so aim at it.
    key = pick(rng, keys)
    if rng.random() < 0.2:
        return {name: item for name, item in value.items() if name != key}
    return value | {key: damage_json(value[key], rng)}


def damage_one_setting(yaml_data, rng):
    lines = yaml_data.split(b"\n")
    index = rng.integers(len(lines))
    key = lines[index].partition(b":")[0]
    lines[index] = key + b": " + pick(rng, [b"0", b"1", b"8", b"null", b"true"])
    return b"\n".join(lines)


def damage_inner_file(name, data, run_id, rng):
    """Damage one of the files inside an exported model, and put right any checksum of its own."""
    if name == CONFIG and rng.random() < 0.7:
        return damage_one_setting(data, rng)
    if not name.endswith(".json") or name == TOKENIZER:
        return damage_bytes(data, rng)
    value = damage_json(json.loads(data), rng)
    if isinstance(value, dict):
        value = seal_report(value, run_id) if name == REPORT else seal_manifest(value)
    return json.dumps(value).encode()


# The kinds of case that run commands. Each writes its damaged file in the working folder.


def make_model_case(rng, files):
    """Damage an exported model and give it a valid checksum, which would catch any other damage.

    The model is a set of arrays. Each is either a compressed inner file, or one tensor of an inner
    file and named "file/tensor".
    """
    arrays, facts = read_tensors(pick(rng, files))
    run_id = json.loads(zlib.decompress(arrays[MANIFEST]))["id"]
    inner_file = pick(rng, sorted({name.partition("/")[0] for name in arrays}))
    name = pick(rng, [name for name in arrays if name.startswith(inner_file)])
    if rng.random() < 0.05:
        del arrays[name]
    elif "/" in name or rng.random() < 0.1:
        arrays[name] = damage_array(arrays[name], rng)
    else:
        data = damage_inner_file(name, zlib.decompress(arrays[name]), run_id, rng)
        arrays[name] = np.frombuffer(zlib.compress(data), np.uint8)
    write_tensors(Path("draft"), Tensors(arrays, facts))
    Path("draft").replace("model")

    text = write(TEXT)
    scoring_options = [["--log-z", method] for method in LOG_Z_METHODS] + [["--leave-out"]]
    other_commands = [
        ["info"],
        ["eval", text],
        ["generate", "--max-tokens", 3],
        ["vectors", "export"],
        ["export", "--valid", text, "--out", "small.ncelm", "--max-size", "20kB"],
        ["export", "--valid", text, "--out", "small.arpa"],
    ]
    score = ["score", "-m", "model", text, *pick(rng, scoring_options)]
    other = [*pick(rng, other_commands), "-m", "model"]
    return Case(name, [score, other])


def n_best_files():
    """Return what `rescore` reads, by file name: two utterances with two hypotheses each."""
    texts = {
        "kaldi": "",
        "moses": "",
        "scores": "",
        "kaldi.ref": "u0 the lamp\nu1 is lit\n",
        "moses.ref": "the lamp\nis lit\n",
    }
    for number, words in enumerate(TEXT.splitlines() * 2):
        utterance = number // 2
        texts["kaldi"] += f"u{utterance}-{number} {words}\n"
        texts["moses"] += f"{utterance} ||| {words} ||| LM0= -1 ||| -{number}\n"
        texts["scores"] += f"u{utterance}-{number} -{number}.5\n"
    return texts


def make_n_best_case(rng, files):
    """Damage an n-best list, its scores or its references. `files` has only the model."""
    layout = pick(rng, ["kaldi", "moses"])
    damaged_name = pick(rng, [layout, layout, "scores", f"{layout}.ref"])
    for name, text in n_best_files().items():
        data = text.encode()
        if name == damaged_name:
            data = damage_bytes(data, rng)
        write(data, name)

    scores = ["--scores", "scores"] if layout == "kaldi" else []
    tasks = [], ["--best", *scores], ["--references", f"{layout}.ref", "--json", *scores]
    extras = [], ["--errors", "skip"], ["--errors", "replace"], ["--context", "stream"]
    options = "--format", layout, *pick(rng, tasks), *pick(rng, extras)
    return Case(damaged_name, [["rescore", "-m", files[0], layout, *options]])


def make_vectors_case(rng, files):
    """Damage a file of word vectors."""
    file = pick(rng, files)
    write(damage_bytes(file.read_bytes(), rng), "draft").replace("vectors")
    errors = pick(rng, ["strict", "replace", "skip"])
    actions = ["nearest", "riverb", "riverx"], ["export"], ["export", "--format", "fasttext"]
    command = ["vectors", *pick(rng, actions), "-m", "vectors", "--errors", errors]
    return Case(file.name, [command])


def make_classifier_case(rng, files):
    """Damage an exported classifier or scorer, as `make_model_case` does."""
    name = make_model_case(rng, files).damaged_name
    text = write(TEXT)
    predict = ["classifier", "predict", text, *pick(rng, [[], ["--explain"], ["--json"]])]
    others = ["info", "--card"], ["export", "--out", "small.ncelm", "--max-size", "20kB"]
    return Case(name, [[*predict, "-m", "model"], [*pick(rng, others), "-m", "model"]])


CASE_MAKERS = {
    "classifiers": make_classifier_case,
    "models": make_model_case,
    "lists": make_n_best_case,
    "vectors": make_vectors_case,
}


def run_commands(case, seed):
    """Return the exit status of each of the case's commands, or -1 for an uncaught exception."""
    statuses = []
    for arguments in case.commands:
        description = f"case {seed}, with {case.damaged_name} damaged: {arguments}"
        write(description, "latest")
        faulthandler.dump_traceback_later(MAX_COMMAND_SECONDS, exit=True)
        try:
            statuses.append(run_cli(*arguments).status)
        except Exception:
            print(description, traceback.format_exc(-5), file=sys.stderr)
            statuses.append(-1)
    return statuses


# The kind "arrays" damages a model's arrays as "models" does, but gives them straight to the core,
# which is far quicker.


@cache
def load_model_and_text(file):
    model = load_language_model(ExportedFile(file))
    ids = model.vocabulary.core_lexicon.encode(TEXT.encode() + b"the zzz\n")
    return model, encoded(ids)


def run_core_on_damaged_array(rng, files):
    """Return 0 if the core used the damaged model, or 1 if it refused."""
    model, text = load_model_and_text(pick(rng, files))
    weights = dict(model.weights)
    head = dict(model.log_z_head)
    trie_arrays = dict(model.counts.arrays)
    damaged = pick(rng, [weights, weights, head, trie_arrays, trie_arrays, trie_arrays])
    name = pick(rng, list(damaged))
    damaged[name] = np.ascontiguousarray(damage_array(damaged[name], rng))
    method = LogZMethod(pick(rng, LOG_Z_METHODS), charges_spelling=True, shortlist_size=20)
    try:
        with np.errstate(all="ignore"):
            trie = Trie(trie_arrays, model.counts.end_id)
            backend = core_backend(replace(model, weights=weights, log_z_head=head, counts=trie))
            list(backend.score_in_batches(text, method))
            backend.step_function(method)(backend.start_state, 2)
            trie.list_successors(2)
            if damaged is trie_arrays:
                trie.validated_core.grade_ngrams()
                list(trie.iterate())
    except (ValueError, TypeError, LookupError, NceLmError):
        return 1
    return 0


def main(kind, first_seed, count, *file_names):
    if "libasan" not in os.environ.get("LD_PRELOAD", ""):  # which maps terabytes
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    files = [Path(name) for name in file_names]
    statuses = []
    for seed in range(int(first_seed), int(first_seed) + int(count)):
        rng = np.random.default_rng(seed)
        if kind == "arrays":
            write(f"case {seed}", "latest")
            statuses.append(run_core_on_damaged_array(rng, files))
        else:
            statuses += run_commands(CASE_MAKERS[kind](rng, files), seed)
    print(json.dumps(statuses))


if __name__ == "__main__":
    main(*sys.argv[1:])
