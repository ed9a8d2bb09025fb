"""Reads the receipts that earlier releases left in folders of shards."""

from collections.abc import Mapping
from typing import Any

FORMAT_VERSION = 2


def upgrade_receipt(stored: dict[str, Any], settings: Mapping[str, object]) -> None:
    """Give a parsed receipt today's fields. `settings` are those of the command that is running.

    The receipt keeps its old version number. So its outputs are recognised as ours, and may be
    replaced, but they never count as finished.
    """
    if stored["format_version"] < 2:
        # Version 1 had another default for this option, which must not count as the user's change.
        stored["settings"]["--leave-out"] = settings.get("--leave-out")
        # Only the outputs' sizes were recorded.
        stored["written"] = [[size, None, None] for size in stored.get("sizes", ())]
