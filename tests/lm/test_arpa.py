"""`export --format arpa`, and its files in the tools that read them."""

import bz2
import gzip
import lzma
import random
import re
import subprocess
import sys
from collections import Counter
from itertools import pairwise
from pathlib import Path

import kenlm
import pytest
import sentencepiece
from arpa_files import kenlm_perplexity, load_valid_arpa
from helpers import SAMPLE, STORED, TINY, run_cli, write
from pyctcdecode.language_model import load_unigram_set_from_arpa

import nce_lm
from nce_lm.base.compression import import_zstd
from nce_lm.base.progress import ignore_progress
from nce_lm.lm.export.arpa import limits
from nce_lm.lm.export.arpa.sampling import sample_text


def export_arpa(model, *options, out="model.arpa"):
    """Run the command, and return the facts that it prints."""
    command = "export", "-m", model, "--format", "arpa", "--out", out, "--json"
    return run_cli(*command, *options).json()


def test_it_loads_in_kenlm_kaldi_and_pyctcdecode(sample_run):
    run = sample_run()
    facts = export_arpa(run, "--order", 4, "--keep-rare")
    assert facts["bytes"] == Path("model.arpa").stat().st_size
    assert facts["perplexity"] <= facts["perplexity_kneser_ney"]

    model = load_valid_arpa()
    assert model.order == 4
    perplexity = kenlm_perplexity(model, run / "valid.txt")
    assert perplexity == pytest.approx(facts["perplexity"], rel=1e-4)

    vocabulary = nce_lm.load(run)._backend.model.vocabulary
    assert load_unigram_set_from_arpa("model.arpa") == {*vocabulary.words, "<s>"}

    kaldi = subprocess.run([sys.executable, "-m", "kaldilm", "model.arpa"], capture_output=True)
    assert kaldi.returncode == 0
    assert b"[W]" not in kaldi.stderr  # That is how Kaldi marks a warning.
    assert kaldi.stdout.count(b"\n") > facts["ngrams"] / 2


def lines_of_word_classes(num_lines, generator):
    """Return lines of ten words, which come from six classes in turn.

    The words of one class behave alike, which a network can learn and counts cannot know.
    """
    lines = []
    for _ in range(num_lines):
        first_class = generator.randrange(6)
        words = []
        for position in range(10):
            rank_in_class = int(60 ** generator.random())
            words.append(f"c{(first_class + position) % 6}w{rank_in_class}")
        lines.append(" ".join(words))
    return lines


def test_the_network_improves_on_the_counts_with_no_more_ngrams():
    generator = random.Random(0)
    valid = write("\n".join(lines_of_word_classes(150, generator)), "valid")
    test = write("\n".join(lines_of_word_classes(150, generator)), "test")
    corpus = lines_of_word_classes(700, generator)
    settings = {"model.dim": 16, "train.epochs": 8}
    model = nce_lm.train(sentences=corpus, valid=valid, settings=settings)
    improved = model.export("improved.arpa")
    # An exported file has no held-out text to fit a blend to, so it gives plain Kneser-Ney.
    model.export("bare.ncelm")
    plain = nce_lm.load("bare.ncelm").export("plain.arpa")

    assert improved["ngrams"] <= plain["ngrams"]
    improved_perplexity = kenlm_perplexity(load_valid_arpa("improved.arpa"), test)
    plain_perplexity = kenlm_perplexity(load_valid_arpa("plain.arpa"), test)
    assert improved_perplexity < 0.97 * plain_perplexity


def test_the_network_adds_bigrams_but_none_that_only_one_line_has():
    generator = random.Random(0)
    valid = write("\n".join(lines_of_word_classes(150, generator)), "valid")
    corpus = lines_of_word_classes(700, generator)
    settings = {"model.dim": 16, "train.epochs": 8}
    nce_lm.train(sentences=corpus, valid=valid, settings=settings).export("model.arpa")

    num_lines = Counter(
        bigram for line in corpus for bigram in set(pairwise(["<s>", *line.split(), "</s>"]))
    )
    listed = re.findall(r"\t(\S+) (\S+)[\t\n]", Path("model.arpa").read_text())
    listed_line_counts = {num_lines[bigram] for bigram in listed}
    assert 0 in listed_line_counts
    assert 1 not in listed_line_counts


def test_a_model_without_counts_gets_them_from_its_own_text(chain_files):
    valid = chain_files / "valid.txt"
    settings = {"model.ngrams": 0, "model.dim": 32, "train.epochs": 2}
    model = nce_lm.train(chain_files / "train.txt", valid=valid, settings=settings)
    model.export("model.arpa")
    assert kenlm_perplexity(load_valid_arpa(), valid) < 1.02 * model.evaluate().perplexity

    # The sampled lines start with each word as often as the model says.
    ids = sample_text(model._backend, 40_000, ignore_progress)
    vocabulary = model._backend.model.vocabulary
    first_words = Counter(ids[1:][ids[:-1] == vocabulary.end_id].tolist())
    for word, probability in model.next_words("", 4):
        frequency = first_words[vocabulary.index(word)] / first_words.total()
        assert frequency == pytest.approx(probability, abs=0.03)


