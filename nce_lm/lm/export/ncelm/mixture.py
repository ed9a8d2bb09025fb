"""Packs a mixture, whose file holds a whole exported file for each member.

Each member gets the least that it needs. The spare bytes are divided by the mixture weights.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nce_lm.lm.export.members import exportable_members
from nce_lm.lm.export.ncelm.contents import RESERVED_BYTES, PackedModel, refuse_impossible_size
from nce_lm.lm.export.ncelm.packer import Packer, PackingContext
from nce_lm.lm.model import LanguageModel, Mixture
from nce_lm.lm.saving import text_files
from nce_lm.storage.exporting import compress_texts
from nce_lm.storage.layout import SPLITS
from nce_lm.storage.tensors import Arrays
from nce_lm.text.encoded_text import EncodedText

# With this, the last member to be packed gets all the bytes that are left, even at a weight of 0.
_TINY_WEIGHT = 1e-9


def pack_mixture(
    mixture: Mixture, text: EncodedText, context: PackingContext, max_bytes: float
) -> PackedModel[Mixture]:
    """Return the best mixture that fits, given held-out text in the mixture's ids."""
    compressed_texts = compress_texts(text_files(mixture))
    packers = [
        Packer(member, _in_member_ids(text, mixture, member), context)
        for member in exportable_members(mixture)
    ]

    smallest_members = [packer.as_packed(packer.smallest) for packer in packers]
    smallest = _combine(mixture, compressed_texts, smallest_members, member_report_changes={})
    smallest_bytes = smallest.estimate_size() + RESERVED_BYTES * len(packers)
    refuse_impossible_size(max_bytes, smallest_bytes)

    weights = [member.weight for member in mixture.members]
    members = _pack_members(packers, weights, spare_bytes=max_bytes - smallest_bytes)
    # Only the whole mixture is evaluated again, and the members' old figures no longer hold.
    no_figures = dict.fromkeys([*SPLITS, "calibration"])
    return _combine(mixture, compressed_texts, members, no_figures)


def _in_member_ids(text: EncodedText, mixture: Mixture, member: LanguageModel) -> EncodedText:
    """Return the mixture's text as the member sees it, with <unk> for each word that it lacks."""
    member_ids = member.vocabulary.replace_oov(mixture.vocabulary.map_ids_to(member.vocabulary))
    return replace(text, ids=member_ids[mixture.vocabulary.replace_oov(text.ids)])


def _pack_members(
    packers: Sequence[Packer], weights: Sequence[float], spare_bytes: float
) -> list[PackedModel[LanguageModel]]:
    """Pack the members from the smallest up, so that bytes which one leaves go to the others."""
    full_sizes = [packer.size(packer.largest) for packer in packers]
    packed: dict[int, PackedModel[LanguageModel]] = {}
    remaining_weight = 1.0
    for index in sorted(range(len(packers)), key=lambda index: full_sizes[index]):
        packer = packers[index]
        fraction = min((weights[index] + _TINY_WEIGHT) / max(remaining_weight, _TINY_WEIGHT), 1)
        smallest_bytes = packer.size(packer.smallest)
        packed[index] = packer.pack(smallest_bytes + fraction * spare_bytes)
        spare_bytes -= packed[index].estimate_size() - smallest_bytes
        remaining_weight -= weights[index]
    return [packed[index] for index in range(len(packers))]


def _combine(
    mixture: Mixture,
    compressed_texts: Arrays,
    members: Sequence[PackedModel[LanguageModel]],
    member_report_changes: dict[str, Any],
) -> PackedModel[Mixture]:
    """Return the mixture of those packed members."""
    member_files = {}
    for entry, member in zip(mixture.source.manifest["parts"], members, strict=True):
        member_files[entry["file"]] = member.file_contents(member_report_changes).arrays
    models = [member.model for member in members]
    return PackedModel(mixture.with_models(models), compressed_texts, member_files)
