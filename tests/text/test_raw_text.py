"""Text that has not been tokenised: how it is recognised, and trained on with no options."""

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
from nce_lm.text.auto_tokenizer import is_untokenised
from nce_lm.text.factory import make_tokenizer

TOKENISED = SAMPLE.read_text()
RAW = "".join(
    f"{line.capitalize()}\n"
    for line in TOKENISED.replace(" ,", ",").replace(" .", ".").splitlines()
)


def random_lines(*slots, joiner=""):
    """Return 600 lines, each of which has one random choice from every slot."""
    rng = random.Random(0)
    return "".join(joiner.join(map(rng.choice, slots)) + "\n" for _ in range(600))


NUMBERS = [str(number) for number in range(100_000)]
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
        random_lines(*CHINESE),
        random_lines(*CHINESE[:-1]),
        random_lines(["ภาษาไทย", "ประเทศ"], ["เป็นภาษา", "ราชการของ"], ["คนไทย", "กรุงเทพ"]),
        random_lines(["यह एक घर"], ["है।", "था।"], joiner=" "),
        random_lines(["x = f(", "return g("], NUMBERS, [", y)", ").z"]),
        random_lines(["INFO GET /item/"], NUMBERS, [" user="], NUMBERS),
        random_lines(*["ACGT"] * 70),
        random_lines(["request "], *["0123456789abcdef"] * 12, [" was served from the cache"]),
    ],
    ids=range(10),
)
def test_raw_text_is_recognised(text):
    assert is_untokenised(text)


@pytest.mark.parametrize(
    "text",
    [
        TOKENISED,
        TOKENISED + "mr. smith did n't pay $ 1,000.50 to the u.s. co. 's <unk> -lrb-\n" * 30,
        TOKENISED.replace(",", "&quot;").replace("ing ", "@@ ing "),
        TOKENISED.replace(" ", "/NN "),
        random_lines(*CHINESE, joiner=" "),
        random_lines(["сім'я", "м'яч", "п’ять", "l’"], ["бачить", "має"], ".", joiner=" "),
        random_lines(["epäjärjestelmällisyydellänsäkään"], NUMBERS, NUMBERS, joiner=" "),
    ],
    ids=range(7),
)
def test_text_that_is_split_into_words_is_not_taken_for_raw(text):
    assert not is_untokenised(text)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (RAW, (), "bpe"),
        (RAW, ("--tokenizer", "bpe"), "bpe"),
        (RAW, ("--vocab", "corpus.txt"), "whitespace"),
        (TOKENISED, ("--min-count", 1), "whitespace"),
    ],
    ids=range(4),
)
def test_the_chosen_tokenizer_is_reported_and_stored(text, options, expected):
    outcome = run_cli("train", write(text), *options, *TINY).succeeded()
    assert (f"--tokenizer {expected}" in outcome.err) == ("--tokenizer" not in options)
    assert run_cli("info", "--json").json()["config"]["text"]["tokenizer"] == expected


def test_a_model_of_raw_text_generates_ordinary_text_and_knows_every_word():
    model = nce_lm.train(write(RAW), settings={"model.dim": 16, "train.epochs": 10})
    text = " ".join(model.generate("The keeper", count=30, seed=0))
    assert text.startswith("The keeper")
    assert "▁" not in text
    assert "<" not in text
    assert " ." not in text
    assert model.score("Zwölf 灯台!").oov == 0


def test_a_run_resumes_with_its_own_subwords_whatever_would_be_learnt_now(monkeypatch):
    train = "train", write(RAW), "--dim", 16, "--epochs", 3, "--resume", "--tokenizer", "auto"
    run_cli(*train, "--out", "whole").succeeded()
    with stopping_after(3):
        assert run_cli(*train, "--out", "cut").status == 143
    shutil.rmtree("cache")
    monkeypatch.setattr("nce_lm.text.preparation.choose_bpe_size", lambda *_: 300)
    run_cli(*train, "--out", "cut").succeeded()
    assert same_weights("whole", "cut")


def test_no_subword_is_learnt_from_one_line_alone():
    corpus = prepared(write(f"{RAW}Qzx hunterxkq.\n"), "text.tokenizer=bpe")
    assert not [word for word in corpus.vocabulary.words if "xk" in word or "zx" in word]


