"""What the commands that read a stream of records share: `score`, `filter` and `rescore`.

Each gets its models from the API, and hands them to `nce_lm.pipelines` in a *pipeline*, which is
the sources together with a loaded model. The model of `score` and `filter` may be a classifier.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from nce_lm.api.loading import open_classifier, open_if_classifier, open_scorers
from nce_lm.base.errors import ConfigError, log
from nce_lm.cli import options
from nce_lm.cli.command import Call
from nce_lm.cli.output import write_out
from nce_lm.cli.settings import OPTIONS
from nce_lm.config.kinds import LANGUAGE_MODEL
from nce_lm.io.file_identity import file_id
from nce_lm.io.files import Source
from nce_lm.lm.scoring.options import LeaveOut, ScoringOptions
from nce_lm.pipelines.labelling import ClassifierPipeline
from nce_lm.pipelines.pipeline import LanguageModelPipeline
from nce_lm.storage.exported import is_export_of

if TYPE_CHECKING:
    from nce_lm.classifier.model import ClassifierModel


OutFolder = Annotated[
    Path | None,
    Option(metavar="DIR", parser=options.path, help="A file for each input. It resumes."),
]

_STDIN, _STDOUT = 0, 1
_PARQUET_MAGIC = b"PAR1"  # The first write of a Parquet file is just these bytes.
_LANGUAGE_MODEL_SETTINGS = ("--context", "--no-memory", "--no-oov-penalty")


# What --leave-out, --no-leave-out and the lack of both mean to a scorer, and the way back.
_LEAVE_OUT_MODES: dict[bool | None, LeaveOut] = {True: "always", False: "never", None: "auto"}
_LEAVE_OUT_OPTION_VALUES = {mode: value for value, mode in _LEAVE_OUT_MODES.items()}


@dataclass(frozen=True)
class ChosenModel:
    """The model that `score` or `filter` is to use, and how.

    It is either a `classifier`, which is already loaded, or the language model at `path`.
    """

    path: Path | None  # None means the latest run.
    against: Path | None  # A second language model, to compare it with.
    scoring: ScoringOptions
    classifier: "ClassifierModel | None"
    label: str | None  # The label whose probability the classifier is to give.

    def options_by_flag(self) -> dict[str, object]:
        """Return the options that the records' figures depend on, for the receipts of `--out`."""
        return {
            "--label": self.label,
            "--log-z": self.scoring.log_z,
            "--no-oov-penalty": not self.scoring.oov_penalty,
            "--leave-out": _LEAVE_OUT_OPTION_VALUES[self.scoring.leave_out],
            "--context": self.scoring.context,
            "--no-memory": not self.scoring.memory,
        }


def scoring_options(
    call: Call,
    log_z: str | None,
    leave_out: bool | None = False,
    bos: bool = True,
    eos: bool = True,
) -> ScoringOptions:
    """Return those options, together with the ones that the command's settings give."""
    config = call.config
    return ScoringOptions(
        log_z=log_z,
        oov_penalty=config.eval.oov_penalty,
        leave_out=_LEAVE_OUT_MODES[leave_out],
        bos=bos,
        eos=eos,
        context=config.model.context,
        memory=config.model.memory is not False,
    )


def open_chosen_classifier(
    call: Call, path: Path | None, label: str | None, language_model_options: Mapping[str, object]
) -> "ClassifierModel | None":
    """Load the command's model if it is a classifier, as it must be if there is a `label`.

    `language_model_options` are the command's options that a classifier has no use for, by flag.
    """
    if label is None and path and is_export_of(LANGUAGE_MODEL, path):
        return None  # To open it would check every byte, which loading it will do anyway.
    classifier = open_if_classifier(path) if label is None else open_classifier(path)
    if not classifier:
        return None
    unusable = [flag for flag, value in language_model_options.items() if value]
    unusable += [flag for flag in _LANGUAGE_MODEL_SETTINGS if OPTIONS[flag].key in call.settings]
    if unusable:
        raise ConfigError(
            f"{unusable[0]} is for language models, and {classifier.path} is a classifier. "
            "Leave it out."
        )
    classifier.label_id(label)  # This refuses a missing or unknown label before any work.
    return classifier


@contextmanager
def open_pipeline(
    call: Call, sources: Sequence[Source], model: ChosenModel, shows_tokens: bool = False
) -> Iterator[LanguageModelPipeline | ClassifierPipeline]:
    """Yield a pipeline that runs the model over the sources.

    `shows_tokens` says that each token's score is printed, which calls for a more exact ln Z.
    """
    config = call.config
    if model.classifier:
        label_id = model.classifier.label_id(model.label)
        yield ClassifierPipeline(sources, config.input, model.classifier, call.threads, label_id)
        return
    paths = [model.path, model.against] if model.against else [model.path]
    with open_scorers(paths, config.runtime, model.scoring, shows_tokens=shows_tokens) as scorers:
        yield LanguageModelPipeline(sources, config.input, scorers[0], scorers[1:])


def check_before_reading(sources: Sequence[Source], rejected: Path | None = None) -> None:
    """Refuse an output that is also an input, and tell a user at the keyboard that we are waiting.

    Appending to an input would never end, and replacing one would lose it.
    """
    # Only a regular file has an id. That of a pipe or a terminal is None, and matches nothing.
    input_names = {file_id(source.path or _STDIN): source.name for source in sources}
    output_file = file_id(_STDOUT)
    rejected_file = file_id(rejected) if rejected else None
    for file, role in ((output_file, "the output"), (rejected_file, "--rejected")):
        if file and file in input_names:
            raise ConfigError(
                f"{input_names[file]} is both an input and {role}. Write to a new file."
            )
    if output_file and output_file == rejected_file:
        raise ConfigError(f"{rejected} is both the output and --rejected. Name two files.")
    if sources[0].path is None and os.isatty(_STDIN):
        log.info("Reading lines from the keyboard. End with Ctrl-D.")


def write_records(data: bytes) -> None:
    """Write records to standard output, unless they are Parquet and that is a terminal."""
    if data == _PARQUET_MAGIC and os.isatty(_STDOUT):
        raise ConfigError("the output is Parquet. Send it to a file with >, or add --out DIR.")
    write_out(data)
