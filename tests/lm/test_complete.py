"""Finishing a word that is partly typed: `Model.complete`."""

import math
from random import Random

import pytest
import tokenizers
from helpers import run_cli, write

import nce_lm

LETTER_CASES = (str.lower, str.capitalize, str.upper)


@pytest.fixture(params=["whitespace", "words", "bpe", "char"])
def model(request, sample_run):
    return nce_lm.load(sample_run("--tokenizer", request.param, "--min-count=1"))


@pytest.fixture(scope="module")
def subword_run(tmp_path_factory):
    """A model with so few subwords that its words take several. One line has `legislander`."""
    folder = tmp_path_factory.mktemp("subwords")
    tokenizer = tokenizers.ByteLevelBPETokenizer(add_prefix_space=True)
    # A bracket gives the part after it a token with no leading space.
    parts = "we legis legis(land(lat(ion(ive(er(aughter s is Sen sa(ate(me"
    tokenizer.train_from_iterator([parts] * 2, show_progress=False)
    tokenizer.save(str(folder / "pieces.json"))

    words = ["legislation", "legislative", "land", "slaughter"]
    words += ["Senate", "same", "island", "lander"]
    random = Random(0)
    lines = [" ".join(["we", *random.choices(words, k=6)]) for _ in range(400)]
    corpus = write("\n".join([*lines, "we legislander"]), folder / "corpus.txt")
    valid = write("\n".join(lines[:30]), folder / "valid.txt")
    options = ["--tokenizer", folder / "pieces.json", "--dim", 16, "--epochs", 2]
    run_cli("train", corpus, "--valid", valid, *options, "--out", folder / "run").succeeded()
    return folder / "run"


def train_on(lines, *options):
    corpus = write("".join(lines))
    run_cli("train", corpus, *options, "--out", "run").succeeded()
    return nce_lm.load("run")


def best_suggestion(model, text, count=3):
    word, _ = model.complete(text, count)[0]
    return word


def suggestions(model, text):
    return {word for word, _ in model.complete(text, 10)}


@pytest.mark.parametrize(
    ("text", "typed"),
    [
        ("the k", "k"),
        ("the keeper of the l", "l"),
        ("", ""),
        ("the ", ""),
        ("the sea,", ""),
        ("a\nth", "th"),
    ],
)
def test_suggestions_are_distinct_words_that_begin_as_was_typed(text, typed, model):
    words, probabilities = zip(*model.complete(text, 4), strict=True)
    assert len(set(words)) == len(words) > 1
    for word in words:
        assert word.startswith(typed)
        assert word[0].isalnum()
        assert "<" not in word
    assert list(probabilities) == sorted(probabilities, reverse=True)
    assert 0 < sum(probabilities) <= 1


def test_the_word_from_the_corpus_comes_first(model):
    assert best_suggestion(model, "the keeper of the lighth", count=1) == "lighthouse"
    assert best_suggestion(model, "The Keeper of the Lighth", count=1) == "Lighthouse"


def test_the_count_may_be_zero_but_not_negative(model):
    assert model.complete("the", 0) == []
    with pytest.raises(nce_lm.ConfigError):
        model.complete("the", -1)


def test_a_model_of_words_suggests_the_likeliest_of_its_vocabulary(sample_run):
    model = nce_lm.load(sample_run("--min-count=1"))
    probabilities = {}
    for word in model.tokens:
        if word.startswith("s"):
            log_prob = model.score(f"of the {word}", log_z="exact").token_log_probs[2]
            probabilities[word] = math.exp(log_prob)
    best_words = sorted(probabilities, key=probabilities.get, reverse=True)[:3]
    expected = {word: probabilities[word] for word in best_words}
    assert dict(model.complete("of the s")) == pytest.approx(expected, rel=1e-4)
    assert model.complete("the xq") == []


@pytest.mark.parametrize("tokenizer", ["whitespace", "bpe"])
def test_it_keeps_the_apostrophe_that_was_typed_and_finishes_any_script(tokenizer):
    lines = [f"we don't know {number} сім'я {number % 7}\n" for number in range(300)]
    model = train_on(lines, "--tokenizer", tokenizer, "--dim", 8, "--epochs", 1)
    assert best_suggestion(model, "we don’") == "don’t"
    assert best_suggestion(model, "we don't know 5 с") == "сім'я"


