"""Finds the settings that tell several runs apart, and makes labels of them.

A run stores its plan, which does not say what the user gave and what was filled in. One option,
such as --dim, changes a dozen of the plan's rates. Those are *derived* settings. Such a setting
counts as a difference only if two runs differ in it though they agree in all that it is derived
from, for then the user must have set it.
"""

from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from nce_lm.base.strings import escape_unprintable
from nce_lm.config.keys import KEYS, get_settings, keys_starting_with
from nce_lm.config.kinds import CLASSIFIER, MIXTURE
from nce_lm.storage.layout import MANIFEST, REPORT
from nce_lm.storage.stored_model import StoredModel

# A run's settings by key, with a few facts that act as settings, such as "corpus". It lacks any
# that have no effect on the run, as the noise has none on the full softmax.
Settings = dict[str, Any]

# These choose the sampling method, and are shown first.
METHOD_KEYS = ("objective.name", "vectors.objective", "noise.name", "noise.samples")

_FACT_KEYS = ("parts", "corpus", "corpus_tokens", "init_from", "ranks")
_KEYS_IN_ORDER = tuple(dict.fromkeys([*METHOD_KEYS, *keys_starting_with("noise."), *KEYS]))
_KEYS_WITHOUT_EFFECT = ("runtime.checkpoint_every", "runtime.tensorboard")
_COUNTS_KEYS = ("model.gate_dim", "model.cache", "train.counted_tokens")

# Any other setting is called by the last part of its key.
_SHORT_NAMES = {
    "objective.name": "objective",
    "noise.name": "noise",
    "noise.samples": "k",
    "vocabulary.file": "vocab",
    "vocabulary.max_size": "max_vocab",
}

_CORPUS_KEYS = (
    "corpus",
    "train.repeats",
    "train.secrets",
    "train.prepared_bytes",
    *keys_starting_with("input.", "text."),
)
_WORKLOAD_KEYS = (
    *_CORPUS_KEYS,
    *keys_starting_with("vocabulary."),
    "corpus_tokens",
    "init_from",
    "train.epochs",
    "train.time",
)
_BATCH_KEYS = (*_WORKLOAD_KEYS, "train.window", "runtime.device", "runtime.threads", "ranks")
_NETWORK_KEYS = (*_WORKLOAD_KEYS, "model.arch", "model.dim")
_RATE_KEYS = (*_BATCH_KEYS, *_NETWORK_KEYS, "train.sequences")

# Each derived setting, with the settings that the plans derive it from.
_DERIVED_FROM = {
    "corpus_tokens": _CORPUS_KEYS,
    "model.layers": ("model.arch",),
    "model.span": ("model.arch",),
    "model.gate_dim": ("model.narrow",),
    "model.memory": ("model.ngrams",),
    "model.cache": ("model.memory", "model.narrow", "model.arch"),
    "model.dropout": _NETWORK_KEYS,
    "model.input_dropout": (*_NETWORK_KEYS, "model.dropout"),
    "train.activation_penalty": _NETWORK_KEYS,
    "train.sequences": _BATCH_KEYS,
    "train.learning_rate": _RATE_KEYS,
    "train.row_learning_rate": _RATE_KEYS,
    "train.weight_decay": (*_RATE_KEYS, "train.learning_rate"),
    "train.row_weight_decay": (*_RATE_KEYS, "train.row_learning_rate"),
    "train.prepared_bytes": ("corpus", "train.time"),
    "train.counted_tokens": (*_WORKLOAD_KEYS, "model.ngrams"),
    "vectors.weight_decay": (*_NETWORK_KEYS, "vectors.arch", "vectors.subwords"),
    "vectors.context_weight": (*_NETWORK_KEYS, "vectors.arch", "vectors.subwords"),
    "vectors.draws": (*_BATCH_KEYS, "noise.samples", "vectors.arch", "vectors.window"),
    "vectors.step_tokens": _BATCH_KEYS,
}

_MAX_SETTINGS_IN_LABEL = 4
_MAX_LABEL_LENGTH = 70


class Differences(NamedTuple):
    """The keys of the settings in which some runs differ, in the order in which to show them."""

    chosen: list[str]  # What the user would name.
    derived: list[str]  # What may merely follow from those.


def read_settings(run: StoredModel) -> Settings:
    """Return the settings that had an effect on a run, and what it was trained on and with."""
    settings = get_settings(run.config, run.kind.keys)
    if "noise.shared" in settings:  # Early releases left it open, and shared the noise.
        settings["noise.shared"] = run.config.noise.shared is not False
    with run.reading(MANIFEST):
        settings |= _origins(run)
    with run.reading(REPORT):
        for name in ("device", "precision", "threads"):
            # The settings may only say "auto". The report says what that came to.
            key = f"runtime.{name}"
            value = run.report.get(name, settings.pop(key, None))
            if value not in (None, "auto"):
                settings[key] = value
        unused = _unused_keys(run, settings)
    return {key: value for key, value in settings.items() if key not in unused}


