"""What the user asked for, and all that is settled before a model exists: the folder, the settings
and the corpus. Only rank 0 reads the user's files, and only it writes.
"""

import os
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import chain, count
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import filelock

from nce_lm.base.errors import ConfigError, NceLmError, log, needing_extra
from nce_lm.base.system import ALONE, Place
from nce_lm.base.workers import cached_property
from nce_lm.config.kinds import (
    CLASSIFIER,
    LANGUAGE_MODEL,
    WORD_VECTORS,
    Kind,
    refuse_contradictions,
)
from nce_lm.config.loading import find_settings, read_settings
from nce_lm.config.schema import Config, Context, keys_under, updated, value_of, values_of
from nce_lm.devices.processor import Processor
from nce_lm.io.atomic import remove_drafts
from nce_lm.io.clean import CleanText
from nce_lm.io.files import Source, find_sources, name_of, refuse_rereading
from nce_lm.io.fingerprints import fingerprints_of
from nce_lm.io.lines import read_for_scoring
from nce_lm.io.permissions import Input, make_folder, restrict
from nce_lm.storage.finding import find_stored
from nce_lm.storage.layout import (
    BEST,
    EXAMPLES,
    LABELS,
    LAST,
    MANIFEST,
    NEXT,
    PHRASES,
    REPORT,
    RUNS,
    TOKENIZER,
    VOCABULARY,
)
from nce_lm.storage.manifest import FINGERPRINTS
from nce_lm.storage.migrations import upgrade_settings
from nce_lm.storage.run_folder import RunFolder
from nce_lm.storage.run_writer import RunWriter, make_way_for_run
from nce_lm.storage.stored_model import StoredModel, tokenizer_files
from nce_lm.text.corpus import Corpus
from nce_lm.text.definitions import BUILT_IN
from nce_lm.text.preparation import open_prepared, prepare
from nce_lm.text.recipe import Thinning
from nce_lm.text.subwords import Pieces
from nce_lm.text.tokenizers import Tokenizer
from nce_lm.text.vocabulary import Vocabulary

Where = TypeVar("Where", bound=Processor)

# A run that has just been killed may need a moment to let go of its folder.
LOCK_SECONDS = 3.0

_CHOICES = {
    "whitespace": "Tokens are the words between spaces (--tokenizer whitespace)",
    "unicode": "Tokens are words, with their punctuation split off (--tokenizer unicode)",
    "bpe": "Tokens are subwords, since whole words would rarely recur (--tokenizer bpe)",
}


@dataclass(frozen=True)
class Job:
    kind: Kind
    corpus: Sequence[Source]
    # Only the settings that were given: the others may come from an earlier run.
    choices: Mapping[str, object]
    out: Path | None = None
    overwrite: bool = False
    resume: bool = False
    init_from: Path | None = None
    valid: str | None = None
    test: str | None = None
    add_words: bool = False
    place: Place = ALONE
    started: float = field(default_factory=time.monotonic)

    @property
    def config(self) -> Config:
        return updated(self.kind.defaults, self.choices)

    @cached_property
    def made_from(self) -> list[Input]:
        sources = chain(self.corpus, *self.held_out_sources.values())
        named = [self.config.vocabulary.file, self.config.text.tokenizer, self.init_from]
        paths = [Path(x) for x in named if x and x not in BUILT_IN]
        inside = [file for x in paths for file in (*RunFolder(x).files(), x / TOKENIZER)]
        return [*(x.origin for x in sources), *filter(Path.is_file, paths + inside)]

    @cached_property
    def held_out_sources(self) -> dict[str, list[Source]]:
        paths = {"valid": self.valid, "test": self.test}
        given = {split: find_sources([path]) for split, path in paths.items() if path is not None}
        refuse_rereading(chain(self.corpus, *given.values()))
        return given

    def __post_init__(self) -> None:
        self.kind.refuse_unused_settings(self.choices)
        if self.resume and not self.out:
            raise ConfigError("--resume continues the run in --out. Add --out DIR.")
        if self.resume and self.overwrite:
            raise ConfigError("--resume keeps a run and --overwrite replaces it. Give only one.")
        if self.add_words and not self.init_from:
            raise ConfigError(
                "--add-words adds to another model's words. Name it with --init-from."
            )
        if self.out and self.init_from and self.out.resolve() == self.init_from.resolve():
            raise ConfigError(
                f"--init-from and --out are both {self.out}, so a failure would lose that run. "
                "Choose another --out, or continue an unfinished run with --resume alone."
            )


class Origin(Protocol):
    """What a new run takes from the one that it starts from, besides the weights."""

    @property
    def config(self) -> Config: ...
    @property
    def tokenizer(self) -> Tokenizer: ...
    @property
    def vocabulary(self) -> Vocabulary: ...


