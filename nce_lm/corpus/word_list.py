"""Reads the word list that `--vocab` names."""

import unicodedata

from nce_lm.config.schema import InputConfig
from nce_lm.corpus.reading.decoding import decode
from nce_lm.corpus.reading.sources import find_sources
from nce_lm.errors import NceLmError

MAX_BYTES = 1 << 30


def read_word_list(path: str) -> list[str]:
    """The first field of each line."""
    words: list[str] = []
    for source in find_sources([path]):
        data = bytearray()
        for block in decode(source, source.blocks(), InputConfig())[1]:
            data += block
            if len(data) > MAX_BYTES:
                raise NceLmError(f"{path} is over the 1 GiB limit for --vocab. Is it the corpus?")
        try:
            text = unicodedata.normalize("NFC", data.decode().replace("\ufeff", ""))
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise NceLmError(
                f"{source.name}, line {line} is not UTF-8, which a word list must be. "
                "Convert it, for example with iconv -f cp1252 -t utf-8."
            ) from None
        words += [fields[0] for line in text.split("\n") if (fields := line.split(maxsplit=1))]
    if "<eps>" in words:  # Kaldi's words.txt
        words = [word for word in words if word not in ("<eps>", "#0")]
    if not words:
        raise NceLmError(f"--vocab {path} lists no words. It needs one word on each line.")
    return words
