"""Prepare a corpus into the corpus cache, and print the seconds and the number of tokens.

Usage: prepare_corpus.py TEXT SETTINGS_YAML
"""

import sys
import time
from pathlib import Path

from nce_lm.config.keys import with_settings
from nce_lm.config.loading import read_settings
from nce_lm.config.schema import Config
from nce_lm.devices.limits import allowed_cores
from nce_lm.io.files import find_sources
from nce_lm.text.preparation import prepare_corpus


def main() -> None:
    text, settings = sys.argv[1:]
    start = time.perf_counter()
    sources = find_sources([text])
    config = with_settings(Config(), read_settings(Path(settings)))
    corpus = prepare_corpus(sources, config, hold_out=False, workers=allowed_cores())
    print(time.perf_counter() - start, len(corpus.text.ids))


if __name__ == "__main__":
    main()