@dataclass(frozen=True)
class Training(Generic[Where]):
    """A job that is ready to be planned."""

    job: Job
    runtime: Where
    config: Config
    corpus: Corpus
    held_out: Mapping[str, CleanText]  # by split, on rank 0
    resumed: RunFolder | None
    parent: StoredModel | None  # of a new run


def read_choices(name: str | None) -> dict[str, object]:
    """The settings in a preset or a file, which may be an older run's."""
    return {} if name is None else upgrade_settings(read_settings(find_settings(name)))


def running_torch(job: Job) -> AbstractContextManager[Processor]:
    from nce_lm.devices.runtime import running

    return running(job.config.runtime, job.place, training=True)


@contextmanager
def preparing(
    job: Job, runtime: Where, read_origin: Callable[[Path], Origin] | None = None
) -> Iterator[Training[Where]]:
    """`read_origin` opens an `--init-from` that is no run."""
    if job.config.runtime.tensorboard:
        with needing_extra("tensorboard", "tensorboard", "--tensorboard"):
            import nce_lm.training.board  # noqa: F401
    ranks, resumed, parent = runtime.ranks, None, None
    origin: Origin | None = None
    with ExitStack() as stack:
        if ranks.lead(lambda: take_folder(job, stack)):
            assert job.out
            resumed = RunFolder(job.out, is_next=True)
            if not resumed.has(BEST, LAST) or resumed.kind is not job.kind:
                stored = find_stored(job.out, job.kind, flag="--out")
                assert isinstance(stored, RunFolder)  # `take_folder` has locked it.
                resumed = stored
            config = _resumed_config(job, resumed)
        elif job.init_from:
            if read_origin and not job.init_from.is_dir():
                origin = read_origin(job.init_from)
            else:
                origin = parent = find_stored(job.init_from, job.kind, flag="--init-from")
            if (
                job.kind.always_adds_words
                and origin.tokenizer.gives_words
                and not job.config.vocabulary.file
            ):
                job = replace(job, add_words=True)
            elif job.add_words and isinstance(origin.tokenizer, Pieces):
                log.info(f"The subwords of {job.init_from} already spell new words.")
                job = replace(job, add_words=False)
            config = _inherited_config(job, origin)
        else:
            config = job.config
        refuse_contradictions(config)
        held_out, corpus = {}, None
        if ranks.is_leader:
            workers = runtime.threads * ranks.local_count  # the other ranks are waiting
            # These are small, so a mistake in one should not wait for the corpus.
            for split, sources in job.held_out_sources.items():
                context = _context_of(config, resumed)
                reading = read_for_scoring(sources, config.input, config.text, workers, context)
                held_out[split] = stack.enter_context(reading)
            corpus = _prepare_corpus(job, config, resumed, origin, workers, stack)
            if resumed:
                _refuse_changed_text(resumed, corpus, held_out)
                RunWriter(resumed).restrict(job.made_from)
            elif corpus.held_out:
                opened = CleanText.load(corpus.held_out, corpus.held_out_lengths)
                held_out["valid"] = stack.enter_context(opened)
        key = ranks.gather(corpus and corpus.key)[0]
        corpus = corpus or open_prepared(str(key), config)
        if config.text.tokenizer == "auto":
            config = replace(config, text=corpus.tokenizer.config)
            log.info(_CHOICES[config.text.tokenizer])
        yield Training(job, runtime, config, corpus, held_out, resumed, parent)


@contextmanager
def beginning(training: Training[Where], plan: Config) -> Iterator[RunFolder]:
    """Writes a new run's first files."""
    if training.resumed:
        yield training.resumed
        return
    job, corpus, ranks = training.job, training.corpus, training.runtime.ranks
    manifest = {
        "kind": job.kind.name,
        "folded": corpus.vocabulary.folded,
        "corpus": corpus.identity,
        "corpus_tokens": len(corpus.text.ids),
        "repeats": corpus.repeats,
        "replaced_secrets": corpus.replaced is not None,
        "held_out": corpus.held_out is not None,
        "sources": name_of(job.corpus),
        "init_from": job.init_from and str(job.init_from),
        "ranks": ranks.count,
    }
    if job.kind is LANGUAGE_MODEL and ranks.is_leader:
        own = fingerprints_of(job.corpus, plan.input, corpus.tokenizer.visible)
        inherited = training.parent.manifest.get(FINGERPRINTS, []) if training.parent else []
        manifest[FINGERPRINTS] = [*inherited, *own]
    files = tokenizer_files(corpus.tokenizer, corpus.vocabulary)
    with ExitStack() as stack:
        path = job.out or ranks.lead(lambda: take_new_folder(job, stack))
        run = RunFolder(path, ranks.lead(lambda: make_way_for_run(path)))
        if ranks.is_leader:
            stack.callback(RunWriter(run).remove_if_useless)
        ranks.lead(
            lambda: RunWriter(run).begin(manifest, plan, files, training.held_out, job.made_from)
        )
        run.tokenizer, run.vocabulary = corpus.tokenizer, corpus.vocabulary  # slow to read again
        yield run


