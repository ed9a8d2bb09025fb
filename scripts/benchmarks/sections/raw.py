"""Bits per byte, size and scoring speed on raw text, against sentencepiece and then KenLM.

That peer is CCNet's recipe. We give no option but `--time` and `--config`: the default model gets
each of --times, and `fast` gets half of the peer's time. The first default model and `fast` are
exported, and timed as they score JSON Lines on one core. --peers adds other sizes of the peer.
The start of --unseen shows what the default model gains from its memory in another domain.
The two exports and the peer are also drawn, as quality against speed.
"""

import json
import time
from collections.abc import Callable
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

from benchmarks import pictures
from benchmarks.commands import NCE_LM, Command, join_words, run_for_json, time_command
from benchmarks.harness import EARLIER_PREFIX, Bench, parse_time_limit
from benchmarks.peers import ccnet, gigatoken
from benchmarks.peers.ccnet import CcNet, read_clean_text
from benchmarks.report import show
from benchmarks.scoring_speed import choose_builds
from benchmarks.timing import Measurement, measure_in_turns
from nce_lm.storage.finding import find_language_model
from nce_lm.text.file_encoder import cut_segments
from nce_lm.text.subwords import SubwordTokenizer

TITLE = "raw text with no options, beside sentencepiece and then KenLM, as CCNet uses them"

_DEFAULT_TIME_LIMITS = ("1x", "0.2x")
_SCORED_BYTES = 12_000_000
# By model: its timings in each round. `fast` is done in about the time of its start-up.
_OUR_REPEATS = {"default": 1, "fast": 3}
_NAMES_IN_PICTURE = {"default": "nce-lm", "fast": "nce-lm --config fast"}
_MAX_TOKENISED_CHARACTERS = 100_000_000
_EVALUATED_CHARACTERS = 500_000  # of --unseen


class StoredModel(NamedTuple):
    path: Path  # a run folder or an exported file
    seconds: float  # that it took to make, from raw text


def run(bench: Bench) -> None:
    if not ccnet.is_installed():
        show("the peer", "skipped: it needs KenLM's programs, its module and sentencepiece")
        return
    peer = CcNet(bench)
    show("the peer", peer.describe())

    first_limit, *other_limits = bench.time_limits or _DEFAULT_TIME_LIMITS
    exports = {
        "default": _export(bench, peer, _train(bench, peer, first_limit)),
        "fast": _export(bench, peer, _train(bench, peer, "0.5x", "--config", "fast")),
    }
    _show_gain_from_memory(bench, exports["default"].path)
    speeds = _compare_scoring_speeds(bench, peer, exports)
    _draw(bench, peer, exports, speeds)
    _show_tokenizer_speed(bench, exports["fast"].path)
    peer.delete_binary()
    for limit in other_limits:
        _train(bench, peer, limit)

    for variant in bench.ccnet_variants:
        vocabulary_size, order = map(int, variant.split(","))
        other_peer = CcNet(bench, vocabulary_size, order)
        show(f"the peer, {vocabulary_size:,} pieces, order {order}", other_peer.describe())
        other_peer.delete_binary()


def _train(bench: Bench, peer: CcNet, limit: str, *options: str) -> StoredModel:
    """Train under one of --times, with this checkout or the earlier commit, and show the result."""
    folder = bench.use_empty_cache() / "run"
    options = (*options, "--time", f"{parse_time_limit(limit, peer.seconds):g}s")
    is_earlier = limit.startswith(EARLIER_PREFIX)
    program = bench.earlier_nce_lm if is_earlier else NCE_LM
    report = run_for_json([*program, "train", bench.train, *options, "--out", folder])
    model = StoredModel(folder, report["seconds"])
    show(
        join_words(bench.earlier_commit if is_earlier else "nce-lm", *options),
        f"{_evaluate(bench, peer, model)}, {report['vocabulary_size']:,} pieces, "
        f"width {report['config']['model']['dim']}",
    )
    return model


def _export(bench: Bench, peer: CcNet, trained: StoredModel) -> StoredModel:
    """Export a run, and show the result with the time of both steps."""
    file = trained.path.with_suffix(".ncelm")
    export_seconds = time_command([*NCE_LM, "export", "-m", trained.path, "--out", file])
    exported = StoredModel(file, trained.seconds + export_seconds)
    show("  exported", f"{_evaluate(bench, peer, exported)}, {file.stat().st_size / 1e6:,.0f} MB")
    return exported


@cache
def _measure_bits_per_byte(model: Path, text: Path, *options: str) -> float:
    return run_for_json([*NCE_LM, "eval", "-m", model, text, *options])["bits_per_byte"]


def _evaluate(bench: Bench, peer: CcNet, model: StoredModel) -> str:
    """Describe a model's bits per byte on the test text, relative to the peer's, and its time."""
    bits_per_byte = _measure_bits_per_byte(model.path, bench.test)
    change = bits_per_byte / peer.bits_per_byte - 1
    return f"{bits_per_byte:.3f} bits a byte ({change:+.1%}), {model.seconds:.0f} s"