def test_whispers_lines_begin_with_a_space_as_its_decoder_writes_them():
    tokens = [*pre_tokenizers.ByteLevel.alphabet(), "Ġt"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, [("Ġ", "t")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    for special, first in (("<|endoftext|>", "t"), ("<|startoftranscript|>", "Ġt")):
        tokenizer.add_special_tokens([special])
        path = write(tokenizer.to_str(), f"{first}.json")
        assert prepared(SAMPLE, f"text.tokenizer={path}").tokenizer.split("to")[0] == first


@pytest.mark.parametrize("options", [{"byte_fallback": True, "model_type": "bpe"}, {}])
def test_a_sentencepiece_model_gives_its_own_pieces(options):
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(RAW.splitlines()),
        model_writer=file,
        vocab_size=350,
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    path = write(file.getvalue(), "pieces.model")
    line = "The keeper, 灯台."
    run_cli("train", write(RAW), "--tokenizer", path, "--out", "run", *TINY).succeeded()
    expected = sentencepiece.SentencePieceProcessor(str(path)).encode_as_pieces(line)
    path.unlink()
    nce_lm.load("run").export("m.ncelm")
    model = nce_lm.load("m.ncelm")
    score = model.score(line)
    assert score.words == [*expected, "</s>"]
    assert score.oov == (0 if options.get("byte_fallback") else 1)
    assert model.score("The\x01\x02 lamp").oov == 2  # the library drops those two characters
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
        (random_lines(["Моя", "Твоя"], ["сім'я,", "м’яч,"], ["тут."], joiner=" "), "м'яч"),
        (random_lines(*CHINESE), "政府"),
    ],
    ids=["Ukrainian", "Chinese"],
)
def test_vectors_find_the_words(text, word):
    run_cli("vectors", "train", write(text), "--max-vocab", 300, "--out", "run").succeeded()
    assert word in nce_lm.load_vectors("run")


def test_errors_are_characters_where_the_references_have_no_spaces():
    run_cli("train", write(random_lines(*CHINESE)), "--tokenizer=char", "--dim=16").succeeded()
    truths = random_lines(*CHINESE).splitlines()[:20]
    hypotheses = scores = references = ""
    for index, truth in enumerate(truths):
        # The recogniser prefers the hypothesis that has two errors to the one that has one.
        two_errors = truth[1] + truth[0] + truth[2:]
        one_error = truth[:-2] + "银" + truth[-1]
        hypotheses += f"u{index}-0 {two_errors}\nu{index}-1 {one_error}\n"
        scores += f"u{index}-0 0\nu{index}-1 -1\n"
        references += f"u{index} {truth}\n"
    job = ["rescore", "--format", "kaldi", write(hypotheses, "hypotheses")]
    job += ["--scores", write(scores, "scores"), "--references", write(references, "references")]
    metrics = run_cli(*job, "--json").json()
    size = len("".join(truths))
    assert (metrics["unit"], metrics["words"]) == ("char", size)
    assert [metrics["wer_before"], metrics["wer_oracle"]] == pytest.approx([40 / size, 20 / size])
    assert metrics["wer"] < metrics["wer_before"]
    assert "Character error" in run_cli(*job).out
    assert json.loads(run_cli(*job, "--unit", "word", "--json").out)["wer"] == 1


def zipfian_lines(words, word_count):
    """Return lines of ten words, which are drawn by Zipf's law."""
    rng = random.Random(0)
    drawn = rng.choices(words, [1 / rank for rank in range(1, len(words) + 1)], k=word_count)
    return "".join(" ".join(drawn[start : start + 10]) + "\n" for start in range(0, word_count, 10))


SYLLABLES = [consonant + vowel for consonant in "hjklmnprstv" for vowel in "aeiouyäö"]
HANGUL = [chr(code) for code in range(0xAC00, 0xD7A4, 150)]
INFLECTED = random_lines(SYLLABLES, SYLLABLES, " ", SYLLABLES, SYLLABLES, ["ssa", "lla", "n"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (random_lines(SYLLABLES, SYLLABLES, SYLLABLES, [".com", ".org"]), "bpe"),
        (random_lines(*["ACGT"] * 30), "bpe"),
        (random_lines(*["ACGT"] * 30)[:1240], "bpe"),
        (random_lines(HANGUL, HANGUL, "은는이가", " ", HANGUL, HANGUL, "다"), "bpe"),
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
