"""Writes a command's results to standard output."""

import json
import os
import re
import sys
from typing import IO

from nce_lm.base.errors import NceLmError, write_error
from nce_lm.base.strings import escape_unprintable
from nce_lm.pipelines.output.escaping import STEERING_CHARACTERS

_STANDARD_OUTPUT = "standard output"
# In UTF-8, any character that steers a terminal. A carriage return does unless it ends a line.
_CONTROL_CODE = re.compile(
    b"|".join([rb"\r(?!\n)", *(character.encode() for character in STEERING_CHARACTERS)])
)


def print_result(result: object, as_json: bool, text: str) -> None:
    """Print the result as JSON if that was asked for, and otherwise the text that describes it."""
    if as_json:
        print_json(result)
    else:
        print_text(text)


def print_json(result: object) -> None:
    print_text(json.dumps(result))


def print_text(text: str) -> None:
    write_out(text.encode() + b"\n")


def write_out(data: bytes) -> None:
    """Write to standard output at once.

    Users' text must not be able to steer a terminal, so a terminal gets control codes escaped.
    """
    if sys.stdout is None:
        raise NceLmError("standard output is closed. Send it to a file or a pipe.")
    if sys.stdout.isatty():
        data = _CONTROL_CODE.sub(lambda code: escape_unprintable(code[0].decode()).encode(), data)
    try:
        write_to(sys.stdout.buffer, _STANDARD_OUTPUT, data)
    except (BrokenPipeError, NceLmError):
        discard_output(sys.stdout.fileno())
        raise


def write_to(file: IO[bytes], name: str, data: bytes) -> None:
    """Write all the data to the file and flush it. A failure's message calls the file `name`."""
    try:
        unwritten = memoryview(data)
        while unwritten:  # An unbuffered file may take only a part.
            unwritten = unwritten[file.write(unwritten) :]
        file.flush()
    except OSError as error:
        if isinstance(error, BrokenPipeError) and name == _STANDARD_OUTPUT:
            raise  # The reader has all that it wants, so the command ends without a message.
        raise write_error(name, error) from None


def discard_output(descriptor: int) -> None:
    """Send a failed stream to /dev/null, or Python would flush it again at exit, and complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