@pytest.mark.parametrize("tokenizer", ["words", "pieces.json"])
def test_it_goes_on_from_a_mark_at_which_the_tokenizer_splits(tokenizer):
    lines = [f"we don't know {number} well-known {number % 7}\n" for number in range(300)]
    word_pieces = tokenizers.BertWordPieceTokenizer()
    word_pieces.train_from_iterator(lines, show_progress=False)
    word_pieces.save("pieces.json")
    model = train_on(lines, "--tokenizer", tokenizer, "--dim", 8, "--epochs", 1)
    assert best_suggestion(model, "we don'") == "don't"
    assert best_suggestion(model, "5 well-k") == "known"


def test_in_a_script_without_spaces_it_offers_the_rest_of_a_token():
    directions = "東西南北"
    lines = [f"{directions[number % 4]}、浄土真宗、{number}の寺\n" for number in range(300)]
    model = train_on(lines, "--tokenizer=bpe", "--dim=8")
    assert "浄土真宗" in model.tokens
    rest, probability = model.complete("東、浄土真")[0]
    assert rest == "宗"
    assert 0.5 < probability <= 1


@pytest.mark.parametrize("context", ["", "we ", "we ("])
def test_subwords_give_only_real_words_in_the_case_that_is_typed(context, subword_run):
    model = nce_lm.load(subword_run)
    assert len(model.score("legislation").words) > 2
    words = {"legislation", "legislative", "legislander"}
    for change_case in LETTER_CASES:
        assert suggestions(model, context + change_case("legisla")) == set(map(change_case, words))
    assert suggestions(model, f"{context}legislaug") == set()


def test_exports_and_mixtures_offer_only_words_that_they_have(subword_run):
    # An export lacks the word that only one line had, but a mixture gets it from the run.
    nce_lm.load(subword_run).export("model.ncelm")
    assert suggestions(nce_lm.load("model.ncelm"), "Legisla") == {"Legislation", "Legislative"}
    run_cli("interpolate", subword_run, "model.ncelm", "--weights=.5,.5", "--out=both").succeeded()
    assert suggestions(nce_lm.load("both"), "LEGISLAN") == {"LEGISLANDER"}


def test_a_capital_prefers_words_that_have_one(subword_run):
    model = nce_lm.load(subword_run)
    assert suggestions(model, "we S") == {"Senate", "Same", "Slaughter"}
    # With so few capitals, the corpus counts as all lower case. Overwrite that cached property.
    vars(model._backend.model)["letter_case"] = None
    assert [word for word, _ in model.complete("we S", 1)] == ["Senate"]


@pytest.mark.parametrize("to_corpus_case", [str, str.lower, str.upper])
def test_whole_words_follow_the_case_that_is_typed(to_corpus_case):
    lines = [to_corpus_case(f"The legislation {number % 9} passed\n") for number in range(200)]
    model = train_on(lines, "--tokenizer", "words", "--dim", 16, "--epochs", 1)
    for change_case in LETTER_CASES:
        assert suggestions(model, change_case("legisla")) == {change_case("legislation")}


@pytest.mark.parametrize("tokenizer", ["words", "bpe"])
def test_a_common_word_is_offered_at_the_start_of_a_line_where_it_never_stood(tokenizer):
    lines = [f"We Americans want legislation {number}\n" for number in range(600)]
    lines[100] = "Legislature Senate House\n"
    options = ["--tokenizer", tokenizer, "--min-count", 1, "--dim", 16, "--epochs", 3]
    options += ["--set", "train.secrets=keep"]  # The one unusual line would be taken for a secret.
    model = train_on(lines, "--valid", write(lines[0], "valid.txt"), *options)
    frequency = 1 / 7  # Of "legislation", among the corpus's tokens.
    other_case_discount = 0.1
    probability = dict(model.complete("Legisla"))["Legislation"]
    assert probability == pytest.approx(other_case_discount * frequency, rel=0.3)
