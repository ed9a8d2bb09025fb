"""`nce-lm rescore`: n-best lists, as Kaldi and Moses write and read them."""

from codecs import BOM_UTF8
from functools import partial

from nce_lm.pipelines.score import Pipeline, Write

_SEPARATOR = b"|||"


def rescore_kaldi(pipeline: Pipeline, write: Write) -> None:
    for batch, records, scores, _ in pipeline.scored(lambda line: _key_and_words(line)[1]):
        lines = []
        for record, log_prob in zip(records, scores.log_probs.tolist(), strict=True):
            key = _key_and_words(record.data)[0]
            lines.append(b"%b\t%.6f\n" % (key, -log_prob) if key else b"\n")
        write(batch.layout.from_utf8(b"".join(lines)))


def rescore_moses(pipeline: Pipeline, name: str, write: Write) -> None:
    feature = name.encode() + b"="
    for batch, records, scores, _ in pipeline.scored(partial(_hypothesis, feature)):
        lines = []
        for record, log_prob in zip(records, scores.log_probs.tolist(), strict=True):
            fields = record.data.removeprefix(BOM_UTF8).removesuffix(b"\r").split(_SEPARATOR)
            if len(fields) > 2:
                end = len(fields[2].rstrip())
                fields[2] = b"%b %b %.6f%b" % (fields[2][:end], feature, log_prob, fields[2][end:])
            lines.append(_SEPARATOR.join(fields) + b"\n")
        write(batch.layout.from_utf8(b"".join(lines)))


def _key_and_words(line: bytes) -> tuple[bytes, bytes]:
    if line.count(_SEPARATOR) > 1:
        raise ValueError("has ||| between its fields, so it needs --format moses")
    text = line.removeprefix(BOM_UTF8).decode(errors="surrogateescape")  # for Unicode's spaces
    key, words, *_ = *text.split(maxsplit=1), "", ""
    return key.encode(errors="surrogateescape"), words.encode(errors="surrogateescape")


def _hypothesis(feature: bytes, line: bytes) -> bytes:
    fields = line.split(_SEPARATOR)
    if not line.removeprefix(BOM_UTF8).strip():
        return b""
    if len(fields) < 3:
        raise ValueError(
            "is not 'id ||| words ||| features ||| total'. For 'key words', use --format kaldi"
        )
    if feature in fields[2].split():
        raise ValueError(f"already has the feature {feature.decode()} (choose another --name)")
    return fields[1]
