"""Load a model and score a text, print an empty line, and then wait for standard input to close.

Usage: hold_model.py [MODEL TEXT]

With no arguments it only imports the API, which shows what the interpreter itself takes.
"""

import sys
from pathlib import Path

from nce_lm import load


def main() -> None:
    if len(sys.argv) > 1:
        model_path, text_path = sys.argv[1:]
        model = load(model_path, threads=1)
        with Path(text_path).open(encoding="utf-8") as file:
            for line in file:
                model.score(line)
    print(flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