def find_differences(runs: Sequence[Settings]) -> Differences:
    """Return the settings that have different values in two of the runs that have them."""
    differences = Differences(chosen=[], derived=[])
    for key in (*_KEYS_IN_ORDER, *_FACT_KEYS):
        if len({settings[key] for settings in runs if key in settings}) < 2:
            continue
        pairs = [pair for pair in combinations(runs, 2) if _differ_in([key], *pair)]
        if all(_may_be_derived(key, *pair) for pair in pairs):
            differences.derived.append(key)
        else:
            differences.chosen.append(key)
    return differences


def label_runs(runs: Sequence[StoredModel]) -> list[str]:
    """Return a different label for each run, such as "noise=uniform, k=5".

    Where no setting differs, or too many do, the labels are the runs' names.
    """
    names = [_shorten(escape_unprintable(str(run.path))) for run in runs]
    all_settings = [read_settings(run) for run in runs]
    keys = find_differences(all_settings).chosen
    labels = [describe_settings(settings, keys) for settings in all_settings]
    are_of_one_kind = len({run.kind.name for run in runs}) == 1
    are_short = len(keys) <= _MAX_SETTINGS_IN_LABEL and max(map(len, labels)) <= _MAX_LABEL_LENGTH
    if not (are_of_one_kind and are_short):
        return names
    unique_labels = []
    for name, label in zip(names, labels, strict=True):
        if not label:
            unique_labels.append(name)
        elif labels.count(label) > 1:
            unique_labels.append(f"{label} ({name})")
        else:
            unique_labels.append(label)
    return unique_labels


def describe_settings(settings: Settings, keys: Iterable[str]) -> str:
    """Return a phrase such as "noise=uniform, k=5", for those of the keys that the run has."""
    phrases = [
        f"{short_name(key)}={format_value(settings[key])}" for key in keys if key in settings
    ]
    return ", ".join(phrases)


def short_name(key: str) -> str:
    """Return what a heading or a label calls a setting, such as "k" for "noise.samples"."""
    return _SHORT_NAMES.get(key, key.rpartition(".")[2])


def format_value(value: object) -> str:
    """Return a setting's value as printable text."""
    if value is None:
        return "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.12g}"
    return escape_unprintable(str(value))


def _origins(run: StoredModel) -> Settings:
    """Return what the model was made from, as far as its manifest says."""
    manifest = run.manifest
    if run.kind is MIXTURE:
        members = [f"{part['weight']:.2g} {part['source']}" for part in manifest["parts"]]
        return {"parts": " + ".join(members)}
    facts = {
        "corpus": manifest["sources"],
        "corpus_tokens": manifest.get("corpus_tokens"),
        "ranks": manifest.get("ranks"),
    }
    known_facts = {key: value for key, value in facts.items() if value}
    return known_facts | {"init_from": manifest.get("init_from")}


def _unused_keys(run: StoredModel, settings: Settings) -> list[str]:
    """Return the keys of the settings that the run's other settings leave with no effect."""
    config = run.config
    unused = list(_KEYS_WITHOUT_EFFECT)
    if settings.get("objective.name") == "softmax":
        unused += keys_starting_with("noise.")
    if config.noise.name != "unigram":
        unused.append("noise.power")
    if config.noise.name == "batch" and run.kind is not CLASSIFIER:
        unused.append("noise.samples")
    if config.objective.name != "binary":
        unused.append("objective.noise_ratio")
    if not config.model.ngrams:
        unused += _COUNTS_KEYS
    if config.train.time and not _has_trained_every_epoch(run):
        unused.append("train.epochs")  # It was only a cap.
    return unused


def _has_trained_every_epoch(run: StoredModel) -> bool:
    report = run.report
    unit = "examples" if run.kind is CLASSIFIER else "tokens"
    in_one_epoch = report.get("examples") or report.get("corpus_tokens")
    if not in_one_epoch:
        return False
    epochs_trained: float = report[f"{unit}_trained"] / in_one_epoch
    return epochs_trained >= 0.99 * (run.config.train.epochs or 1)  # A last batch may be left out.


def _differ_in(keys: Iterable[str], first: Settings, second: Settings) -> bool:
    return any(first[key] != second[key] for key in keys if key in first and key in second)


def _may_be_derived(key: str, first: Settings, second: Settings) -> bool:
    """Return whether the plans could have made two runs differ in that setting by themselves."""
    if key not in _DERIVED_FROM:
        return False
    causes = _DERIVED_FROM[key]
    if "train.time" in causes and first.get("train.time"):
        # The plan then depends on the speed of training, which any other choice may change.
        causes += tuple(other for other in KEYS if other not in _DERIVED_FROM)
    return _differ_in(causes, first, second)


def _shorten(name: str) -> str:
    """Keep the end of a long path, which is the part that tells runs apart."""
    return name if len(name) <= _MAX_LABEL_LENGTH else "…" + name[-_MAX_LABEL_LENGTH:]
