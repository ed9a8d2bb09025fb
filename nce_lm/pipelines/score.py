"""Records beside their scores, a batch at a time, and `nce-lm score`'s formats for them."""

import io
import json
import math
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations, count, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nce_lm.config.schema import Config, InputConfig
from nce_lm.engine.opening import engines
from nce_lm.engine.scoring import Engine, Scorer, Scores
from nce_lm.errors import ConfigError, NceLmError
from nce_lm.progress import SILENT, Progress
from nce_lm.stored.finding import find_model
from nce_lm.text.clean import END
from nce_lm.text.lines import Extract, Lines, Record, read_records
from nce_lm.text.sources import Source, name_of, total_size
from nce_lm.text.vocabulary import MAX_WORD_LENGTH, OUT_OF_VOCABULARY
from nce_lm.units import LN_10, perplexity_of
from nce_lm.workers import overlapped

# Takes a batch's output, and passes it on at once.
Write = Callable[[bytes], object]
_Token = tuple[str, int, float]  # with its id and its log-probability

# Endless input cannot wait for its end to be warned about.
_WORDS_BEFORE_A_WARNING = 20_000
_PIECES_PER_WRITE = 1 << 16


class Scored(NamedTuple):
    batch: Lines
    records: list[Record]  # none if the lines were clean as they stood
    scores: Scores
    others: list[Scores]  # by any further models


@dataclass(frozen=True)
class Pipeline:
    sources: Sequence[Source]
    input: InputConfig
    scorer: Scorer
    others: Sequence[Scorer] = ()
    progress: Progress = SILENT

    def scored(self, extract: Extract | None = None) -> Iterator[Scored]:
        coverage, name = self.scorer.coverage, name_of(self.sources)
        scorers = [self.scorer, *self.others]
        batches = read_records(self.sources, self.input, self.progress, extract)

        def score(read: tuple[Lines, list[Record] | None]) -> Scored:
            batch, records = read
            texts = [record.text for record in records or ()]
            ours, *others = (x(texts) if texts else x.lines(batch.data) for x in scorers)
            return Scored(batch, records or [], ours, others)

        # A pipe is not read ahead, since its writer may be waiting for an answer.
        overlaps = total_size(self.sources) and all(x.waits_on_python for x in scorers)
        for scored in overlapped(score, batches) if overlaps else map(score, batches):
            yield scored
            if coverage.words >= _WORDS_BEFORE_A_WARNING:
                coverage.warn(name)
        coverage.warn(name)


@contextmanager
def open_pipeline(
    sources: Sequence[Source],
    config: Config,
    models: Sequence[Path | None],
    make_scorer: Callable[[Engine], Scorer],
    progress: Progress = SILENT,
) -> Iterator[Pipeline]:
    runs = [find_model(model) for model in models]
    for one, other in combinations(runs, 2):
        if one.path.samefile(other.path):
            raise ConfigError(f"two of the models are both {other.path}. Name two runs.")
    with engines(runs, config.runtime) as loaded:
        scorer, *others = map(make_scorer, loaded)
        yield Pipeline(sources, config.input, scorer, others, progress)


def score(pipeline: Pipeline, format_name: str, key: str, by: str, write: Write) -> None:
    """`key` names the answer that is added to a JSON record. Surprisal is `by` word or token."""
    outputs = {
        "log10": _log10(pipeline),
        "perplexity": _perplexity(pipeline),
        "jsonl": _json_lines(pipeline, key),
        "kenlm": _kenlm(pipeline),
        "surprisal": _surprisal(pipeline, by == "word"),
    }
    for text in outputs[format_name]:
        write(text.encode())


def _log10(pipeline: Pipeline) -> Iterator[str]:
    for _, _, scores, against in pipeline.scored():
        values = scores.differences(*against) if against else scores.log_probs / LN_10
        yield "%.6f\n" * len(values) % tuple(values.tolist())


def _perplexity(pipeline: Pipeline) -> Iterator[str]:
    for _, _, scores, against in pipeline.scored():
        values = 10 ** scores.differences(*against) if against else scores.perplexities
        yield "%.7g\n" * len(values) % tuple(values.tolist())


