"""Ordinary inputs for which it is easy to give a wrong answer, or a message that misleads."""

import errno
import gzip
import json
import lzma
import math
import os
import pickle
import pty
import shutil
import subprocess
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from helpers import COMMAND, ROOT, SAMPLE, TINY, prepared, run_cli, walked, words_of, write

import nce_lm
from nce_lm import kenlm
from nce_lm.base.progress import showing_progress
from nce_lm.config.schema import InputConfig
from nce_lm.io.files import find_sources
from nce_lm.io.records import read_batches
from nce_lm.lm.training.learner import LanguageLearner
from nce_lm.text import cache

PLAIN = "the lamp is lit and the keeper is not"
# This is PLAIN with invisible characters in it.
WITH_INVISIBLES = (
    "\u200e the la\xadmp\u200f is\u200blit \u2060and \u202bthe\u202c \u2066keeper is not\u200b"
)
SENTENCES = ["the lamp is lit", "the keeper is not", "it is the sea", "the ship is in"]


def run_score(run, text, *options):
    return run_cli("score", "-m", run, write(text, "lines.txt"), *options).succeeded()


@pytest.mark.parametrize("tokenizer", ["whitespace", "words", "char", "bpe"])
def test_invisible_characters_change_no_score(tokenizer, sample_run):
    run = sample_run() if tokenizer == "whitespace" else sample_run("--tokenizer", tokenizer)
    model = nce_lm.load(run)
    assert (
        len({run_score(run, text, "--format=jsonl").out for text in (PLAIN, WITH_INVISIBLES)}) == 1
    )
    assert model.evaluate(write(f"{WITH_INVISIBLES}\n\u200e\n")) == model.evaluate(write(PLAIN))
    for _ in range(3):  # The third call takes the fast path.
        assert asdict(model.score(WITH_INVISIBLES)) == asdict(model.score(PLAIN))
    assert sum(walked(model, WITH_INVISIBLES)) == pytest.approx(sum(walked(model, PLAIN)))
    module = kenlm.Model(run)
    assert module.perplexity(WITH_INVISIBLES) == module.perplexity(PLAIN)
    assert list(module.full_scores(WITH_INVISIBLES)) == list(module.full_scores(PLAIN))
    assert model.generate(WITH_INVISIBLES, seed=0) == model.generate(PLAIN, seed=0)


def test_invisible_characters_change_no_corpus_but_joiners_spell():
    long = prepared(write(f"{WITH_INVISIBLES} " * 30_000 + f"\n{WITH_INVISIBLES}\n"))
    assert long.entry_key == prepared(write(f"{PLAIN} " * 30_000 + f"\n{PLAIN}\n")).entry_key
    words = ["می\u200cخواهم", "👩\u200d🔬", "❤\ufe0f"]
    assert words_of(prepared(write(" ".join(words))))[:-1] == words


def test_a_model_from_before_those_rules_keeps_its_scores():
    for run in (ROOT / "tests/stored").glob("v[0-9]*"):
        marked, plain = nce_lm.load(run).score(["th\xade", "the"])
        has_rules = run.name in ("v5-normalised", "v6-bpe", "v6-counts", "v7-cache")
        assert (marked == plain) == has_rules


@pytest.mark.parametrize("tokenizer", ["whitespace", "words", "char", "bpe"])
@pytest.mark.parametrize(("known", "other"), ["'’", "’'"])
def test_an_apostrophe_stands_for_one_that_the_model_lacks(tokenizer, known, other):
    text = SAMPLE.read_text().replace("'", known) + f"we don{known}t go\nthey don{known}t\n" * 4
    text += f"the keeper{other}s lamp\n" * 3
    options = "--tokenizer", tokenizer, "--valid", write(text[:200], "valid.txt"), "--out", "run"
    run_cli("train", write(text), *TINY, *options).succeeded()
    model = nce_lm.load("run")
    known_text = f"we don{known}t"
    other_text = f"we don{other}t"
    assert run_score("run", other_text).out == run_score("run", known_text).out
    assert (
        model.evaluate(write(other_text)).perplexity == model.evaluate(write(known_text)).perplexity
    )
    assert walked(model, other_text) == walked(model, known_text)
    if tokenizer == "whitespace":
        assert (model.vectors[other_text[3:]] == model.vectors[known_text[3:]]).all()


