"""`filter` is fooled neither by a model's own lines nor by repetition."""

import json
import math

import numpy as np
import pytest
from helpers import PLAIN_CPU, SAMPLE, run_cli, topic_text, write

import nce_lm
from nce_lm.lm.scoring import leave_one_out as leaving_out

REPETITIVE = [
    "I do not know. " * 30,
    "* " * 60,
    "a" * 200,
    "ха" * 40,
    "the lamp " * 4,
    "I do not know. " * 3,
    "of the " * 3,
]
VERSE = "Row, row, row your boat, gently down the stream. " + "Merrily, " * 4 + "life is a dream."
TABLE = " ".join(f"| lamp {n} | lit | {n * 37 % 101} hours | keeper on duty |" for n in range(40))


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """A model that has seen its lines very often, those lines, and new ones like them."""
    folder, lines = tmp_path_factory.mktemp("own"), topic_text(1100).splitlines()
    corpus, valid = (write("\n".join(x), folder / f"{len(x)}") for x in (lines[:500], lines[800:]))
    options = "--dim", 64, "--epochs", 30, "--set", "model.dropout=0", *PLAIN_CPU
    run_cli("train", corpus, "--valid", valid, *options, "--out", folder / "run").succeeded()
    return folder / "run", lines[:300], lines[500:800]


def share_of_own(own, *options, model=None):
    run, old, new = own
    mixed = write("\n".join(x for pair in zip(old, new, strict=True) for x in pair))
    kept = run_cli("filter", "-m", model or run, mixed, "--keep", "50%", *options).succeeded().out
    return np.isin(kept.splitlines(), old).mean()


def test_own_lines_gain_nothing(own):
    assert share_of_own(own, "--no-leave-out") > 0.75
    assert share_of_own(own) == pytest.approx(0.5, abs=0.08)
    assert share_of_own(own, "--by", "bits-per-byte") == pytest.approx(0.5, abs=0.08)


def test_nor_do_they_in_a_mixture(own, sample_run):
    run_cli("interpolate", own[0], sample_run(), "--weights", "9,1", "--out", "mixed").succeeded()
    assert share_of_own(own, model="mixed") == pytest.approx(0.5, abs=0.08)


def test_python_judges_as_leaving_out_does_and_new_lines_as_usual(own):
    model, (_, old, new) = nce_lm.load(own[0]), own
    left_out = [x.perplexity for x in model.score(old + new, leave_out=True)]
    assert model.judge(old + new) == pytest.approx(left_out, rel=1e-12)
    assert model.judge(new) == pytest.approx([x.perplexity for x in model.score(new)])


def test_a_word_that_only_its_own_line_has_is_unknown_to_it(sample_run):
    corpus = write(f"{SAMPLE.read_text()}\nthe xqzjvk wvbnmq zzkrtp\n")
    settings = {"vocabulary.min_count": 1, "train.epochs": 1, "model.dim": 16}
    settings["train.secrets"] = "keep"
    model = nce_lm.train(corpus, valid=write("the lamp", "valid.txt"), settings=settings)
    vocabulary = model._engine.run.vocabulary
    ids = vocabulary.spelling.ids_of([b"xqzjvk", b"wvbnmq", b"zzkrtp"], [6] * 3)
    unknown = np.log(vocabulary.unigram()[vocabulary.unk_id]) + ids.view(np.float32)
    score = model.score("the xqzjvk wvbnmq zzkrtp", leave_out=True)
    assert score.token_log_probs[1:4] == pytest.approx(unknown)


@pytest.mark.parametrize("context", ["line", "stream"])
def test_leaving_out_in_stretches_changes_nothing(own, context, monkeypatch):
    run, old, new = own
    texts = ["\n".join(old[:3]), new[0], "\n".join([new[1], old[4]]), *old[10:20]]
    whole = nce_lm.load(run).judge(texts, context=context)
    monkeypatch.setattr(leaving_out, "_STRETCH", 40)
    assert nce_lm.load(run).judge(texts, context=context) == pytest.approx(whole, rel=1e-5)


@pytest.mark.parametrize("context", ["line", "stream"])
@pytest.mark.parametrize("by", ["perplexity", "bits-per-byte", "junk"])
def test_text_that_only_repeats_itself_comes_last(sample_run, by, context):
    others = [VERSE, TABLE, "qwx zzyk vvb", "no, no, no"]
    texts = [*REPETITIVE, "the lamp is lit\n" * 9, *others]
    records = write("".join(json.dumps({"text": x}) + "\n" for x in texts))
    command = "filter", "-m", sample_run(), records, "--field", "text", "--by", by
    for choice in (["--keep", "34%"], ["--min", 0], ["--max", 1e300]):
        kept = run_cli(*command, "--context", context, "--no-memory", *choice).succeeded().out
        assert [json.loads(line)["text"] for line in kept.splitlines()] == others


def test_it_does_in_python_and_in_datatrove_too(own):
    from datatrove.data import Document

    from nce_lm.datatrove import NceLmFilter

    model, (_, old, new) = nce_lm.load(own[0]), own
    assert model.judge(REPETITIVE) == [math.inf] * len(REPETITIVE)
    judge = NceLmFilter(model, min=1, max=np.median(model.judge(new)))
    verdicts = judge.filter_batch([Document(x, "id") for x in (*REPETITIVE, *old)])
    assert verdicts[: len(REPETITIVE)] == [(False, "repetitive")] * len(REPETITIVE)
    assert verdicts.count(True) / len(old) == pytest.approx(0.5, abs=0.15)


def test_junk_does_not_squeeze_a_previews_other_lines_into_one_bin(sample_run):
    junk = [np.random.default_rng(n).bytes(20).hex() for n in range(20)]
    text = write("\n".join([*filter(None, SAMPLE.read_text().splitlines()[:200]), *junk]))
    rows = run_cli("filter", "-m", sample_run(), text, "--preview").succeeded().out.split("\n\n")[0]
    counts = [int(row.split()[1]) for row in rows.splitlines()[1:]]
    assert max(counts) < sum(counts) / 2
