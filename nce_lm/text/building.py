"""Builds the files of a prepared corpus from clean text. `build_corpus` lists the steps."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from nce_lm.base import units
from nce_lm.base.errors import NceLmError
from nce_lm.base.names import option
from nce_lm.base.progress import progress_task
from nce_lm.base.strings import format_json
from nce_lm.config.schema import VocabularyConfig
from nce_lm.io.documents import CleanText
from nce_lm.io.symbols import LINE_END
from nce_lm.text.cache import IDS_FILE
from nce_lm.text.corpus import (
    DEFINITION_FILE,
    DOCUMENTS_FILE,
    FACTS_FILE,
    HELD_OUT_FILE,
    VOCABULARY_FILE,
    Facts,
)
from nce_lm.text.definitions import learn_subwords
from nce_lm.text.factory import make_tokenizer
from nce_lm.text.file_encoder import encode_to_file
from nce_lm.text.phrases import find_phrases
from nce_lm.text.recipe import Recipe
from nce_lm.text.repeats.thinning import thin_repeats
from nce_lm.text.secrets.replacing import replace_secrets
from nce_lm.text.tokenizers import Tokenizer
from nce_lm.text.vocabulary import LONG_WORD_PREFIX, OUT_OF_VOCABULARY, Vocabulary
from nce_lm.text.word_counter import WordCounter

# Held-out text is measured in bytes, so that it is the same text for every tokenizer.
HELD_OUT_FRACTION = 0.05
MAX_HELD_OUT_BYTES = 200_000
MIN_BYTES_TO_HOLD_OUT = 1000
# It is taken in blocks that are spread over the whole corpus, and are about this large or larger.
_HELD_OUT_BLOCK_BYTES = 500
_MAX_HELD_OUT_BLOCKS = 100

# A corpus is suspected of having no spaces if its lines are nearly all one word, or its words are
# this long on average. It is then refused if more than this fraction of its words are unusable.
_MIN_WORDS_PER_LINE = 1.1
_LONG_WORD_SIZE = 30
_MAX_UNUSABLE_FRACTION = 0.9


def build_corpus(
    text: CleanText, text_digest: str, recipe: Recipe, folder: Path, workers: int
) -> None:
    """Prepare a text by a recipe, and write into `folder` the files that `load_corpus` reads.

    The order matters. Repeats go first, so that no held-out line has a copy that is trained on.
    Secrets are replaced after text is held out, so that the held-out text stays real, and before
    anything is learnt. They are overwritten in the text's own file.
    """
    facts: Facts = {"identity": recipe.resume_key(text_digest)}
    with ExitStack() as stack:
        if recipe.thinning:
            drops_near_copies = recipe.thinning == "near"
            thinning = thin_repeats(text, folder, drops_near_copies, threads=workers)
            thinned_text, repeated_fraction = stack.enter_context(thinning)
            facts["repeats"] = repeated_fraction
            facts["dropped"] = 1 - thinned_text.size / text.size
            text = thinned_text

        held_out_lengths = []
        if recipe.hold_out:
            held_out = _choose_held_out(text)
            held_out_lengths = held_out.save(folder / HELD_OUT_FILE)
            text = text.without(held_out)

        if recipe.replaces_secrets:
            facts["replaced"] = round(replace_secrets(text, workers), 6)

        definition = _choose_definition(text, recipe, workers)
        if definition:
            (folder / DEFINITION_FILE).write_bytes(definition.encode())
        tokenizer = make_tokenizer(recipe.config.text, definition)
        vocabulary, counts = _write_ids_and_vocabulary(text, tokenizer, recipe, folder, workers)

    facts["tokenizer"] = recipe.config.text.tokenizer
    facts["bytes"] = text.size
    facts["folded"] = vocabulary.num_folded_words
    facts["long_words"] = _count_long_words(counts)
    facts["held_out_lengths"] = held_out_lengths
    if recipe.inherited_vocabulary:
        facts["oov"] = _count_unknown_words(counts, vocabulary)
    if recipe.adds_words:
        # If this run is resumed, it inherits the grown vocabulary from itself, and adds nothing.
        resumed_recipe = replace(
            recipe, inherited_vocabulary=vocabulary, definition=definition, adds_words=False
        )
        facts["identity"] = resumed_recipe.resume_key(text_digest)
        facts["has_grown"] = True
    (folder / FACTS_FILE).write_text(format_json(facts))


def _choose_held_out(text: CleanText) -> CleanText:
    size = min(int(HELD_OUT_FRACTION * text.size), MAX_HELD_OUT_BYTES)
    num_blocks = min(_MAX_HELD_OUT_BLOCKS, 1 + size // _HELD_OUT_BLOCK_BYTES)
    return text.sample(size, num_blocks)


def _choose_definition(text: CleanText, recipe: Recipe, workers: int) -> str | None:
    """Return the tokenizer's definition: the recipe's, or subwords or phrases learnt now."""
    config = recipe.config
    if recipe.bpe_size:
        with progress_task("Learning subwords"):
            return learn_subwords(config, text, recipe.bpe_size)
    definition = recipe.definition_override or recipe.definition
    if config.text.phrases and not definition:
        return find_phrases(config.text, config.vocabulary.min_count, text, workers)
    return definition


def _write_ids_and_vocabulary(
    text: CleanText, tokenizer: Tokenizer, recipe: Recipe, folder: Path, workers: int
) -> tuple[Vocabulary, dict[str, int]]:
    """Encode the text into the folder. Return its vocabulary, and the count of every token."""
    counter = WordCounter(workers)
    with (folder / IDS_FILE).open("wb+") as file:
        encoded = encode_to_file(text, tokenizer, counter.assign_ids, file, workers)
        with progress_task("Building the vocabulary"):
            counts = counter.count_tokens(file)
            vocabulary = _build_vocabulary(counts, tokenizer, recipe)
            if tokenizer.has_word_tokens and not (recipe.inherited_vocabulary or recipe.word_list):
                _refuse_text_without_spaces(counts, vocabulary, text.size)
            counter.rewrite_ids(file, vocabulary)
    np.save(folder / DOCUMENTS_FILE, encoded.document_starts)
    (folder / VOCABULARY_FILE).write_bytes(vocabulary.table)
    return vocabulary, counts


def _build_vocabulary(counts: dict[str, int], tokenizer: Tokenizer, recipe: Recipe) -> Vocabulary:
    """Take the words from an earlier model, the user's list, the tokenizer or else the counts."""
    config = recipe.config.vocabulary
    inherited = recipe.inherited_vocabulary
    if inherited and recipe.adds_words:
        candidates = Vocabulary.build(counts, tokenizer.unk, replace(config, max_size=None))
        return inherited.with_new_words(candidates, config.max_size)
    if inherited:
        return inherited
    if recipe.word_list:
        return _build_listed_vocabulary(counts, recipe.word_list, tokenizer, config)
    return Vocabulary.build(counts, tokenizer.unk, config, tokenizer.fixed_tokens or None)


