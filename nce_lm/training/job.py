"""A training job: what the user asked for, and the same with its settings and corpus worked out."""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Generic, TypeVar

from nce_lm.base.errors import ConfigError
from nce_lm.base.names import option, setting_name
from nce_lm.base.properties import cached_property
from nce_lm.config.keys import get_setting, with_settings
from nce_lm.config.kinds import Kind
from nce_lm.config.loading import find_config_file, read_settings
from nce_lm.config.schema import Config
from nce_lm.devices.ranks import NOT_DISTRIBUTED, RankInfo
from nce_lm.devices.runtime import Runtime
from nce_lm.io.documents import CleanText
from nce_lm.io.files import Source, find_sources, refuse_rereading
from nce_lm.io.permissions import InputOrigin
from nce_lm.storage.layout import TOKENIZER
from nce_lm.storage.migrations import upgrade_settings
from nce_lm.storage.run_folder import RunFolder
from nce_lm.storage.stored_model import StoredModel
from nce_lm.text.corpus import Corpus
from nce_lm.text.definitions import BUILT_IN_TOKENIZERS

AnyRuntime = TypeVar("AnyRuntime", bound=Runtime)


@dataclass(frozen=True)
class Job:
    """What the user asked for. Options that contradict each other raise ConfigError at once."""

    kind: Kind
    corpus: Sequence[Source]
    # These are only the settings that the user gave. The others may come from an earlier run.
    given_settings: Mapping[str, object]
    out: Path | None = None  # If this is None, the run gets a new folder under runs/.
    overwrite: bool = False
    resume: bool = False
    init_from: Path | None = None  # a model to start from
    valid: str | None = None  # the path of the validation text
    test: str | None = None  # the path of the test text
    add_words: bool = False  # whether to add the corpus's words to the vocabulary of `init_from`
    rank_info: RankInfo = NOT_DISTRIBUTED
    started: float = field(default_factory=time.monotonic)  # A time limit counts from here.

    def __post_init__(self) -> None:
        self.kind.refuse_unused_settings(self.given_settings)
        out, resume, init_from = option("--out"), option("--resume"), option("--init-from")
        if self.resume and not self.out:
            raise ConfigError(f"{resume} continues the run in {out}. Add {option('--out', 'DIR')}.")
        if self.resume and self.overwrite:
            raise ConfigError(
                f"{resume} keeps a run and {option('--overwrite')} replaces it. Give only one."
            )
        if self.add_words and not self.init_from:
            raise ConfigError(
                f"{option('--add-words')} adds to another model's words. Name it with {init_from}."
            )
        if self.out and self.init_from and self.out.resolve() == self.init_from.resolve():
            raise ConfigError(
                f"{init_from} and {out} are both {self.out}, so a failure would lose that run. "
                f"Choose another {out}, or continue an unfinished run with {resume} alone."
            )

    @property
    def config(self) -> Config:
        """The given settings over this kind's defaults, with nothing from any earlier run."""
        return with_settings(self.kind.defaults, self.given_settings)

    @cached_property
    def held_out_sources(self) -> dict[str, list[Source]]:
        """The sources of the held-out texts that were given, by split."""
        paths = {"valid": self.valid, "test": self.test}
        sources = {split: find_sources([path]) for split, path in paths.items() if path is not None}
        refuse_rereading(chain(self.corpus, *sources.values()))
        return sources

    @cached_property
    def made_from(self) -> list[InputOrigin]:
        """Everything that the run is made from. Only those who can read it all may read the run."""
        sources = chain(self.corpus, *self.held_out_sources.values())
        names = [self.config.vocabulary.file, self.config.text.tokenizer, self.init_from]
        names.append(self.config.embeddings.teacher)
        named_paths = [Path(name) for name in names if name and name not in BUILT_IN_TOKENIZERS]
        paths_inside: list[Path] = []  # Any of those paths may be a folder.
        for path in named_paths:
            paths_inside += [
                *RunFolder(path).files(),
                path / TOKENIZER,
                *path.glob("*.safetensors"),
            ]
        files = [path for path in named_paths + paths_inside if path.is_file()]
        return [*(source.origin for source in sources), *files]


@dataclass(frozen=True)
class PreparedJob(Generic[AnyRuntime]):
    """A job whose folder is locked and whose corpus is ready. `prepare_job` makes one."""

    job: Job
    runtime: AnyRuntime
    config: Config  # This includes what comes from an earlier run, but may leave settings open.
    corpus: Corpus
    held_out: Mapping[str, CleanText]  # by split; only rank 0 has any
    resumed: RunFolder | None  # the run to continue, if there is one
    parent: StoredModel | None  # the stored model that a new run starts from, if there is one


def read_config_option(name: str | None) -> dict[str, object]:
    """Return the settings in the preset or the file that `--config` names, if it was given."""
    if name is None:
        return {}
    settings = read_settings(find_config_file(name))
    return upgrade_settings(settings)  # The file may be the config.yaml of a stored run.


def start_torch_for_job(job: Job) -> AbstractContextManager[Runtime]:
    """Import torch, and return a context that yields its runtime for the job."""
    from nce_lm.devices.torch_setup import start_torch_runtime

    return start_torch_runtime(job.config.runtime, job.rank_info, training=True)


def changed_keys(stored: Config, given: Mapping[str, object], keys: Iterable[str]) -> list[str]:
    """Return those of the keys whose `given` value differs from their value in a stored run.

    None and "auto" leave the choice to the program, so they agree with any stored value.
    """
    return [key for key in keys if given.get(key) not in (None, "auto", get_setting(stored, key))]


def describe_changes(stored: Config, given: Mapping[str, object], keys: Iterable[str]) -> str:
    """Return a clause for each of the `changed_keys`, such as "model.dim was 8 and is now 16"."""
    clauses = []
    for key in changed_keys(stored, given, keys):
        stored_value = get_setting(stored, key)
        before = "not set" if stored_value is None else stored_value
        clauses.append(f"{setting_name(key)} was {before} and is now {given[key]}")
    return "; ".join(clauses)
