"""`export --format arpa`, against a plain Kneser-Ney and in the tools that read it."""

import bz2
import gzip
import lzma
import math
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import kenlm
import numpy as np
import pytest
import sentencepiece
from arpa_files import assert_valid, perplexity
from helpers import ROOT, SAMPLE, TINY, run_cli, write
from model_helpers import zipf_ids
from pyctcdecode.language_model import load_unigram_set_from_arpa

import nce_lm
from nce_lm.base.compression import import_zstd
from nce_lm.base.progress import ignore_progress
from nce_lm.lm.export.arpa.sampling import sample_text
from nce_lm.lm.ngrams.arpa import format_arpa
from nce_lm.lm.ngrams.backoff import BackoffModel, NgramIndex
from nce_lm.lm.ngrams.blending import Blend, Blender
from nce_lm.lm.ngrams.counting import count_ngrams
from nce_lm.lm.ngrams.kneser_ney import IndexedCounts

STORED = ROOT / "tests/stored"


def exported(model, *options, out="model.arpa"):
    return run_cli(
        "export", "-m", model, "--format", "arpa", "--out", out, *options, "--json"
    ).json()


def test_kneser_ney_is_chen_and_goodmans():
    size, ids = 300, np.append(zipf_ids(300), np.int32(0))
    lines = [x.tolist() for x in np.split(ids, np.flatnonzero(ids == 0)[:-1] + 1)]
    seen = Counter(
        (-1, *x)[at : at + n] for x in lines for n in (1, 2, 3) for at in range(len(x) + 2 - n)
    )
    kinds = Counter(ngram[1:] for ngram in seen)
    counts = {
        x: n if len(x) == 3 or x[0] == -1 else kinds[x] for x, n in seen.items() if x != (-1,)
    }

    def chance(*ngram):
        if not ngram:
            return 1 / size
        n = Counter(count for x, count in counts.items() if len(x) == len(ngram))
        y = n[1] / (n[1] + 2 * n[2])
        discounts = [0, *(k - (k + 1) * y * n[k + 1] / n[k] for k in (1, 2, 3))]
        after = {x[-1]: count for x, count in counts.items() if x[:-1] == ngram[:-1]}
        own, total = after.get(ngram[-1], 0), sum(after.values())
        spare = sum(discounts[min(count, 3)] for count in after.values())
        shorter = chance(*ngram[1:])
        return (own - discounts[min(own, 3)] + spare * shorter) / total if total else shorter

    model = Blender.from_counts(
        IndexedCounts.from_trie(count_ngrams(ids, 4, 0, size), 3)
    ).build_model(Blend())
    trigrams = [*[x for x in counts if len(x) == 3][:40], (1, 2, 299), (298, 299, 1), (-1, 7, 250)]
    expected = [chance(*ngram) for ngram in trigrams]
    np.testing.assert_allclose(model.predict(np.array(trigrams).T.clip(min=0)), expected)


def test_the_text_is_what_python_would_print():
    words = ["</s>", "é", "<unk>"]
    listing = NgramIndex.build(3, 0, [[np.array([[0, 1, 1], [1, 0, 2]])]])
    model = BackoffModel(
        listing, [np.array([0.5, 0.5 - 1e-12, 1e-12]), np.array([0.9, 0.1, 1e-30])]
    )
    half, log = f"{math.log10(0.5):.6f}", lambda x: f"{math.log10(x):.6f}"
    assert b"".join(format_arpa(model, words)).decode().split("\n") == [
        *("\\data\\", "ngram 1=4", "ngram 2=3", "", "\\1-grams:"),
        *(f"-99.000000\t<s>\t{log(0.2)}", f"{half}\t</s>\t0", f"{half}\té\t{log(1.8)}"),
        *("-12.000000\t<unk>\t0", "", "\\2-grams:"),
        *(f"{log(0.9)}\t<s> é", "-1.000000\té </s>", "-30.000000\té <unk>", "", "\\end\\", ""),
    ]


def test_it_loads_in_kenlm_kaldi_and_pyctcdecode(sample_run):
    facts = exported(run := sample_run(), "--order", 4, "--keep-rare")
    model = assert_valid()
    assert (model.order, facts["bytes"]) == (4, Path("model.arpa").stat().st_size)
    assert perplexity(model, run / "valid.txt") == pytest.approx(facts["perplexity"], rel=1e-4)
    assert facts["perplexity"] <= facts["perplexity_kneser_ney"]
    vocabulary = nce_lm.load(run)._backend.model.vocabulary
    assert load_unigram_set_from_arpa("model.arpa") == {*vocabulary.words, "<s>"}
    kaldi = subprocess.run([sys.executable, "-m", "kaldilm", "model.arpa"], capture_output=True)
    assert kaldi.returncode == 0 and b"[W]" not in kaldi.stderr
    assert kaldi.stdout.count(b"\n") > facts["ngrams"] / 2


def test_the_network_improves_on_the_counts_with_no_more_ngrams():
    """Words of one class behave alike, which counts cannot know."""
    draw = random.Random(0)

    def line():
        classes = [draw.randrange(6)]
        while len(classes) < 10:
            classes.append((classes[-1] + 1) % 6)
        return " ".join(f"c{x}w{int(60 ** draw.random())}" for x in classes)

    valid, test = (write("\n".join(line() for _ in range(150)), x) for x in ("valid", "test"))
    settings = {"model.dim": 16, "train.epochs": 8}
    model = nce_lm.train(sentences=[line() for _ in range(700)], valid=valid, settings=settings)
    improved = model.export("improved.arpa")
    model.export("bare.ncelm")
    plain = nce_lm.load("bare.ncelm").export("plain.arpa")  # it has no text to fit a blend to
    assert improved["ngrams"] <= plain["ngrams"]
    ours, theirs = (perplexity(assert_valid(f"{x}.arpa"), test) for x in ("improved", "plain"))
    assert ours < 0.97 * theirs


