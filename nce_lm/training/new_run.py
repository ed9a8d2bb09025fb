"""Begins a run's folder: writes its manifest, settings, vocabulary and held-out text."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from nce_lm.config.kinds import LANGUAGE_MODEL
from nce_lm.config.schema import Config
from nce_lm.io.files import name_of
from nce_lm.io.fingerprints import fingerprints_of
from nce_lm.storage.manifest import FINGERPRINTS
from nce_lm.storage.run_folder import RunFolder
from nce_lm.storage.run_writer import RunWriter, make_way_for_run
from nce_lm.storage.stored_model import tokenizer_files
from nce_lm.training.output_folder import take_new_folder
from nce_lm.training.request import Training


@contextmanager
def beginning(training: Training[Any], plan: Config) -> Iterator[RunFolder]:
    """Yield the run to train into: the resumed one, or else a new one with its first files.

    A new run that is to replace another is removed if the block ends before it has a checkpoint.
    """
    if training.resumed:
        yield training.resumed
        return
    job, corpus, ranks = training.job, training.corpus, training.runtime.ranks
    facts = _manifest_facts(training, plan)
    files = tokenizer_files(corpus.tokenizer, corpus.vocabulary)
    with ExitStack() as stack:
        folder = job.out or ranks.lead(lambda: take_new_folder(job, stack))
        is_next = ranks.lead(lambda: make_way_for_run(folder))
        run = RunFolder(folder, is_next)
        writer = RunWriter(run)
        if ranks.is_leader:
            stack.callback(writer.remove_if_useless)
        ranks.lead(lambda: writer.begin(facts, plan, files, training.held_out, job.made_from))
        # These would be slow to read back from the files that were just written.
        run.tokenizer = corpus.tokenizer
        run.vocabulary = corpus.vocabulary
        yield run


def _manifest_facts(training: Training[Any], plan: Config) -> dict[str, Any]:
    """Return what run.json records of how the run was started. docs/reference.md lists the keys."""
    job, corpus, ranks = training.job, training.corpus, training.runtime.ranks
    facts = {
        "kind": job.kind.name,
        "folded": corpus.vocabulary.folded,
        "corpus": corpus.identity,
        "corpus_tokens": len(corpus.text.ids),
        "repeats": corpus.repeats,
        "replaced_secrets": corpus.replaced is not None,
        "held_out": corpus.held_out is not None,
        "sources": name_of(job.corpus),
        "init_from": str(job.init_from) if job.init_from else None,
        "ranks": ranks.count,
    }
    if job.kind is LANGUAGE_MODEL and ranks.is_leader:
        # With these, `filter` can later tell a file that the model was trained on.
        fingerprints = fingerprints_of(job.corpus, plan.input, corpus.tokenizer.visible)
        inherited = training.parent.manifest.get(FINGERPRINTS, []) if training.parent else []
        facts[FINGERPRINTS] = [*inherited, *fingerprints]
    return facts
