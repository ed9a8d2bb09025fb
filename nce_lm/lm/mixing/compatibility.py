"""Checks that models can be mixed, and chooses the mixture's tokenizer.

The members all predict the same next token, so they must all cut a line alike. Their vocabularies
may differ. One member is the *reference*: its tokenizer is used, and every member is compared with
it. KenLM's files have no tokenizer, so how their text was cut is guessed from their words.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, NoReturn

from nce_lm.base.errors import ConfigError
from nce_lm.base.names import command, option
from nce_lm.config.schema import TextConfig
from nce_lm.lm.model import KenlmModel, LanguageModel
from nce_lm.text.tokenizers import Tokenizer, WhitespaceTokenizer
from nce_lm.text.vocabulary import Vocabulary

# The marks of SentencePiece (▁a), GPT-2 (Ġa), WordPiece (##a) and subword-nmt (a@@ and a</w>).
_SUBWORD_MARK = re.compile(r"^[▁Ġ]|^##\w|\w(@@|</w>)$")
# A vocabulary that spells unknown characters as bytes has this token, among 255 others.
_BYTE_TOKEN = "<0xE3>"
# A kind of token is ignored unless it makes up more than this fraction of the model's text.
_MIN_TELLING_FREQUENCY = 0.01
# To be mixed with a model of subwords, this fraction of a KenLM model's text must be its subwords.
_MIN_SHARED_FREQUENCY = 0.9


class _Member(NamedTuple):
    """What is compared of one member."""

    path: Path
    vocabulary: Vocabulary
    tokenizer: Tokenizer | None  # None for one of KenLM's files.


def choose_common_tokenizer(models: Mapping[Path, LanguageModel | KenlmModel]) -> Tokenizer:
    """Return the tokenizer for a mixture of the models, or raise ConfigError if there is none."""
    members = []
    for path, model in models.items():
        member_tokenizer = model.tokenizer if isinstance(model, LanguageModel) else None
        members.append(_Member(path, model.vocabulary, member_tokenizer))
    reference = max(members, key=_rank_as_reference)
    tokenizer = reference.tokenizer or WhitespaceTokenizer(TextConfig("whitespace"))
    paths_by_case = {member.vocabulary.letter_case: member.path for member in members}

    for member in members:
        cause = _compare_tokenizers(tokenizer, reference.path, member)
        if cause:
            _refuse(reference.path, member.path, cause)
        if member.vocabulary.letter_case == "upper" and "lower" in paths_by_case:
            cause = "their words are in different letter cases. Make both from text in one case"
            _refuse(paths_by_case["lower"], member.path, cause)
        cause = _compare_words(tokenizer, reference.vocabulary, member)
        if cause:
            _refuse(reference.path, member.path, cause)
    return tokenizer


def _rank_as_reference(member: _Member) -> tuple[bool, ...]:
    """Prefer the tokenizer that changes text most, since its member can read nothing else."""
    if member.tokenizer is None:
        return ()  # This is lower than any other tuple.
    return member.tokenizer.config.lowercase, member.tokenizer.config.normalise


def _compare_tokenizers(reference: Tokenizer, reference_path: Path, member: _Member) -> str | None:
    """Return why the member's way of reading text does not suit the reference's, or None."""
    tokenizer = member.tokenizer
    if tokenizer:
        is_same = (
            type(tokenizer) is type(reference) and tokenizer.definition == reference.definition
        )
        if not is_same:
            definition_path = str(reference_path / "tokenizer.json")
            name = definition_path if reference.definition else reference.config.tokenizer
            advice = f"Train the second with {option('--tokenizer', name)}"
            return f"they cut text into different tokens. {advice}"
    is_reversed = tokenizer is not None and tokenizer.config.reverse
    if is_reversed != reference.config.reverse:
        return f"only one reads each line from its end. {command('rescore')} can weigh both"
    return None


def _compare_words(
    reference: Tokenizer, reference_vocabulary: Vocabulary, member: _Member
) -> str | None:
    """Return why the member's words are not the kind that the reference gives, or None."""
    vocabulary = member.vocabulary
    lowercases = member.tokenizer is not None and member.tokenizer.config.lowercase
    if reference.config.lowercase and not lowercases and vocabulary.letter_case != "lower":
        advice = f"Train both with {option('--lowercase')}, or neither"
        return f"only the first ignores letter case. {advice}"

    if reference.has_word_tokens:
        reference_unit = _guess_unit(reference_vocabulary)
        unit = _guess_unit(vocabulary)
        if unit != reference_unit:
            advice = "Make both from text that is tokenised in the same way"
            return f"the first predicts {reference_unit} and the second {unit}. {advice}"
    elif member.tokenizer is None:
        is_shared = vocabulary.map_ids_to(reference_vocabulary) >= 0
        if vocabulary.unigram() @ is_shared < _MIN_SHARED_FREQUENCY:
            return "the first predicts subwords and the second words. Train one on whole words"
    return None


def _guess_unit(vocabulary: Vocabulary) -> str:
    """Return what the tokens seem to be: "words", "subwords" or "characters"."""
    frequencies = vocabulary.unigram()
    has_mark = [bool(_SUBWORD_MARK.search(token)) for token in vocabulary.words]
    if frequencies @ has_mark > _MIN_TELLING_FREQUENCY or _BYTE_TOKEN in vocabulary:
        return "subwords"
    # Tokens such as </s> and <unk> are long in a vocabulary of characters too.
    is_long = [len(token) > 1 and token[0] != "<" for token in vocabulary.words]
    if frequencies @ is_long > _MIN_TELLING_FREQUENCY:
        return "words"
    return "characters"


def _refuse(first: Path, second: Path, cause: str) -> NoReturn:
    raise ConfigError(f"{first} and {second} cannot be mixed: {cause}.")
