"""Begins a run's folder: writes its manifest, settings, vocabulary and held-out text."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from nce_lm.config.kinds import LANGUAGE_MODEL
from nce_lm.config.schema import Config
from nce_lm.io.files import describe_sources
from nce_lm.io.fingerprints import make_fingerprints
from nce_lm.storage.manifest import FINGERPRINTS
from nce_lm.storage.run_folder import RunFolder
from nce_lm.storage.run_writer import RunWriter, make_way_for_run
from nce_lm.storage.stored_model import tokenizer_files
from nce_lm.training.job import PreparedJob
from nce_lm.training.output_folder import claim_new_folder


@contextmanager
def begin_run(prepared: PreparedJob[Any], plan: Config) -> Iterator[RunFolder]:
    """Yield the run to train into: the resumed one, or else a new one with its first files.

    A new run that is to replace another is removed if the block ends before it has a checkpoint.
    """
    if prepared.resumed:
        yield prepared.resumed
        return
    job, corpus, ranks = prepared.job, prepared.corpus, prepared.runtime.ranks
    facts = _manifest_facts(prepared, plan)
    files = tokenizer_files(corpus.tokenizer, corpus.vocabulary)
    with ExitStack() as stack:
        folder = job.out or ranks.run_on_leader(lambda: claim_new_folder(job, stack))
        is_next = ranks.run_on_leader(lambda: make_way_for_run(folder))
        run = RunFolder(folder, is_next)
        writer = RunWriter(run)
        if ranks.is_leader:
            stack.callback(writer.remove_if_useless)
        ranks.run_on_leader(
            lambda: writer.begin(facts, plan, files, prepared.held_out, job.made_from)
        )
        # These would be slow to read back from the files that were just written.
        run.tokenizer = corpus.tokenizer
        run.vocabulary = corpus.vocabulary
        yield run


def _manifest_facts(prepared: PreparedJob[Any], plan: Config) -> dict[str, Any]:
    """Return what run.json records of how the run was started. docs/reference.md lists the keys."""
    job, corpus, ranks = prepared.job, prepared.corpus, prepared.runtime.ranks
    facts = {
        "kind": job.kind.name,
        "folded": corpus.vocabulary.num_folded_words,
        "corpus": corpus.resume_key,
        "corpus_tokens": len(corpus.text.ids),
        "repeats": corpus.repeated_fraction,
        "replaced_secrets": corpus.replaced_fraction is not None,
        "held_out": corpus.held_out_path is not None,
        "sources": describe_sources(job.corpus),
        "init_from": str(job.init_from) if job.init_from else None,
        "ranks": ranks.count,
    }
    if job.kind is LANGUAGE_MODEL and ranks.is_leader:
        # With these, `filter` can later tell a file that the model was trained on.
        fingerprints = make_fingerprints(job.corpus, plan.input, corpus.tokenizer.remove_invisibles)
        inherited = prepared.parent.manifest.get(FINGERPRINTS, []) if prepared.parent else []
        facts[FINGERPRINTS] = [*inherited, *fingerprints]
    return facts
