"""Using a trained model on a CPU does not import torch, from Python or from the command line."""

import subprocess
import sys

from helpers import STORED, write

import nce_lm

# This needs a process of its own, since the tests have imported torch. Its arguments are models.
PROGRAM = """
import sys

import nce_lm
from nce_lm.cli.app import make_app

app = make_app()
COMMANDS = [
    "score text",
    "filter text --keep 50%",
    "eval text",
    "info",
    "generate",
    "export --valid text --overwrite --out n.ncelm",
    "export --valid text --overwrite --out n.arpa",
]
for path in sys.argv[1:]:
    model = nce_lm.load(path, device="cpu")
    model.score("w1")
    model.score(["w1"])
    model.info()
    model.evaluate("text")
    model.next_words("w1")
    model.generate("w1")
    for command in COMMANDS:
        status = app([*command.split(), "-m", path, "--device=cpu"], standalone_mode=False)
        assert not status, command
assert "torch" not in sys.modules
"""


def test_using_a_model_needs_no_torch(trained):
    nce_lm.load(trained).export("m.ncelm")
    write("w1 w2\n", "text")
    models = trained, "m.ncelm", STORED / "v4-counts"
    subprocess.run([sys.executable, "-c", PROGRAM, *models], check=True, stdout=subprocess.DEVNULL)
