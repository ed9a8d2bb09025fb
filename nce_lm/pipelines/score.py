"""`nce-lm score`'s formats."""

import json
import math
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import lru_cache, partial
from itertools import count, islice, starmap
from typing import Any, NamedTuple

import msgspec
import numpy as np

from nce_lm.base.arrays import Array, Booleans
from nce_lm.base.errors import NceLmError
from nce_lm.base.units import LN_2, LN_10, perplexity_of
from nce_lm.io.batches import Batch, Columns, Lines, Rows
from nce_lm.io.encodings import Layout
from nce_lm.io.fields import parsed
from nce_lm.io.symbols import END, LINE_END
from nce_lm.lm.decoding.states import Speller, Stepper
from nce_lm.lm.decoding.words import Token, Words, joined
from nce_lm.lm.scoring.scorer import Scores
from nce_lm.pipelines.labelling import Labelling
from nce_lm.pipelines.measures import measured
from nce_lm.pipelines.pipeline import Pipeline, Write
from nce_lm.pipelines.writers import Output, with_columns
from nce_lm.text.encoding import cut_segments
from nce_lm.text.vocabulary import MAX_WORD_LENGTH

FORMATS = "log10", "perplexity", "bits-per-byte", "junk", "jsonl", "records", "kenlm", "surprisal"

_PIECES_PER_WRITE = 1 << 16


class _Answers(NamedTuple):
    batch: Batch
    figures: dict[str, Array]  # in JSON, `a.b` is b inside a
    skipped: Booleans

    def objects(self) -> list[dict[str, Any] | None]:
        objects: list[Any] = [{} for _ in self.skipped]
        for name, column in self.figures.items():
            outer, _, inner = name.rpartition(".")
            for own, value in zip(objects, column.tolist(), strict=True):
                (own.setdefault(outer, {}) if outer else own)[inner] = value
        return [
            None if skips else x for x, skips in zip(objects, self.skipped.tolist(), strict=True)
        ]


def score(
    pipeline: Pipeline | Labelling, format_name: str, key: str, by: str, write: Write
) -> None:
    """`key` names the answer that is added to a record. Surprisal is `by` word or token."""
    if format_name == "records":
        _write_records(_answers(pipeline), key, write)
        return
    if format_name == "jsonl":
        output = _json_lines(_answers(pipeline), key if pipeline.input.field is not None else None)
    elif isinstance(pipeline, Labelling):
        output = ("%.6g\n" * len(x) % tuple(x.tolist()) for _, x, _ in pipeline.chances())
    else:
        others = {
            "log10": _log10(pipeline),
            "kenlm": _kenlm(pipeline),
            "surprisal": _surprisal(pipeline, by == "word"),
        }
        output = others.get(format_name) or _measure(pipeline, format_name)
    for text in output:
        write(text.encode())


def _log10(pipeline: Pipeline) -> Iterator[str]:
    for _, _, scores, against in pipeline.scored():
        values = scores.differences(*against) if against else scores.log_probs / LN_10
        yield "%.6f\n" * len(values) % tuple(values.tolist())


def _measure(pipeline: Pipeline, by: str) -> Iterator[str]:
    for _, values in measured(pipeline.scored(), by):
        values = 10 ** values.clip(max=300) if pipeline.others and by == "perplexity" else values
        yield "%.7g\n" * len(values) % tuple(values.tolist())


def _json_lines(batches: Iterator[_Answers], key: str | None) -> Iterator[str]:
    for answers in batches:
        lines: list[str] = []
        try:
            if key is None:
                lines += (json.dumps(answer) + "\n" for answer in answers.objects())
            else:
                lines += _with_answers(answers, key, keeps_skipped=False)
        finally:
            yield "".join(lines)


def _write_records(batches: Iterator[_Answers], key: str, write: Write) -> None:
    with closing(Output(write)) as output:
        for answers in batches:
            batch, figures, skipped = answers
            if isinstance(batch, Rows | Columns):
                columns = {f"{key}_{name.replace('.', '_')}": x for name, x in figures.items()}
                batch = with_columns(batch, columns, skipped)
            else:
                lines = [x.encode() for x in _with_answers(answers, key, keeps_skipped=True)]
                ends = np.cumsum([*map(len, lines)])
                batch = Lines(batch.source, Layout("utf-8"), batch.numbers, b"".join(lines), ends)
            output.add(batch, np.ones_like(skipped))


