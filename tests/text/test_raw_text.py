"""Raw text with no options."""

import io
import json
import random
import shutil

import pytest
import sentencepiece
import tokenizers
from helpers import SAMPLE, TINY, prepared, run_cli, same_weights, stopping_after, write
from tokenizers import models, pre_tokenizers

import nce_lm
from nce_lm.config.schema import TextConfig
from nce_lm.text.definitions import is_raw, make_tokenizer

WORDS = SAMPLE.read_text()
RAW = "".join(
    f"{x.capitalize()}\n" for x in WORDS.replace(" ,", ",").replace(" .", ".").splitlines()
)


def lines_of(*slots, joint=""):
    rng = random.Random(0)
    return "".join(joint.join(map(rng.choice, slots)) + "\n" for _ in range(600))


NUMBERS = [str(x) for x in range(100_000)]
CHINESE = (
    ["中华人民", "北京市", "上海"],
    ["共和国", "政府", "银行"],
    ["今天", "去年"],
    ["成立", "宣布"],
    "。！",
)


@pytest.mark.parametrize(
    "text",
    [
        RAW,
        RAW.replace(",", ""),
        lines_of(*CHINESE),
        lines_of(*CHINESE[:-1]),
        lines_of(["ภาษาไทย", "ประเทศ"], ["เป็นภาษา", "ราชการของ"], ["คนไทย", "กรุงเทพ"]),
        lines_of(["यह एक घर"], ["है।", "था।"], joint=" "),
        lines_of(["x = f(", "return g("], NUMBERS, [", y)", ").z"]),
        lines_of(["INFO GET /item/"], NUMBERS, [" user="], NUMBERS),
        lines_of(*["ACGT"] * 70),
        lines_of(["request "], *["0123456789abcdef"] * 12, [" was served from the cache"]),
    ],
    ids=range(10),
)
def test_raw_text_is_known(text):
    assert is_raw(text)


@pytest.mark.parametrize(
    "text",
    [
        WORDS,
        WORDS + "mr. smith did n't pay $ 1,000.50 to the u.s. co. 's <unk> -lrb-\n" * 30,
        WORDS.replace(",", "&quot;").replace("ing ", "@@ ing "),
        WORDS.replace(" ", "/NN "),
        lines_of(*CHINESE, joint=" "),
        lines_of(["сім'я", "м'яч", "п’ять", "l’"], ["бачить", "має"], ".", joint=" "),
        lines_of(["epäjärjestelmällisyydellänsäkään"], NUMBERS, NUMBERS, joint=" "),
    ],
    ids=range(7),
)
def test_text_that_is_split_into_words_is_known(text):
    assert not is_raw(text)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (RAW, (), "bpe"),
        (RAW, ("--config", "raw-text"), "bpe"),
        (RAW, ("--vocab", "corpus.txt"), "whitespace"),
        (WORDS, ("--min-count", 1), "whitespace"),
    ],
    ids=range(4),
)
def test_the_choice_is_made_said_and_stored(text, options, expected):
    outcome = run_cli("train", write(text), *options, *TINY).succeeded()
    assert (f"--tokenizer {expected}" in outcome.err) == ("--config" not in options)
    assert run_cli("info", "--json").json()["config"]["text"]["tokenizer"] == expected


def test_it_generates_ordinary_text_and_knows_every_word():
    model = nce_lm.train(write(RAW), settings={"model.dim": 16, "train.epochs": 10})
    text = " ".join(model.generate("The keeper", count=30, seed=0))
    assert text.startswith("The keeper") and not {"▁", "<"} & {*text} and " ." not in text
    assert model.score("Zwölf 灯台!").oov == 0


def test_a_run_resumes_with_its_own_subwords_whatever_would_be_learnt_now(monkeypatch):
    train = "train", write(RAW), "--dim", 16, "--epochs", 3, "--resume", "--tokenizer", "auto"
    run_cli(*train, "--out", "whole").succeeded()
    with stopping_after(3):
        assert run_cli(*train, "--out", "cut").status == 143
    shutil.rmtree("cache")
    monkeypatch.setattr("nce_lm.text.preparation.bpe_size", lambda *_: 300)
    run_cli(*train, "--out", "cut").succeeded()
    assert same_weights("whole", "cut")


def test_no_subword_is_from_one_place_alone():
    corpus = prepared(write(f"{RAW}Qzx hunterxkq.\n"), "text.tokenizer=bpe")
    assert not [word for word in corpus.vocabulary.words if "xk" in word or "zx" in word]


