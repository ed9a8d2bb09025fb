"""Decides whether a stopped run can go on under `--resume`, and with which settings.

A resumed run should end as if it had never stopped. So its text, its settings and its number of
ranks must be as they were. Only where it runs may change, and the names and the encoding of its
files. `checkpoints.py` then restores its weights and its progress.
"""

from collections.abc import Mapping

from nce_lm.base.errors import ConfigError, NceLmError
from nce_lm.base.names import option
from nce_lm.base.strings import pluralise
from nce_lm.config.keys import get_settings, keys_starting_with, with_settings
from nce_lm.config.schema import Config
from nce_lm.io.documents import CleanText
from nce_lm.storage import migrations
from nce_lm.storage.finding import find_stored
from nce_lm.storage.layout import BEST, LAST, MANIFEST, REPORT, held_out_file
from nce_lm.storage.run_folder import RunFolder
from nce_lm.text.corpus import Corpus
from nce_lm.text.definitions import BUILT_IN_TOKENIZERS
from nce_lm.training.job import Job, changed_keys, describe_changes


def open_run_to_resume(job: Job) -> RunFolder:
    """Open the run in the job's folder or, if it has one, the unfinished run that is to replace it.

    Raise an error if this job cannot continue that run.
    """
    assert job.out
    run = RunFolder(job.out, is_next=True)  # A replacement is written into a subfolder.
    has_checkpoint = run.has(BEST) or run.has(LAST)
    if not has_checkpoint or run.kind is not job.kind:
        stored = find_stored(job.out, job.kind, flag="--out")
        assert isinstance(stored, RunFolder)  # It has been locked, so it is a folder.
        run = stored
    _refuse_unresumable(job, run)
    return run


def resumed_config(job: Job, run: RunFolder) -> Config:
    """Return the run's stored settings, with the changes that a resumed run may have.

    Raise ConfigError if the user has changed any other setting.
    """
    free_keys = _free_keys(job, run.config)
    fixed_keys = [key for key in job.kind.keys if key not in free_keys]
    if changed := changed_keys(run.config, job.given_settings, fixed_keys):
        changes = describe_changes(run.config, job.given_settings, changed)
        raise ConfigError(_cannot_resume(run, changes), setting=changed[0])
    # This may be another machine, so the stored runtime settings are dropped.
    default_runtime = get_settings(job.kind.defaults, keys_starting_with("runtime."))
    given = {key: value for key, value in job.given_settings.items() if key not in fixed_keys}
    return with_settings(run.config, default_runtime | given)


def refuse_changed_text(run: RunFolder, corpus: Corpus, held_out: Mapping[str, CleanText]) -> None:
    """Raise an error if the corpus, or a held-out text that was given, is not the run's own."""
    for split, text in held_out.items():
        flag = option(f"--{split}")
        was_cut_from_corpus = split == "valid" and corpus.held_out_path is not None
        if split not in run.splits() or was_cut_from_corpus:
            raise ConfigError(_cannot_resume(run, f"it was started without {flag}"))
        with run.open_text(split) as copy:
            if copy.digest() != text.digest():
                change = f"the {flag} text differs from the run's copy, {held_out_file(split)}"
                raise NceLmError(_cannot_resume(run, change))
    stored_vocabulary = run.vocabulary  # This checks its file, even if the corpus is the same.
    if corpus.resume_key == run.manifest.get("corpus"):
        return
    tokens_before, tokens_now = run.manifest["corpus_tokens"], len(corpus.text.ids)
    if tokens_before != tokens_now:
        change = f"the corpus has changed: it had {tokens_before:,} tokens, and has {tokens_now:,}"
    elif differing := set(stored_vocabulary.words) ^ set(corpus.vocabulary.words):
        example = min(differing)
        change = f"the corpus or its vocabulary has changed: only one of them has {example!r}"
    else:
        change = "the corpus has changed, in its words, their order or its files' order"
        if _is_tokenizer_file(run.config.text.tokenizer):
            change += ", or the tokenizer has"
    raise NceLmError(_cannot_resume(run, change))


def _refuse_unresumable(job: Job, run: RunFolder) -> None:
    """Raise an error if the job has another parent or another number of ranks than the run."""
    with run.reading(MANIFEST):
        parent_path = run.manifest["init_from"]
        num_ranks = run.manifest["ranks"]
        _ = run.manifest["held_out"]  # This is needed later, so its absence counts as damage too.
    if job.init_from and str(job.init_from) != parent_path:
        if parent_path:
            change = f"it was started with {option('--init-from', parent_path)}"
        else:
            change = f"it was started without {option('--init-from')}"
        raise ConfigError(_cannot_resume(run, change))
    if run.has(REPORT):  # It has finished, so it takes no more steps.
        return
    advice = (
        f"To train its model further, give {option('--init-from', str(run.path))} and a new "
        f"{option('--out')}."
    )
    if not migrations.has_training_state(run.manifest):
        raise NceLmError(f"{run.path} is from a release that saved no training state. {advice}")
    if num_ranks != job.rank_info.world_size:
        raise ConfigError(
            f"{run.path} was started with {num_ranks} {pluralise('rank', num_ranks)}, and this job "
            f"has {job.rank_info.world_size}. Each rank has its own share of the text and its "
            f"own random state, so resume with {num_ranks}. {advice}"
        )


def _free_keys(job: Job, stored: Config) -> list[str]:
    """Return the keys that may change. A file may move, since its contents are checked later."""
    keys = list(keys_starting_with("input.", "runtime."))
    if stored.vocabulary.file and job.given_settings.get("vocabulary.file"):
        keys.append("vocabulary.file")
    given_tokenizer = job.given_settings.get("text.tokenizer")
    if _is_tokenizer_file(stored.text.tokenizer) and _is_tokenizer_file(given_tokenizer):
        keys.append("text.tokenizer")
    return keys


def _is_tokenizer_file(tokenizer: object) -> bool:
    return bool(tokenizer) and tokenizer not in BUILT_IN_TOKENIZERS


def _cannot_resume(run: RunFolder, change: str) -> str:
    return (
        f"cannot resume {run.path}: {change}. Put that back, or choose a new {option('--out')}, "
        f"where {option('--init-from', str(run.path))} would start from its model."
    )
