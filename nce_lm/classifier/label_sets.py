"""Finds which labels the names in a file stand for.

`Billing` and `billing` are one label, and so are `1.0` and `1`. A name such as `billing#login` may
be two labels or one, which only the other names can show.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from nce_lm.base.errors import NceLmError

_SEPARATORS = "#|;,"
_LIST_OF_ONE = re.compile(r"\[.+\]|\{.+\}")
_ZERO_FRACTION = re.compile(r"^(-?\d+)\.0+$")

# Names are lists if so many of their parts also come alone, or in another place of some name. In
# names such as `FOOD#PRICE` and `Paris, France`, each part keeps its place.
_MIN_FREE_FRACTION = 0.5
_MIN_MOVING_FRACTION = 0.2


def label_key(name: str) -> str:
    """Return what all the spellings of one label have in common."""
    return _ZERO_FRACTION.sub(r"\1", name.casefold().strip("[]{}").rstrip(",;") or name)


class LabelMatcher:
    """Recognises a model's labels in the names that a new file gives."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = set(labels)
        self._labels_by_key = {label_key(label): label for label in reversed(labels)}

    def find(self, name: str) -> str | None:
        """Return the model's label that a name is a spelling of, if there is one."""
        return name if name in self._labels else self._labels_by_key.get(label_key(name))

    def match(self, names: Iterable[str]) -> list[str]:
        """Return the distinct labels that the names stand for. An unknown one stays as it is."""
        labels = []
        for name in names:
            labels += self._match_one(name)
        return list(dict.fromkeys(labels))

    def _match_one(self, name: str) -> list[str]:
        if label := self.find(name):
            return [label]
        for separator in _SEPARATORS:
            parts = _split(name, separator)
            if any(map(self.find, parts)):
                return [self.find(part) or part for part in parts]
        return [name]


def settle_labels(
    name_counts: Mapping[str, int], has_lists: bool, parent_labels: Sequence[str]
) -> dict[str, list[str]]:
    """Return the labels that each name in the training text stands for.

    A label keeps the spelling that the parent has for it, or else gets its commonest one. If the
    text `has_lists` of labels already, no name is taken for a list of several.
    """
    separator = None if has_lists else _find_separator(name_counts, parent_labels)
    parent = LabelMatcher(parent_labels)
    parts_by_name = {}
    spelling_counts = Counter[str]()
    for name, count in name_counts.items():
        parts_by_name[name] = [name]
        if separator and not parent.find(name):
            parts_by_name[name] = _split(name, separator) or [name]
        elif has_lists and _LIST_OF_ONE.fullmatch(name):
            parts_by_name[name] = [name[1:-1]]
        for part in parts_by_name[name]:
            spelling_counts[part] += count

    labels_by_key: dict[str, str] = {}
    for spelling, _ in spelling_counts.most_common():
        labels_by_key.setdefault(label_key(spelling), spelling)
    return {
        name: [parent.find(part) or labels_by_key[label_key(part)] for part in parts]
        for name, parts in parts_by_name.items()
    }


def _split(name: str, separator: str) -> list[str]:
    return [part.strip() for part in name.split(separator) if part.strip()]


def _find_separator(name_counts: Mapping[str, int], parent_labels: Sequence[str]) -> str | None:
    """Return what joins several labels into one name, if anything. Raise NceLmError if unclear."""
    whole_names = {label_key(name) for name in [*name_counts, *parent_labels]}
    for separator in _SEPARATORS:
        candidates = {
            name: [label_key(part) for part in parts]
            for name in name_counts
            if separator in name and len(parts := _split(name, separator)) > 1
        }
        if not candidates:
            continue
        if _are_lists(candidates, name_counts, whole_names):
            _refuse_separator_in_label(name_counts, separator)
            return separator
        for name, parts in candidates.items():
            if whole_names.issuperset(parts):
                raise _ambiguous_error(name, separator)
    return None


def _are_lists(
    parts_by_name: Mapping[str, list[str]], name_counts: Mapping[str, int], whole_names: set[str]
) -> bool:
    places = defaultdict(set)
    part_counts = Counter[str]()
    for name, parts in parts_by_name.items():
        for place, part in enumerate(parts):
            places[part].add(place)
            part_counts[part] += name_counts[name]
    moving_parts = {part for part in places if len(places[part]) > 1}
    free_parts = moving_parts | whole_names.intersection(places)

    def fraction(parts: set[str]) -> float:
        return sum(part_counts[part] for part in parts) / part_counts.total()

    return (
        fraction(free_parts) > _MIN_FREE_FRACTION or fraction(moving_parts) > _MIN_MOVING_FRACTION
    )


def _refuse_separator_in_label(names: Iterable[str], separator: str) -> None:
    """Raise NceLmError for a name such as `C#` among lists such as `java#python`."""
    if separator != "#":  # No label ends in any of the others, so a stray one is harmless.
        return
    for name in names:
        if name.endswith("#") or "##" in name:
            raise _ambiguous_error(name, separator)


def _ambiguous_error(name: str, separator: str) -> NceLmError:
    return NceLmError(
        f"the label {name!r:.60} is ambiguous: its {separator!r} may be part of a name, or may "
        'separate several labels. Write several as a list, such as ["C#", "Java"], or rename it.'
    )
