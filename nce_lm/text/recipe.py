"""The settings that decide how a text is prepared, and the cache key that stands for them."""

from dataclasses import dataclass
from typing import Literal

from nce_lm.config.schema import Config
from nce_lm.text import cache
from nce_lm.text.vocabulary import Vocabulary

# Which copies of lines are dropped: only exact copies, near copies as well, or none.
Thinning = Literal["exact", "near"] | None


@dataclass(frozen=True)
class Recipe:
    """Everything that decides the prepared corpus, apart from the text itself."""

    config: Config
    hold_out: bool  # whether some of the text is set aside for validation
    thinning: Thinning
    replaces_secrets: bool
    # The tokenizer's definition, as the user's file or an earlier model gives it.
    definition: str | None
    # The words that the user's list fixes.
    word_list: list[str] | None = None
    # An earlier model's vocabulary, and whether this text's new words are added to it.
    inherited_vocabulary: Vocabulary | None = None
    adds_words: bool = False

    # The next two fields shape the subwords, but are not part of `key`. A resumed run brings the
    # subwords that it began with, and must still recognise its corpus as the same one.

    # It is used in place of `definition`: it is a resumed run's, or has been adjusted for Whisper.
    definition_override: str | None = None
    # The size of the subword vocabulary to learn, or 0 if none is to be learnt.
    bpe_size: int = 0

    def key(self) -> str:
        """Return a hash of the settings.

        Unfinished runs store keys that are made from this one. So a new setting must add to the
        hash only when it is turned on, and the strings below must not change.
        """
        text = self.config.text
        vocabulary = self.config.vocabulary
        settings: list[object] = [
            [self.definition or text.tokenizer, text.lowercase, text.unk],
            [vocabulary.min_count, vocabulary.max_size, self.word_list],
            self.hold_out,
        ]
        if self.inherited_vocabulary:
            settings += [
                self.inherited_vocabulary.table.decode(),
                self.inherited_vocabulary.num_folded_words,
            ]
        switches = {
            "thinned": self.thinning is not None,
            "of near copies": self.thinning == "near",
            "reversed": text.reverse,
            "normalised": text.normalise,
            "phrases": text.phrases,
            "grown": self.adds_words,
            "without secrets": self.replaces_secrets,
        }
        settings += [name for name, is_on in switches.items() if is_on]
        return cache.make_key(*settings)

    def resume_key(self, text_digest: str) -> str:
        """Return the key by which a resumed run checks that it has the same text and settings."""
        return cache.make_key(text_digest, self.key())

    def entry_key(self, text_digest: str) -> str:
        """Return the name of the entry in the corpus cache, which also depends on the subwords."""
        return cache.make_key(self.resume_key(text_digest), self.definition_override, self.bpe_size)
