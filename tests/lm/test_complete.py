"""A word that is partly typed."""

import math
from random import Random

import pytest
import tokenizers
from helpers import run_cli, write

import nce_lm


@pytest.fixture(params=["whitespace", "words", "bpe", "char"])
def model(request, sample_run):
    return nce_lm.load(sample_run("--tokenizer", request.param, "--min-count=1"))


@pytest.mark.parametrize("text", ["the k", "the keeper of the l", "", "the ", "the sea,", "a\nth"])
def test_suggestions_are_distinct_words_that_begin_so(text, model):
    words, chances = zip(*model.complete(text, 4), strict=True)
    typed = text.replace("\n", " ").rpartition(" ")[2].replace("sea,", "")
    assert len({*words}) == len(words) > 1
    assert all(x.startswith(typed) and x[0].isalnum() and "<" not in x for x in words)
    assert [*chances] == sorted(chances, reverse=True)
    assert 0 < sum(chances) <= 1


def test_the_word_from_the_corpus_comes_first(model):
    assert model.complete("the keeper of the lighth", 1)[0][0] == "lighthouse"
    assert model.complete("The Keeper of the Lighth", 1)[0][0] == "Lighthouse"
    assert model.complete("the", 0) == []
    with pytest.raises(nce_lm.ConfigError):
        model.complete("the", -1)


def test_with_words_they_are_the_likeliest_of_the_vocabulary(sample_run):
    model = nce_lm.load(sample_run("--min-count=1"))
    chances = {
        x: math.exp(model.score(f"of the {x}", log_z="exact").token_log_probs[2])
        for x in model.tokens
        if x.startswith("s")
    }
    best = sorted(chances, key=chances.get, reverse=True)[:3]
    assert dict(model.complete("of the s")) == pytest.approx({x: chances[x] for x in best}, 1e-4)
    assert model.complete("the xq") == []


@pytest.mark.parametrize("tokenizer", ["whitespace", "bpe"])
def test_it_keeps_the_apostrophe_that_was_typed_and_finishes_any_script(tokenizer):
    lines = (f"we don't know {x} сім'я {x % 7}\n" for x in range(300))
    options = "--tokenizer", tokenizer, "--dim", 8, "--epochs", 1, "--out", "run"
    run_cli("train", write("".join(lines)), *options).succeeded()
    model = nce_lm.load("run")
    assert model.complete("we don’")[0][0] == "don’t"
    assert model.complete("we don't know 5 с")[0][0] == "сім'я"


@pytest.mark.parametrize("tokenizer", ["words", "pieces.json"])
def test_it_goes_on_from_a_mark_where_the_tokenizer_splits(tokenizer):
    lines = [f"we don't know {x} well-known {x % 7}\n" for x in range(300)]
    (pieces := tokenizers.BertWordPieceTokenizer()).train_from_iterator(lines, show_progress=False)
    pieces.save("pieces.json")
    options = "--tokenizer", tokenizer, "--dim", 8, "--epochs", 1, "--out", "run"
    run_cli("train", write("".join(lines)), *options).succeeded()
    model = nce_lm.load("run")
    assert [model.complete(x)[0][0] for x in ("we don'", "5 well-k")] == ["don't", "known"]


def test_without_spaces_it_offers_the_rest_of_a_piece():
    lines = (f"{'東西南北'[x % 4]}、浄土真宗、{x}の寺\n" for x in range(300))
    run_cli("train", write("".join(lines)), "--tokenizer=bpe", "--dim=8", "--out=run").succeeded()
    model = nce_lm.load("run")
    assert "浄土真宗" in model.tokens
    (rest, chance), *_ = model.complete("東、浄土真")
    assert rest == "宗" and 0.5 < chance <= 1


WORDS = ["legislation", "legislative", "land", "slaughter", "Senate", "same", "island", "lander"]


@pytest.fixture(scope="module")
def subword_run(tmp_path_factory):
    """A model with so few subwords that its words take several. One line has `legislander`."""
    folder, random = tmp_path_factory.mktemp("subwords"), Random(0)
    pieces = tokenizers.ByteLevelBPETokenizer(add_prefix_space=True)
    parts = "we legis legis(land(lat(ion(ive(er(aughter s is Sen sa(ate(me"
    pieces.train_from_iterator([parts] * 2, show_progress=False)
    pieces.save(str(folder / "pieces.json"))
    lines = [" ".join(["we", *random.choices(WORDS, k=6)]) for _ in range(400)]
    corpus = write("\n".join([*lines, "we legislander"]), folder / "corpus.txt")
    valid = write("\n".join(lines[:30]), folder / "valid.txt")
    options = "--tokenizer", folder / "pieces.json", "--dim", 16, "--epochs", 2
    run_cli("train", corpus, "--valid", valid, *options, "--out", folder / "run").succeeded()
    return folder / "run"


def suggested(model, text):
    return {word for word, _ in model.complete(text, 10)}


@pytest.mark.parametrize("before", ["", "we ", "we ("])
def test_subwords_give_only_real_words_in_the_case_that_is_typed(before, subword_run):
    model = nce_lm.load(subword_run)
    assert len(model.score("legislation").words) > 2
    words = {"legislation", "legislative", "legislander"}
    for case in (str.lower, str.capitalize, str.upper):
        assert suggested(model, before + case("legisla")) == set(map(case, words))
    assert suggested(model, f"{before}legislaug") == set()


def test_exports_and_mixtures_offer_only_words_that_they_have(subword_run):
    nce_lm.load(subword_run).export("model.ncelm")
    assert suggested(nce_lm.load("model.ncelm"), "Legisla") == {"Legislation", "Legislative"}
    run_cli("interpolate", subword_run, "model.ncelm", "--weights=.5,.5", "--out=both").succeeded()
    assert suggested(nce_lm.load("both"), "LEGISLAN") == {"LEGISLANDER"}


def test_a_capital_prefers_words_that_have_one(subword_run):
    model = nce_lm.load(subword_run)
    assert suggested(model, "we S") == {"Senate", "Same", "Slaughter"}
    # With so few capitals, the corpus would count as all lower case.
    vars(model._backend.model)["letter_case"] = None
    assert [word for word, _ in model.complete("we S", 1)] == ["Senate"]


@pytest.mark.parametrize("corpus_case", [str, str.lower, str.upper])
def test_whole_words_follow_the_case_that_is_typed(corpus_case):
    lines = (corpus_case(f"The legislation {x % 9} passed\n") for x in range(200))
    options = "--tokenizer", "words", "--dim", 16, "--epochs", 1, "--out", "run"
    run_cli("train", write("".join(lines)), *options).succeeded()
    model = nce_lm.load("run")
    for case in (str.lower, str.capitalize, str.upper):
        assert suggested(model, case("legisla")) == {case("legislation")}


@pytest.mark.parametrize("tokenizer", ["words", "bpe"])
def test_a_common_word_is_offered_at_the_start_of_a_line_where_it_never_stood(tokenizer):
    lines = [f"We Americans want legislation {x}\n" for x in range(600)]
    lines[100] = "Legislature Senate House\n"
    options = "--tokenizer", tokenizer, "--min-count", 1, "--dim", 16, "--epochs", 3
    options += "--set", "train.secrets=keep"  # The one unusual line would be taken for a secret.
    run_cli("train", write("".join(lines)), "--valid", write(lines[0], "valid.txt"), *options)
    share_of_tokens = 1 / 7
    chances = dict(nce_lm.load().complete("Legisla"))
    assert chances["Legislation"] == pytest.approx(0.1 * share_of_tokens, rel=0.3)
