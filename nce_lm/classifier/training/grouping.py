"""Finds the near copies among the examples, so that no copy of a learnt text is ever held out.

`classifier/copies.py` explains how texts are compared. A *group* is a text with its near copies,
and its *leader* is the member that comes first.
"""

from typing import NamedTuple

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Array, Booleans, Ids, Integers
from nce_lm.base.errors import log
from nce_lm.base.names import option
from nce_lm.base.progress import progress_task
from nce_lm.base.strings import format_count
from nce_lm.base.workers import map_in_threads
from nce_lm.classifier.copies import (
    GROUP_AGREEMENT,
    HASH_RANGE,
    SIMILAR_AGREEMENT,
    CopyFinder,
    TrainedTexts,
    agreement_histogram,
    as_bit_set,
    choose_leave_out_threshold,
    compute_signatures,
    differs_from_previous,
    find_boilerplate,
    new_index,
    sorted_distinct,
)
from nce_lm.classifier.training.disk_arrays import disk_arrays
from nce_lm.classifier.training.examples import Examples, Role

# A group with this many members comes from a template, as the lines of a log do. New text will come
# from it too, so its lines are not kept together. A corpus with few groups needs fewer members.
_MIN_TEMPLATE_LINES = 20
_FEW_GROUPS = 50
_MIN_TEMPLATE_LINES_AMONG_FEW_GROUPS = 6

_BOILERPLATE_SAMPLE_TEXTS = 10_000
_COMPARED_AT_ONCE = 1 << 10  # The examples of --valid are compared in blocks of this size.


class Grouping(NamedTuple):
    """What the search for copies among the training examples has found."""

    trained_texts: TrainedTexts  # What the new model will have learnt, with what its parent has.
    copies_per_text: int  # The mean number of distinct texts in a group, rounded.


def group_copies(examples: Examples, parent: TrainedTexts, threads: int) -> Grouping:
    """Find the groups, and change the examples' group hashes and roles in place.

    Near copies get their leader's group hash. Whatever the parent may have learnt gets the role
    SEEN_BY_PARENT. Examples of --valid that are copies of learnt texts get the role UNUSED.
    """
    # Signatures can be compared only if they ignore the same terms.
    boilerplate = parent.boilerplate
    if boilerplate is None:
        indices = examples.evenly_spaced(_BOILERPLATE_SAMPLE_TEXTS)
        indices = indices[differs_from_previous(examples.text_hashes[indices])]
        sizes = examples.text_sizes(indices)
        boilerplate = find_boilerplate(examples.texts, indices, sizes, threads)
    signatures = _compute_all_signatures(examples, boilerplate, threads)
    leaders, is_from_template = _find_leaders(examples, signatures)
    _mark_seen_by_parent(examples, signatures, parent)
    _unify_groups(examples, leaders)

    text_hashes = sorted_distinct(examples.text_hashes[: examples.num_training])
    trained = TrainedTexts(
        signatures=_signatures_to_remember(examples, signatures, is_from_template, parent),
        boilerplate=boilerplate,
        hashes=sorted_distinct(np.concatenate([parent.hashes, text_hashes / HASH_RANGE])),
        hash_limit=parent.hash_limit,
    )
    _drop_learnt_validation_examples(examples, trained)

    num_groups = len(sorted_distinct(examples.group_hashes[: examples.num_training]))
    return Grouping(trained, copies_per_text=round(len(text_hashes) / num_groups))


