"""Gets the n-gram counts for a run."""

from nce_lm.config.schema import Config
from nce_lm.corpus.encoding import EncodedText
from nce_lm.corpus.prepared import Corpus
from nce_lm.ngrams.counting import Counted, Counts, count_ngrams, merged
from nce_lm.progress import SILENT, Progress
from nce_lm.runs.counts import load_counts
from nce_lm.runs.folder import RunFolder


def counted_part(text: EncodedText, plan: Config) -> Counted:
    assert plan.train.counted_tokens
    return Counted(len(text.ids), plan.train.counted_tokens)


def new_counts(
    corpus: Corpus,
    plan: Config,
    threads: int,
    parent: RunFolder | None = None,
    progress: Progress = SILENT,
) -> Counts:
    """A model that is trained further keeps its parent's counts too."""
    assert plan.model.ngrams
    ids, vocabulary = corpus.text.ids, corpus.vocabulary
    shape = plan.model.ngrams, vocabulary.end_id, len(vocabulary)
    with progress.task("Counting", 1) as update:
        counts = count_ngrams(ids, counted_part(corpus.text, plan), *shape, threads, update)
        return merged(load_counts(parent), counts) if parent else counts