@pytest.mark.parametrize("text", ["a\n", "a a a a a a\n" * 50, "a b\nb a\na a\nb b\n<unk> a\n"])
def test_a_corpus_may_be_tiny_or_odd(text):
    corpus = write(text)
    run_cli("train", corpus, "--valid", corpus, "--min-count", 1, *TINY, "--out", "run").succeeded()
    export_arpa("run", "--order", 5)
    load_valid_arpa()


@pytest.mark.parametrize("name", ["v4-counts", "exported-v5.ncelm"])
def test_older_and_pruned_counts_can_be_exported(name):
    export_arpa(STORED / name, "--valid", SAMPLE, "--order", 2)
    load_valid_arpa()


@pytest.mark.parametrize(
    ("suffix", "compression"),
    [("", None), (".gz", gzip), (".bz2", bz2), (".xz", lzma), (".zst", import_zstd())],
)
def test_it_fits_a_size_and_is_compressed_as_it_is_named(suffix, compression, sample_run):
    out = Path(f"small.arpa{suffix}")
    max_bytes = export_arpa(sample_run(), out=out)["bytes"] // 2
    facts = export_arpa(sample_run(), "--max-size", max_bytes, out=out)
    assert facts["bytes"] == out.stat().st_size
    assert 0.9 * max_bytes < facts["bytes"] <= max_bytes

    data = out.read_bytes()
    write(compression.decompress(data) if compression else data, "model.arpa")
    load_valid_arpa()


def test_the_smallest_size_that_it_names_can_be_met(sample_run):
    refusal = run_cli("export", "-m", sample_run(), "--out", "model.arpa", "--max-size", "1kB")
    refusal.refused(2, "the words alone")
    smallest = re.search(r"at least (\S+),", refusal.err)[1]
    export_arpa(sample_run(), "--max-size", smallest)
    load_valid_arpa()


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
    corpus = write("precious\n", "corpus.txt")
    run_cli("export", "-m", trained, *options.split()).refused(2, reason)
    assert corpus.read_text() == "precious\n"


@pytest.mark.parametrize(
    ("limit", "value", "reason"),
    [("_MEMORY_BYTES_PER_NGRAM", 1 << 40, "more than there is"), ("_MAX_NGRAMS", 10, "at most 10")],
)
def test_too_many_ngrams_are_refused(limit, value, reason, trained, monkeypatch):
    monkeypatch.setattr(limits, limit, value)
    run_cli("export", "-m", trained, "--out", "model.arpa").refused(2, reason)


def test_the_unknown_word_keeps_the_models_spelling():
    symbol_table = write("<eps> 0\n<UNK> 1\nthe 2\nof 3\n#0 4\n<s> 5\n</s> 6\n", "words.txt")
    options = "--unk", "<UNK>", "--vocab", symbol_table
    run_cli("train", SAMPLE, *options, *TINY, "--out", "run").succeeded()
    export_arpa("run")
    text = Path("model.arpa").read_text()
    assert "the <UNK>" in text
    assert "<unk>" not in text

    # Kaldi skips any n-gram with a word that is not in its table.
    code = "import kaldilm; kaldilm.arpa2fst('model.arpa', read_symbol_table='words.txt')"
    kaldi = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert b"skipped" not in kaldi.stderr


def test_nemos_decoders_get_a_character_for_each_id():
    sentencepiece.SentencePieceTrainer.train(
        input=SAMPLE, vocab_size=200, minloglevel=2, model_prefix="pieces"
    )
    tokenizer = sentencepiece.SentencePieceProcessor("pieces.model")
    run_cli("train", SAMPLE, "--tokenizer", "pieces.model", *TINY, "--out", "run").succeeded()
    for name in ("arpa", "nemo"):
        run_cli("export", "-m", "run", "--format", name, "--out", name).succeeded()
    plain_model = kenlm.Model("arpa")
    nemo_model = kenlm.Model("nemo")

    invisible_ids = [33, 60, 73]  # Their characters are two kinds of space, and a soft hyphen.
    lines = tokenizer.encode(SAMPLE.read_text().splitlines()[:5])
    for ids in [invisible_ids, *lines]:
        characters = " ".join(chr(100 + token_id) for token_id in ids)
        subwords = " ".join(tokenizer.id_to_piece(ids))
        scores = list(nemo_model.full_scores(characters))
        assert scores == list(plain_model.full_scores(subwords))
        assert not any(is_unknown for _, _, is_unknown in scores)


def test_nemos_format_needs_the_recognisers_tokenizer(trained):
    run_cli("export", "-m", trained, "--format", "nemo", "--out", "x").refused(2, "tokenizer.model")


def test_the_summary_says_when_kneser_ney_is_measured_on_fewer_counts(sample_run):
    command = "export", "-m", sample_run(), "--format", "arpa", "--out"
    redacted = run_cli(*command, "redacted.arpa").succeeded().out
    whole = run_cli(*command, "whole.arpa", "--keep-rare").succeeded().out
    assert "Kneser-Ney smoothing of the same counts gives" in redacted
    assert "unpruned" not in redacted
    assert "--keep-rare" in redacted
    assert "--keep-rare" not in whole