def test_a_mixture_of_models_with_either_apostrophe_sums_to_one():
    for name, mark in zip("ab", "'’", strict=True):
        corpus = write(SAMPLE.read_text() + "".join(f"{line} don{mark}t\n" for line in SENTENCES))
        run_cli("train", corpus, *TINY, "--out", name).succeeded()
    run_cli("interpolate", "a", "b", "--weights", "1,1", "--out", "both").succeeded()
    probabilities = dict(nce_lm.load("both").next_words("the sea", 10**6))
    assert {"don't", "don’t"} <= probabilities.keys()
    assert sum(probabilities.values()) == pytest.approx(1, abs=1e-5)
    run_cli("eval", "-m", "both").refused(1, "has no held-out text. Name a text")


def test_a_mixture_has_the_newer_rules_in_either_order(sample_run):
    members = [ROOT / "tests/stored/v4-counts", sample_run()]
    for order in (members, members[::-1]):
        run_cli("interpolate", *order, "--weights", "1,1", "--out", "both").succeeded()
        assert run_score("both", WITH_INVISIBLES).out == run_score("both", PLAIN).out


def test_lower_case_makes_one_word_of_a_dotted_i():
    corpus = prepared(write("İstanbul istanbul İSTANBUL i\u0307stanbul"), "text.lowercase=yes")
    assert set(words_of(corpus)) == {"istanbul", "</s>"}


def conllu(number, sentence):
    words = enumerate(sentence.split(), 1)
    rows = (f"{index}\t{word}\t{word}" + "\t_" * 7 for index, word in words)
    return "\n".join([f"# sent_id = {number}", f"# text = {sentence}", *rows, ""])


def conll(number, sentence):
    return "".join(f"{word} NN B-NP O\n" for word in sentence.split())


@pytest.mark.parametrize(
    ("header", "format_line", "phrases"),
    [
        ("", "utt-{:04} {}".format, ["Kaldi", "sed -E"]),
        ("", "103-1240-{:04} {}".format, ["Kaldi"]),
        ("", "sw02001-A_{:06}-001156\t{}".format, ["Kaldi"]),
        ("", conllu, ["CoNLL-U", "# text"]),
        ("", conll, ["CoNLL"]),
        ("id,text\n", "{},{}".format, ["CSV", "--field"]),
        ('"Review ID";"text"\r\n', '{};"{}"\r'.format, ["CSV", "--field"]),
        ("id\ttext\n", "{}\t{}".format, ["TSV", "--field"]),
    ],
)
def test_columns_get_a_warning_unless_they_are_the_text(
    header, format_line, phrases, sample_run, monkeypatch
):
    lines = [format_line(number, sentence) for number, sentence in enumerate(SENTENCES * 20)]
    text = header + "\n".join(lines) + "\n"
    monkeypatch.setattr(cache, "SETTLING_SECONDS", 0)
    write(text)
    warnings = [run_cli("train", "corpus.txt", *TINY).succeeded().err for _ in range(2)]
    warnings.append(run_score(sample_run(), text).err)
    assert all(phrase in err for phrase in [*phrases, "--plain"] for err in warnings)
    assert "seems to be" not in run_score(sample_run(), text, "--plain").err


@pytest.mark.parametrize(
    "line",
    ["{}. {}", "19{:02} {}", "well, {1}, he said", "# {1}", "1:{} {}", "2024-01-1{} {}", "{}th {}"],
)
def test_prose_gets_no_such_warning(line, sample_run):
    text = "".join(line.format(number, words) + "\n" for number, words in enumerate(SENTENCES))
    assert "seems to be" not in run_score(sample_run(), text).err


