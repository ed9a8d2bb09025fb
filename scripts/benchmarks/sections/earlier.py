"""The speed of this checkout against that of the commit that --earlier names.

Both are run by their command lines, in turns, for as many rounds as --seeds. The rows are training
and scoring with two sizes of model, counting n-grams, and training word vectors.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks import scoring_speed
from benchmarks.commands import NCE_LM, Command, run_for_json, time_command
from benchmarks.harness import Bench
from benchmarks.report import show
from benchmarks.timing import measure_in_turns
from benchmarks.training_steps import prepare_benchmark_corpus

TITLE = (
    "scoring, training, counting and word vectors, in turns with the commit that --earlier names"
)

_MAX_TRAINED_TOKENS = 2_000_000
_NUM_VALID_LINES = 100
_MAX_LINES_FOR_WIDE_MODEL = 50_000
_ALMOST_NO_EPOCHS = 1e-4


def run(bench: Bench) -> None:
    if not bench.earlier_commit:
        print("skipped: give --earlier")
        return
    comparison = Comparison(bench)
    lines = scoring_speed.read_lines_to_score(bench)
    num_tokens = len(prepare_benchmark_corpus(bench, bench.train).text.ids)
    budget = ["--epochs", min(_MAX_TRAINED_TOKENS / num_tokens, 1)]

    folder = comparison.compare_training("fast", ["--config", "fast", *budget])
    comparison.compare_scoring("fast", folder, lines)
    folder = comparison.compare_training("width 128", ["--dim", 128, *budget])
    comparison.compare_scoring("width 128", folder, lines[:_MAX_LINES_FOR_WIDE_MODEL])
    comparison.compare_counting()
    comparison.compare_word_vectors()


class Comparison:
    """The two programs, with a method for each thing that they are compared on."""

    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._earlier = bench.earlier_nce_lm
        valid_lines = bench.valid.read_text("utf-8").split("\n")
        self._short_valid = bench.write_lines("few", valid_lines[:_NUM_VALID_LINES])

    def compare_training(self, name: str, options: list[object]) -> str:
        """Show the speeds and the perplexities, and return the earlier commit's last run folder."""
        last_reports = {}

        def measure_speed(program: Command) -> float:
            report = self._train_language_model(program, *options)
            last_reports["earlier" if program is self._earlier else "current"] = report
            return report["tokens_per_second"]

        self._compare(f"training, {name}", measure_speed)
        current = last_reports["current"]["valid"]["perplexity_known"]
        earlier = last_reports["earlier"]["valid"]["perplexity_known"]
        show("  perplexity", f"{current:.1f} against {earlier:.1f}")
        return last_reports["earlier"]["run"]

    def compare_scoring(self, name: str, earlier_folder: str, lines: list[str]) -> None:
        """Score on one thread with the earlier commit's export, which both programs can read."""
        file = self._bench.make_folder() / "model.ncelm"
        time_command([*self._earlier, "export", "-m", earlier_folder, "--out", file])

        def measure_speed(program: Command) -> float:
            command = [*program, "score", "-m", file, "--threads", 1]
            measure = scoring_speed.make_speed_measurement(self._bench, command, lines)
            return measure()

        self._compare(f"scoring, {name}", measure_speed)

    def compare_counting(self) -> None:
        """Take the time of counting as the difference that it makes to a run that hardly trains."""

        def measure_speed(program: Command) -> float:
            train = partial(self._train_language_model, program, "--epochs", _ALMOST_NO_EPOCHS)
            seconds_with_counts = train("--ngrams", 5)["seconds"]
            seconds_without_counts = train("--ngrams", 0)["seconds"]
            return 1 / (seconds_with_counts - seconds_without_counts)

        self._compare("counting", measure_speed)

    def compare_word_vectors(self) -> None:
        def measure_speed(program: Command) -> float:
            report = self._train([*program, "vectors", "train", self._bench.train, "--epochs", 1])
            return report["tokens_per_second"]

        self._compare("word vectors", measure_speed)

    def _compare(self, label: str, measure_speed: Callable[[Command], float]) -> None:
        """Measure the two programs in turns, and show the ratio of their median speeds."""
        measurements = [partial(measure_speed, NCE_LM), partial(measure_speed, self._earlier)]
        current, earlier = measure_in_turns(measurements, self._bench.num_seeds)
        show(label, f"{current / earlier:.2f}x as fast as {self._bench.earlier_commit}")

    def _train_language_model(self, program: Command, *options: object) -> dict[str, Any]:
        command = [*program, "train", self._bench.train, "--valid", self._short_valid]
        return self._train([*command, "--min-count", 1, "--set", "train.repeats=keep", *options])

    def _train(self, command: Command) -> dict[str, Any]:
        """Run a training command on whole words and into a new folder, and return its report."""
        out = self._bench.make_folder()
        return run_for_json([*command, "--out", out, "--tokenizer", "whitespace"])
