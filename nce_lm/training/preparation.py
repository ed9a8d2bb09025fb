"""Does all that comes before a model exists: takes the folder, and finds the settings and the text.

A run starts in one of three ways: from nothing, from another model (`inheriting.py`), or from its
own checkpoint (`resuming.py`). Only rank 0 reads the user's files, and only it writes. The other
ranks then open the corpus that it has left in the corpus cache.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from nce_lm.base import units
from nce_lm.base.errors import log, requiring_extra
from nce_lm.base.names import option
from nce_lm.config.contradictions import refuse_contradictions
from nce_lm.config.keys import with_settings
from nce_lm.config.kinds import LANGUAGE_MODEL, WORD_VECTORS
from nce_lm.config.schema import Config, Context
from nce_lm.io.documents import CleanText
from nce_lm.io.whole_files import read_evaluation_text
from nce_lm.storage import migrations
from nce_lm.storage.layout import VOCABULARY
from nce_lm.storage.run_folder import RunFolder
from nce_lm.storage.run_writer import RunWriter
from nce_lm.storage.stored_model import StoredModel
from nce_lm.text.corpus import Corpus
from nce_lm.text.preparation import open_prepared_corpus, prepare_corpus
from nce_lm.text.recipe import Thinning
from nce_lm.training.inheriting import Parent, decide_on_new_words, inherited_config, open_parent
from nce_lm.training.job import AnyRuntime, Job, PreparedJob
from nce_lm.training.output_folder import claim_output_folder
from nce_lm.training.resuming import open_run_to_resume, refuse_changed_text, resumed_config

# The log says what the tokenizer `auto` has chosen.
_TOKEN_DESCRIPTIONS = {
    "whitespace": "the words between spaces",
    "unicode": "words, with their punctuation split off",
    "bpe": "subwords, since whole words would rarely recur",
}


@dataclass(frozen=True)
class _Start:
    """Where a run starts from, and the settings that follow from that."""

    job: Job
    config: Config
    resumed: RunFolder | None = None
    parent: Parent | None = None

    @property
    def context(self) -> Context:
        """The context to read the text for. Under "stream", each record is a document."""
        if self.resumed and migrations.were_documents_whole_files(self.resumed.manifest):
            return "line"  # That run took each file as one document, as "line" does.
        return self.config.model.context


@contextmanager
def prepare_job(
    job: Job, runtime: AnyRuntime, read_parent_file: Callable[[Path], Parent] | None = None
) -> Iterator[PreparedJob[AnyRuntime]]:
    """Yield the job, ready to be planned. Its folder is locked and its text kept within the block.

    `read_parent_file` opens an `--init-from` that is a file, such as another tool's vectors.
    """
    if job.config.runtime.tensorboard:
        _require_tensorboard()
    ranks = runtime.ranks
    with ExitStack() as stack:
        is_resuming = ranks.run_on_leader(lambda: claim_output_folder(job, stack))
        start = _find_start(job, is_resuming, read_parent_file)
        config = start.config
        refuse_contradictions(config)

        # The leader prepares the corpus, and `gather` tells the others its key in the cache.
        if ranks.is_leader:
            workers = runtime.threads * ranks.local_count  # The other ranks are only waiting.
            corpus, held_out = _read_texts(start, workers, stack)
            ranks.gather(corpus.entry_key)
            config = with_settings(config, {"train.prepared_bytes": corpus.max_bytes})
        else:
            leaders_key = ranks.gather("")[0]
            corpus, held_out = open_prepared_corpus(leaders_key, config), {}

        if config.text.tokenizer == "auto":
            config = replace(config, text=corpus.tokenizer.config)
            name = config.text.tokenizer
            log.info(f"Tokens are {_TOKEN_DESCRIPTIONS[name]} ({option('--tokenizer', name)})")
        parent = start.parent if isinstance(start.parent, StoredModel) else None
        yield PreparedJob(start.job, runtime, config, corpus, held_out, start.resumed, parent)


def _require_tensorboard() -> None:
    """Fail now if TensorBoard is not installed, and not after the corpus has been prepared."""
    with requiring_extra("tensorboard", "tensorboard", option("--tensorboard")):
        import nce_lm.training.board  # noqa: F401


def _find_start(
    job: Job, is_resuming: bool, read_parent_file: Callable[[Path], Parent] | None
) -> _Start:
    if is_resuming:
        run = open_run_to_resume(job)
        return _Start(job, resumed_config(job, run), resumed=run)
    if job.init_from:
        parent = open_parent(job, read_parent_file)
        job = decide_on_new_words(job, parent)
        return _Start(job, inherited_config(job, parent), parent=parent)
    return _Start(job, job.config)


def _read_texts(
    start: _Start, workers: int, stack: ExitStack
) -> tuple[Corpus, dict[str, CleanText]]:
    """Return the corpus, and the held-out texts by split. They stay open until the stack closes.

    For a resumed run, raise an error if they are not the texts that it was started with.
    """
    job, config = start.job, start.config
    held_out = {}
    # These are small and come first, so that a mistake in one does not wait for the corpus.
    for split, sources in job.held_out_sources.items():
        reading = read_evaluation_text(sources, config.input, config.text, workers, start.context)
        held_out[split] = stack.enter_context(reading)
    corpus = _load_or_build_corpus(start, workers, stack)
    if start.resumed:  # It has its own copies of the held-out texts.
        refuse_changed_text(start.resumed, corpus, held_out)
        # The inputs' permissions may have changed. Only those who can read them may read the run.
        RunWriter(start.resumed).restrict(job.made_from)
    elif corpus.held_out_path:
        set_aside = CleanText.load(corpus.held_out_path, corpus.held_out_lengths)
        held_out["valid"] = stack.enter_context(set_aside)
    return corpus, held_out


def _load_or_build_corpus(start: _Start, workers: int, stack: ExitStack) -> Corpus:
    """Return the corpus from the corpus cache, building it first if it is not there."""
    job, config, resumed = start.job, start.config, start.resumed
    hold_out = job.kind.has_validation and job.valid is None
    thinning: Thinning = "near"  # Drop near copies of a line, as well as exact ones.
    replaces_secrets = job.kind is LANGUAGE_MODEL and config.train.secrets == "replace"
    parent = start.parent
    if resumed:  # Its corpus must come out exactly as before, so its manifest decides.
        manifest = resumed.manifest
        thinning = manifest["thins"]  # Earlier releases dropped only exact copies.
        replaces_secrets = migrations.were_secrets_replaced(manifest)
        hold_out = migrations.was_text_held_out(manifest, if_unknown=hold_out)
        if manifest["init_from"]:
            parent = resumed  # It has its parent's words, and that model may be gone by now.
    if not job.kind.has_validation or config.train.repeats == "keep":
        thinning = None
    deadline = None
    if config.train.time and not resumed:
        deadline = job.started + units.parse_duration(config.train.time)
    # A cached corpus is dropped if the file that it inherited its words from has changed.
    parent_file = job.init_from
    if isinstance(parent, StoredModel):
        parent_file = parent.location / VOCABULARY
    return prepare_corpus(
        job.corpus,
        config,
        hold_out=hold_out,
        thinning=thinning,
        replaces_secrets=replaces_secrets,
        context=start.context,
        inherited=(parent.tokenizer, parent.vocabulary) if parent else None,
        inherited_file=parent_file,
        adds_words=job.add_words and not resumed,
        resumed_definition=resumed.tokenizer.definition if resumed else None,
        for_vectors=job.kind is WORD_VECTORS,
        deadline=deadline,
        workers=workers,
        stack=stack,
    )
