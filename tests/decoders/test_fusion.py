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

SPECIAL = ["<|endoftext|>", "<|startoftranscript|>"]
SEARCHES = [{}, {"num_beams": 3}, {"do_sample": True, "temperature": 0.5, "top_k": 5}]


def tokenizer_of(lines, special=SPECIAL):
    backend = tokenizers.ByteLevelBPETokenizer(add_prefix_space=True)
    backend.train_from_iterator(lines, 500, 1, False, special)
    backend.add_tokens(["<|0.00|>"])
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=special[0])


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """The decoder's tokenizer has capitals and commas, and the model's corpus has neither."""
    folder, lines = tmp_path_factory.mktemp("fusion"), SAMPLE.read_text().splitlines()
    tokenizer = tokenizer_of([*lines, *["The Keeper, The Keeper,"] * 30], SPECIAL[:1])
    tokenizer.save_pretrained(folder / "tokenizer")
    corpus = write(SAMPLE.read_text().replace(" ,", "").replace(" .", ""), folder / "corpus.txt")
    options = "--tokenizer", folder / "tokenizer", "--dim", 16, "--epochs", 3
    run_cli("train", corpus, *options, "--out", folder / "run").succeeded()
    return nce_lm.load(folder / "run"), tokenizer


def generated(tokenizer, prompts, *processors, **search):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer) + 3,
        n_embd=16,
        n_layer=1,
        n_head=1,
        bos_token_id=0,
        eos_token_id=0,
    )
    decoder, ids = transformers.GPT2LMHeadModel(config).eval(), torch.tensor(prompts)
    return decoder.generate(
        ids, logits_processor=[*processors], max_new_tokens=8, pad_token_id=0, **search
    ).tolist()


def changes(fusion, tokenizer, *rows, scores=None):
    scores = torch.zeros(len(rows), len(tokenizer)) if scores is None else scores
    return fusion(torch.tensor(rows), scores) - scores


@pytest.mark.parametrize("search", SEARCHES, ids=str)
def test_it_leads_every_search_to_what_the_context_favours_unless_its_weight_is_zero(search, parts):
    (model, tokenizer), prompts = parts, [[0, *parts[1].encode(x)] for x in ("the", "she")]
    alone = generated(tokenizer, prompts, **search)
    assert generated(tokenizer, prompts, FusionProcessor(*parts, 0), **search) == alone
    fused = generated(tokenizer, prompts, FusionProcessor(*parts, 2), **search)
    unigram = dict(
        zip(model.tokens, np.log(model._backend.model.vocabulary.unigram()), strict=True)
    )

    def gain(ids):
        """Of the model over its tokens' frequencies."""
        score = model.score(tokenizer.decode(ids[1:]))
        return np.mean(np.subtract(score.token_log_probs, [*map(unigram.get, score.words)])[:-1])

    assert all(gain(x) > gain(y) + 0.3 for x, y in zip(fused, alone, strict=True))


def test_it_follows_beams_that_are_reordered_and_a_batch_gives_what_each_gives_alone(parts):
    fusion, tokenizer = FusionProcessor(*parts, 0.5), parts[1]

    def checked(ids, scores):
        torch.testing.assert_close(
            fused := fusion(ids, scores), FusionProcessor(*parts, 0.5)(ids, scores)
        )
        return fused

    prompts = [[0, *tokenizer.encode(x)] for x in ("the", "she")]
    together = generated(tokenizer, prompts, checked, num_beams=3)
    assert together == [generated(tokenizer, [x], fusion, num_beams=3)[0] for x in prompts]


def test_it_ranks_tokens_by_the_model_and_leaves_the_special_ones_alone(parts):
    (model, tokenizer), state = parts, parts[0].start()
    row = [0, *tokenizer.encode("the keeper of the")]
    for token in tokenizer.convert_ids_to_tokens(row[1:]):
        state = model.advance(state, model.tokens.index(token))[1]
    ids = tokenizer.encode("lighthouse sea")
    own = [*map(model.tokens.index, tokenizer.convert_ids_to_tokens(ids))]
    usual = np.log(model._backend.model.vocabulary.unigram()[own])
    log_ratios = (model.next_log_probs([state])[0, own] - usual).clip(-2.3)
    first_trust = 0.6
    expected = 0.3 * first_trust * (log_ratios - (usual + 10).clip(0) / 2)
    fusion, stamp = FusionProcessor(*parts, 0.3), len(tokenizer) - 1
    scores = torch.randn(1, len(tokenizer)).index_fill(1, torch.tensor([0]), 4)
    moved = changes(fusion, tokenizer, row, scores=scores)[0]
    assert np.diff(moved[ids].numpy()) == pytest.approx(np.diff(expected), abs=1e-4)
    assert moved[[0, stamp]].tolist() == [0, 0]
    assert (scores + moved).softmax(1)[0, 0] / scores.softmax(1)[0, 0] == pytest.approx(1, 0.02)
    stamped = changes(fusion, tokenizer, [*row[:2], stamp, *row[2:]], scores=scores)[0]
    torch.testing.assert_close(stamped, moved)
    scores[0, 1:] = -torch.inf  # as when a token is forced
    assert fusion(torch.tensor([row]), scores).tolist() == scores.tolist()