def test_json_can_be_the_text(sample_run):
    records = [{"id": number, "says": words} for number, words in enumerate(SENTENCES * 20)]
    text = "".join(json.dumps(record) + "\n" for record in records)
    run_cli("train", write(text), *TINY).refused(1, "--field", "--plain")
    report = run_cli("train", write(text), *TINY, "--plain", "--json").json()
    assert '{"id":' in nce_lm.load(report["run"])
    run_cli("train", write(text), "--plain", "--field", "says").refused(2, "only one")
    for text in ('the bank\n{"level": "info"}\n', '{"a": 1}\nthe bank\n'):
        assert len(run_score(sample_run(), text).out.split()) == 2


@pytest.mark.parametrize("tail", [b"\0" * 600, b"\n", b"\r\n\0"])
@pytest.mark.parametrize("compress", [gzip.compress, lzma.compress])
def test_padding_after_compressed_data_is_passed_over(compress, tail):
    assert words_of(prepared(write(compress(b"a b\n") + tail))) == ["a", "b", "</s>"]


def test_a_gated_tokenizer_gives_the_hubs_reason(monkeypatch):
    def refuse(*_):
        raise OSError("401 Client Error.\n\nCannot access gated repo.\nAccess is restricted.")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    outcome = run_cli("train", SAMPLE, "--tokenizer", "hf:some/model")
    outcome.refused(1, "Access is restricted", "hf auth login", "HF_TOKEN")


def test_every_output_is_compressed_as_its_name_says_or_refused(sample_run):
    run_cli("filter", "-m", sample_run(), "--max", 1, SAMPLE, "--rejected", "rej.jsonl.gz")
    assert gzip.decompress(Path("rej.jsonl.gz").read_bytes()).split() == SAMPLE.read_bytes().split()
    run_cli("export", "-m", sample_run(), "--out", "a.ncelm.gz").refused(2, "compressed", "a.ncelm")


def test_records_with_no_text_or_with_odd_values_elsewhere(sample_run):
    records = ['{"id": 1}', f'{{"text": "the", "a": "\\ud800", "b": {"9" * 5000}}}', '{"text": ""}']
    options = "--field", "text", "--errors", "skip"
    outcome = run_score(sample_run(), "\n".join(records), *options, "--format=jsonl")
    assert "skipped 1 " in outcome.err and '"tokens": 2' in outcome.out.splitlines()[1]
    run_cli("score", "-m", sample_run(), "lines.txt", *options, "--out", "out").succeeded()
    assert Path("out/lines.txt").read_text().startswith('{"id": 1, "nce_lm": null}\n')
    text = write("\n".join([records[2], "", json.dumps({"text": "qq zz xx"})]) + "\n")
    assert "qq" in run_cli("filter", "-m", sample_run(), text, *options, "--keep", "34%").out


@pytest.mark.parametrize("compress", [bytes, lzma.compress, gzip.compress])
def test_a_progress_bar_shows_the_true_fraction(compress, chain):
    updates = []

    def record_update(done_bytes, detail, total_bytes):
        num_lines = int(detail.removesuffix(" lines").replace(",", ""))
        updates.append((done_bytes / total_bytes, num_lines))

    @contextmanager
    def recording_display(label, total, start):
        yield lambda done, detail: record_update(done, detail, total)

    numbers = np.random.default_rng(0).integers(9999, size=10**5)
    lines = [f"{number:x} {number**3}\n" for number in numbers]
    sources = find_sources([write(compress("".join(lines).encode()))])
    with showing_progress(recording_display):
        assert len(list(read_batches(sources, InputConfig(), ""))) > 3
    assert all(abs(fraction - num_lines / len(lines)) < 0.1 for fraction, num_lines in updates)


