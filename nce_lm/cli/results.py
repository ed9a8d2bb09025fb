"""Standard output."""

import json
from collections.abc import Mapping

from nce_lm.cli.streams import write_out

_ROWS = {
    "perplexity": ("perplexity", ",.2f"),
    "perplexity_known": ("  without OOV", ",.2f"),
    "bits_per_byte": ("bits per byte", ".4f"),
    "tokens": ("tokens", ","),
    "oov": ("  OOV", ","),
    "lines": ("lines", ","),
    "log_z_mean": ("ln Z, mean", ".3f"),
    "log_z_sd": ("  deviation", ".3f"),
}


def print_result(value: object, as_json: bool, text: str) -> None:
    write_out((json.dumps(value) if as_json else text).encode() + b"\n")


def evaluation_table(columns: Mapping[str, Mapping[str, float]]) -> str:
    """A column for each text, under its name if it has one."""
    rows = [" " * 13 + "".join(f" {name:>13}" for name in columns)] if any(columns) else []
    for key, (label, style) in _ROWS.items():
        rows.append(f"{label:<13}" + "".join(f" {x[key]:>13{style}}" for x in columns.values()))
    return "\n".join(rows)
