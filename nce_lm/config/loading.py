"""Reads and writes settings as YAML, and finds the presets.

A file holds sections of `name: value` lines, or whole keys such as `model.dim: 256`. It is read as
a tree of YAML nodes, and not loaded into Python values. So each error can give its line, and each
value stays text until the schema says what it is: to YAML, `1e-3` is a string and `no` is false.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import yaml

from nce_lm.base.errors import ConfigError, suggest_name
from nce_lm.base.names import option
from nce_lm.config.keys import KEYS, parse_values
from nce_lm.config.kinds import LANGUAGE_MODEL, Kind
from nce_lm.config.schema import Config

_MAX_BYTES = 1 << 20
_MAX_DEPTH = 8  # The YAML parser is recursive, so a deeply nested file would overflow the stack.

_SECTIONS = {key.partition(".")[0] for key in KEYS}


class _Entry(NamedTuple):
    """One line of a file: a setting, or the heading of a section."""

    key: str
    text: str | None  # This is None for YAML's null, and for a heading.
    location: str  # the file and the line, for messages


def presets() -> dict[str, Path]:
    """Return the files of the presets that come with the package, by name."""
    this_folder = Path(__file__).parent
    folder = this_folder / "presets"  # in a wheel
    if not folder.is_dir():
        folder = this_folder.parents[1] / "configs"  # in a checkout
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_config_file(name: str) -> Path:
    """Return the file that `--config` names: the file of that name, or else the preset."""
    path = Path(name)
    if path.exists() and not path.is_dir():
        return path
    known = presets()
    if name not in known:
        raise ConfigError(
            f"{option('--config')} {name}: no such file or preset. {suggest_name(name, known)}"
        )
    return known[name]


def read_settings(path: Path) -> dict[str, object]:
    """Return the checked values of the settings that a YAML file gives, by key."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the configuration {path}: {error.strerror}.") from None
    if len(data) > _MAX_BYTES:
        raise ConfigError(f"{path} is over the 1 MiB limit for a configuration. Is it the corpus?")
    return parse_settings(data, path)


def parse_settings(data: bytes, path: Path) -> dict[str, object]:
    """Return the checked values of the settings in some YAML, by key. `path` is for messages."""
    try:
        root = _DepthLimitedLoader(data, path).get_single_node()
    except yaml.YAMLError as error:
        problem = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise ConfigError(f"{path} is not valid YAML in UTF-8: {problem}") from None
    settings: dict[str, object] = {}
    seen: set[str] = set()
    for key, text, location in _entries(root, path):
        if key in seen:
            raise ConfigError(f"{location}: '{key}' is given twice. Keep one.", setting=key)
        seen.add(key)
        is_heading = key in _SECTIONS and text is None
        if not is_heading:
            settings |= parse_values({key: text}, location)
    return settings


def dump_settings(config: Config, kind: Kind = LANGUAGE_MODEL) -> str:
    """Return the text of a config.yaml, with every setting that such a model has."""
    return yaml.safe_dump(kind.settings_by_section(config), sort_keys=False, allow_unicode=True)


class _DepthLimitedLoader(yaml.SafeLoader):
    """Raises ConfigError at a collection that is nested too deep. `path` is for that message."""

    def __init__(self, data: bytes, path: Path) -> None:
        super().__init__(data)
        self._path = path
        self._depth = 0

    def get_event(self) -> yaml.Event:
        event: yaml.Event = super().get_event()  # type: ignore[no-untyped-call]
        if isinstance(event, yaml.CollectionStartEvent):
            self._depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            self._depth -= 1
        if self._depth > _MAX_DEPTH:
            raise ConfigError(
                f"{self._path} is nested more than {_MAX_DEPTH} deep. It needs only sections and "
                "keys."
            )
        return event


def _entries(node: yaml.Node | None, path: Path, section: str = "") -> Iterator[_Entry]:
    """Yield the entries of a whole file, or of one section. A heading comes before its settings."""
    if node is None or _is_null(node):
        return
    if not isinstance(node, yaml.MappingNode):
        raise ConfigError(f"{path} must hold sections of 'key: value' lines, as config.yaml does.")
    for name_node, value_node in node.value:
        location = f"{path}, line {name_node.start_mark.line + 1}"
        name = name_node.value if isinstance(name_node, yaml.ScalarNode) else "?"
        key = f"{section}.{name}" if section else name
        if isinstance(value_node, yaml.ScalarNode):
            yield _Entry(key, None if _is_null(value_node) else value_node.value, location)
            continue
        is_heading = isinstance(value_node, yaml.MappingNode) and not section and key not in KEYS
        if not is_heading:
            message = f"{location}: '{key}' cannot hold a list or further keys."
            raise ConfigError(message, setting=key)
        if key not in _SECTIONS:
            raise ConfigError(
                f"{location}: there is no section '{key}'. {suggest_name(key, sorted(_SECTIONS))}"
            )
        yield _Entry(key, None, location)
        yield from _entries(value_node, path, section=key)


def _is_null(node: yaml.Node) -> bool:
    return bool(node.tag == "tag:yaml.org,2002:null")
