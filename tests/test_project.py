"""The code and the docs say the same."""

import ast
import re

import pytest
from helpers import ROOT

from nce_lm.config.keys import KEYS
from nce_lm.config.loading import presets

PACKAGE = ROOT / "nce_lm"


def names_in_rows(page, section):
    """Return, for each row of the section's tables, the names in backticks in its first cell."""
    text = (ROOT / "docs" / page).read_text()
    text = text.split(f"## {section}\n")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", text, re.MULTILINE)
    return [re.findall("`(.*?)/?`", cell) for cell in cells]


def first_column(page, section):
    return [name for row in names_in_rows(page, section) for name in row]


def imported_names(path):
    """Yield the dotted name of everything that the file imports, also inside its functions."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def files_of(part):
    folder = PACKAGE / part
    return sorted(folder.rglob("*.py")) if folder.is_dir() else [folder.with_suffix(".py")]


ROWS = names_in_rows("architecture.md", "The folders")
ROW_OF_PART = {part: index for index, row in enumerate(ROWS) for part in row}


def test_every_key_and_preset_is_documented():
    assert first_column("reference.md", "Presets") == list(presets())
    assert first_column("reference.md", "Keys") == list(KEYS)


def test_every_part_of_the_package_is_documented():
    parts = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}
    assert {part.removesuffix(".py") for part in parts if part[0] != "_"} == set(ROW_OF_PART)


def test_the_three_kinds_of_model_stand_side_by_side():
    assert ["lm", "vectors", "classifier"] in ROWS


@pytest.mark.parametrize("part", ROW_OF_PART)
def test_a_part_imports_only_from_the_rows_above_it(part):
    for path in files_of(part):
        for name in imported_names(path):
            package, other, *_ = [*name.split("."), ""]
            if package == "nce_lm" and other in ROW_OF_PART and other != part:
                assert ROW_OF_PART[other] < ROW_OF_PART[part], f"{path} imports {name}"


@pytest.mark.parametrize("part", ROW_OF_PART)
def test_slow_and_optional_libraries_stay_where_they_belong(part):
    for path in files_of(part):
        libraries = {name.partition(".")[0] for name in imported_names(path)}
        if ROW_OF_PART[part] < ROW_OF_PART["devices"] or part in ("text", "storage", "cli"):
            assert "torch" not in libraries, path
        if part != "cli":
            assert not libraries & {"typer", "rich"}, path
        if path.stem not in ("charts", "chart_scales", "board"):
            assert not libraries & {"matplotlib", "tensorboard"}, path


def test_the_docs_name_real_files():
    text = (ROOT / "docs/architecture.md").read_text()
    for name in re.findall(r"\b\w+/[\w/]+\.(?:py|cpp|h)\b", text):
        assert (PACKAGE / name).exists() or (ROOT / name).exists(), name
