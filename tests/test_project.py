"""The code and the docs say the same."""

import ast
import re

from helpers import ROOT

from nce_lm.config.keys import KEYS
from nce_lm.config.loading import presets


def first_column(page, section=""):
    text = (ROOT / "docs" / page).read_text()
    text = text.split(f"## {section}\n")[1].split("\n## ")[0] if section else text
    cells = re.findall(r"^\| (`.*?) \|", text, re.MULTILINE)
    return [name.strip("/") for cell in cells for name in re.findall("`(.*?)`", cell)]


def test_every_key_and_preset_is_documented():
    assert first_column("reference.md", "Presets") == [*presets()]
    assert first_column("reference.md", "Keys") == [*KEYS]


def test_imports_run_one_way_as_the_docs_say():
    layers = first_column("architecture.md", "The rooms")
    for path in (ROOT / "nce_lm").rglob("*.py"):
        layer = path.relative_to(ROOT / "nce_lm").parts[0].removesuffix(".py")
        if layer.startswith("__"):
            continue
        forbidden = [f"nce_lm.{later}" for later in layers[layers.index(layer) + 1 :]]
        forbidden += ["torch"] if layer in (*layers[: layers.index("devices")], "cli") else []
        forbidden += ["typer", "rich"] if layer != "cli" else []
        forbidden += ["matplotlib", "tensorboard"] if path.stem not in ("charts", "board") else []
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = [prefix + alias.name for alias in node.names]
                assert not [name for name in names if name.startswith(tuple(forbidden))], path


def test_the_docs_name_real_files():
    for name in re.findall(
        r"`(\w+/[\w/]+\.(?:py|cpp|h))`", (ROOT / "docs/architecture.md").read_text()
    ):
        assert (ROOT / "nce_lm" / name).exists() or (ROOT / name).exists(), name
