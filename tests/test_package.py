"""The wheel is the whole product, and trains and uses the usual model without torch."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from helpers import ROOT, SAMPLE, run_cli, write

MODEL = ROOT / "tests/stored/v6-counts"
_USE = """
nce-lm --version
nce-lm train "$1" --config quick --dim "$DIM" --epochs 0.2 --out run
echo the lamp | python -m nce_lm score -m run
nce-lm vectors export -m run --out vectors.txt
python -c 'import nce_lm; print(nce_lm.__file__)'
"""


def test_an_installed_wheel_works_outside_the_checkout():
    """It takes up the build that scripts/install left, so nothing is compiled again."""
    pip, path = [sys.executable, "-m", "pip"], f"{sys.prefix}/bin:{os.environ['PATH']}"
    build = "--no-deps", "--no-build-isolation", "-C", f"build-dir={sys.prefix}/build"
    subprocess.run([*pip, "wheel", *build, ROOT], check=True, env=os.environ | {"PATH": path})
    (wheel,) = Path().glob("*.whl")
    venv.create("env")
    installer = [*pip, "--python", "env/bin/python", "install"]
    subprocess.run([*installer, "--no-deps", "--no-index", "--no-compile", wheel], check=True)
    site = next(Path("env").glob("lib/*/site-packages"))
    assert (site / "nce_lm/py.typed").exists()
    assert list(site.glob("nce_lm-*/licenses/LICENSE"))
    for borrowed in Path(sysconfig.get_path("purelib")).iterdir():
        if not borrowed.name.startswith("torch") and "nce_lm" not in borrowed.name:
            (site / borrowed.name).symlink_to(borrowed)

    def shell(script):
        env = {"PATH": f"{Path('env/bin').resolve()}:{os.defpath}", "PYTHONDONTWRITEBYTECODE": "1"}
        command = ["sh", "-ec", script, "sh", SAMPLE]
        return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)

    expected = run_cli("score", "-m", MODEL, write("the lamp\n")).succeeded().out
    assert float(shell(f"echo the lamp | nce-lm score -m '{MODEL}'").stdout) == pytest.approx(
        float(expected)
    )
    assert "pip install torch" in shell(f"DIM=8{_USE}").stderr and not Path("run").exists()
    assert shell(f"DIM=16{_USE}rm -r run vectors.txt").returncode == 0  # which the core trains

    for borrowed in Path(sysconfig.get_path("purelib")).glob("torch*"):
        (site / borrowed.name).symlink_to(borrowed)
    before, used = set(site.rglob("*")), shell(f"DIM=8{_USE}")
    assert used.returncode == 0, used.stderr
    *_, score, module = used.stdout.splitlines()
    assert float(score) < 0
    assert Path(module).is_relative_to(site.resolve())
    assert Path("vectors.txt").read_text().split()[1] == "8"
    assert set(site.rglob("*")) == before