def _figures(scores: Scores, prefix: str = "") -> dict[str, Array]:
    figures = {
        "log10_prob": (scores.log_probs / LN_10).round(6),
        "perplexity": np.array([float(f"{x:.7g}") for x in scores.perplexities.tolist()]),
        "tokens": scores.token_counts,
        "oov": scores.oov_counts,
        "bits_per_byte": (scores.bits / scores.byte_counts).round(6),
    }
    if scores.repetitions is not None:
        figures["repetition"] = scores.repetitions.round(6)
    return {prefix + name: column for name, column in figures.items()}


def _answers(pipeline: Pipeline | Labelling) -> Iterator[_Answers]:
    if isinstance(pipeline, Labelling):
        for batch, chances, _ in pipeline.chances(is_whole=True):
            rounded = np.array([float(f"{x:.6g}") for x in chances.tolist()])
            labels = np.full(len(chances), pipeline.labeller.labels[pipeline.label])
            yield _Answers(batch, {"label": labels, "probability": rounded}, np.isnan(chances))
        return
    for batch, _, scores, others in pipeline.scored(is_whole=True):
        figures = _figures(scores)
        for against in others:
            figures |= _figures(against, "against.")
            figures["difference"] = scores.differences(against).round(6)
        yield _Answers(batch, figures, np.isnan(scores.log_probs))


def _with_answers(answers: _Answers, key: str, keeps_skipped: bool) -> Iterator[str]:
    """Spliced in, since parsing and writing would change a record's numbers and escapes."""
    batch, name = answers.batch, json.dumps(key)
    for number, record, answer in zip(
        batch.numbers, _as_json(batch), answers.objects(), strict=False
    ):
        entry = f"{name}: {json.dumps(answer)}"
        if answer is None and not keeps_skipped:
            yield "null\n"
        elif not record:
            yield "\n" if keeps_skipped else f"{{{entry}}}\n"
        elif answer is not None and key not in record and "\\u" not in record:  # it cannot clash
            yield f"{record[:-1]}, {entry}}}\n"
        elif (keys := _keys_of(record)) is None:
            yield f"{record}\n"
        elif key in keys:
            raise NceLmError(
                f"{batch.source.name}, line {number} already has the key {key!r}. Choose another "
                "with --name."
            )
        else:
            yield f"{record[:-1]}{', ' * bool(keys)}{entry}}}\n"


def _keys_of(record: str) -> list[str] | None:
    with suppress(ValueError, RecursionError):
        if isinstance(fields := parsed(record), dict):
            return list(fields)
    return None


def _as_json(batch: Batch) -> Iterator[str]:
    if isinstance(batch, Columns):
        try:
            return (x.decode() for x in [*map(msgspec.json.encode, batch.table.rows.to_pylist())])
        except (OverflowError, TypeError, ValueError) as error:
            raise NceLmError(
                f"{batch.source.name} has a value that JSON cannot hold ({error}). Use --format "
                "records, which writes Parquet."
            ) from None
    if isinstance(batch, Rows):
        rows = ([cell.decode(errors="replace") for cell in row] for row in batch.cells)
        names = batch.header.names
        names = [f"{x}.{at}" if x in names[:at] else x for at, x in enumerate(names)]
        return (json.dumps(dict(zip(names, row, strict=False))) for row in rows)
    records = (x.replace(b"\0", b"\xff").decode(errors="replace") for x in batch.contents())
    return (record.lstrip("\ufeff").strip() for record in records)


