"""Stops a filter from judging a model's own corpus with an export that cannot do so fairly.

A run's counts show which lines it was trained on, and `leave_one_out` scores those as if they were
new. An export drops the n-grams that only one line has, so it would rank those lines too high.
"""

from nce_lm.base.errors import NceLmError
from nce_lm.io.fingerprints import Fingerprint, Recogniser
from nce_lm.lm.scoring.scorer import Engine, Scorer, Scores
from nce_lm.storage.exported import ExportedFile
from nce_lm.storage.layout import MANIFEST
from nce_lm.storage.manifest import FINGERPRINTS

_CHECKED_TOKENS = 1 << 14


class OwnCorpusGuard:
    """Watches the text that a scorer judges. It is given the batches in order."""

    def __init__(self, scorer: Scorer, way_out: str) -> None:
        """`way_out` is a sentence that says how to score the text all the same."""
        self._model = scorer.engine.run
        self._way_out = way_out
        self._watched: list[tuple[Engine, Recogniser]] = []
        if scorer.leave_out is not None:  # The user has said whose lines they are.
            return
        for member in scorer.engine.networks:
            if isinstance(member.run, ExportedFile) and member.parts.counts:
                self._watch(member)

    def check(self, scores: Scores, name: str) -> None:
        """Raise NceLmError if this batch shows that the input `name` has a training file."""
        for member, recogniser in self._watched:
            if recogniser.finds_file_in(scores.text) and self._has_lost_ngrams(member, scores):
                export = self._model if isinstance(self._model, ExportedFile) else member.run
                raise NceLmError(
                    f"{name} has the text of a file that {self._model.path} was trained on. An "
                    "export cannot tell its own lines from new ones, and would favour them. Use "
                    f"the run folder that it was exported from, {export.run_name}, or export "
                    f"that with --keep-rare. {self._way_out}"
                )

    def _watch(self, member: Engine) -> None:
        with member.run.reading(MANIFEST):
            stored = member.run.manifest.get(FINGERPRINTS, ())
            fingerprints = [Fingerprint(int(stride), int(bits)) for stride, bits in stored]
            if fingerprints:
                self._watched.append((member, Recogniser(fingerprints)))

    def _has_lost_ngrams(self, member: Engine, scores: Scores) -> bool:
        """Return whether the export lacks n-grams that its run had after the text's contexts."""
        counts, vocabulary = member.parts.counts, member.run.vocabulary
        assert counts
        if counts.floors.max() > 1:  # The run itself was pruned, and would do no better.
            return False
        own_ids = vocabulary.known(self._model.vocabulary.places_in(vocabulary))
        ids = own_ids[self._model.vocabulary.known(scores.ids[:_CHECKED_TOKENS])]
        return bool(counts.look_up(ids).pruned.any())