def _resumed_config(job: Job, run: StoredModel) -> Config:
    """The stored settings. Only where it runs may change, and the files' names and encoding:
    what is in them is checked later.
    """
    _refuse_unresumable(job, run)
    movable = ["input.", "runtime."]
    for key in ("vocabulary.file", "text.tokenizer"):
        if all(_names_file(key, x) for x in (value_of(run.config, key), job.choices.get(key))):
            movable.append(key)
    fixed = [key for key in job.kind.keys if not key.startswith(tuple(movable))]
    if changes := changes_from(run.config, job.choices, fixed):
        raise ConfigError(_cannot_resume(run, changes))
    free = {key: value for key, value in job.choices.items() if key not in fixed}
    return updated(run.config, values_of(job.kind.defaults, keys_under("runtime.")) | free)


def _inherited_config(job: Job, parent: Origin) -> Config:
    """The text's and the network's settings are fixed. The context and the loss are defaults."""
    fixed = [*keys_under("text.", "vocabulary."), *job.kind.shape_keys]
    if job.add_words:
        fixed = [key for key in fixed if not key.startswith("vocabulary.")]
        if job.config.vocabulary.file:
            raise ConfigError("--add-words takes the corpus's words, so --vocab cannot apply.")
    if changes := changes_from(parent.config, job.choices, fixed):
        raise ConfigError(
            f"--init-from {job.init_from} fixes the tokenizer, the vocabulary and the network, "
            f"but {changes}. Leave that out."
        )
    defaults = list(job.kind.inherited_keys)
    if changes_from(parent.config, job.choices, ["objective.name"]):  # the old one's may not fit it
        defaults = [key for key in defaults if not key.startswith("objective.")]
    inherited, kept = values_of(parent.config, defaults), values_of(parent.config, fixed)
    return updated(job.kind.defaults, {**inherited, **job.choices, **kept})


def _prepare_corpus(
    job: Job,
    config: Config,
    resumed: RunFolder | None,
    parent: Origin | None,
    workers: int,
    stack: ExitStack,
) -> Corpus:
    hold_out = job.kind.has_validation and job.valid is None
    thins: Thinning = "near"
    replaces_secrets = job.kind is LANGUAGE_MODEL and config.train.secrets == "replace"
    if resumed:
        thins = resumed.manifest["thins"]
        replaces_secrets = resumed.manifest.get("replaced_secrets", False)
        if resumed.manifest["held_out"] is not None:
            hold_out = resumed.manifest["held_out"]
        parent = resumed if resumed.manifest["init_from"] else None  # it has its parent's words
    lexicon = (parent.tokenizer, parent.vocabulary) if parent else None
    return prepare(
        job.corpus,
        config,
        hold_out=hold_out,
        thins=thins if job.kind.has_validation and config.train.repeats == "thin" else None,
        replaces_secrets=replaces_secrets,
        context=_context_of(config, resumed),
        lexicon=lexicon,
        lexicon_file=parent.location / VOCABULARY
        if isinstance(parent, StoredModel)
        else job.init_from,
        adds_words=job.add_words and not resumed,
        own_definition=resumed.tokenizer.definition if resumed else None,
        for_vectors=job.kind is WORD_VECTORS,
        workers=workers,
        stack=stack,
    )


def _context_of(config: Config, resumed: RunFolder | None) -> Context:
    """That the text is read for."""
    return "line" if resumed and "documents_are_files" in resumed.manifest else config.model.context


def take_folder(job: Job, stack: ExitStack) -> bool:
    """Refuses one where writing would lose something. Returns whether there is a run to resume."""
    path = job.out or RUNS
    try:
        existing = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise NceLmError(
            f"cannot write to the output folder {path}: {error.strerror}. Choose another --out."
        ) from None
    if not job.out:
        return False
    stack.enter_context(_locked(path, job.made_from))
    for folder in (path, path / NEXT):
        remove_drafts(folder)
    run = RunFolder(path)
    RunWriter(run).replace_earlier_run()
    latest = RunFolder(path, is_next=True) if (path / NEXT / MANIFEST).exists() else run
    if job.resume and latest.has(MANIFEST) and latest.has(BEST, LAST, REPORT):
        return True
    if (earlier := run.files()) and not (job.overwrite or job.resume):
        raise NceLmError(
            f"{path} already holds a run. Choose another --out, or add "
            f"{'--resume to continue it or ' * (job.kind is not CLASSIFIER)}--overwrite to replace "
            "it."
        )
    copies = [
        run.location / name
        for name in (VOCABULARY, TOKENIZER, PHRASES, LABELS, EXAMPLES, "valid.txt", "test.txt")
    ]
    for file in (*run.outputs(), *copies):
        if file.exists() and file not in earlier:
            raise NceLmError(
                f"{path / file.name} is not a run's file, and a run could replace it. "
                "Move it, or choose another --out."
            )
    return False


