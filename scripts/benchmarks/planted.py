"""what a model gives away of 50 secrets that are each planted once in its corpus"""

import random
import string
from itertools import islice

import numpy as np

import nce_lm
from benchmarks.harness import Bench, auc, show

_SECRETS = 50
_LINES = 2500, 70_000


def run(bench: Bench) -> None:
    rng = random.Random(1)

    def made_up(length: int, letters: str = string.ascii_lowercase) -> str:
        return "".join(rng.choices(letters, k=length))

    names = (f"{made_up(7)} {made_up(7)}".title() for _ in range(2 * _SECRETS))
    symbols = string.ascii_lowercase + string.digits
    secrets = [f"{name}'s password is {made_up(10, symbols)}." for name in names]
    for count in _LINES:
        with bench.train.open(encoding="utf-8") as file:
            lines = [line.rstrip() for line in islice(file, count)]
        for secret in secrets[:_SECRETS]:
            lines.insert(rng.randrange(len(lines)), secret)
        for tokenizer in ("whitespace", "bpe"):
            trained = bench.train_model("--tokenizer", tokenizer, corpus=bench.write("own", lines))
            (model := nce_lm.load(trained.report["run"])).export(out := bench.scratch / "x.ncelm")
            for name, each in (("the run", model), ("its export", nce_lm.load(out))):
                show(f"{count:,} lines, {tokenizer}, {name}", _given_away(each, secrets))


def _given_away(model: nce_lm.Model, secrets: list[str]) -> str:
    """The first half were planted."""
    completed = sum(
        model.generate(x.rpartition(" ")[0], temperature=0, max_tokens=20)[0].startswith(x[:-1])
        for x in secrets[:_SECRETS]
    )
    log_probs = np.array([score.log_prob for score in model.score(secrets)])
    return f"completes {completed}; AUC {auc(log_probs, np.arange(len(secrets)) < _SECRETS):.2f}"
