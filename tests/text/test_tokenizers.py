"""The built-in tokenizers, and those that users bring."""

import random
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import tokenizers
from helpers import SAMPLE, TINY, prepared, run_cli, words_of, write
from tokenizers import models, pre_tokenizers, processors

from nce_lm.config.schema import TextConfig
from nce_lm.text.factory import make_tokenizer


def split(name, text, **options):
    return make_tokenizer(TextConfig(name, **options), None).split(text)


def test_words_splits_punctuation_off():
    expected = ["Well", ",", "it", "'", "s", "(", "3", ".", "5", ")", "!", "\n"]
    assert split("words", "Well, it's (3.5)!\n") == expected


@pytest.mark.parametrize("word", ["हिन्दी", "தமிழ்", "می\u200cخواهم", "ශ්\u200dරී", "👩🏽\u200d🚀"])
def test_words_keeps_marks_and_joiners_inside_a_word(word):
    assert split("words", f"({word}).") == ["(", word, ")", "."]


def test_char_keeps_spaces_and_the_unknown_word():
    assert split("char", "日本 <unk>é\n") == ["日", "本", "▁", "<unk>", "é", "\n"]


def test_a_spelling_of_unk_does_not_cut_words():
    assert split("words", "UNKNOWN UNK, <UNK>", unk="UNK")[:3] == ["UNKNOWN", "UNK", ","]
    assert split("words", "A <UNK>.", unk="<UNK>", lowercase=True) == ["a", "<unk>", "."]


def test_bpe_respects_its_size_and_spells_any_text():
    corpus = prepared(SAMPLE, "text.tokenizer=bpe", "vocabulary.max_size=500")
    assert len(corpus.vocabulary) == 500
    assert corpus.vocabulary.counts[corpus.vocabulary.unk_id] == 0
    text = "the lighthouse, 灯台 🙂"
    tokens = corpus.tokenizer.split(text)
    assert tokens[0] == "▁the"
    assert (corpus.vocabulary.encode(tokens) >= 0).all()
    assert tokenizers.Tokenizer.from_str(corpus.tokenizer.definition).decoder.decode(tokens) == text
    assert corpus.tokenizer.split("the <unk> the\n") == ["▁the", "<unk>", "▁the", "\n"]


def test_bpe_learns_nothing_from_held_out_text():
    corpus = prepared(SAMPLE, "text.tokenizer=bpe", hold_out=True)
    held_out = corpus.held_out_path.read_text().splitlines()
    rest = [line for line in SAMPLE.read_text().splitlines() if line not in held_out]
    alone = prepared(write("\n".join(rest)), "text.tokenizer=bpe")
    assert corpus.vocabulary.table.decode() == alone.vocabulary.table.decode()


@pytest.mark.parametrize("tokenizer", ["char", "bpe"])
def test_training_on_text_without_spaces(tokenizer):
    rng = random.Random(0)
    slots = [
        ["私は", "彼女は", "先生は", "猫は"],
        ["東京で", "学校で"],
        ["本を読む。", "魚を食べた。"],
    ]
    path = write("".join("".join(map(rng.choice, slots)) + "\n" for _ in range(2000)))
    arguments = "--tokenizer", tokenizer, "--dim", 32, "--epochs", 8, "--json"
    valid = run_cli("train", path, *arguments).json()["valid"]
    held_out_bytes = next(Path("runs").glob("*/valid.txt")).stat().st_size
    assert valid["oov"] == 0
    # Each line is one of 16, so it takes 4 bits whatever the tokens are.
    assert valid["bits_per_byte"] * held_out_bytes / valid["lines"] == pytest.approx(4, abs=0.3)


@pytest.fixture
def meddling_tokenizer():
    """Return the path of a tokenizer that truncates, pads and adds tokens of its own."""
    vocabulary = {"[UNK]": 0, "[CLS]": 1, "[PAD]": 2, "the": 3, "light": 4, "##house": 5, "zz": 6}
    tokenizer = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.add_special_tokens(["[UNK]", "[CLS]", "[PAD]"])
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A", None, [("[CLS]", 1)])
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=9, pad_id=2)
    tokenizer.save("tokenizer.json")
    return Path("tokenizer.json")


def test_a_users_tokenizer_does_not_change_the_text(meddling_tokenizer):
    corpus = prepared(write("the lighthouse keeper the\n"), f"text.tokenizer={meddling_tokenizer}")
    assert words_of(corpus) == ["the", "light", "##house", "<unk>", "the", "</s>"]
    assert set(corpus.vocabulary.words) == {"the", "light", "##house", "zz", "<unk>", "</s>"}


@pytest.mark.parametrize("name", ["tokenizer.json", "hf:owner/model"])
def test_the_run_folder_carries_the_tokenizer(name, meddling_tokenizer, monkeypatch):
    files = {("owner/model", "tokenizer.json"): meddling_tokenizer}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *key: files[key])
    report = run_cli("train", SAMPLE, "--tokenizer", name, "--out", "run", "--json", *TINY).json()
    meddling_tokenizer.unlink()
    shutil.rmtree("cache")
    shutil.move("run", "moved")
    assert run_cli("eval", "-m", "moved", "--json").json() == pytest.approx(report["valid"])
    assert run_cli("eval", "-m", "moved", write("the x"), "--json").json()["oov"] == 1


def test_bad_tokenizers_get_messages(monkeypatch):
    def offline(*_):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    train = "train", SAMPLE, "--tokenizer"
    run_cli(*train, "wrds").refused(2, "Did you mean 'words'?")
    run_cli(*train, "bpe", "--max-vocab", 100).refused(2, "300 or more")
    run_cli(*train, "gone.json").refused(1, "gone.json", "No such file")
    run_cli(*train, write("{}", "t.json")).refused(1, "t.json", "not a tokenizer.json")
    run_cli(*train, "hf:owner/model").refused(1, "owner/model", "no route", "give its path")


@pytest.mark.parametrize("space", ["▁", " "])
@pytest.mark.parametrize("seed", range(4))
def test_tokens_of_white_space_keep_their_own_ids(space, seed):
    spellings = ["<unk>", "a", "b", "▁", " ", "\r", "\x85", "\xa0", "▁a", " a", "\ra"]
    random.Random(seed).shuffle(spellings)
    model = models.Unigram([(token, -1.0) for token in spellings], spellings.index("<unk>"))
    tokenizer = tokenizers.Tokenizer(model)
    if space == "▁":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    subwords = make_tokenizer(TextConfig("tokenizer.json"), tokenizer.to_str())
    assert sorted(subwords.ids.values()) == list(range(len(spellings)))
    assert all(name.split() == [name] for name in subwords.ids)
    assert [subwords.ids[token] for token in subwords.split("b a b")] == tokenizer.encode(
        "b a b"
    ).ids
    assert spellings[subwords.ids["▁"]] == space
    # Stored vocabularies have these names, and no others.
    assert set(subwords.fixed_tokens) == {"a", "b", "▁", "▁a"}
