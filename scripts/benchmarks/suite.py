"""The runs from which docs/performance.md is written, for `scripts/benchmark --suite DATA_FOLDER`.

`ENTRIES` takes about 30 minutes on two cores with AVX2. The figures that matter most come first, in
case a run is cut short. `LONG_ENTRIES`, for --long, takes hours. Each entry runs in a process of
its own, and its sections share the models that they train.

The data folder holds any of the following, whose sources are in docs/performance.md. Whatever is
missing is skipped.

    sotu/ japanese/ prose/            raw text: train.txt, valid.txt and test.txt
    ptb/ mix/ books/                  tokenised text, in the same three files
    books-sample.txt                  at least 6 million words of `books`
    mr/ banking77/ 20news/ cooking/   train.txt and test.txt, in fastText's format
    languages/                        the same, with labels such as eng_Latn
    quality/ emobank/                 train.jsonl and test.jsonl, with a "text" and a "score"
    stsb/                             train.tsv and test.tsv: two sentences and a score
    cranfield/                        documents.jsonl and queries.jsonl
    lingua.txt                        sentences in many languages, one on each line
    lid.176.ftz                       fastText's model for language identification
    fasttext-turbo/                   that package, from `pip install --target`
    web-lines/ blimp/ speech/ audio/  see --labelled, --blimp, --speech and --audio
    earnings/                         the corpus of Earnings-22, as raw text in three files
    earnings-audio/                   its clips; see --audio
"""

import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.commands import REPOSITORY, join_words
from benchmarks.report import describe_commit, describe_processor, show


@dataclass(frozen=True)
class Entry:
    """One run of scripts/benchmark. Several names or options have spaces between them."""

    sections: str
    corpus: str = ""  # its name in the data folder, if the sections take one
    options: str = ""
    data: Mapping[str, str] = field(default_factory=dict)  # by option: names in the data folder


_LANGUAGE_DATA = {"--lid": "lid.176.ftz", "--unseen": "lingua.txt", "--turbo": "fasttext-turbo"}

ENTRIES = [
    Entry("raw", "sotu", "--times 1x --peers 8000,6"),
    Entry("race arpa", "ptb", "--brief --seeds 1 --times 1x none"),
    Entry(
        "race scoring size",
        "mix",
        "--brief --seeds 1 --times 0.1x none",
        {"--unseen": "books-sample.txt"},
    ),
    Entry("noises", "mix"),
    Entry("throughput vocabulary-size", "mix", "--seconds 0.5"),
    Entry("raw", "japanese", "--times 1x"),
    Entry("cores", "mix"),
    Entry("classifiers", options="--brief --tuning 20", data={"--sets": "mr banking77"}),
    Entry("curation", options="--brief", data={"--sets": "quality emobank", **_LANGUAGE_DATA}),
    Entry("skipgram", "mix", "--brief --seeds 1"),
    Entry(
        "embeddings", options="--brief", data={"--sets": "banking77", "--unseen": "sotu/train.txt"}
    ),
]

LONG_ENTRIES = [
    Entry("slow-paths", "sotu"),
    Entry("junk", "mix", data={"--labelled": "web-lines"}),
    Entry("arpa errors ceiling formats repeats", "mix"),
    Entry("embeddings", data={"--sets": "stsb cranfield"}),
    Entry("cbow subwords", "mix", "--seeds 1"),
    Entry("curation", data={"--sets": "quality emobank 20news", **_LANGUAGE_DATA}),
    Entry("classifiers", data={"--sets": "mr banking77 20news cooking"}),
    Entry(
        "classifiers", options="--brief", data={"--sets": "languages", "--labelled": "web-lines"}
    ),
    Entry("planted", "sotu"),
    Entry("planted", "japanese"),
    Entry("networks", "ptb", "--epochs 5"),
    Entry("raw gpt2", "prose", "--times 1x", {"--unseen": "sotu/train.txt"}),
    Entry("completion", "prose", "--times 120"),
    Entry(
        "race scoring",
        "books",
        "--seeds 1 --epochs 0.15 --times 0.5x 1x",
        {"--unseen": "mix/train.txt"},
    ),
    Entry("documents", "books", "--times 60", {"--blimp": "blimp"}),
    Entry("skipgram", "books", "--brief --seeds 1"),
    Entry("decoding", "mix", data={"--audio": "audio"}),
    Entry("fusion", "earnings", "--times 40", {"--audio": "earnings-audio", "--other": "sotu"}),
    Entry("rescoring", "books", data={"--speech": "speech"}),
]


def run(
    entries: Sequence[Entry], folder: Path, only: Sequence[str] | None, overrides: Sequence[str]
) -> bool:
    """Run each entry, even after one has failed, and return whether none failed.

    If `only` is given, other sections are left out. `overrides` are options for every entry.
    """
    print(f"{describe_processor()}; {describe_commit()}; {time.strftime('%Y-%m-%d')}")
    start = time.perf_counter()
    outcomes = []
    has_failed = False
    for entry in entries:
        sections = [name for name in entry.sections.split() if not only or name in only]
        if not sections:
            continue
        label = ", ".join(sections)
        if entry.corpus:
            label += f" on {entry.corpus}"
        print(f"\n# {label}", flush=True)
        data_arguments = _find_data(entry, folder)
        if data_arguments is None:
            outcomes.append((label, "skipped: its data is missing"))
            continue

        entry_start = time.perf_counter()
        succeeded = _run_benchmark(
            [*data_arguments, "--only", *sections, *entry.options.split(), *overrides]
        )
        outcome = f"{time.perf_counter() - entry_start:.0f} s"
        if not succeeded:
            outcome += ", FAILED"
            has_failed = True
        outcomes.append((label, outcome))
        print(f"\n{label}: {outcome}; {(time.perf_counter() - start) / 60:.1f} minutes so far")

    print("\n# The time of each entry")
    for label, outcome in outcomes:
        show(label, outcome)
    return not has_failed


def _find_data(entry: Entry, folder: Path) -> list[str] | None:
    """Return the arguments that name an entry's data, and print a note of whatever is missing.

    Return None if the entry has nothing to run on: it lacks its corpus, or, if it takes no corpus,
    all of its other data.
    """

    def find(names: str) -> list[str]:
        paths = []
        for name in names.split():
            path = folder / name
            if path.exists():
                paths.append(str(path))
            else:
                show(name, f"skipped: it is not in {folder}")
        return paths

    arguments = find(entry.corpus)
    if entry.corpus and not arguments:
        return None
    for option, names in entry.data.items():
        if paths := find(names):
            arguments += [option, *paths]
    return arguments or None


def _run_benchmark(arguments: Sequence[str]) -> bool:
    """Print a command that repeats this run, run it, and return whether it succeeded."""
    print(join_words("$ scripts/benchmark", *arguments), flush=True)
    command = [sys.executable, str(REPOSITORY / "scripts/benchmark"), *arguments]
    return subprocess.run(command).returncode == 0
