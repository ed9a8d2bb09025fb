"""Runs the classifier's commands for the tests. An example is a pair of a text and its labels."""

import json

from helpers import run_cli, write_labelled


def train(*arguments, out="run"):
    """Run `classifier train`, and return its report."""
    return run_cli("classifier", "train", *arguments, "--out", out, "--json").json()


def run_eval(model, examples, *options):
    """Run `classifier eval` on those examples, and return its outcome."""
    path = write_labelled(examples, "test.txt")
    return run_cli("classifier", "eval", "-m", model, path, *options)


def evaluate(model, examples, *options):
    """Return the figures that `classifier eval` gives for those examples."""
    return run_eval(model, examples, "--json", *options).json()


def table_rows(outcome):
    """Return the cells of each line that `classifier predict` has printed."""
    return [line.split("\t") for line in outcome.succeeded().out.split("\n")[:-1]]


def kept_examples(run):
    """Return the examples that a run folder has kept."""
    return [json.loads(line) for line in (run / "examples.jsonl").read_text("utf-8").splitlines()]
