"""What the commands share: records beside their scores, a batch at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nce_lm.config.schema import InputConfig
from nce_lm.corpus.reading.reader import name_of
from nce_lm.corpus.reading.records import Batch, Extract, Record, read_records
from nce_lm.corpus.reading.sources import Source
from nce_lm.progress import SILENT, Progress
from nce_lm.runtime.device import explaining_lack_of_memory
from nce_lm.scoring.scorer import Scorer, Scores

# Takes a batch's output, and passes it on at once.
Write = Callable[[bytes], object]

# Endless input cannot wait for its end to be warned about.
_WORDS_BEFORE_A_WARNING = 20_000


class Scored(NamedTuple):
    batch: Batch
    records: list[Record]
    scores: Scores
    against: Scores | None


@dataclass(frozen=True)
class Pipeline:
    sources: Sequence[Source]
    input: InputConfig
    scorer: Scorer
    against: Scorer | None = None
    progress: Progress = SILENT

    def scored(self, extract: Extract | None = None) -> Iterator[Scored]:
        coverage, name = self.scorer.coverage, name_of(self.sources)
        for batch, records in read_records(self.sources, self.input, self.progress, extract):
            texts = [record.text for record in records]
            with explaining_lack_of_memory():
                scores = self.scorer(texts), self.against(texts) if self.against else None
            yield Scored(batch, records, *scores)
            if coverage.words >= _WORDS_BEFORE_A_WARNING:
                coverage.warn(name)
        coverage.warn(name)
