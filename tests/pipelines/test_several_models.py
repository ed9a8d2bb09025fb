"""Several models in one `filter` or `score`."""

import csv
import gzip
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import SAMPLE, STORED, labelled, rated, run_cli, write

import nce_lm
from nce_lm.classifier.model import ClassifierModel

BY_FIELD = "--field", "text"
FASTTEXT = STORED / "fasttext/softmax.bin"


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr("nce_lm.io.records.BATCH_BYTES", 2000)


@pytest.fixture
def texts():
    prose = [line for line in SAMPLE.read_text().splitlines() if line][:50] * 3
    parts = zip(labelled(150, seed=2), rated(150, seed=2), prose, strict=True)
    return [
        "",
        *(
            f"{first}  {second} {line[: n % 30]}"
            for n, ((first, _), (second, _), line) in enumerate(parts)
        ),
    ]


@pytest.fixture
def records(texts):
    lines = [json.dumps({"id": index, "text": text}) + "\n" for index, text in enumerate(texts)]
    return write("".join(lines), "crawl/0.jsonl")


@pytest.fixture
def steps(classifier_run, scorer_run, sample_run, texts):
    """Options for three models, each of which drops some of the texts."""
    cutoff = np.median(nce_lm.load(sample_run()).judge(texts, by="bits-per-byte"))
    return [
        ["-m", classifier_run, "--where", "c0<=0.6"],
        ["-m", scorer_run, "--where", "score>=2.2"],
        ["-m", sample_run(), "--where", f"bits-per-byte<={cutoff:.3f}"],
    ]


def joined(steps):
    return [option for step in steps for option in step]


def in_turn(steps, file, *options):
    """Return what is left after each of several separate passes."""
    outputs = []
    for step in steps:
        outputs.append(run_cli("filter", *step, file, *options).succeeded().out)
        file = write(outputs[-1], "between.jsonl")
    return outputs


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_one_pass_writes_what_three_would(order, steps, records):
    steps = [steps[index] for index in order]
    outputs = in_turn(steps, records, *BY_FIELD)
    outcome = run_cli("filter", *joined(steps), records, *BY_FIELD).succeeded()
    assert outcome.out == outputs[-1] != ""
    sizes = [151, *(output.count("\n") for output in outputs)]
    for number, (step, before, after) in enumerate(zip(steps, sizes, sizes[1:], strict=False), 1):
        assert before > after
        line = f"Condition {number} ({step[-1]}) dropped {before - after} of {before} records\n"
        assert line in outcome.err


@pytest.mark.parametrize(
    "last", [["--keep", "30%"], ["--by", "junk", "--keep", "50%"], ["--where", "junk<=5.5"]]
)
def test_the_last_model_ranks_what_the_others_have_left(last, steps, texts):
    steps[2][2:] = last
    file = write("\n".join(texts))
    expected = in_turn(steps, file)[-1]
    assert run_cli("filter", *joined(steps), file).succeeded().out == expected != ""


def test_fasttext_gets_the_text_as_it_is_written_and_the_others_clean(steps, texts):
    texts = [text.replace(" ", "\u00a0", index % 9) for index, text in enumerate(texts)]
    model = nce_lm.load_classifier(FASTTEXT)
    cutoff = np.median(model.probabilities(texts, model.labels[0]))
    steps.insert(1, ["-m", FASTTEXT, "--where", f"{model.labels[0]}>={cutoff:.4f}"])
    file = write("\n".join(texts).encode() + b"\n\xff\n")
    expected = in_turn(steps, file, "--errors", "skip")[-1]
    assert run_cli("filter", *joined(steps), file, "--errors", "skip").out == expected != ""


def test_a_dropped_record_is_not_shown_to_later_models(steps, records, monkeypatch):
    num_left = in_turn(steps[:1], records, *BY_FIELD)[0].count("\n")
    sizes = []
    scores = ClassifierModel.scores
    monkeypatch.setattr(
        ClassifierModel,
        "scores",
        lambda model, texts: sizes.append(len(texts)) or scores(model, texts),
    )
    run_cli("filter", *joined(steps), records, *BY_FIELD).succeeded()
    assert sum(sizes) == num_left + 1  # One is the blank text that bounds are checked against.


