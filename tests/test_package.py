"""The wheel, built from the sdist, is the whole product."""

import os
import subprocess
import sys
import sysconfig
import tarfile
import venv
from pathlib import Path

from helpers import ROOT, SAMPLE, write

from nce_lm.native.building import SCORER, machine_code

_USE = """
nce-lm --version
nce-lm train "$1" --config quick --dim 8 --epochs 0.2 --out run
echo the lamp | python -m nce_lm score -m run
nce-lm vectors export -m run --out vectors.txt
python -c 'import nce_lm; print(nce_lm.__file__)'
"""


def build(target, source):
    command = [sys.executable, "-m", "hatchling", "build", "-t", target, "-d", Path.cwd() / target]
    subprocess.run(command, cwd=source, check=True, capture_output=True)
    return next(Path(target).iterdir())


def test_an_installed_wheel_works_outside_the_checkout():
    with tarfile.open(build("sdist", ROOT)) as archive:
        archive.extractall("source", filter="data")
    wheel = build("wheel", next(Path("source").iterdir()))
    venv.create("env")
    installer = [sys.executable, "-m", "pip", "--python", "env/bin/python", "install"]
    subprocess.run([*installer, "--no-deps", "--no-index", "--no-compile", wheel], check=True)
    # The dependencies are borrowed. A folder that a .pth names does not bring its own .pth files.
    site = next(Path("env").glob("lib/*/site-packages"))
    write(sysconfig.get_path("purelib"), site / "dependencies.pth")
    assert (site / "nce_lm/py.typed").exists()
    assert list(site.glob("nce_lm-*/licenses/LICENSE"))
    before = set(site.rglob("*"))
    env = {"PATH": f"{Path('env/bin').resolve()}:{os.defpath}", "PYTHONDONTWRITEBYTECODE": "1"}
    env["NUMBA_CACHE_DIR"] = str(Path("compiled").resolve())
    machine_code(SCORER)  # which is handed on, to save compiling it again
    for code in (ROOT / "nce_lm/native/__pycache__").glob("scorer-*.bin"):
        write(code.read_bytes(), Path("compiled", code.name))
    used = subprocess.run(
        ["sh", "-ec", _USE, "sh", SAMPLE], env=os.environ | env, stdout=subprocess.PIPE, check=True
    )
    *_, score, module = used.stdout.decode().splitlines()
    assert float(score) < 0
    assert Path(module).is_relative_to(site.resolve())
    assert Path("vectors.txt").read_text().split()[1] == "8"
    assert set(site.rglob("*")) == before
