"""Stops a filter from judging a model's own corpus with an export that cannot do so fairly.

A run's counts show which lines it was trained on, and `leave_one_out` scores those as if they were
new. An export drops the n-grams that only one line has, so it would rank those lines too high.
"""

from nce_lm.base.errors import NceLmError
from nce_lm.base.names import option
from nce_lm.io.fingerprints import Fingerprint, FingerprintMatcher
from nce_lm.lm.model import LanguageModel, language_models_in
from nce_lm.lm.scoring.scorer import Scorer
from nce_lm.lm.scoring.scores import Scores
from nce_lm.storage.exported import ExportedFile
from nce_lm.storage.layout import MANIFEST
from nce_lm.storage.manifest import FINGERPRINTS

# So many tokens of a batch are enough to show whether an export has lost n-grams.
_CHECKED_TOKENS = 1 << 14


class OwnCorpusGuard:
    """Watches the text that a scorer judges. It must be given the batches in order."""

    def __init__(self, scorer: Scorer, way_out: str) -> None:
        """`way_out` is a sentence that says how to score the text all the same."""
        self._model = scorer.model
        self._way_out = way_out
        self._watched: list[tuple[LanguageModel, FingerprintMatcher]] = []
        if scorer.options.leave_out != "auto":  # The user has said whether the text is the corpus.
            return
        for member in language_models_in(scorer.model):
            if isinstance(member.source, ExportedFile) and member.counts:
                self._watch(member)

    def check(self, scores: Scores, input_name: str) -> None:
        """Raise NceLmError if this batch shows that the input has one of the training files."""
        for member, matcher in self._watched:
            if matcher.finds_file_in(scores.text) and self._has_lost_ngrams(member, scores):
                model_source = self._model.source
                # A mixture is either one exported file, or a folder with one for each member.
                export = model_source if isinstance(model_source, ExportedFile) else member.source
                raise NceLmError(
                    f"{input_name} has the text of a file that {model_source.path} was trained "
                    "on. An export cannot tell its own lines from new ones, and would favour them. "
                    f"Use the run folder that it was exported from, {export.run_name}, or export "
                    f"that with {option('--keep-rare')}. {self._way_out}"
                )

    def _watch(self, member: LanguageModel) -> None:
        """Start to look for the member's training files, by the fingerprints in its manifest."""
        with member.source.reading(MANIFEST):
            stored = member.source.manifest.get(FINGERPRINTS, ())
            fingerprints = [Fingerprint(int(stride), int(bits)) for stride, bits in stored]
            if fingerprints:
                self._watched.append((member, FingerprintMatcher(fingerprints)))

    def _has_lost_ngrams(self, member: LanguageModel, scores: Scores) -> bool:
        """Return whether exporting dropped any n-gram that shares a context with this text's."""
        counts = member.counts
        assert counts
        if counts.min_counts.max() > 1:  # The run itself was pruned, and would do no better.
            return False
        joint_vocabulary = self._model.vocabulary
        member_ids = member.vocabulary.replace_oov(joint_vocabulary.map_ids_to(member.vocabulary))
        ids = member_ids[joint_vocabulary.replace_oov(scores.ids[:_CHECKED_TOKENS])]
        return bool(counts.look_up(ids).pruned_total.any())