@pytest.mark.parametrize("name", ["0.jsonl", "0.csv", "0.parquet", "0.txt"])
def test_a_rejected_record_says_which_condition_it_failed(name, steps, texts, records):
    expected = {}
    for step, output in reversed(list(zip(steps, in_turn(steps, records, *BY_FIELD), strict=True))):
        left = {json.loads(line)["text"] for line in output.splitlines()}
        expected |= {text: step[-1] for text in texts if text not in left}
    pq.write_table(pa.table({"text": texts}), "crawl/0.parquet")
    write("\n".join(texts), "crawl/0.txt")
    with Path("crawl/0.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(texts)])

    options = () if name == "0.txt" else BY_FIELD
    command = "filter", *joined(steps), f"crawl/{name}", *options, "--rejected", "dropped"
    run_cli(*command, "--out", "kept").succeeded()
    rejected = Path("dropped", name)
    if name == "0.jsonl":
        rows = map(json.loads, rejected.read_text().splitlines())
        reasons = {row["text"]: row["nce_lm_rejected"]["by"] for row in rows}
    elif name == "0.txt":
        reasons = dict(line.split("\t") for line in rejected.read_text().splitlines())
    else:
        is_csv = name == "0.csv"
        rows = (
            csv.DictReader(rejected.read_text().splitlines())
            if is_csv
            else pq.read_table(rejected).to_pylist()
        )
        reasons = {row["text"]: row["nce_lm_rejected_by"] for row in rows}
    assert reasons == expected


def test_the_lines_inside_records(steps, texts):
    pages = ["\n".join(texts[start : start + 10]) for start in range(0, 150, 10)]
    file = write("".join(json.dumps({"text": page}) + "\n" for page in pages), "pages.jsonl")
    options = *BY_FIELD, "--lines"
    outcome = run_cli("filter", *joined(steps), file, *options, "--rejected", "dropped.jsonl")
    assert outcome.succeeded().out == in_turn(steps, file, *options)[-1]
    assert "c0<=0.6, score>=2.2" in Path("dropped.jsonl").read_text()


def test_shards_resume_and_know_their_conditions(steps, records):
    write(gzip.compress(records.read_bytes()), "crawl/1.jsonl.gz")
    places = "crawl", *BY_FIELD, "--out", "clean"
    first = run_cli("filter", *joined(steps), *places).succeeded()
    Path("clean/1.jsonl.gz").unlink()
    again = run_cli("filter", *joined(steps), *places).succeeded()
    assert "1 had been finished before" in again.err
    assert again.err.splitlines()[-4:] == first.err.splitlines()[-4:]
    steps[0][-1] = "c0<=0.4"
    run_cli("filter", *joined(steps), *places).refused(1, "--where changed")


def test_a_preview_shows_each_condition_and_the_same_counts(steps, records):
    command = "filter", *joined(steps), records, *BY_FIELD
    preview = run_cli(*command, "--preview").succeeded().out
    for number, step in enumerate(steps, 1):
        assert f"Condition {number}: {step[-1]}\n" in preview
    log = run_cli(*command).err
    summary = log[log.index("Condition 1") :]
    summary = summary.replace("dropped", "would drop").replace("Kept", "Would keep")
    assert preview.endswith(summary)


def test_one_model_takes_several_conditions(scorer_run, texts):
    command = "filter", "-m", scorer_run, write("\n".join(texts))
    both = run_cli(*command, "--where", "score >= 2", "--where", "score<=3").succeeded()
    assert both.out == run_cli(*command, "--min", 2, "--max", 3).out != ""


@pytest.mark.parametrize(
    ("index", "condition", "cause"),
    [
        (0, "c0", "Keep the quotes"),
        (0, "c0>0.5", ">= or <="),
        (0, "c0>=nan", "a number"),
        (0, "c0>=80", "from 0 to 1"),
        (0, "c7>=0.5", "has no label 'c7'"),
        (1, "c0>=0.5", "is a scorer"),
        (2, "score>=3", "is a language model"),
    ],
)
def test_a_condition_that_does_not_suit_its_model_is_refused(index, condition, cause, steps):
    steps[index][-1] = condition
    run_cli("filter", *joined(steps), SAMPLE).refused(2, cause)


def test_no_model_goes_without_a_condition(steps):
    run_cli("filter", *joined(steps)[:-2], SAMPLE).refused(2, "each needs its own --where")
    run_cli("filter", *joined(steps), "--max", 3, SAMPLE).refused(2, "takes the place of")


def test_score_gives_each_models_figures(classifier_run, scorer_run, sample_run, records):
    models = [["-m", classifier_run, "--label", "c0"], ["-m", scorer_run], ["-m", sample_run()]]

    def score(options, *format):
        return run_cli("score", *options, records, *BY_FIELD, *format).succeeded().out.splitlines()

    columns = [score(model) for model in models]
    assert score(joined(models)) == ["\t".join(row) for row in zip(*columns, strict=True)]
    alone = [json.loads(score(model, "--format", "jsonl")[5])["nce_lm"] for model in models]
    together = json.loads(score(joined(models), "--format", "jsonl")[5])["nce_lm"]
    assert list(together.values()) == alone
    run_cli("score", "-m", classifier_run, "-m", scorer_run, SAMPLE).refused(2, "--label")
