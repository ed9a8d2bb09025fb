"""`FusionProcessor` inside transformers' own searches, with tiny random decoders."""

import pickle

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from helpers import ROOT, SAMPLE, run_cli, write

import nce_lm
from nce_lm.decoders import FusionProcessor

END = "<|endoftext|>"
END_ID = 0
WHISPER_START = "<|startoftranscript|>"  # A tokenizer that has this is taken for Whisper's.
SEARCHES = [{}, {"num_beams": 3}, {"do_sample": True, "temperature": 0.5, "top_k": 5}]


def train_tokenizer(lines, special_tokens=(END,)):
    """Return a decoder's tokenizer. Its first token is `END`, and its last is a timestamp."""
    bpe = tokenizers.ByteLevelBPETokenizer(add_prefix_space=True)
    bpe.train_from_iterator(
        lines,
        vocab_size=500,
        min_frequency=1,
        show_progress=False,
        special_tokens=list(special_tokens),
    )
    bpe.add_tokens(["<|0.00|>"])
    backend = tokenizers.Tokenizer.from_str(bpe.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END)


@pytest.fixture(scope="module")
def tokenizer():
    """The decoder's tokenizer, which has capitals and commas."""
    return train_tokenizer(SAMPLE.read_text().splitlines() + ["The Keeper, The Keeper,"] * 30)


@pytest.fixture(scope="module")
def model(tokenizer, tmp_path_factory):
    """A model with that tokenizer, whose corpus has no capitals, commas or full stops."""
    folder = tmp_path_factory.mktemp("fusion")
    tokenizer.save_pretrained(folder / "tokenizer")
    corpus = write(SAMPLE.read_text().replace(" ,", "").replace(" .", ""), folder / "corpus.txt")
    options = ["--tokenizer", folder / "tokenizer", "--dim", 16, "--epochs", 3]
    run_cli("train", corpus, *options, "--out", folder / "run").succeeded()
    return nce_lm.load(folder / "run")


def make_row(tokenizer, text):
    """Return the ids of a hypothesis that has that text so far."""
    return [END_ID, *tokenizer.encode(text)]