def _kenlm(pipeline: Pipeline) -> Iterator[str]:
    engine = pipeline.scorer.engine
    reach, vocabulary = engine.backend.reach or math.inf, engine.run.vocabulary
    first, tokens, oov = 0 if pipeline.scorer.opens else -1, 0, 0
    nats = known_nats = 0.0

    def pieces(scores: Scores) -> Iterator[str]:
        nonlocal tokens, oov, nats, known_nats
        for total, unknown, row in zip(
            scores.log_probs.tolist(), scores.oov_counts.tolist(), _rows(scores), strict=True
        ):
            history = first
            for word, index, log_prob in () if math.isnan(total) else row:
                number = 0 if index < 0 or index == vocabulary.unk_id else index + 1
                yield f"{word}={number} {min(history + 1, reach) + 1} {log_prob / LN_10:.6f}\t"
                history = first if index == vocabulary.end_id else history + 1
                tokens, nats = tokens + 1, nats - log_prob
                known_nats -= 0 if index < 0 else log_prob
            oov += unknown
            yield f"Total: {total / LN_10:.6f} OOV: {unknown}\n"

    for scored in pipeline.scored():
        yield from _joined(pieces(scored.scores))
    yield (
        f"Perplexity including OOVs:\t{perplexity_of(nats, tokens):.6f}\n"
        f"Perplexity excluding OOVs:\t{perplexity_of(known_nats, tokens - oov):.6f}\n"
        f"OOVs:\t{oov}\nTokens:\t{tokens}\n"
    )


def _surprisal(pipeline: Pipeline, by_word: bool) -> Iterator[str]:
    yield "sentence_id\ttoken_id\ttoken\tsurprisal" + "\toov" * by_word + "\n"
    sentences, known = count(1), ("\t0", "\t1") if by_word else ("", "")
    run = (engine := pipeline.scorer.engine).run
    join: Any = partial(starmap, joined)
    # Read from its end, a word closes with its own space.
    if by_word and not (run.tokenizer.gives_words or run.config.text.reverse):
        join = partial(Words(Stepper(engine, Speller(run))).scored, opens=pipeline.scorer.opens)
    for scored in pipeline.scored():
        rows = _rows(scored.scores, join if by_word else None)
        yield from _joined(
            f"{sentence}\t{place}\t{word}\t{-log_prob / LN_2:.6f}{known[index < 0]}\n"
            for row, sentence in zip(rows, sentences, strict=False)
            for place, (word, index, log_prob) in enumerate(row, 1)
        )


def _rows(
    scores: Scores, join: Callable[..., Iterator[Token]] | None = None
) -> Iterator[Iterator[Token]]:
    """For each record, its tokens, or what `join` makes of each word's."""
    ids, log_probs = map(int, scores.ids), map(float, scores.token_log_probs)
    tokens = zip(scores.tokens(), ids, log_probs, strict=True)
    words = _words_of(scores)
    for length in np.diff(scores.edges).tolist():
        row = islice(tokens, length)
        listed = join(_by_word(words, row)) if join else row
        yield (token for token in listed if token[1] != scores.unscored_id)
        deque(listed, 0)  # whatever the caller left unread


def _words_of(scores: Scores) -> Iterator[tuple[str, list[str]]]:
    """As they were written, each with its tokens, and with the end mark after each line."""
    split = lru_cache(1 << 16)(scores.tokenizer.split_word)
    for segment, _ in cut_segments([scores.text], scores.tokenizer):
        for space, word in re.findall(r"( ?)([^ \n]+|\n)", segment.decode()):
            yield (END, [END]) if word == LINE_END else (word, split(word, not space))


def _by_word(
    words: Iterator[tuple[str, list[str]]], row: Iterator[Token]
) -> Iterator[tuple[str, list[Token]]]:
    for first in row:
        word, spelling = next(words)
        while not spelling:  # the tokenizer drops it
            yield word, []
            word, spelling = next(words)
        tokens = [first, *islice(row, len(spelling) - 1)]
        if len(word) <= MAX_WORD_LENGTH and [x for x, _, _ in tokens] != spelling:
            raise NceLmError(
                f"the model's tokenizer joins {word!r} to a word beside it, so it has no surprisal "
                "of its own. Use --by token."
            )
        yield word, tokens


def _joined(pieces: Iterator[str]) -> Iterator[str]:
    """Few enough at a time that one very long line needs little memory."""
    while text := "".join(islice(pieces, _PIECES_PER_WRITE)):
        yield text