def test_control_codes_are_kept_in_a_pipe_and_escaped_on_a_terminal():
    word = "\x1b[31mred\x9b"
    corpus = write("".join(f"{word} {line}\n" for line in SAMPLE.read_text().splitlines()))
    run_cli("train", corpus, *TINY, "--out", "run").succeeded()
    assert run_cli("generate", "-m", "run", word).out.startswith(word)
    assert word in run_cli("vectors", "nearest", "-m", "run", "the", "-n", 9999).out
    assert word in run_score("run", word, "--format", "kenlm").out
    controller, terminal = pty.openpty()
    for command in ("score --format surprisal", "score --format kenlm", "filter --keep 100%"):
        arguments = *command.split(), "-m", "run", "lines.txt"
        subprocess.run([*COMMAND, *arguments], stdout=terminal, check=True)
        assert b"\\x1b[31mred\\x9b" in os.read(controller, 4096)


def test_a_run_or_the_cache_inside_the_corpuss_folder_is_no_text():
    write(SAMPLE.read_text())
    command = "train", ".", *TINY, "--resume", "--json", "--out"
    first, again, other = (run_cli(*command, out).json() for out in ("runs/a", "runs/a", "b"))
    assert first["corpus_tokens"] == again["corpus_tokens"] == other["corpus_tokens"]