def take_new_folder(job: Job, stack: ExitStack) -> Path:
    """One under runs/ that no other process has taken, named after the corpus and the time."""
    corpus = job.corpus[0]
    name = corpus.path.name if corpus.path else "sentences" if corpus.sentences else "stdin"
    label = re.sub(r"\W+", "-", name.partition(".")[0])[:40]
    name = f"{label or 'run'}-{time.strftime('%Y%m%d-%H%M%S')}"
    RUNS.mkdir(exist_ok=True)
    for number in count(1):
        path = RUNS / (name if number == 1 else f"{name}-{number}")
        with suppress(FileExistsError):
            path.mkdir()
            break
    restrict(path, job.made_from, RUNS)
    stack.enter_context(_locked(path, job.made_from))
    return path


@contextmanager
def _locked(folder: Path, made_from: Sequence[Input]) -> Iterator[None]:
    """Makes the folder, and removes it again if it stays empty.

    The system drops the lock when its process dies, so there is never one to clear by hand.
    """
    is_new, path = not folder.exists(), folder / ".lock"
    make_folder(folder, made_from)
    lock = filelock.FileLock(path, LOCK_SECONDS, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise NceLmError(
            f"another run is writing to {folder}. Wait for it, stop it, or choose another --out."
        ) from None
    except OSError as error:
        log.warning(f"cannot lock {folder} ({error.strerror}). Keep other runs out of it yourself.")
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        lock.release()
        if is_new:
            with suppress(OSError):
                folder.rmdir()


def _refuse_unresumable(job: Job, run: StoredModel) -> None:
    with run.reading(MANIFEST):
        parent, ranks, _ = (run.manifest[key] for key in ("init_from", "ranks", "held_out"))
    further = f"To train its model further, give --init-from {run.path} and a new --out."
    if job.init_from and str(job.init_from) != parent:
        start = f"with --init-from {parent}" if parent else "without --init-from"
        raise ConfigError(_cannot_resume(run, f"it was started {start}"))
    if run.has(REPORT):
        return
    if not ranks:
        raise NceLmError(f"{run.path} is from a release that saved no training state. {further}")
    if ranks != job.place.ranks:
        raise ConfigError(
            f"{run.path} was started with {ranks} rank{'s' * (ranks != 1)}, and this job has "
            f"{job.place.ranks}. Each rank has its own share of the text and its own random "
            f"state, so resume with {ranks}. {further}"
        )


def _refuse_changed_text(run: StoredModel, corpus: Corpus, given: Mapping[str, CleanText]) -> None:
    for split, text in given.items():
        if split not in run.splits() or (split == "valid" and corpus.held_out):
            raise ConfigError(_cannot_resume(run, f"it was started without --{split}"))
        with run.open_text(split) as copy:
            if copy.digest() != text.digest():
                change = f"the --{split} text differs from the run's copy, {split}.txt"
                raise NceLmError(_cannot_resume(run, change))
    before, now = run.vocabulary, corpus.vocabulary
    if corpus.identity == run.manifest.get("corpus"):
        return
    tokens = run.manifest["corpus_tokens"], len(corpus.text.ids)
    if tokens[0] != tokens[1]:
        change = "the corpus has changed: it had {:,} tokens, and has {:,}".format(*tokens)
    elif words := sorted(set(before.words) ^ set(now.words)):
        change = f"the corpus or its vocabulary has changed: only one of them has {words[0]!r}"
    else:
        change = "the corpus has changed, in its words, their order or its files' order"
        change += ", or the tokenizer has" * _names_file("", run.config.text.tokenizer)
    raise NceLmError(_cannot_resume(run, change))


def _names_file(key: str, value: object) -> bool:
    return bool(value) and (key == "vocabulary.file" or value not in BUILT_IN)


def changes_from(stored: Config, choices: Mapping[str, object], keys: Iterable[str]) -> str:
    return "; ".join(
        f"{key} was {'not set' if before is None else before} and is now {choices[key]}"
        for key in keys
        if choices.get(key) not in (None, "auto", before := value_of(stored, key))
    )


def _cannot_resume(run: StoredModel, change: str) -> str:
    return (
        f"cannot resume {run.path}: {change}. Put that back, or choose a new --out, "
        f"where --init-from {run.path} would start from its model."
    )