def test_whispers_lines_begin_with_a_space_as_its_decoder_writes_them():
    tokens = [*pre_tokenizers.ByteLevel.alphabet(), "Ġt"]
    backend = tokenizers.Tokenizer(models.BPE({x: at for at, x in enumerate(tokens)}, [("Ġ", "t")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    for special, first in (("<|endoftext|>", "t"), ("<|startoftranscript|>", "Ġt")):
        backend.add_special_tokens([special])
        path = write(backend.to_str(), f"{first}.json")
        assert prepared(SAMPLE, f"text.tokenizer={path}").tokenizer.split("to")[0] == first


@pytest.mark.parametrize("options", [{"byte_fallback": True, "model_type": "bpe"}, {}])
def test_a_sentencepiece_model_gives_its_own_pieces(options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(RAW.splitlines()),
        model_writer=(file := io.BytesIO()),
        vocab_size=350,
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    path, line = write(file.getvalue(), "pieces.model"), "The keeper, 灯台."
    run_cli("train", write(RAW), "--tokenizer", path, "--out", "run", *TINY).succeeded()
    expected = sentencepiece.SentencePieceProcessor(str(path)).encode_as_pieces(line)
    path.unlink()
    nce_lm.load("run").export("m.ncelm")
    score = (model := nce_lm.load("m.ncelm")).score(line)
    assert (score.words, score.oov) == ([*expected, "</s>"], 0 if options else 1)
    assert model.score("The\x01\x02 lamp").oov == 2  # which it drops
    assert model.generate("The keeper", max_tokens=1)[0].startswith("The keeper")
    run_cli("train", SAMPLE, "--tokenizer", write("no", "x.model")).refused(1, "x.model", "damaged")


def test_unicodes_words_keep_their_inner_marks():
    split = make_tokenizer(TextConfig("unicode"), None).split
    text = "«сім'я» м’яч, 'it's' 3.14. 1,000 e.g. a,b צה\"ל 中国.北京"
    assert (
        "|".join(split(text))
        == "«|сім'я|»|м'яч|,|'|it's|'|3.14|.|1,000|e.g|.|a|,|b|צה\"ל|中国|.|北京"
    )


@pytest.mark.parametrize(
    ("text", "word"),
    [
        (lines_of(["Моя", "Твоя"], ["сім'я,", "м’яч,"], ["тут."], joint=" "), "м'яч"),
        (lines_of(*CHINESE), "政府"),
    ],
    ids=["Ukrainian", "Chinese"],
)
def test_vectors_find_the_words(text, word):
    run_cli("vectors", "train", write(text), "--max-vocab", 300, "--out", "run").succeeded()
    assert word in nce_lm.load_vectors("run")


def test_errors_are_characters_where_the_references_have_no_spaces():
    run_cli("train", write(lines_of(*CHINESE)), "--tokenizer=char", "--dim=16").succeeded()
    truths = lines_of(*CHINESE).splitlines()[:20]
    wrong = [[x[1] + x[0] + x[2:], x[:-2] + "银" + x[-1]] for x in truths]
    write(
        "".join(f"u{n}-{k} {x}\n" for n, pair in enumerate(wrong) for k, x in enumerate(pair)), "n"
    )
    write("".join(f"u{n}-0 0\nu{n}-1 -1\n" for n in range(20)), "s")
    write("".join(f"u{n} {x}\n" for n, x in enumerate(truths)), "r")
    job = "rescore", "--format", "kaldi", "n", "--scores", "s", "--references", "r"
    figures, size = run_cli(*job, "--json").json(), len("".join(truths))
    assert (figures["unit"], figures["words"]) == ("char", size)
    assert [figures["wer_before"], figures["wer_oracle"]] == pytest.approx([40 / size, 20 / size])
    assert figures["wer"] < figures["wer_before"] and "Character error" in run_cli(*job).out
    assert json.loads(run_cli(*job, "--unit", "word", "--json").out)["wer"] == 1


def zipfian_lines(words, word_count):
    """Lines of ten words, which are drawn by Zipf's law."""
    rng = random.Random(0)
    drawn = rng.choices(words, [1 / rank for rank in range(1, len(words) + 1)], k=word_count)
    return "".join(" ".join(drawn[at : at + 10]) + "\n" for at in range(0, word_count, 10))


SYLLABLES = [consonant + vowel for consonant in "hjklmnprstv" for vowel in "aeiouyäö"]
HANGUL = [chr(code) for code in range(0xAC00, 0xD7A4, 150)]
INFLECTED = lines_of(SYLLABLES, SYLLABLES, " ", SYLLABLES, SYLLABLES, ["ssa", "lla", "n"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (lines_of(SYLLABLES, SYLLABLES, SYLLABLES, [".com", ".org"]), "bpe"),
        (lines_of(*["ACGT"] * 30), "bpe"),
        (lines_of(*["ACGT"] * 30)[:1240], "bpe"),
        (lines_of(HANGUL, HANGUL, "은는이가", " ", HANGUL, HANGUL, "다"), "bpe"),
        (INFLECTED, "bpe"),
        (INFLECTED.replace("ssa\n", "ssa <unk>\n"), "whitespace"),
        (zipfian_lines([f"w{rank}" for rank in range(10_000)], 300), "whitespace"),
        (zipfian_lines([f"w{rank}" for rank in range(10_000)], 40_000), "whitespace"),
    ],
    ids=["domains", "dna", "little-dna", "korean", "finnish", "unk", "closed-small", "closed"],
)
def test_auto_takes_subwords_where_whole_words_rarely_recur(text, expected):
    corpus = prepared(write(text), "text.tokenizer=auto", "vocabulary.min_count=2")
    assert corpus.tokenizer.config.tokenizer == expected
