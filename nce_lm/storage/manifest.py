"""The manifest (run.json) and the report (report.json), and the checksums that seal them.

The manifest has the checksums of the files that never change, and a random id that every other
file repeats. So a file from another run is noticed, as well as a file that has been damaged.
To *seal* a manifest or a report is to add a checksum of its contents to it.
"""

import json
import os
from typing import Any

from nce_lm import __version__
from nce_lm.base.checksums import checksum_bytes
from nce_lm.storage.migrations import FORMAT_VERSION

Manifest = dict[str, Any]
Report = dict[str, Any]

# The manifest's key for the fingerprints of the training files.
FINGERPRINTS = "fingerprints"


def new_manifest(facts: dict[str, Any]) -> Manifest:
    """Return a manifest with those facts, in today's format and with a new random id."""
    header = {
        "format_version": FORMAT_VERSION,
        "written_by": __version__,
        "id": os.urandom(8).hex(),
    }
    return header | {key: value for key, value in facts.items() if key not in header}


def seal_manifest(manifest: Manifest) -> Manifest:
    """Return the manifest with a checksum of the rest of its contents."""
    facts = {key: value for key, value in manifest.items() if key != "checksum"}
    return facts | {"checksum": _checksum_of_values(facts)}


def seal_report(report: Report, run_id: str | None, metrics_checksum: str = "") -> Report:
    """Return the report with checksums that tie it to its run and to its metrics.

    The calibration has a checksum of its own. Scores depend on it and on nothing else in the
    report, so it is the only part that is checked whenever a model is loaded.
    """
    contents = {key: value for key, value in report.items() if key != "checksums"}
    checksums = {
        "calibration": calibration_checksum(contents, run_id),
        "metrics": metrics_checksum,
        "report": _checksum_of_values(contents, metrics_checksum, run_id),
    }
    return contents | {"checksums": checksums}


def calibration_checksum(report: Report, run_id: str | None) -> str:
    """Return the checksum that a report of that run must have for its calibration."""
    return _checksum_of_values(report.get("calibration"), run_id)


def _checksum_of_values(*values: object) -> str:
    return checksum_bytes([json.dumps(values, sort_keys=True).encode()])