def generate(tokenizer, prompts, *processors, **search):
    """Return the ids with which a random decoder, always the same one, continues each prompt."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer) + 3,  # Real decoders pad their vocabularies too.
        n_embd=16,
        n_layer=1,
        n_head=1,
        bos_token_id=END_ID,
        eos_token_id=END_ID,
    )
    decoder = transformers.GPT2LMHeadModel(config).eval()
    return decoder.generate(
        torch.tensor(prompts),
        logits_processor=list(processors),
        max_new_tokens=8,
        pad_token_id=END_ID,
        **search,
    ).tolist()


def score_changes(fusion, tokenizer, *rows, scores=None):
    """Return what the processor adds to the scores, which are all 0 unless they are given."""
    if scores is None:
        scores = torch.zeros(len(rows), len(tokenizer))
    return fusion(torch.tensor(rows), scores) - scores


def log_frequencies(model):
    return np.log(model._backend.model.vocabulary.unigram())


def to_model_ids(model, tokenizer, decoder_ids):
    return [model.tokens.index(token) for token in tokenizer.convert_ids_to_tokens(decoder_ids)]


@pytest.mark.parametrize("search", SEARCHES, ids=str)
def test_a_weight_of_zero_changes_no_search(search, model, tokenizer):
    prompts = [make_row(tokenizer, "the"), make_row(tokenizer, "she")]
    fusion = FusionProcessor(model, tokenizer, weight=0)
    assert generate(tokenizer, prompts, fusion, **search) == generate(tokenizer, prompts, **search)


@pytest.mark.parametrize("search", SEARCHES, ids=str)
def test_it_leads_every_search_to_what_the_context_favours(search, model, tokenizer):
    log_frequency = dict(zip(model.tokens, log_frequencies(model), strict=True))

    def mean_log_ratio(row):
        """Return the mean of ln(the model's probability / the frequency), leaving out </s>."""
        score = model.score(tokenizer.decode(row[1:]), memory=False)
        baseline = [log_frequency[token] for token in score.words]
        return np.subtract(score.token_log_probs, baseline)[:-1].mean()

    prompts = [make_row(tokenizer, "the"), make_row(tokenizer, "she")]
    plain_rows = generate(tokenizer, prompts, **search)
    fused_rows = generate(tokenizer, prompts, FusionProcessor(model, tokenizer, weight=2), **search)
    for fused_row, plain_row in zip(fused_rows, plain_rows, strict=True):
        assert mean_log_ratio(fused_row) > mean_log_ratio(plain_row) + 0.3


def test_it_follows_reordered_beams_and_a_batch_gives_what_each_prompt_does(model, tokenizer):
    fusion = FusionProcessor(model, tokenizer, weight=0.5)

    def checked_fusion(input_ids, scores):
        """Check each step against a new processor, which must read every row from its start."""
        fused = fusion(input_ids, scores)
        new_fusion = FusionProcessor(model, tokenizer, weight=0.5)
        torch.testing.assert_close(fused, new_fusion(input_ids, scores))
        return fused

    prompts = [make_row(tokenizer, "the"), make_row(tokenizer, "she")]
    together = generate(tokenizer, prompts, checked_fusion, num_beams=3)
    one_by_one = [generate(tokenizer, [prompt], fusion, num_beams=3)[0] for prompt in prompts]
    assert together == one_by_one


@pytest.fixture
def random_scores(tokenizer):
    """One row of a decoder's scores, by which the text may well end."""
    scores = torch.randn(1, len(tokenizer))
    scores[0, END_ID] = 4
    return scores


def test_tokens_gain_as_the_manuals_formula_says(model, tokenizer, random_scores):
    """They gain nothing from the model's memory, although "the" comes again."""
    row = make_row(tokenizer, "the keeper of the")
    without_memory = model._without_history_cache
    state = without_memory.start()
    for model_id in to_model_ids(model, tokenizer, row[1:]):
        _, state = without_memory.advance(state, model_id)
    candidates = tokenizer.encode("lighthouse sea")
    model_ids = to_model_ids(model, tokenizer, candidates)
    log_p = without_memory.next_log_probs([state])[0, model_ids]
    log_u = log_frequencies(model)[model_ids]
    weight = 0.3
    first_trust = 0.6
    gains = weight * first_trust * (np.maximum(log_p - log_u, -2.3) - np.maximum(log_u + 10, 0) / 2)

    fusion = FusionProcessor(model, tokenizer, weight)
    (changes,) = score_changes(fusion, tokenizer, row, scores=random_scores)
    # All text is shifted by a constant too, so only the differences can be compared.
    assert np.diff(changes[candidates].numpy()) == pytest.approx(np.diff(gains), abs=1e-4)


def test_it_leaves_special_tokens_alone_and_passes_over_timestamps(model, tokenizer, random_scores):
    fusion = FusionProcessor(model, tokenizer, weight=0.3)
    timestamp = len(tokenizer) - 1
    row = make_row(tokenizer, "the keeper of the")
    (changes,) = score_changes(fusion, tokenizer, row, scores=random_scores)
    assert changes[[END_ID, timestamp]].tolist() == [0, 0]
    end_probability = random_scores.softmax(1)[0, END_ID]
    fused_end_probability = (random_scores + changes).softmax(1)[0, END_ID]
    assert fused_end_probability / end_probability == pytest.approx(1, rel=0.02)

    stamped_row = [*row[:2], timestamp, *row[2:]]
    (stamped_changes,) = score_changes(fusion, tokenizer, stamped_row, scores=random_scores)
    torch.testing.assert_close(stamped_changes, changes)


def test_a_forced_token_stays_forced(model, tokenizer):
    scores = torch.full((1, len(tokenizer)), -torch.inf)
    scores[0, END_ID] = 4
    fusion = FusionProcessor(model, tokenizer, weight=0.3)
    row = make_row(tokenizer, "the keeper of the")
    assert fusion(torch.tensor([row]), scores).tolist() == scores.tolist()


def test_a_corpus_without_capitals_or_commas_does_not_strip_them(model, tokenizer):
    fusion = FusionProcessor(model, tokenizer, weight=1)
    (changes,) = score_changes(fusion, tokenizer, make_row(tokenizer, "the keeper"))
    (changes_with_both,) = score_changes(fusion, tokenizer, make_row(tokenizer, "The Keeper,"))
    torch.testing.assert_close(changes, changes_with_both)

    lower, capitalised, comma = tokenizer.encode("the The,")
    assert changes[lower] == changes[capitalised]
    # The decoder's scores were uniform, and the comma keeps that probability.
    comma_log_prob = changes[comma] - changes.logsumexp(0)
    assert comma_log_prob == pytest.approx(-np.log(len(tokenizer)), abs=0.02)


def test_a_corpus_without_full_stops_starts_a_line_at_each_sentence(model, tokenizer):
    fusion = FusionProcessor(model, tokenizer)
    in_second_sentence = score_changes(fusion, tokenizer, make_row(tokenizer, "of the sea. the"))
    in_first_sentence = score_changes(fusion, tokenizer, make_row(tokenizer, "the"))
    assert in_second_sentence.equal(in_first_sentence)


def test_it_rewards_nothing_while_the_decoder_repeats_itself(model, tokenizer):
    fusion = FusionProcessor(model, tokenizer)
    repeating_row = make_row(tokenizer, "of the sea of the")
    fresh_row = make_row(tokenizer, "in the sea of the")
    repeating_changes, fresh_changes = score_changes(fusion, tokenizer, repeating_row, fresh_row)
    assert repeating_changes.max() <= 0
    assert fresh_changes.max() > 0


def test_padding_changes_nothing(model, tokenizer):
    fusion = FusionProcessor(model, tokenizer)
    padded = score_changes(fusion, tokenizer, [END_ID] * 4)
    assert padded.equal(score_changes(fusion, tokenizer, [END_ID]))


def test_a_corpus_with_curly_apostrophes_helps_with_straight_ones():
    lines = [f"we don't know {number} and they can go {number % 7}" for number in range(200)]
    tokenizer = train_tokenizer(lines)
    tokenizer.save_pretrained("tokenizer")
    corpus = write("\n".join(lines).replace("'", "’"))
    run_cli("train", corpus, "--tokenizer", "tokenizer", "--dim", 16, "--out", "run").succeeded()
    fusion = pickle.loads(pickle.dumps(FusionProcessor("run", tokenizer, weight=1)))
    row = make_row(tokenizer, "we don't know")
    for position in (-2, -1):  # Those of "'t" and " know".
        (changes,) = score_changes(fusion, tokenizer, row[:position])
        assert changes[row[position]] == changes.max() > 1


def test_it_leaves_whisper_alone_with_what_is_probably_silence(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.path.with_name("tokenizer"))
    tokenizer.add_special_tokens({"bos_token": WHISPER_START})
    fusion = FusionProcessor(model, tokenizer)
    start = tokenizer.bos_token_id
    some_word = 300
    guess = torch.zeros(len(tokenizer))
    certainty = guess.clone()
    certainty[some_word] = 9

    def are_changed(row, *scores):
        rows = [row] * len(scores)
        return score_changes(fusion, tokenizer, *rows, scores=torch.stack(scores)).any(1).tolist()

    assert are_changed([start], guess, certainty) == [False, True]
    # Only the first token decides.
    assert are_changed([start, some_word], certainty, guess) == [False, True]
    # A new search gets a new verdict.
    assert are_changed([start], certainty) == [True]


def test_a_model_with_another_tokenizer_is_refused(model, tokenizer, sample_run):
    other_tokenizer = train_tokenizer(["quite other"], [END, WHISPER_START])
    for arguments in [(sample_run(), tokenizer), (model, other_tokenizer)]:
        with pytest.raises(nce_lm.NceLmError, match="nce-lm train CORPUS --tokenizer"):
            FusionProcessor(*arguments)


def test_a_tokenizers_name_is_refused(model):
    with pytest.raises(nce_lm.ConfigError, match="from_pretrained"):
        FusionProcessor(model, "openai/whisper-tiny")


@pytest.mark.parametrize("weight", [-1, float("nan")])
def test_an_impossible_weight_is_refused(weight, model, tokenizer):
    with pytest.raises(nce_lm.ConfigError, match="weight"):
        FusionProcessor(model, tokenizer, weight)


def test_the_manual_does_not_promise_fusion_in_continuous_batching(model, tokenizer, monkeypatch):
    """transformers hands the search over to `generate_batch`, and drops the processors."""

    def generate_batch(self, **arguments):
        assert "logits_processor" not in arguments
        raise InterruptedError

    monkeypatch.setattr(transformers.GPT2LMHeadModel, "generate_batch", generate_batch)
    fusion = FusionProcessor(model, tokenizer)
    with pytest.raises(InterruptedError):
        generate(tokenizer, [[END_ID]], fusion, cache_implementation="paged")
    manual = " ".join((ROOT / "docs/speech.md").read_text().split())
    assert '`cache_implementation="paged"`) ignores `logits_processor`' in manual
