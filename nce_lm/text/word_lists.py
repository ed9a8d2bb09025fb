"""Reads a user's list of words.

Each line starts with a word, and may go on with anything else. So a stored `vocabulary.tsv` and
Kaldi's `words.txt` are both word lists.
"""

from nce_lm.base.errors import NceLmError
from nce_lm.base.names import option
from nce_lm.io.whole_files import read_list

_KALDI_EPSILON = "<eps>"
_KALDI_SYMBOLS = (_KALDI_EPSILON, "#0")


def read_word_list(path: str) -> list[str]:
    """Return the words of the list that fixes a model's vocabulary."""
    return [line.split()[0] for line in read_word_list_lines(path, flag="--vocab")]


def read_word_list_lines(path: str, flag: str) -> list[str]:
    """Return the whole lines of a word list, without blank ones and Kaldi's own symbols.

    `flag` is the option that named the file, for the error if it lists nothing.
    """
    lines = [line.strip() for line in read_list(path, "a word list") if line.strip()]
    is_from_kaldi = any(line.split()[0] == _KALDI_EPSILON for line in lines)
    if is_from_kaldi:
        lines = [line for line in lines if line.split()[0] not in _KALDI_SYMBOLS]
    if not lines:
        raise NceLmError(f"{option(flag)} {path} lists no words. It needs one word on each line.")
    return lines