def test_a_corpus_without_capitals_or_commas_does_not_strip_them(parts):
    fusion, tokenizer = FusionProcessor(*parts, 1), parts[1]
    plain, marked = (
        changes(fusion, tokenizer, [0, *tokenizer.encode(x)])[0]
        for x in ("the keeper", "The Keeper,")
    )
    torch.testing.assert_close(plain, marked)
    (lower, upper, comma), log_z = tokenizer.encode("the The,"), plain.logsumexp(0)
    assert plain[lower] == plain[upper]
    assert plain[comma] - log_z == pytest.approx(-np.log(len(tokenizer)), abs=0.02)


def test_a_corpus_without_full_stops_starts_a_line_at_each_sentence(parts):
    fusion, tokenizer = FusionProcessor(*parts), parts[1]
    later, first = ([0, *tokenizer.encode(x)] for x in ("of the sea. the", "the"))
    assert changes(fusion, tokenizer, later).equal(changes(fusion, tokenizer, first))


def test_it_rewards_nothing_while_the_decoder_repeats_itself(parts):
    fusion, tokenizer = FusionProcessor(*parts), parts[1]
    rows = ([0, *tokenizer.encode(x)] for x in ("of the sea of the", "in the sea of the"))
    assert (changes(fusion, tokenizer, *rows).amax(1) > 0).tolist() == [False, True]


def test_padding_changes_nothing(parts):
    fusion, tokenizer = FusionProcessor(*parts), parts[1]
    assert changes(fusion, tokenizer, [0] * 4).equal(changes(fusion, tokenizer, [0]))


def test_a_corpus_with_curly_apostrophes_helps_with_straight_ones():
    lines = [f"we don't know {x} and they can go {x % 7}" for x in range(200)]
    (tokenizer := tokenizer_of(lines, SPECIAL[:1])).save_pretrained("tokenizer")
    corpus = write("\n".join(lines).replace("'", "’"))
    run_cli("train", corpus, "--tokenizer", "tokenizer", "--dim", 16, "--out", "run").succeeded()
    fusion = pickle.loads(pickle.dumps(FusionProcessor("run", tokenizer, 1)))
    row = [0, *tokenizer.encode("we don't know")]
    for at in (-2, -1):
        (moved,) = changes(fusion, tokenizer, row[:at])
        assert moved[row[at]] == moved.max() > 1


def test_it_leaves_whisper_alone_with_what_is_probably_silence(parts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(parts[0].path.with_name("tokenizer"))
    tokenizer.add_special_tokens({"bos_token": SPECIAL[1]})
    fusion, start, the = FusionProcessor(parts[0], tokenizer), tokenizer.bos_token_id, 300
    scores = torch.zeros(2, len(tokenizer))
    scores[1, the] = 9
    for rows in ([[start]] * 2, [[start, the]] * 2):
        assert changes(fusion, tokenizer, *rows, scores=scores).any(1).tolist() == [False, True]
        scores = scores.flip(0)  # only the first token decides
    assert changes(fusion, tokenizer, [start], scores=scores[1:]).any()


def test_what_cannot_be_fused_is_refused(parts, sample_run):
    for model, tokenizer in (sample_run(), parts[1]), (parts[0], tokenizer_of(["quite other"])):
        with pytest.raises(nce_lm.NceLmError, match="nce-lm train CORPUS --tokenizer"):
            FusionProcessor(model, tokenizer)
    with pytest.raises(nce_lm.ConfigError, match="from_pretrained"):
        FusionProcessor(parts[0], "openai/whisper-tiny")
    for weight in (-1, float("nan")):
        with pytest.raises(nce_lm.ConfigError, match="weight"):
            FusionProcessor(*parts, weight)


def test_the_manual_does_not_promise_fusion_in_continuous_batching(parts, monkeypatch):
    """transformers hands the search over to `generate_batch`, and drops the processors."""

    def generate_batch(self, **arguments):
        assert "logits_processor" not in arguments
        raise InterruptedError

    monkeypatch.setattr(transformers.GPT2LMHeadModel, "generate_batch", generate_batch)
    with pytest.raises(InterruptedError):
        generated(parts[1], [[0]], FusionProcessor(*parts), cache_implementation="paged")
    manual = " ".join((ROOT / "docs/speech.md").read_text().split())
    assert '`cache_implementation="paged"`) ignores `logits_processor`' in manual
