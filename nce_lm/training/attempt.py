"""One command's go at a run: it takes the folder, settles the settings and prepares the corpus.

Only rank 0 reads the user's files, and only it writes.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from nce_lm.config.combinations import refuse_contradictions
from nce_lm.config.kinds import Kind
from nce_lm.config.schema import Config
from nce_lm.config.settings import updated
from nce_lm.corpus.clean_text import CleanText
from nce_lm.corpus.held_out import read_for_scoring
from nce_lm.corpus.preparation import Lexicon, prepare
from nce_lm.corpus.prepared import Corpus, open_prepared
from nce_lm.corpus.reading.reader import name_of
from nce_lm.corpus.reading.sources import find_sources, refuse_rereading
from nce_lm.errors import needing_extra
from nce_lm.files import remove_drafts, write_json
from nce_lm.progress import Progress
from nce_lm.runs.checkpoints import read_stored, remove_states
from nce_lm.runs.folder import RunFolder, check_writable
from nce_lm.runs.locating import RUNS, find_run, new_run
from nce_lm.runs.lock import locked
from nce_lm.runs.setup import Setup, read_setup
from nce_lm.runtime.device import Runtime, explaining_lack_of_memory
from nce_lm.runtime.start import running
from nce_lm.training import continuation
from nce_lm.training.job import Job
from nce_lm.training.learner import Learner

log = logging.getLogger(__name__)


class Attempt:
    def __init__(
        self, job: Job, kind: Kind, runtime: Runtime, progress: Progress, stack: ExitStack
    ) -> None:
        self.job, self.kind, self.runtime, self.progress = job, kind, runtime, progress
        self._stack = stack
        self._texts: dict[str, CleanText] = {}
        self._sources = find_sources(job.corpus)
        self.parent: tuple[RunFolder, Setup] | None = None  # of a new run
        self._stored: Setup | None = None  # of one that is resumed
        self.is_resumed = runtime.ranks.lead(self._take_folder)
        self.config = self._settle_config()
        refuse_contradictions(self.config)
        prepared = self._prepare() if runtime.ranks.is_leader else None
        key = runtime.ranks.gather(prepared and prepared.key)[0]
        self.corpus = prepared or open_prepared(str(key), self.config)

    @cached_property
    def run(self) -> RunFolder:
        """Without --out, the folder is made only when it is first needed."""
        return RunFolder(self.job.out or self.runtime.ranks.lead(self._take_new_folder))

    def earlier_report(self) -> dict[str, Any]:
        """Empty unless training has finished already."""
        return self.run.read_report() if self.is_resumed else {}

    def begin(self, plan: Config, learner: Learner) -> None:
        """Replaces any earlier run, which is why the learner must be in memory by now."""
        if self.parent:
            parent = self.parent[0]
            with parent.reading(parent.best):
                learner.load_weights(read_stored(parent, parent.best).arrays)
        if not self.is_resumed:
            run, corpus, job = self.run, self.corpus, self.job
            facts = {
                "corpus": corpus.key,
                "corpus_tokens": len(corpus.text.ids),
                "held_out": corpus.held_out is not None,
                "sources": name_of(self._sources),
                "init_from": job.init_from and str(job.init_from),
                "ranks": job.place.ranks,
            }
            setup = Setup(plan, corpus.tokenizer, corpus.vocabulary)
            self.runtime.ranks.lead(lambda: setup.begin_run(run, self.kind, facts, self._texts))

    def announce(self, held_out: str, model: str, loss: str, budget: str) -> None:
        tokens, size = len(self.corpus.text.ids), len(self.corpus.vocabulary)
        start = f", from {self.parent[0].path}" if self.parent else ""
        for label, line in {
            "Corpus": f"{tokens:,} tokens, a vocabulary of {size:,}{held_out}",
            "Model": model + start,
            "Loss": loss,
            "Budget": f"{budget} on {self.runtime.describe()}",
            "Run": str(self.run.path),
        }.items():
            log.info(f"{label:<7}{line}")

    def write_report(self, report: dict[str, Any]) -> None:
        """The run then counts as finished, and needs its training state no more."""

        def write() -> None:
            with self.run.writing("the report"):
                write_json(self.run.report, report)
                remove_states(self.run)

        self.runtime.ranks.lead(write)

    def _take_folder(self) -> bool:
        """Returns whether there is something to resume."""
        job = self.job
        check_writable(job.out or RUNS)
        if not job.out:
            return False
        self._stack.enter_context(locked(job.out))
        remove_drafts(job.out)
        if job.resume and self.run.manifest.exists() and self.run.has_progress():
            return True
        self.run.check_usable(job.overwrite or job.resume)
        return False

    def _take_new_folder(self) -> Path:
        path = new_run(self._sources[0].path).path
        self._stack.enter_context(locked(path))
        return path

    def _settle_config(self) -> Config:
        job, kind = self.job, self.kind
        if self.is_resumed:
            self._stored = read_setup(find_run(job.out, kind, "--out"))
            continuation.refuse_unresumable(self.run, job)
            return continuation.resumed_config(self._stored.config, job, kind, self.run)
        if job.init_from:
            run = find_run(job.init_from, kind, "--init-from")
            self.parent = run, read_setup(run)
            return continuation.inherited_config(self.parent[1].config, job, kind)
        return updated(kind.defaults, job.choices)

    def _prepare(self) -> Corpus:
        job, config, texts = self.job, self.config, self._texts
        paths = {"valid": job.valid, "test": job.test}
        given = {split: find_sources([path]) for split, path in paths.items() if path is not None}
        refuse_rereading([*self._sources, *(x for found in given.values() for x in found)])
        workers = self.runtime.threads * job.place.local_ranks  # the other ranks are waiting
        # These are small, so a mistake in one should not wait for the corpus.
        for split, found in given.items():
            reading = read_for_scoring(found, config.input, workers, self.progress)
            texts[split] = self._stack.enter_context(reading)
        hold_out = self.kind.validates and "valid" not in texts
        lexicon = self.parent and self.parent[1]
        if self._stored:
            manifest = self.run.read_manifest()
            hold_out = manifest.get("held_out", hold_out)
            lexicon = self._stored if manifest.get("init_from") else None
        corpus = prepare(
            self._sources,
            config,
            hold_out=hold_out,
            lexicon=Lexicon(lexicon.tokenizer, lexicon.vocabulary) if lexicon else None,
            workers=workers,
            progress=self.progress,
        )
        if self._stored:
            continuation.refuse_changed_text(self.run, self._stored, corpus, texts)
        elif corpus.held_out:
            opened = CleanText.load(corpus.held_out, corpus.held_out_lengths)
            texts["valid"] = self._stack.enter_context(opened)
        return corpus


@contextmanager
def attempting(job: Job, kind: Kind, progress: Progress) -> Iterator[Attempt]:
    kind.refuse_foreign(job.choices)
    config = updated(kind.defaults, job.choices).runtime
    if config.tensorboard:
        with needing_extra("tensorboard", "tensorboard", "--tensorboard"):
            import nce_lm.charts.board  # noqa: F401
    with (
        explaining_lack_of_memory(),
        running(config, job.place, training=True) as runtime,
        ExitStack() as stack,
    ):
        yield Attempt(job, kind, runtime, progress, stack)
