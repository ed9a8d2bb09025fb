"""Reads lists that fit in memory, such as the one that `--vocab` names."""

import unicodedata

from nce_lm.config.schema import InputConfig
from nce_lm.corpus.reading.decoding import decode
from nce_lm.corpus.reading.sources import find_sources
from nce_lm.errors import NceLmError

MAX_BYTES = 1 << 30


def read_word_list(path: str, option: str = "--vocab") -> list[str]:
    """The first field of each line."""
    lines = read_lines(path, "a word list")
    words = [fields[0] for line in lines if (fields := line.split(maxsplit=1))]
    if "<eps>" in words:  # Kaldi's words.txt
        words = [word for word in words if word not in ("<eps>", "#0")]
    if not words:
        raise NceLmError(f"{option} {path} lists no words. It needs one word on each line.")
    return words


def read_lines(path: str, what: str) -> list[str]:
    lines: list[str] = []
    for source in find_sources([path]):
        data = bytearray()
        for block in decode(source, source.blocks(), InputConfig())[1]:
            data += block
            if len(data) > MAX_BYTES:
                raise NceLmError(f"{path} is over the 1 GiB limit for {what}. Is it the corpus?")
        try:
            lines += unicodedata.normalize("NFC", data.decode().replace("\ufeff", "")).split("\n")
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise NceLmError(
                f"{source.name}, line {line} is not UTF-8, which {what} must be. "
                "Convert it, for example with iconv -f cp1252 -t utf-8."
            ) from None
    return lines