def _show_gain_from_memory(bench: Bench, file: Path) -> None:
    """Show how much the history cache lowers the bits per byte, with each line scored alone."""
    texts = {"the test text": bench.test}
    if bench.unseen_text:
        lines = read_clean_text(bench.unseen_text, _EVALUATED_CHARACTERS).decode().splitlines()
        texts["--unseen"] = bench.write_lines("other-domain", lines)
    for name, text in texts.items():
        with_memory = _measure_bits_per_byte(file, text)
        without = _measure_bits_per_byte(file, text, "--no-memory")
        change = with_memory / without - 1
        show(f"the memory, on {name}", f"{without:.3f} to {with_memory:.3f} ({change:+.1%})")


def _compare_scoring_speeds(
    bench: Bench, peer: CcNet, exports: dict[str, StoredModel]
) -> dict[str, float]:
    """Show the MB a second on one core, from JSON Lines to printed scores, without start-up.

    Return them by the labels of their rows.
    """
    records, num_bytes = _make_records(bench.unseen_text or bench.test)
    all_records = bench.write_lines("records", records)
    one_record = bench.write_lines("one", records[:1])

    def time_ours(program: Command, name: str) -> float:
        file = exports[name].path
        command = [*program, "score", "-m", file, "--field", "text", "--threads", 1]
        both = [partial(time_command, command, records) for records in (all_records, one_record)]
        with_all, with_one = measure_in_turns(both, _OUR_REPEATS[name])
        return with_all - with_one

    timings: dict[str, Measurement] = {}
    for name, loop in ccnet.SCORING_LOOPS.items():
        timings[_label_peer(name)] = partial(peer.seconds_to_score, all_records, loop)
    for name in exports:
        for suffix, program in choose_builds().items():
            timings[name + suffix] = partial(time_ours, program, name)
    all_seconds = measure_in_turns(list(timings.values()), num_rounds=3)
    peer_seconds = all_seconds[0]
    speeds = {}
    for label, seconds in zip(timings, all_seconds, strict=True):
        speeds[label] = num_bytes / seconds / 1e6
        show(label, f"{speeds[label]:.1f} MB/s, {peer_seconds / seconds:.1f}x")
    return speeds


def _label_peer(loop_name: str) -> str:
    return f"the peer, {loop_name}"


def _draw(
    bench: Bench, peer: CcNet, exports: dict[str, StoredModel], speeds: dict[str, float]
) -> None:
    """Draw the exports beside the peer, which is given the speed of its faster loop."""

    def describe(file: Path, seconds: float) -> str:
        return f"{file.stat().st_size / 1e6:,.0f} MB, made in {seconds:.0f} s"

    models = [
        pictures.ScoringModel(
            name="sentencepiece + KenLM",
            details=describe(peer.model.binary, peer.seconds),
            bits_per_byte=peer.bits_per_byte,
            megabytes_per_second=max(speeds[_label_peer(name)] for name in ccnet.SCORING_LOOPS),
            is_peer=True,
        )
    ]
    for name, export in exports.items():
        models.append(
            pictures.ScoringModel(
                name=_NAMES_IN_PICTURE[name],
                details=describe(export.path, export.seconds),
                bits_per_byte=_measure_bits_per_byte(export.path, bench.test),
                megabytes_per_second=speeds[name],
                is_peer=False,
            )
        )
    pictures.plot_quality_against_speed("raw", bench, models)


def _make_records(text: Path) -> tuple[list[str], int]:
    """Return JSON Lines of a text, which is repeated if it is short, and their bytes of text."""
    records = []
    num_bytes = 0
    for line in cycle(read_clean_text(text).splitlines()):
        records.append(json.dumps({"text": line.decode()}, ensure_ascii=False))
        num_bytes += len(line) + 1
        if num_bytes > _SCORED_BYTES:
            break
    return records, num_bytes


def _show_tokenizer_speed(bench: Bench, file: Path) -> None:
    """Show how fast the core and gigatoken cut text into the model's subwords, on one core.

    Each round makes a new tokenizer, so none has any of the text in its cache when it starts.
    """
    stored = find_language_model(file).tokenizer
    definition = stored.definition
    if not (stored.core_token_list and definition):
        return
    text = read_clean_text(bench.unseen_text or bench.train, _MAX_TOKENISED_CHARACTERS)
    segments = [segment for segment, _ in cut_segments([text], stored)]

    def measure_speed(load_encoder: Callable[[str], Callable[[bytes], object]]) -> float:
        encode = load_encoder(definition)
        start = time.perf_counter()
        for segment in segments:
            encode(segment)
        return len(text) / (time.perf_counter() - start) / 1e6

    def load_ours(definition: str) -> Callable[[bytes], object]:
        return SubwordTokenizer(stored.config, definition).encode_in_core

    speeds: dict[str, Measurement] = {"the tokenizer alone": partial(measure_speed, load_ours)}
    if gigatoken.is_installed():
        speeds["gigatoken, with the same subwords"] = partial(measure_speed, gigatoken.load_encoder)
    for label, speed in zip(speeds, measure_in_turns(list(speeds.values()), 3), strict=True):
        show(label, f"{speed:.0f} MB/s")
