"""What the commands that read a stream of records share: `score`, `filter` and `rescore`.

Each gets its models from the API, and hands them to `nce_lm.pipelines` in a *pipeline*, which is
the sources together with a loaded model. `score` and `filter` also take classifiers.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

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
from nce_lm.pipelines.chain import ModelChain, ModelPipeline
from nce_lm.pipelines.labelling import ClassifierPipeline
from nce_lm.pipelines.pipeline import LanguageModelPipeline
from nce_lm.storage.exported import is_export_of

if TYPE_CHECKING:
    from nce_lm.classifier.model import ClassifierModel


OutFolder = Annotated[
    Path | None,
    Option(
        metavar="DIR",
        parser=options.path,
        help="Write a file here for each input. Rerun to resume.",
    ),
]

_STDIN, _STDOUT = 0, 1
_PARQUET_MAGIC = b"PAR1"  # The first write of a Parquet file is just these bytes.
_LANGUAGE_MODEL_SETTINGS = ("--context", "--no-memory", "--no-oov-penalty")


# What --leave-out, --no-leave-out and the lack of both mean to a scorer, and the way back.
_LEAVE_OUT_MODES: dict[bool | None, LeaveOut] = {True: "always", False: "never", None: "auto"}
_LEAVE_OUT_OPTION_VALUES = {mode: value for value, mode in _LEAVE_OUT_MODES.items()}


class ChosenModel(NamedTuple):
    """Either a `classifier`, which is already loaded, or the language model at `path`."""

    path: Path | None  # None means the latest run.
    classifier: "ClassifierModel | None"
    label: str | None = None  # The label whose probability the classifier is to give.

    @property
    def needs_label(self) -> bool:
        return self.classifier is not None and not self.classifier.is_scorer


@dataclass(frozen=True)
class ChosenModels:
    """The models that `score` or `filter` is to use, and how."""

    members: Sequence[ChosenModel]
    against: Path | None  # A second language model, to compare the only member with.
    scoring: ScoringOptions

    def __post_init__(self) -> None:
        if self.against and len(self.members) > 1:
            raise ConfigError("--against compares one model with another. Give only one --model.")
        for member in self.members:
            if member.classifier:
                member.classifier.label_id(member.label)  # This refuses a label that does not suit.

    def options_by_flag(self) -> dict[str, object]:
        """Return the options that the records' figures depend on, for the receipts of `--out`."""
        labels = [member.label for member in self.members]
        return {
            "--label": labels[0] if len(labels) == 1 else labels,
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


def choose_model(path: Path | None, has_label: bool) -> ChosenModel:
    """Load a model if it is a classifier, as it must be if the user has named a label for it."""
    if has_label:
        return ChosenModel(path, open_classifier(path))
    if path and is_export_of(LANGUAGE_MODEL, path):
        return ChosenModel(path, None)  # To open it would check every byte, as loading it will.
    return ChosenModel(path, open_if_classifier(path))


def refuse_unused_options(
    call: Call, models: Sequence[ChosenModel], language_model_options: Mapping[str, object]
) -> None:
    """Raise ConfigError if one of those options, by flag, is given without any language model."""
    if not all(model.classifier for model in models):
        return
    unusable = [flag for flag, value in language_model_options.items() if value]
    unusable += [flag for flag in _LANGUAGE_MODEL_SETTINGS if OPTIONS[flag].key in call.settings]
    if unusable and models[0].classifier:
        raise ConfigError(
            f"{unusable[0]} is for language models, and {models[0].classifier.path} is a "
            "classifier. Leave it out."
        )


@contextmanager
def open_chain(
    call: Call, sources: Sequence[Source], models: ChosenModels, shows_tokens: bool = False
) -> Iterator[ModelChain]:
    """Yield a chain that runs the models over the sources.

    `shows_tokens` says that each token's score is printed, which calls for a more exact ln Z.
    """
    config = call.config
    with ExitStack() as stack:
        members: list[ModelPipeline] = []
        for path, classifier, label in models.members:
            if classifier:
                label_id = classifier.label_id(label)
                members.append(
                    ClassifierPipeline(sources, config.input, classifier, call.threads, label_id)
                )
                continue
            paths = [path, models.against] if models.against else [path]
            opening = open_scorers(paths, config.runtime, models.scoring, shows_tokens=shows_tokens)
            scorer, *others = stack.enter_context(opening)
            members.append(LanguageModelPipeline(sources, config.input, scorer, others))
        yield ModelChain(sources, config.input, members)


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