def _compute_all_signatures(examples: Examples, boilerplate: Ids, threads: int) -> Array:
    """Return the signatures as [training examples, SIGNATURE_SIZE], in a temporary file."""
    ignored = as_bit_set(boilerplate)

    def compute_block(block: slice) -> Array:
        return compute_signatures(examples.texts, np.arange(block.start, block.stop), ignored)

    with (
        progress_task("Finding copies", examples.num_training) as update,
        disk_arrays() as new_array,
    ):
        signatures = new_array(np.uint16)
        for block_signatures in map_in_threads(compute_block, examples.training_blocks(), threads):
            signatures.extend(block_signatures)
            update(len(signatures) // core.SIGNATURE_SIZE)
        return signatures.mapped().reshape(-1, core.SIGNATURE_SIZE)


def _find_leaders(examples: Examples, signatures: Array) -> tuple[Integers, Booleans]:
    """Return the index of each training example's leader, and whether it comes from a template.

    The examples are taken in order. Each joins the closest leader so far, if they agree in at least
    GROUP_AGREEMENT positions, and otherwise becomes a leader. So a chain of small changes does not
    link unlike texts. A very large group is taken for a template, and is broken up again.
    """
    index = new_index(signatures)  # It will hold only the leaders.
    blocks = examples.training_blocks()
    leaders = np.concatenate(
        [index.add(block.start, block.stop, GROUP_AGREEMENT) for block in blocks]
    )
    group_sizes = np.bincount(leaders)
    has_few_groups = np.count_nonzero(group_sizes) < _FEW_GROUPS
    min_lines = _MIN_TEMPLATE_LINES_AMONG_FEW_GROUPS if has_few_groups else _MIN_TEMPLATE_LINES
    is_from_template = (group_sizes >= min_lines)[leaders]
    leaders[is_from_template] = np.flatnonzero(is_from_template)  # Each leads itself.
    return leaders, is_from_template


def _mark_seen_by_parent(examples: Examples, signatures: Array, parent: TrainedTexts) -> None:
    """Raise to SEEN_BY_PARENT the role of each example that the parent may have learnt."""
    for block in examples.training_blocks():
        text_hashes = examples.text_hashes[block]
        may_be_learnt = parent.are_listed(text_hashes)
        may_be_learnt |= text_hashes / HASH_RANGE >= parent.hash_limit
        if len(parent.signatures) > 0:
            may_be_learnt |= parent.index.best_agreements(signatures[block]) >= SIMILAR_AGREEMENT
        roles = examples.roles[block]
        roles[may_be_learnt & (roles < Role.SEEN_BY_PARENT)] = Role.SEEN_BY_PARENT


def _unify_groups(examples: Examples, leaders: Integers) -> None:
    """Give each training example its leader's hash, and at least its group's highest role.

    The role KEPT_BY_PARENT says where an example came from, so it spreads as SEEN_BY_PARENT.
    """
    roles = examples.roles
    highest_to_spread = np.int8(Role.SEEN_BY_PARENT)
    # First each leader collects its members' roles, and then the members take their leader's.
    for block in examples.training_blocks():
        np.maximum.at(roles, leaders[block], np.minimum(roles[block], highest_to_spread))
    for block in examples.training_blocks():
        leader_roles = np.minimum(roles[leaders[block]], highest_to_spread)
        roles[block] = np.maximum(roles[block], leader_roles)
        examples.group_hashes[block] = examples.group_hashes[leaders[block]]


def _signatures_to_remember(
    examples: Examples, signatures: Array, is_from_template: Booleans, parent: TrainedTexts
) -> Array:
    """Return the parent's signatures and the new ones, in a temporary file.

    A new line from a template is a new text, so templates leave no signatures.
    """
    with disk_arrays() as new_array:
        remembered = new_array(np.uint16)
        remembered.extend(parent.signatures)
        for block in examples.training_blocks():
            remembered.extend(signatures[block][~is_from_template[block]])
        return remembered.mapped().reshape(-1, core.SIGNATURE_SIZE)


def _drop_learnt_validation_examples(examples: Examples, trained: TrainedTexts) -> None:
    """Give the role UNUSED to the examples of --valid that are copies of learnt texts."""
    indices = range(examples.num_training, len(examples))
    agreements = np.zeros(len(indices), np.int32)
    finder = None
    for start in range(0, len(indices), _COMPARED_AT_ONCE):
        block = slice(start, start + _COMPARED_AT_ONCE)
        texts = [examples[index].text for index in indices[block]]
        if finder is None:
            finder = CopyFinder(trained, first_texts=texts)
        agreements[block] = finder.agreements(texts)

    is_learnt = agreements >= choose_leave_out_threshold(agreement_histogram(agreements))
    examples.roles[examples.num_training :][is_learnt] = Role.UNUSED
    if is_learnt.any():
        log.warning(
            f"left out {format_count(int(is_learnt.sum()), 'example')} of {option('--valid')} that "
            "the training text has too, exactly or nearly."
        )
