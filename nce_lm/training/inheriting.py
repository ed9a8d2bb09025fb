"""Decides what a new run takes from its *parent*, the model that `--init-from` names.

The parent's weights are of use only with its tokenizer, its vocabulary and its network's shape, so
those settings are fixed. A few others, such as the loss, are only defaults. The kind's trainer
copies the weights themselves.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from nce_lm.base.errors import ConfigError, log
from nce_lm.base.names import option
from nce_lm.config.keys import get_settings, keys_starting_with, with_settings
from nce_lm.config.schema import Config
from nce_lm.storage.finding import find_stored
from nce_lm.text.subwords import SubwordTokenizer
from nce_lm.text.tokenizers import Tokenizer
from nce_lm.text.vocabulary import Vocabulary
from nce_lm.training.job import Job, changed_keys, describe_changes


class Parent(Protocol):
    """What a new run needs from its parent, besides the weights. A `StoredModel` has all of it."""

    @property
    def config(self) -> Config: ...
    @property
    def tokenizer(self) -> Tokenizer: ...
    @property
    def vocabulary(self) -> Vocabulary: ...


def open_parent(job: Job, read_file: Callable[[Path], Parent] | None) -> Parent:
    """Open the job's parent.

    A kind that can start from other tools' files, as word vectors can, passes `read_file`. That
    then opens any parent that is not a folder.
    """
    assert job.init_from
    if read_file and not job.init_from.is_dir():
        return read_file(job.init_from)
    return find_stored(job.init_from, job.kind, flag="--init-from")


def decide_on_new_words(job: Job, parent: Parent) -> Job:
    """Return the job, with `add_words` set to whether the parent's vocabulary will in fact grow."""
    can_grow = parent.tokenizer.has_word_tokens and not job.config.vocabulary.file
    if job.kind.always_adds_words and can_grow:
        return replace(job, add_words=True)
    if job.add_words and isinstance(parent.tokenizer, SubwordTokenizer):
        log.info(f"The subwords of {job.init_from} already spell new words.")
        return replace(job, add_words=False)
    return job


def inherited_config(job: Job, parent: Parent) -> Config:
    """Return the new run's settings. Raise ConfigError if the user has changed a fixed one."""
    fixed_keys = _fixed_keys(job)
    if changed := changed_keys(parent.config, job.given_settings, fixed_keys):
        raise ConfigError(
            f"{option('--init-from', str(job.init_from))} fixes the tokenizer, the vocabulary and "
            f"the network, but {describe_changes(parent.config, job.given_settings, changed)}. "
            "Leave that out.",
            setting=changed[0],
        )
    default_keys = list(job.kind.inherited_keys)
    if changed_keys(parent.config, job.given_settings, ["objective.name"]):
        # The settings of the parent's objective may make no sense for the new one.
        default_keys = [key for key in default_keys if not key.startswith("objective.")]
    defaults = get_settings(parent.config, default_keys)
    fixed = get_settings(parent.config, fixed_keys)
    return with_settings(job.kind.defaults, {**defaults, **job.given_settings, **fixed})


def _fixed_keys(job: Job) -> list[str]:
    """Return the keys that must keep the parent's values."""
    if not job.add_words:
        return [*keys_starting_with("text.", "vocabulary."), *job.kind.shape_keys]
    if job.config.vocabulary.file:
        raise ConfigError(
            f"{option('--add-words')} takes the corpus's words, so {option('--vocab')} cannot "
            "apply.",
            setting="vocabulary.file",
        )
    # The vocabulary's settings are free, because they choose which new words to add.
    return [*keys_starting_with("text."), *job.kind.shape_keys]
