"""What must stay as it was when a run is resumed, or is the start of another."""

from collections.abc import Iterable, Mapping

from nce_lm.config.kinds import Kind
from nce_lm.config.schema import Config
from nce_lm.config.settings import keys_under, updated, value_of
from nce_lm.corpus.clean_text import CleanText
from nce_lm.corpus.prepared import Corpus
from nce_lm.corpus.tokenizers import BUILT_IN
from nce_lm.errors import ConfigError, NceLmError
from nce_lm.runs.folder import RESUMABLE_SINCE, RunFolder
from nce_lm.runs.setup import Setup
from nce_lm.training.job import Job


def resumed_config(stored: Config, job: Job, kind: Kind, run: RunFolder) -> Config:
    """The stored settings. Only where it runs may change, and the files' names and encoding:
    what is in them is checked later.
    """
    movable = ["input.", "runtime."]
    for key in ("vocabulary.file", "text.tokenizer"):
        if all(_names_file(key, x) for x in (value_of(stored, key), job.choices.get(key))):
            movable.append(key)
    fixed = [key for key in kind.keys if not key.startswith(tuple(movable))]
    if changes := _changes(stored, job.choices, fixed):
        raise ConfigError(_cannot_resume(run, changes))
    runtime = {key: value_of(kind.defaults, key) for key in keys_under("runtime.")}
    free = {key: value for key, value in job.choices.items() if key not in fixed}
    return updated(stored, runtime | free)


def inherited_config(stored: Config, job: Job, kind: Kind) -> Config:
    """The text's and the network's settings are fixed. The context and the loss are defaults."""
    fixed = [*keys_under("text.", "vocabulary."), *kind.shape_keys]
    if changes := _changes(stored, job.choices, fixed):
        raise ConfigError(
            f"--init-from {job.init_from} fixes the tokenizer, the vocabulary and the network, "
            f"but {changes}. Leave that out."
        )
    defaults = list(kind.inherited_keys)
    if _changes(stored, job.choices, ["objective.name"]):  # the old one's settings may not fit it
        defaults = [key for key in defaults if not key.startswith("objective.")]
    kept, inherited = ({key: value_of(stored, key) for key in keys} for keys in (fixed, defaults))
    return updated(kind.defaults, {**inherited, **job.choices, **kept})


def refuse_unresumable(run: RunFolder, job: Job) -> None:
    manifest = run.read_manifest()
    further = f"To train its model further, give --init-from {run.path} and a new --out."
    if job.init_from and str(job.init_from) != (parent := manifest.get("init_from")):
        start = f"with --init-from {parent}" if parent else "without --init-from"
        raise ConfigError(_cannot_resume(run, f"it was started {start}"))
    if run.report.exists():
        return
    if manifest["format_version"] < RESUMABLE_SINCE:
        raise NceLmError(f"{run.path} is from a release that saved no training state. {further}")
    if (ranks := manifest.get("ranks")) != job.place.ranks:
        raise ConfigError(
            f"{run.path} was started with {ranks} rank{'s' * (ranks != 1)}, and this job has "
            f"{job.place.ranks}. Each rank has its own share of the text and its own random "
            f"state, so resume with {ranks}. {further}"
        )


def refuse_changed_text(
    run: RunFolder, stored: Setup, corpus: Corpus, given: Mapping[str, CleanText]
) -> None:
    for split, text in given.items():
        if split not in run.splits() or (split == "valid" and corpus.held_out):
            raise ConfigError(_cannot_resume(run, f"it was started without --{split}"))
        with run.open_text(split) as copy:
            if copy.digest() != text.digest():
                change = f"the --{split} text differs from the run's copy, {split}.txt"
                raise NceLmError(_cannot_resume(run, change))
    manifest, before, now = run.read_manifest(), stored.vocabulary, corpus.vocabulary
    if corpus.key == manifest.get("corpus"):
        return
    tokens = manifest.get("corpus_tokens", int(before.counts.sum())), len(corpus.text.ids)
    if corpus.tokenizer.definition != stored.tokenizer.definition:
        change = "the tokenizer has changed, or the corpus that it is learnt from"
    elif tokens[0] != tokens[1]:
        change = "the corpus has changed: it had {:,} tokens, and has {:,}".format(*tokens)
    elif words := sorted(set(before.words) ^ set(now.words)):
        change = f"the corpus or its vocabulary has changed: only one of them has {words[0]!r}"
    else:
        change = "the corpus has changed, in its words, their order or its files' order"
    raise NceLmError(_cannot_resume(run, change))


def _names_file(key: str, value: object) -> bool:
    return bool(value) and (key == "vocabulary.file" or value not in BUILT_IN)


def _changes(stored: Config, choices: Mapping[str, object], keys: Iterable[str]) -> str:
    return "; ".join(
        f"{key} was {'not set' if before is None else before} and is now {choices[key]}"
        for key in keys
        if choices.get(key) not in (None, before := value_of(stored, key))
    )


def _cannot_resume(run: RunFolder, change: str) -> str:
    return (
        f"cannot resume {run.path}: {change}. Put that back, or choose a new --out, "
        f"where --init-from {run.path} would start from its model."
    )
