"""Reads and writes settings as YAML, and finds the presets."""

from collections.abc import Iterator
from pathlib import Path

import yaml

from nce_lm.base.errors import ConfigError, suggest
from nce_lm.config.kinds import LANGUAGE_MODEL, Kind
from nce_lm.config.schema import KEYS, Config, checked

MAX_BYTES = 1 << 20
MAX_DEPTH = 8

_SECTIONS = {key.partition(".")[0] for key in KEYS}


def presets() -> dict[str, Path]:
    here = Path(__file__).parent
    folder = here / "presets"  # in a wheel
    if not folder.is_dir():
        folder = here.parents[1] / "configs"  # in a checkout
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_settings(name: str) -> Path:
    """A file, or else a preset."""
    if Path(name).exists() and not Path(name).is_dir():
        return Path(name)
    known = presets()
    if name not in known:
        raise ConfigError(f"--config {name}: no such file or preset. {suggest(name, known)}")
    return known[name]


def read_settings(path: Path) -> dict[str, object]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the configuration {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is over the 1 MiB limit for a configuration. Is it the corpus?")
    return parse_settings(data, path)


def parse_settings(data: bytes, path: Path) -> dict[str, object]:
    try:
        _refuse_deep_nesting(data, path)
        # Values stay text until the schema says what they are: to YAML, `1e-3` is a string
        # and `no` is false.
        root = yaml.compose(data, yaml.SafeLoader)
    except yaml.YAMLError as error:
        problem = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise ConfigError(f"{path} is not valid YAML in UTF-8: {problem}") from None
    chosen, seen = dict[str, object](), set[str]()
    for key, value, where in _entries(root, path):
        if key in seen:
            raise ConfigError(f"{where}: '{key}' is given twice. Keep one.")
        seen.add(key)
        if key not in _SECTIONS or value is not None:
            chosen |= checked({key: value}, where)
    return chosen


def dump_settings(config: Config, kind: Kind = LANGUAGE_MODEL) -> str:
    return yaml.safe_dump(kind.sections(config), sort_keys=False, allow_unicode=True)


def _refuse_deep_nesting(data: bytes, path: Path) -> None:
    depth = 0
    for event in yaml.parse(data, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise ConfigError(
                f"{path} is nested more than {MAX_DEPTH} deep. It needs only sections and keys."
            )


def _entries(
    node: yaml.Node | None, path: Path, prefix: str = ""
) -> Iterator[tuple[str, str | None, str]]:
    """Each key with its text and its place. A section comes first with no text, then its keys."""
    if node is None or _is_null(node):
        return
    if not isinstance(node, yaml.MappingNode):
        raise ConfigError(f"{path} must hold sections of 'key: value' lines, as config.yaml does.")
    for name, value in node.value:
        where = f"{path}, line {name.start_mark.line + 1}"
        key = prefix + (name.value if isinstance(name, yaml.ScalarNode) else "?")
        if isinstance(value, yaml.ScalarNode):
            yield key, None if _is_null(value) else value.value, where
        elif isinstance(value, yaml.MappingNode) and key not in KEYS and not prefix:
            if key not in _SECTIONS:
                raise ConfigError(
                    f"{where}: there is no section '{key}'. {suggest(key, sorted(_SECTIONS))}"
                )
            yield key, None, where
            yield from _entries(value, path, f"{key}.")
        else:
            raise ConfigError(f"{where}: '{key}' cannot hold a list or further keys.")


def _is_null(node: yaml.Node) -> bool:
    return bool(node.tag == "tag:yaml.org,2002:null")
