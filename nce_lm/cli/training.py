"""What the two commands that train share: their options, and the job that those describe."""

import time
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from nce_lm.cli import options
from nce_lm.config import loading
from nce_lm.config.settings import KEYS
from nce_lm.runtime.place import find_place
from nce_lm.training.job import Job

Text = str | None
Count = int | None


def _presets() -> list[str]:
    return list(loading.presets())


def _keys() -> list[str]:
    return list(KEYS)


Corpus = Annotated[list[str], Argument(help="Files, folders, or - for standard input.")]
Out = Annotated[
    Path | None, Option(metavar="DIR", parser=options.path, help="Default: new, under runs/.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the run in --out.")]
Resume = Annotated[bool, Option("--resume", help="Continue the run in --out, or start it.")]
InitFrom = Annotated[
    Path | None, Option(metavar="RUN", parser=options.path, help="Train that model further.")
]
Epochs = Annotated[float | None, Option(metavar="N", help="Passes; may be a fraction.")]
Time = Annotated[Text, Option(metavar="90s", help="Wall-clock limit: 90s, 15m, 2h.")]
Lowercase = Annotated[bool | None, Option("--lowercase", help="Ignore letter case.")]
MaxVocab = Annotated[Count, Option(metavar="N", help="The largest vocabulary.")]
Vocab = Annotated[Text, Option(metavar="FILE", help="A fixed list of words.")]
Unk = Annotated[Text, Option(metavar="TOKEN", help="How the text spells <unk>.")]
Config = Annotated[
    Text, Option(metavar="NAME|FILE", help="A preset or a YAML file.", autocompletion=_presets)
]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Such as noise.power=0.75.", autocompletion=_keys),
]
TensorBoard = Annotated[bool | None, Option("--tensorboard", help="Also log for TensorBoard.")]
Seed = Annotated[Count, Option(metavar="N", help="Default: 0.")]


def job_of(invocation: typer.Context) -> Job:
    given = invocation.params
    choices = loading.choices(given["config"], given["assignments"] or ()) | options.choices(given)
    return Job(
        given["corpus"],
        choices,
        given.get("valid"),
        given.get("test"),
        given["out"],
        given["overwrite"],
        given["resume"],
        given["init_from"],
        find_place(),
        invocation.obj or time.monotonic(),
    )
