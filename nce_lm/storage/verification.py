"""`info --verify`: reads every file of a model, and compares it with its checksum."""

from nce_lm.base.strings import format_json
from nce_lm.config.kinds import CLASSIFIER, MIXTURE, TEXT_EMBEDDINGS
from nce_lm.storage import layout, migrations
from nce_lm.storage.layout import MANIFEST, METRICS, REPORT
from nce_lm.storage.manifest import seal_report
from nce_lm.storage.run_folder import RunFolder, file_matches
from nce_lm.storage.stored_model import CHANGED, StoredModel

# For each file of weights, the report's key for the step that it must come from.
_STEP_KEYS = {layout.BEST: "best_step", layout.LAST: "steps"}


def verify_files(stored: StoredModel) -> None:
    """Raise NceLmError at the first file that is not as it was written."""
    if not isinstance(stored, RunFolder):  # Opening an exported file checks every byte of it.
        return
    for name in stored.manifest["checksums"]:
        stored.checked_path(name)
    if stored.run_id:
        _verify_manifest_and_report(stored)
    else:
        migrations.warn_of_partial_checksums(stored.path, stored.manifest)
    for name in sorted(_tensor_files(stored)):
        facts = stored.tensors(name).facts  # Reading a file of tensors checks it.
        if stored.report and name in _STEP_KEYS:
            with stored.reading(name):
                if facts["step"] != stored.report[_STEP_KEYS[name]]:
                    raise ValueError("it is from another step")


def expects_log_z_head(stored: StoredModel) -> bool:
    """Return whether the model has an ln Z head, or has a report which says that it had one."""
    calibration = stored.report.get("calibration") or {}
    return stored.has(layout.LOG_Z_HEAD) or bool(calibration.get("learnt_error_sd"))


def _verify_manifest_and_report(run: RunFolder) -> None:
    """Check the manifest, the report and the metrics, byte for byte."""
    with run.reading(MANIFEST):
        if run.read_bytes(MANIFEST) != format_json(run.manifest_as_written).encode():
            raise ValueError(CHANGED)
    if not run.has(REPORT):
        return
    with run.reading(REPORT):
        metrics_checksum = run.report["checksums"]["metrics"]
        expected = seal_report(run.report, run.run_id, metrics_checksum)
        if run.read_bytes(REPORT) != format_json(expected).encode():
            raise ValueError(CHANGED)
    with run.reading(METRICS):
        if metrics_checksum and not file_matches(run.location / METRICS, metrics_checksum):
            raise ValueError(CHANGED)


def _tensor_files(run: RunFolder) -> set[str]:
    """Return the names of the files of tensors that the run has or should have."""
    names = {path.name for path in run.matching(layout.STATE)}
    if run.kind is MIXTURE:
        return names
    if run.kind is CLASSIFIER:
        return names | {layout.FEATURES}
    if run.kind is TEXT_EMBEDDINGS:
        return names | {layout.VECTORS if run.report else layout.BEST}
    names |= {layout.BEST, layout.LAST}
    if run.config.model.ngrams:
        names.add(layout.COUNTS)
    if expects_log_z_head(run):
        names.add(layout.LOG_Z_HEAD)
    for optional in (layout.VECTORS, layout.NGRAM_INDEX, layout.SINGLE_LINE_NGRAMS):
        if run.has(optional):
            names.add(optional)
    return names