def _build_listed_vocabulary(
    counts: dict[str, int], word_list: list[str], tokenizer: Tokenizer, config: VocabularyConfig
) -> Vocabulary:
    """Return a vocabulary of the words in the user's list, with their counts in the corpus."""
    words = [tokenizer.normalise_word(word) for word in word_list]
    vocabulary = Vocabulary.build(counts, tokenizer.unk, config, words)
    if not tokenizer.config.normalise:
        return vocabulary

    # The list may use another apostrophe than the corpus does. Credit each such variant's count to
    # the listed word, and build the vocabulary again.
    variants = replace(vocabulary, accepts_variants=True).apostrophe_variants
    merged_counts = Counter[str]()
    for token, count in counts.items():
        word = vocabulary.words[variants[token]] if token in variants else token
        merged_counts[word] += count
    vocabulary = Vocabulary.build(merged_counts, tokenizer.unk, config, words)
    return replace(vocabulary, accepts_variants=True)


def _refuse_text_without_spaces(
    counts: dict[str, int], vocabulary: Vocabulary, text_size: int
) -> None:
    """Raise an error if each line is one word, or words are very long, and they hardly recur."""
    num_lines = counts[LINE_END]
    num_words = sum(counts.values()) - num_lines
    has_several_words_per_line = num_words > _MIN_WORDS_PER_LINE * num_lines
    has_short_words = num_words > text_size / _LONG_WORD_SIZE
    if text_size < MIN_BYTES_TO_HOLD_OUT or (has_several_words_per_line and has_short_words):
        return

    num_unusable = sum(
        count
        for word, count in zip(vocabulary.words, vocabulary.counts.tolist(), strict=True)
        if word == vocabulary.unk or (count == 1 and len(word) > _LONG_WORD_SIZE)
    )
    if num_unusable > _MAX_UNUSABLE_FRACTION * num_words:
        noun = "words" if num_words > 1 else "word"
        raise NceLmError(
            f"the corpus seems to have no spaces: its {num_words:,} {noun} in "
            f"{units.format_size(text_size)} hardly recur, or are too long, so there is "
            "nothing to learn. For DNA, or a script without spaces, use "
            f"{option('--tokenizer', 'char')} or "
            f"{option('--tokenizer', 'bpe')}."
        )


def _count_long_words(counts: dict[str, int]) -> int:
    return sum(counts[token] for token in counts if token.startswith(LONG_WORD_PREFIX))


def _count_unknown_words(counts: dict[str, int], vocabulary: Vocabulary) -> int:
    is_unknown = vocabulary.encode(counts) == OUT_OF_VOCABULARY
    return int(np.array(list(counts.values()))[is_unknown].sum())
