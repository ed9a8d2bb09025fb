"""Users' words stay text: they steer neither a terminal nor a spreadsheet."""

import csv
import io
import sys

import pytest
from helpers import labelled, run_cli, write, write_labelled

from nce_lm.cli.output import write_out

WORD = "a\x1b[2J\u202eb\u2067c"
ESCAPED = r"a\x1b[2J\u202eb\u2067c"


@pytest.mark.parametrize(
    "command",
    [
        ["vectors", "nearest", "plain", "-m", "words.vec"],
        ["filter", "--keep", "100%", "text.txt"],
    ],
)
def test_a_terminal_gets_control_characters_escaped_and_a_pipe_unchanged(
    command, trained, monkeypatch
):
    write(f"2 2\nplain 1 0\n{WORD} 1 1\n", "words.vec")
    write(f"{WORD} שלום\u200f\n", "text.txt")
    arguments = command if "-m" in command else [*command, "-m", trained]
    piped = run_cli(*arguments).succeeded().out
    assert WORD in piped
    screen = io.TextIOWrapper(io.BytesIO())
    monkeypatch.setattr(screen, "isatty", lambda: True)
    monkeypatch.setattr(sys, "stdout", screen)
    write_out(piped.encode())
    assert screen.buffer.getvalue().decode() == piped.replace(WORD, ESCAPED)


def test_an_added_column_holds_no_formula():
    names = {"c0": "=1+1", "c1": '"big', "c2": "-1"}
    pairs = [(text, [names[labels[0]]]) for text, labels in labelled(60)]
    run_cli("classifier", "train", write_labelled(pairs), "--out", "run").succeeded()
    options = "-m", "run", write("text\nk0w1\n", "table.csv"), "--field=text", "--format=records"
    for label, cell in ("=1+1", "'=1+1"), ('"big', '"big'), ("-1", "-1"):
        table = run_cli("score", *options, f"--label={label}").succeeded().out
        assert [row["nce_lm_label"] for row in csv.DictReader(io.StringIO(table))] == [cell]
