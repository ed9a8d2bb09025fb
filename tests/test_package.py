"""The wheel is the whole product, and trains and uses the usual model without torch."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from helpers import ROOT, SAMPLE, STORED, run_cli, write

MODEL = STORED / "v6-counts"
PIP = [sys.executable, "-m", "pip"]
# The packages of the environment that runs the tests. The new environment links to these, so that
# nothing is downloaded.
TEST_PACKAGES = Path(sysconfig.get_path("purelib"))
CORE_DIM = 16  # The core can train a model of this width,
TORCH_DIM = 8  # but this one needs torch.


def build_wheel():
    """Build the wheel. It takes up the build that scripts/install left, so nothing is compiled."""
    options = "--no-deps", "--no-build-isolation", "-C", f"build-dir={sys.prefix}/build"
    env = os.environ | {"PATH": f"{sys.prefix}/bin:{os.environ['PATH']}"}
    subprocess.run([*PIP, "wheel", *options, ROOT], check=True, env=env)
    (wheel,) = Path().glob("*.whl")
    return wheel


def install_without_torch(wheel):
    """Install the wheel in a new environment, "env", and return that one's site-packages."""
    venv.create("env")
    options = "--no-deps", "--no-index", "--no-compile"
    subprocess.run([*PIP, "--python", "env/bin/python", "install", *options, wheel], check=True)
    site_packages = next(Path("env").glob("lib/*/site-packages"))
    for package in TEST_PACKAGES.iterdir():
        if not package.name.startswith("torch") and "nce_lm" not in package.name:
            (site_packages / package.name).symlink_to(package)
    return site_packages


def add_torch(site_packages):
    for package in TEST_PACKAGES.glob("torch*"):
        (site_packages / package.name).symlink_to(package)


def run_in_environment(script):
    """Run a shell script with the new environment's programs. Its $1 is the sample corpus."""
    env = os.environ | {
        "PATH": f"{Path('env/bin').resolve()}:{os.defpath}",
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    command = ["sh", "-ec", script, "sh", SAMPLE]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def train_and_use(dim):
    """Train a model and use it. The last two lines printed are a score and the package's path."""
    return run_in_environment(f"""
        nce-lm --version
        nce-lm train "$1" --config quick --dim {dim} --epochs 0.2 --out run
        echo the lamp | python -m nce_lm score -m run
        nce-lm vectors export -m run --out vectors.txt
        python -c 'import nce_lm; print(nce_lm.__file__)'
    """)


def test_an_installed_wheel_works_outside_the_checkout():
    site_packages = install_without_torch(build_wheel())
    assert (site_packages / "nce_lm/py.typed").exists()
    assert list(site_packages.glob("nce_lm-*/licenses/LICENSE"))

    # Without torch, it scores and trains with the core, and says when torch is needed.
    expected = run_cli("score", "-m", MODEL, write("the lamp\n")).succeeded().out
    scored = run_in_environment(f"echo the lamp | nce-lm score -m '{MODEL}'")
    assert float(scored.stdout) == pytest.approx(float(expected))
    assert "pip install torch" in train_and_use(TORCH_DIM).stderr
    assert not Path("run").exists()
    assert train_and_use(CORE_DIM).returncode == 0
    assert run_in_environment("rm -r run vectors.txt").returncode == 0

    # With torch, it trains the other model too, and writes nothing among the installed files.
    add_torch(site_packages)
    installed_files = set(site_packages.rglob("*"))
    result = train_and_use(TORCH_DIM)
    assert result.returncode == 0, result.stderr
    *_, score, module_path = result.stdout.splitlines()
    assert float(score) < 0
    assert Path(module_path).is_relative_to(site_packages.resolve())
    _, exported_dim, *_ = Path("vectors.txt").read_text().split()
    assert exported_dim == str(TORCH_DIM)
    assert set(site_packages.rglob("*")) == installed_files
