"""Every form of input gives the ids of the clean file, or a message."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import os
import random
import sys
import tarfile
import threading
import unicodedata
import zipfile
from pathlib import Path

import pytest
from helpers import TINY, prepared, run_cli, run_process, words_of, write

from nce_lm.base.errors import NceLmError
from nce_lm.config.schema import InputConfig, TextConfig
from nce_lm.io import files
from nce_lm.io import whole_files as whole_files
from nce_lm.io.chunks import Chunk
from nce_lm.io.cleaning import clean_chunk
from nce_lm.io.raw_chunks import RawChunk
from nce_lm.text import file_encoder

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

LINES = ["the café is open", "Zoë said [red] <unk> twice twice", "the end is the end"] * 20
CLEAN = "".join(f"{line}\n" for line in LINES)
DATA = CLEAN.encode()
WORDS = [word for line in LINES for word in (*line.split(), "</s>")]
COMPRESSORS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": zstd.compress,
}
RECORDS = "".join(json.dumps({"id": 1, "text": line}) + "\n" for line in LINES)

# Each of these is CLEAN, as some program might have saved it.
EQUIVALENT_FILES = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "no final newline": CLEAN[:-1],
    "cr line ends": CLEAN.replace("\n", "\r"),
    **{
        f"U+{ord(blank):04X} between words": CLEAN.replace(" ", blank)
        for blank in "\r\t\u2028\u2029\x85\f\v\x1c\x1d\x1e\xa0\u3000"
    },
    "runs of space": "".join(f" \t{line.replace(' ', '   ')}  \n" for line in LINES),
    "a mark on every line": "".join(f"\ufeff{line}\n" for line in LINES),
    "utf-16-le": codecs.BOM_UTF16_LE + CLEAN.encode("utf-16-le"),
    "utf-16-be": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "utf-32-le": codecs.BOM_UTF32_LE + CLEAN.encode("utf-32-le"),
    "utf-32-be": codecs.BOM_UTF32_BE + CLEAN.encode("utf-32-be"),
    "two utf-16 files joined": "".join(f"{line}\r\n" for line in LINES[:3]).encode("utf-16") * 20,
    "decomposed": unicodedata.normalize("NFD", CLEAN),
    "blank lines": "\n \n" + CLEAN.replace("\n", "\n\n\t\r\n<s> </s>\n"),
    "line marks": "".join(f"\ufeff <s> {line} </s> \r\n" for line in LINES),
    **{name: compress(DATA) for name, compress in COMPRESSORS.items()},
    **{
        f"{name} joined": compress(DATA[:8]) + compress(b"") + compress(DATA[8:])
        for name, compress in COMPRESSORS.items()
    },
    "xz with padding": lzma.compress(DATA) + bytes(8),
    "pzstd": b"\x50\x2a\x4d\x18\x04\0\0\0abcd" + zstd.compress(DATA),
    "packed twice": gzip.compress(gzip.compress(DATA)),
    "packed utf-16 with cr": gzip.compress(CLEAN.replace("\n", "\r").encode("utf-16")),
}


@pytest.mark.parametrize("form", EQUIVALENT_FILES)
def test_form_gives_the_ids_of_the_clean_file(form, monkeypatch):
    clean = prepared(write(CLEAN, "clean.txt"))
    monkeypatch.setenv("NCE_LM_CACHE", "another cache")
    corpus = prepared(write(EQUIVALENT_FILES[form], "a földer/with spaces.gz"))
    assert words_of(corpus) == WORDS
    assert corpus.text.ids.tolist() == clean.text.ids.tolist()
    assert corpus.text.byte_count == len(DATA)


@pytest.mark.parametrize(
    ("content", "assignment"),
    [
        (CLEAN.encode("cp1252"), "input.encoding=cp1252"),
        (CLEAN.encode("gb18030"), "input.encoding=gb18030"),
        (CLEAN.encode("utf-16-be"), "input.encoding=utf-16-be"),
        (CLEAN.encode("utf-8-sig"), "input.encoding=latin-1"),  # the mark knows better
        (RECORDS, "input.field=text"),
        ("\ufeff" + RECORDS.replace("\n", "\r\n\r\n"), "input.field=text"),
        (
            json.dumps({"text": CLEAN.replace(" ", "\u2028")}, ensure_ascii=False),
            "input.field=text",
        ),
        (RECORDS.replace('"}', '\\u0000"}'), "input.field=text"),
        (gzip.compress(RECORDS.encode("utf-16")), "input.field=text"),
    ],
    ids=range(9),
)
def test_option_gives_the_ids_of_the_clean_file(content, assignment):
    assert words_of(prepared(write(content), assignment)) == WORDS


def test_the_whole_corpus_on_one_line(monkeypatch):
    monkeypatch.setattr(whole_files, "CHUNK_BYTES", 64)
    monkeypatch.setattr(file_encoder, "SEGMENT_BYTES", 64)
    assert words_of(prepared(write(CLEAN.replace("\n", " ")))) == [*CLEAN.split(), "</s>"]


def test_marks_inside_a_line_are_unknown_words():
    corpus = prepared(write("<s> a </s> b <s> <unk> </s>\n"))
    assert words_of(corpus) == ["a", "<unk>", "b", "<unk>", "<unk>", "</s>"]
    assert sorted(corpus.vocabulary.words) == ["</s>", "<unk>", "a", "b"]


def test_another_spelling_of_unk():
    corpus = prepared(write("a <UNK> <unk> <s>.\n"), "text.unk=<UNK>", "vocabulary.min_count=2")
    assert words_of(corpus) == ["<UNK>"] * 4 + ["</s>"]


def test_case_is_kept_unless_asked():
    assert words_of(prepared(write("The ÉND\n"))) == ["The", "ÉND", "</s>"]
    assert words_of(prepared(write("The ÉND\n"), "text.lowercase=yes")) == ["the", "énd", "</s>"]


def test_folder_is_read_in_sorted_order_without_hidden_files():
    texts = {"b": "3", "a/z": "2", "B": "1", ".git/x": "no", "a/.x": "no", "e": ""}
    for name, text in texts.items():
        write(text, f"folder/{name}")
    Path("folder/a/loop").symlink_to("..")
    corpus = prepared(Path("folder"))
    assert words_of(corpus) == ["1", "</s>", "2", "</s>", "3", "</s>"]
    assert corpus.text.document_starts.tolist() == [0, 2, 4]


def test_named_pipe_is_read_once_even_a_byte_at_a_time():
    os.mkfifo("pipe")

    def feed():
        with Path("pipe").open("wb", buffering=0) as pipe:
            for byte in gzip.compress(CLEAN.encode("utf-16")):
                pipe.write(bytes([byte]))

    threading.Thread(target=feed, daemon=True).start()
    assert words_of(prepared(Path("pipe"))) == WORDS


def test_standard_input_in_the_c_locale():
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    arguments = "--min-count", 1, "--valid", write(CLEAN, "é v.txt"), "--out", "é run", *TINY
    arguments += "--tokenizer", "whitespace"
    run_process("train", "-", *arguments, stdin=lzma.compress(DATA), env=env).succeeded()
    expected = prepared(write(CLEAN)).vocabulary.table.decode()
    assert Path("é run/vocabulary.tsv").read_bytes() == expected.encode()


def zip_containing(name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, CLEAN)
    return buffer.getvalue()


def tar_archive():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    return buffer.getvalue()


def flip_byte(data, offset):
    return data[:offset] + bytes([data[offset] ^ 0xFF]) + data[offset + 1 :]


# Each entry is a file's contents, followed by the phrases that its error must contain.
REFUSED_FILES = {
    "latin-1": (
        DATA + "é\n".encode("latin-1"),
        "line 61",
        "0xE9",
        "--encoding",
        "--errors replace",
    ),
    "cut in a character": (DATA + "é".encode()[:1], "line 61", "not UTF-8"),
    "nul": (DATA + b"a\0b\n", "line 61", "NUL"),
    "broken utf-16": (CLEAN.encode("utf-16") + b"\0\xd8a\0", "line 61", "not utf-16"),
    "utf-16-le": (CLEAN.encode("utf-16-le"), "UTF-16", "--encoding utf-16-le"),
    "utf-16-be": (CLEAN.encode("utf-16-be"), "UTF-16", "--encoding utf-16-be"),
    "utf-32": (CLEAN.encode("utf-32-le"), "UTF-32", "--encoding utf-32-le"),
    "pdf": (b"%PDF-1.7\n" + DATA, "PDF"),
    "docx": (zip_containing("word/document.xml"), "Word"),
    "doc": (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + DATA, "Word"),
    "zip": (zip_containing("a.txt"), "zip archive", "Unpack"),
    "tar": (tar_archive(), "tar archive"),
    "tar.gz": (gzip.compress(tar_archive()), "tar archive"),
    "binary": (random.Random(0).randbytes(5000), "binary file"),
    **{
        f"{name} truncated": (compress(DATA)[:-3], "incomplete", name)
        for name, compress in COMPRESSORS.items()
    },
    **{
        f"{name} with a damaged second stream": (
            compress(DATA) + flip_byte(compress(DATA), 1),
            "damaged",
        )
        for name, compress in COMPRESSORS.items()
    },
    "gzip with a wrong checksum": (flip_byte(gzip.compress(DATA), -6), "damaged"),
    "empty": (b"", "empty", "0 words", "1,000 bytes"),
    "only blank lines": (b"\n \n", "empty"),
    "too small": (b"one two three\n", "3 words", "1,000 bytes", "--valid"),
    "json lines": (RECORDS, "JSON Lines", "--field", "'id', 'text'"),
    "json lines after an empty record": ("{}\n" + RECORDS, "JSON Lines", "'id', 'text'"),
    "weights": (b"\x10" + bytes(7) + b'{"a"', "run folders"),
    "long json record": (json.dumps({"url": "", "body": CLEAN * 99}), "--field", "'url', 'body'"),
    "json array": (json.dumps([{"text": CLEAN}], indent=1), "one JSON document", "jq"),
}


@pytest.mark.parametrize("form", REFUSED_FILES)
def test_form_gets_its_message(form):
    content, *phrases = REFUSED_FILES[form]
    run_cli("train", write(content, "[b]in.txt")).refused(1, "[b]in.txt", *phrases)
    assert not Path("runs").exists()


BAD_RECORDS = {
    "not json": "is not JSON",
    "[" * 100_000: "is not JSON",
    "[1]": "not a JSON object",
    '{"body": "a", "url": 1}': "'body', 'url'",
    '{"text": null}': "no text in the field",
    '{"text": "\\ud83d"}': "half a character",
}


@pytest.mark.parametrize("record", BAD_RECORDS, ids=range(len(BAD_RECORDS)))
def test_bad_record_gets_a_message_or_is_skipped(record, caplog):
    path = write(f"{RECORDS}{record}\n{RECORDS}")
    outcome = run_cli("train", path, "--field", "text")
    outcome.refused(1, "corpus.txt, line 61", BAD_RECORDS[record], "--errors skip")
    assert words_of(prepared(path, "input.field=text", "input.errors=skip")) == WORDS * 2
    assert "skipped 1 unreadable line." in caplog.text


def test_a_json_array_is_named_even_with_a_field():
    path = write(json.dumps([{"text": CLEAN}]))
    run_cli("train", path, "--field", "text").refused(1, "one JSON document", "jq")


def test_text_that_only_looks_like_something_else_is_read():
    for first in ("BZh is a word", "PK is too", '{"a": 1}', "{ braces }", "\x1b[1mbold\x1b[0m"):
        assert words_of(prepared(write(f"{first}\n{CLEAN}"))) == [*first.split(), "</s>", *WORDS]


def test_replaced_bytes_are_counted(caplog):
    corpus = prepared(write(b"caf\xe9 \xe2\x82 ok\n"), "input.errors=replace")
    assert words_of(corpus) == ["caf\ufffd", "\ufffd", "ok", "</s>"]
    assert "replaced 3 undecodable bytes" in caplog.text


def test_record_over_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(whole_files, "CHUNK_BYTES", 64)
    path = write(RECORDS + json.dumps({"text": CLEAN}))
    assert words_of(prepared(path, "input.field=text")) == WORDS * 2
    monkeypatch.setattr(whole_files, "MAX_RECORD_BYTES", 1000)
    with pytest.raises(NceLmError, match="line 61 is over the .* limit for a JSON record"):
        prepared(path, "input.field=text")


def test_bad_paths_are_refused_before_the_corpus_is_read():
    os.mkfifo("never-written")  # reading it would wait for ever
    Path("empty").mkdir()
    run_cli("train", "never-written", "missing.txt").refused(1, "missing.txt", "No such file")
    run_cli("train", "never-written", "--test", "gone.txt").refused(1, "gone.txt")
    run_cli("train", "never-written", "--vocab", "gone.txt").refused(1, "gone.txt")
    run_cli("train", "never-written", "--valid", write("")).refused(1, "corpus.txt is empty")
    run_cli("train", "never-written", "empty").refused(1, "empty has no files")
    run_cli("train", "never-written", "--out", "corpus.txt/run").refused(1, "cannot write")
    run_cli("train", "never-written", "--valid", "never-written").refused(2, "only once")


WORD_PIECES = [
    "a",
    "bc",
    "é",
    "e\u0301",
    "中文",
    "😀",
    "한",
    "\u1112\u1161\u11ab",
    "<s>",
    "</s>",
    "<unk>",
]
SPACES = [" ", " ", "  ", "\t", "\xa0", "\u3000 ", "\r", "\u2028"]


def messy_line(rng):
    words = [
        "".join(rng.choices(WORD_PIECES, k=rng.choice([1, 1, 2])))
        for _ in range(rng.choice([0, 2, 9, 150]))
    ]
    body = "".join(word + rng.choice(SPACES) for word in words)
    return rng.choice(["", "\ufeff", " <s> "]) + body + rng.choice(["", "</s>", "\r"])


def reference_clean(line):
    """Clean a line in the simplest way, as a reference for the real cleaner."""
    line = " ".join(unicodedata.normalize("NFC", line).lstrip("\ufeff").split())
    return line.removeprefix("<s>").removesuffix("</s>").strip()


@pytest.mark.parametrize("seed", range(24))
def test_ids_do_not_depend_on_where_buffers_or_workers_split_the_bytes(seed, monkeypatch):
    rng = random.Random(seed)
    lines = ["first", *(messy_line(rng) for _ in range(40))]
    codec = rng.choice(["utf-8", "utf-16"])
    compress = rng.choice([bytes, *COMPRESSORS.values()])
    path = write(compress("\n".join(lines).encode(codec)))
    tokenizer = f"text.tokenizer={['whitespace', 'words', 'char', 'bpe'][seed % 4]}"
    whole = prepared(path, tokenizer, hold_out=True)

    monkeypatch.setenv("NCE_LM_CACHE", "another cache")
    monkeypatch.setattr(files, "BUFFER_BYTES", rng.randint(1, 200))
    monkeypatch.setattr(whole_files, "CHUNK_BYTES", rng.randint(64, 500))
    monkeypatch.setattr(file_encoder, "WORKER_BATCH_BYTES", rng.randint(1, 2000))
    monkeypatch.setattr(file_encoder, "MAX_WORKER_TOKENS", rng.choice([1, 30, 1000]))
    if "bpe" not in tokenizer:
        monkeypatch.setattr(file_encoder, "SEGMENT_BYTES", rng.randint(128, 500))
    split = prepared(path, tokenizer, hold_out=True, workers=rng.randint(1, 3))

    assert split.vocabulary.table.decode() == whole.vocabulary.table.decode()
    assert split.text.ids.tolist() == whole.text.ids.tolist()
    assert split.text.document_starts.tolist() == whole.text.document_starts.tolist()
    assert split.held_out_path.read_bytes() == whole.held_out_path.read_bytes()
    expected = "".join(f"{line}\n" for line in map(reference_clean, lines) if line)
    sources = files.find_sources([path])
    with whole_files.read_clean_text(sources, InputConfig(), TextConfig()) as (text, _):
        assert b"".join(text.blocks()).decode() == expected


@pytest.mark.parametrize("lowercase", ["yes", "no"])
@pytest.mark.parametrize("tokenizer", ["whitespace", "words"])
def test_compiled_code_numbers_words_as_python_does(tokenizer, lowercase, monkeypatch):
    rng = random.Random(0)
    lines = [messy_line(rng) for _ in range(300)] + ["ΟΔΟΣ İ Ab ab abc " * 4000]
    lines += [f"a {'x' * size} b" for size in (100, 101, 101, 70_000, 101)]
    paths = write("\n".join(lines)), write("\n".join(lines[::-2]), "other.txt")
    monkeypatch.setattr(file_encoder, "WORKER_BATCH_BYTES", 500)
    monkeypatch.setattr(file_encoder, "MAX_WORKER_TOKENS", 20)
    results = []
    for worker, num_workers in ((file_encoder._ThreadWorker, 2), (file_encoder._Worker, 1)):
        monkeypatch.setenv("NCE_LM_CACHE", f"cache{worker.__name__}")
        monkeypatch.setattr(file_encoder, "_ThreadWorker", worker)
        settings = f"text.lowercase={lowercase}", f"text.tokenizer={tokenizer}"
        corpus = prepared(list(paths), *settings, workers=num_workers)
        text = corpus.text
        results.append((corpus.vocabulary, text.ids.tolist(), text.document_starts.tolist()))
    assert results[0] == results[1]


@pytest.mark.parametrize("seed", range(4))
def test_the_quick_test_for_clean_text_never_passes_text_that_needs_cleaning(seed):
    rng = random.Random(seed)
    for _ in range(2000):
        text = "".join(rng.choices([*WORD_PIECES, *SPACES, "\n", "\ufeff", "\x1c"], k=4)) + "\n"
        raw = RawChunk(Chunk(text.encode()), "source", 1, InputConfig())
        lines = map(reference_clean, text.replace("\ufeff", "").split("\n"))
        assert clean_chunk(raw)[0].data.decode() == "".join(f"{line}\n" for line in lines if line)


@pytest.mark.parametrize("size", [64, 65, 66, 67, 131])
def test_a_long_line_without_spaces_is_cut_between_characters(size, monkeypatch):
    monkeypatch.setattr(whole_files, "CHUNK_BYTES", size)
    monkeypatch.setattr(file_encoder, "SEGMENT_BYTES", size)
    line = "がぎ한국é😀中" * 100
    corpus = prepared(write(unicodedata.normalize("NFD", line)), "text.tokenizer=char")
    assert words_of(corpus) == [*line, "</s>"]


@pytest.mark.parametrize("size", [64, 100, 1 << 20])
def test_a_bad_byte_in_a_long_line_is_located_or_skips_all_of_it(size, monkeypatch, caplog):
    monkeypatch.setattr(whole_files, "CHUNK_BYTES", size)
    path = write(DATA + b"long " * 50 + b"\xff " + b"line " * 50 + b"\xff\n" + DATA)
    with pytest.raises(NceLmError, match="line 61 "):
        prepared(path, workers=2)
    assert words_of(prepared(path, "input.errors=skip", workers=2)) == WORDS * 2
    assert "skipped 1 unreadable line." in caplog.text