def test_the_next_run_removes_what_a_killed_one_left_in_the_cache():
    prepared(SAMPLE)
    script = (
        "import os; from nce_lm.text.cache import *\nwith new_entry('a'): os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([COMMAND[0], "-c", script]).returncode == -9
    assert list(Path("cache").glob("draft-*/entry"))
    with cache.new_entry("living") as living:
        prepared(SAMPLE)
        assert list(Path("cache").resolve().glob("draft-*/entry")) == [living]
    assert not list(Path("cache").glob("draft-*"))
    mine = write("a user's own", "cache/draft-notes/entry")
    prepared(SAMPLE)
    assert mine.exists()


@pytest.mark.parametrize(("length", "count"), [(60, 2), (60, 1), (12, 2), (5000, 2)])
def test_text_with_no_spaces_is_sent_to_another_tokenizer(length, count):
    bases = np.random.default_rng(0).choice(list("ACGT"), (6000 // length, length))
    corpus = write("".join("".join(row) + "\n" for row in bases))
    options = "--min-count", count, "--tokenizer", "whitespace"
    run_cli("train", corpus, *options).refused(1, "--tokenizer char")
    assert len(prepared(corpus, "text.tokenizer=char").vocabulary) == 6


def test_a_failure_to_write_names_its_true_cause(monkeypatch):
    def learn(self, spent, real=LanguageLearner.learn):
        shutil.rmtree("run", ignore_errors=True)
        return real(self, spent)

    def refuse(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(LanguageLearner, "learn", learn)
    deleted = run_cli("train", SAMPLE, *TINY, "--out", "run")
    deleted.refused(1, "deleted or moved")
    monkeypatch.setattr(Path, "mkdir", refuse)
    read_only = run_cli("train", SAMPLE, *TINY)
    read_only.refused(1, "cache", "make it writable")
    assert "Make room" not in deleted.err + read_only.err


def test_damaged_counts_are_named(trained):
    counts = Path(shutil.copytree(trained, "run"), "ngrams.safetensors")
    data = bytearray(counts.read_bytes())
    data[-len(data) // 8] ^= 1
    counts.write_bytes(data)
    run_cli("score", "-m", "run", SAMPLE).refused(1, "ngrams.safetensors is damaged")


def test_a_column_with_missing_values_gives_a_table_of_every_metric(sample_run):
    pandas = pytest.importorskip("pandas")
    model = nce_lm.load(sample_run())
    column = pandas.Series([PLAIN, None, math.nan, pandas.NA, ""])
    with pytest.raises(TypeError, match='errors="skip"'):
        model.score(column)
    table = pandas.DataFrame(model.score(column, errors="skip"))
    assert table.perplexity.isna().tolist() == [False, True, True, True, False]
    alone = pickle.loads(pickle.dumps(model.score(PLAIN)))
    for name in ("log_prob", "log10_prob", "perplexity", "bits_per_byte", "tokens", "oov"):
        assert table[name][0] == pytest.approx(getattr(alone, name))


def test_a_word_list_is_read_as_it_was_released_and_knows_phrases():
    vectors = write("cat 1 0\ndog 0 1\nnew 1 1\nnew_york 2 1\n#0 1 2\n", "vectors")
    run_cli("vectors", "export", "-m", vectors, "--words", write('{"cat": 1}')).refused(1, "JSON")
    words = write("<eps> 0\n#0 1\ncat 2\ndog NOUN\nnew york 7\n", "words")
    outcome = run_cli("vectors", "export", "-m", vectors, "--words", words, "--format", "glove")
    assert outcome.out.split()[::3] == ["cat", "dog", "new_york"]
    assert "'dog NOUN'" in outcome.err and "<eps>" not in outcome.err


def test_hypotheses_in_a_stream_follow_the_first_ones_before_them(sample_run):
    """A hypothesis's history is the first hypothesis of each earlier utterance."""
    nbest_lists = [SENTENCES[:2], SENTENCES[1:], SENTENCES[::3]]
    text = "".join(
        f"u{utterance}-{index} {hypothesis}\n"
        for utterance, hypotheses in enumerate(nbest_lists)
        for index, hypothesis in enumerate(hypotheses)
    )
    for run in (sample_run(), sample_run("--context", "stream")):
        command = "rescore", "-m", run, "--format", "kaldi", "--context", "stream"
        printed = run_cli(*command, write(text)).succeeded().out.split()
        costs = [float(cost) for cost in printed[1::2]]
        model = nce_lm.load(run)
        expected = []
        history = []
        for hypotheses in nbest_lists:
            for hypothesis in hypotheses:
                whole = model.score("\n".join([*history, hypothesis]), context="stream")
                num_tokens = len(hypothesis.split()) + 1
                expected.append(-sum(whole.token_log_probs[-num_tokens:]))
            history.append(hypotheses[0])
        assert costs == pytest.approx(expected, abs=1e-4)
    outcome = run_cli(*command, write(text + "u0-7 the sea\n"))
    assert "line 8 goes back to the utterance 'u0'" in outcome.err
    assert (outcome.status, len(outcome.out.splitlines())) == (1, 7)


def test_capitals_are_refused_even_after_other_text():
    run_cli("train", write(SAMPLE.read_text().title()), *TINY, "--out", "run").succeeded()
    write("u-1 the lamp\n", "lists/a")
    write(f"v-1 {PLAIN.upper() * 9}\n", "lists/b")
    assert "in capitals" in run_cli("rescore", "-m", "run", "--format", "kaldi", "lists").err


def test_error_rates_take_no_notice_of_invisible_differences(sample_run):
    files = (
        write(f"u-1 {PLAIN} don't\n", "list"),
        "--references",
        write(f"u {WITH_INVISIBLES} don’t\n"),
    )
    command = "rescore", "-m", sample_run(), "--format", "kaldi", "--json"
    assert run_cli(*command, *files).json()["wer"] == 0


def test_a_listed_word_is_trained_in_whichever_apostrophe_the_corpus_has():
    listed = write("we\ndon't\n", "list")
    corpus = prepared(write("we don’t\ndon’t don't\n"), f"vocabulary.file={listed}")
    assert words_of(corpus) == ["we", "don't", "</s>", "don't", "don't", "</s>"]
    assert corpus.vocabulary.table.startswith(b"don't\t3\n")


def test_a_files_words_are_found_and_grown_in_any_of_their_spellings():
    file = write("cafe\u0301 1 0\ndon’t 0 1\nla\xadmp 1 1\n", "vectors")
    pairs = write("café\tlamp\t5\ndon't\tcafé\t1\n", "pairs")
    assert run_cli("vectors", "eval", "-m", file, pairs, "--json").json()["coverage"] == 1
    assert all(word in nce_lm.load_vectors(file) for word in ("café", "don't", "lamp"))
    grown = nce_lm.train_vectors(sentences=[["café", "don't", "lamp", "new"]] * 9, init_from=file)
    assert sorted(grown.words) == ["café", "don’t", "lamp", "new"]