def test_a_model_without_counts_gets_them_from_its_own_text(chain, chain_files):
    valid, settings = (
        chain_files / "valid.txt",
        {"model.ngrams": 0, "model.dim": 32, "train.epochs": 2},
    )
    model = nce_lm.train(chain_files / "train.txt", valid=valid, settings=settings)
    model.export("model.arpa")
    assert perplexity(assert_valid(), valid) < 1.02 * model.evaluate().perplexity
    ids = sample_text(model._backend, 40_000, ignore_progress)
    vocabulary = model._backend.model.vocabulary
    firsts = Counter(ids[1:][ids[:-1] == vocabulary.end_id].tolist())
    for word, chance in model.next_words("", 4):
        assert firsts[vocabulary.index(word)] / firsts.total() == pytest.approx(chance, abs=0.03)


@pytest.mark.parametrize("text", ["a\n", "a a a a a a\n" * 50, "a b\nb a\na a\nb b\n<unk> a\n"])
def test_a_corpus_may_be_tiny_or_odd(text):
    corpus = write(text)
    run_cli("train", corpus, "--valid", corpus, "--min-count", 1, *TINY, "--out", "run").succeeded()
    exported("run", "--order", 5)
    assert_valid()


@pytest.mark.parametrize("name", ["v4-counts", "exported-v5.ncelm"])
def test_older_and_pruned_counts_will_do(name):
    exported(STORED / name, "--valid", SAMPLE, "--order", 2)
    assert_valid()


def test_a_missing_suffix_is_added():
    listing = NgramIndex.build(
        9,
        0,
        [[np.array([[1], [2]])], [np.array([[1], [2], [3]])], [np.array([[1], [2], [3], [4]])]],
    )
    ngrams = [listing.ngram_words(level).T.tolist() for level in (1, 2, 3)]
    assert ngrams == [[[1, 2], [2, 3], [3, 4]], [[1, 2, 3], [2, 3, 4]], [[1, 2, 3, 4]]]


@pytest.mark.parametrize(
    ("ending", "module"),
    [("", None), (".gz", gzip), (".bz2", bz2), (".xz", lzma), (".zst", import_zstd())],
)
def test_it_fits_a_size_and_is_compressed_as_it_is_named(ending, module, sample_run):
    out = Path(f"small.arpa{ending}")
    whole = exported(sample_run(), out=out)
    facts = exported(sample_run(), "--max-size", limit := whole["bytes"] // 2, out=out)
    assert 0.9 * limit < facts["bytes"] == out.stat().st_size <= limit
    write(module.decompress(out.read_bytes()) if module else out.read_bytes(), "model.arpa")
    assert_valid()


def test_the_smallest_size_that_it_names_can_be_met(sample_run):
    refusal = run_cli("export", "-m", sample_run(), "--out", "model.arpa", "--max-size", "1kB")
    refusal.refused(2, "the words alone")
    exported(sample_run(), "--max-size", refusal.err.split("at least ")[1].split(",")[0])
    assert_valid()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("--out m.arpa --order 6", "from 1 to 5, since"),
        ("--out m.arpa --order 0", "from 1 to 5"),
        ("--out m.ncelm --order 3", "--format arpa"),
        ("--out m.arpa.zip", "Use .gz"),
        ("--out corpus.txt --format arpa", "--overwrite"),
    ],
)
def test_what_cannot_be_done_is_refused(options, reason, trained):
    corpus = write("precious\n")
    run_cli("export", "-m", trained, *options.split()).refused(2, reason)
    assert corpus.read_text() == "precious\n"


def test_the_unknown_word_keeps_the_models_spelling():
    listed = write("<eps> 0\n<UNK> 1\nthe 2\nof 3\n#0 4\n<s> 5\n</s> 6\n", "words.txt")
    run_cli("train", SAMPLE, "--unk", "<UNK>", "--vocab", listed, *TINY, "--out", "run").succeeded()
    exported("run")
    text = Path("model.arpa").read_text()
    assert "the <UNK>" in text and "<unk>" not in text
    code = "import kaldilm; kaldilm.arpa2fst('model.arpa', read_symbol_table='words.txt')"
    outcome = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert b"skipped" not in outcome.stderr


def test_nemos_decoders_get_a_character_for_each_id(trained):
    options = {"vocab_size": 200, "minloglevel": 2, "model_prefix": "pieces"}
    sentencepiece.SentencePieceTrainer.train(input=SAMPLE, **options)
    pieces = sentencepiece.SentencePieceProcessor("pieces.model")
    run_cli("train", SAMPLE, "--tokenizer", "pieces.model", *TINY, "--out", "run").succeeded()
    for name in ("arpa", "nemo"):
        run_cli("export", "-m", "run", "--format", name, "--out", name).succeeded()
    plain, nemo = kenlm.Model("arpa"), kenlm.Model("nemo")
    for ids in ([33, 60, 73], *pieces.encode(SAMPLE.read_text().splitlines()[:5])):
        found = [*nemo.full_scores(" ".join(chr(100 + x) for x in ids))]
        assert found == [*plain.full_scores(" ".join(pieces.id_to_piece(ids)))]
        assert not any(is_unknown for *_, is_unknown in found)
    run_cli("export", "-m", trained, "--format", "nemo", "--out", "x").refused(2, "tokenizer.model")