def _json_lines(pipeline: Pipeline, key: str) -> Iterator[str]:
    for scored in pipeline.scored():
        answers = _objects(scored.scores)
        for against in scored.others:
            differences = scored.scores.differences(against).tolist()
            for answer, other, difference in zip(
                answers, _objects(against), differences, strict=True
            ):
                answer |= {"against": other, "difference": round(difference, 6)}
        lines: list[str] = []
        try:
            for index, answer in enumerate(answers):
                if scored.records and scored.records[index].text is None:
                    lines.append("null\n")
                elif pipeline.input.field is None:
                    lines.append(json.dumps(answer) + "\n")
                else:
                    lines.append(_with_answer(scored, index, key, answer))
        finally:
            yield "".join(lines)


def _objects(scores: Scores) -> list[dict[str, Any]]:
    columns = scores.log_probs / LN_10, scores.perplexities, scores.token_counts, scores.oov_counts
    return [
        {"log10_prob": round(a, 6), "perplexity": float(f"{b:.7g}"), "tokens": c, "oov": d}
        for a, b, c, d in zip(*(column.tolist() for column in columns), strict=True)
    ]


def _with_answer(scored: Scored, index: int, key: str, answer: dict[str, Any]) -> str:
    """Spliced in, since parsing and writing would change the record's numbers and escapes."""
    record = scored.records[index].data.replace(b"\0", b"\xff").decode(errors="replace")
    record, entry = record.lstrip("\ufeff").strip(), json.dumps({key: answer})
    if record and key in json.loads(record, strict=False):
        raise NceLmError(
            f"{scored.batch.source.name}, line {scored.batch.first_line + index} already has the "
            f"key {key!r}. Choose another with --name."
        )
    return f"{record[:-1]}, {entry[1:]}\n" if record else f"{entry}\n"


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
                number = 0 if index in (OUT_OF_VOCABULARY, vocabulary.unk_id) else index + 1
                yield f"{word}={number} {min(history + 1, reach) + 1} {log_prob / LN_10:.6f}\t"
                history = first if index == vocabulary.end_id else history + 1
                tokens, nats = tokens + 1, nats - log_prob
                known_nats -= 0 if index == OUT_OF_VOCABULARY else log_prob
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
    for scored in pipeline.scored():
        yield from _joined(
            f"{sentence}\t{place}\t{word}\t{-log_prob / math.log(2):.6f}"
            f"{known[index == OUT_OF_VOCABULARY]}\n"
            for row, sentence in zip(_rows(scored.scores, by_word), sentences, strict=False)
            for place, (word, index, log_prob) in enumerate(row, 1)
        )


def _rows(scores: Scores, by_word: bool = False) -> Iterator[Iterator[_Token]]:
    """For each record, its tokens, or its words as they were written."""
    ids, log_probs = map(int, scores.ids), map(float, scores.token_log_probs)
    tokens = zip(scores.tokens(), ids, log_probs, strict=True)
    words = _words_of(scores)
    for length in np.diff(scores.edges).tolist():
        row = islice(tokens, length)
        listed = _joined_into(words, row) if by_word else row
        yield (token for token in listed if token[1] != scores.unscored_id)
        deque(listed, 0)  # whatever the caller left unread


def _words_of(scores: Scores) -> Iterator[tuple[str, list[str]]]:
    """Each with its tokens, and with the end mark after each line."""
    split = lru_cache(1 << 16)(scores.tokenizer.split_word)
    for line in io.BytesIO(scores.text):
        for place, match in enumerate(re.finditer(r"[^ \n]+", line.decode())):
            yield match[0], split(match[0], not place)
        yield END, [END]


def _joined_into(words: Iterator[tuple[str, list[str]]], row: Iterator[_Token]) -> Iterator[_Token]:
    """A word has the lowest id of its tokens, and so is unknown if any of them is."""
    for first in row:
        word, spelling = next(words)
        while not spelling:  # the tokenizer drops it
            yield word, OUT_OF_VOCABULARY, 0.0
            word, spelling = next(words)
        tokens, ids, log_probs = zip(first, *islice(row, len(spelling) - 1), strict=True)
        if len(word) <= MAX_WORD_LENGTH and list(tokens) != spelling:
            raise NceLmError(
                f"the model's tokenizer joins {word!r} to a word beside it, so it has no surprisal "
                "of its own. Use --by token."
            )
        yield word, min(ids), sum(log_probs)


def _joined(pieces: Iterator[str]) -> Iterator[str]:
    """Few enough at a time that one very long line needs little memory."""
    while text := "".join(islice(pieces, _PIECES_PER_WRITE)):
        yield text
