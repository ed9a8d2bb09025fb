"""`FusionProcessor` inside transformers' long-form search, with a Whisper that follows a script.

The scripted Whisper hears "our net sails rose" as slightly likelier than "our net sales rose". The
model mends that, so each segment's transcript shows whether the model had a say in it.
"""

import random
from functools import partial
from itertools import pairwise, product

import pytest
import tokenizers
import torch
import transformers
from helpers import run_cli, write

import nce_lm
from nce_lm.decoders import FusionProcessor
from nce_lm.decoders.loops import Transcript, loop_penalties

FRAMES = 20  # in a segment
KINDS = SPEECH, SILENCE, LOOPING, RAMBLING, LONG_SPEECH = range(5)
MENDED = "our net sales rose"
MISHEARD = "our net sails rose"
OPENING = "we are glad to report that in this last quarter all across europe and asia"
FILLERS = [a + b + c for a in "bdfgk" for b in "aeiou" for c in "lmnprstv"]
END, START, PREVIOUS, NO_TIMESTAMPS = CONTROLS = [
    "<|endoftext|>",
    "<|startoftranscript|>",
    "<|startofprev|>",
    "<|notimestamps|>",
]
TIMESTAMPS = [f"<|{0.02 * n:.2f}|>" for n in range(FRAMES // 2 + 1)]
SEARCHES = [
    {},
    {"num_beams": 4},
    {"num_beams": 4, "condition_on_prev_tokens": True},
    # No transcript meets this threshold, so every segment is searched again, by sampling.
    {"num_beams": 4, "temperature": (0.0, 0.001), "compression_ratio_threshold": 0.0},
]


@pytest.fixture(scope="module")
def tokenizer():
    backend = tokenizers.ByteLevelBPETokenizer(add_prefix_space=True)
    backend.train_from_iterator([OPENING, MENDED, MISHEARD, "no", *FILLERS], 900, 1, False)
    backend.add_special_tokens(CONTROLS)
    backend.add_tokens(TIMESTAMPS)
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END)


def model_of(phrases, tokenizer, folder):
    """Train a model on lines that each start with one of the phrases."""
    tokenizer.save_pretrained(folder / "tokenizer")
    choose = random.Random(0).choices
    lines = [" ".join([*choose(phrases), *choose(FILLERS, k=4)]) for _ in range(300)]
    corpus = write("\n".join(lines), folder / "corpus.txt")
    options = ["--tokenizer", folder / "tokenizer", "--dim", 16, "--epochs", 2]
    options += ["--set", "train.repeats=keep"]
    run_cli("train", corpus, *options, "--out", folder / "run").succeeded()
    return nce_lm.load(folder / "run")


@pytest.fixture(scope="module")
def model(tokenizer, tmp_path_factory):
    phrases = [MENDED, f"{OPENING} {MENDED}", "sails", "no no no"]
    return model_of(phrases, tokenizer, tmp_path_factory.mktemp("own"))


@pytest.fixture(scope="module")
def foreign_model(tokenizer, tmp_path_factory):
    """It knows "net sales" as well as the other model does, but not the words of the opening."""
    return model_of([MENDED, "sails rose"], tokenizer, tmp_path_factory.mktemp("foreign"))


@pytest.fixture
def fusion(model, tokenizer):
    return FusionProcessor(model, tokenizer)


def script_of(kind, tokenizer):
    """Return the logits after each token, for one kind of sound."""
    vocabulary = tokenizer.get_vocab()
    logits = torch.full((len(tokenizer), len(tokenizer)), -20.0)
    logits[:, vocabulary[END]] = -10

    def follows(first, second, logit=5.0):
        ids = [vocabulary[x if x.startswith("<") else f"Ġ{x}"] for x in (first, second)]
        logits[ids[0], ids[1]] = logit

    words = f"{OPENING} {MISHEARD}" if kind == LONG_SPEECH else MISHEARD
    chain = [START, TIMESTAMPS[0], *words.split(), TIMESTAMPS[-1], END]
    for first, second in pairwise(chain):
        follows(first, second)
    follows(NO_TIMESTAMPS, chain[2])
    follows("net", "sales", 4.9)
    follows("sales", "rose")
    if kind == SILENCE:  # The first word is a guess, among tokens of which many are suppressed.
        for opening in (TIMESTAMPS[0], NO_TIMESTAMPS):
            logits[vocabulary[opening], : vocabulary[END]] = 2
            follows(opening, "our", 3)
        # Another beam starts later and is sure of its first word, so it overtakes the first.
        follows(START, TIMESTAMPS[1], 2)
        follows(TIMESTAMPS[1], "our")
    if kind == LOOPING:  # After "sales", which only the model chooses, it cannot stop.
        follows("sales", "no", 12)
        follows("no", "no", 12)
        follows("no", TIMESTAMPS[-1])
    if kind == RAMBLING:  # The same, but it can vary its loop at no cost.
        for first, second in product(["sales", "europe", "asia"], ["europe", "asia"]):
            follows(first, second, 12)
            follows(second, TIMESTAMPS[-1])
    return logits


class ScriptedWhisper(transformers.WhisperForConditionalGeneration):
    """Its features hold the kind of sound, and its logits depend on that and on the last token."""

    def forward(self, input_features=None, decoder_input_ids=None, encoder_outputs=None, **rest):
        outputs = super().forward(
            decoder_input_ids=decoder_input_ids, encoder_outputs=encoder_outputs, **rest
        )
        kinds = encoder_outputs[0][:, :1, 0].long()
        # No two recordings get quite the same logits.
        outputs.logits = self.scripts[kinds, decoder_input_ids] + 0.01 * kinds[..., None]
        return outputs


def whisper_of(tokenizer, hears=KINDS):
    """Build a scripted Whisper. `hears` is what it takes each kind of sound for."""
    end, start, previous, no_timestamps = tokenizer.convert_tokens_to_ids(CONTROLS)
    ids = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": end}
    ids["decoder_start_token_id"] = start
    sizes = {"d_model": 4, "num_mel_bins": 1, "max_source_positions": FRAMES // 2}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 1, f"{side}_ffn_dim": 4}
    config = transformers.WhisperConfig(vocab_size=len(tokenizer), **sizes, **ids)
    whisper = ScriptedWhisper(config).eval()
    whisper.scripts = torch.stack([script_of(kind, tokenizer) for kind in hears])

    def pass_on_the_kind(encoder, arguments, keywords, outputs):
        outputs.last_hidden_state[:] = keywords["input_features"][:, :, :1]

    whisper.get_encoder().register_forward_hook(pass_on_the_kind, with_kwargs=True)
    whisper.generation_config = transformers.GenerationConfig(
        no_timestamps_token_id=no_timestamps,
        prev_sot_token_id=previous,
        suppress_tokens=list(range(256)),
        max_length=100,
        **ids,
    )
    return whisper


def transcripts(tokenizer, recordings, *processors, **search):
    """Transcribe a batch of recordings, each of which is a list of its segments' kinds."""
    features = torch.zeros(len(recordings), 1, FRAMES * max(map(len, recordings)))
    mask = torch.zeros_like(features[:, 0])
    for row, kinds in enumerate(recordings):
        features[row, 0, : FRAMES * len(kinds)] = torch.tensor(kinds).repeat_interleave(FRAMES)
        mask[row, : FRAMES * len(kinds)] = 1
    search = {"return_timestamps": True, "logits_processor": list(processors), **search}
    ids = whisper_of(tokenizer).generate(features, attention_mask=mask, **search)
    return [
        tokenizer.decode([token for token in row if token < tokenizer.eos_token_id]).strip()
        for row in ids.tolist()
    ]


def expected(kinds):
    return " ".join(MISHEARD if kind == SILENCE else MENDED for kind in kinds)


@pytest.mark.parametrize("search", SEARCHES, ids=str)
def test_each_segment_gets_its_own_verdict_on_silence(search, tokenizer, fusion):
    """The recordings start with the same tokens, and the batch shrinks as they end."""
    recordings = [[SILENCE], [SPEECH, SILENCE, SPEECH], [SPEECH, SPEECH], [SILENCE, SPEECH]]
    assert "sales" not in " ".join(transcripts(tokenizer, recordings, **search))
    assert transcripts(tokenizer, recordings, fusion, **search) == list(map(expected, recordings))


def test_silence_is_recognised_without_timestamps(tokenizer, fusion):
    recordings = [[SPEECH], [SILENCE]]
    search = {"return_timestamps": False, "num_beams": 2}
    assert transcripts(tokenizer, recordings, fusion, **search) == [MENDED, MISHEARD]


@pytest.mark.parametrize("timestamps", [False, True])
@pytest.mark.parametrize("hears", [(SPEECH, SILENCE), (SILENCE, SPEECH), (LONG_SPEECH,) * 2])
def test_an_assistant_changes_no_verdict_whatever_it_hears(hears, timestamps, tokenizer, fusion):
    assistant = whisper_of(tokenizer, hears)
    assistant.generation_config.num_assistant_tokens = 2
    # Draft by the plain search, as a decoder-only assistant does. Whisper's own `generate` would
    # move the place at which transformers forces the first timestamp.
    assistant.generate = partial(transformers.GenerationMixin.generate, assistant)
    search = {"assistant_model": assistant, "return_timestamps": timestamps}
    recordings = [[SILENCE, SPEECH, SILENCE]] if timestamps else [[SILENCE], [SPEECH]]
    for kinds in recordings:
        assert transcripts(tokenizer, [kinds], fusion, **search) == [expected(kinds)]


def test_a_verdict_follows_its_recording_when_rows_leave_the_batch(tokenizer, fusion):
    start = tokenizer.convert_tokens_to_ids(NO_TIMESTAMPS)
    we, our, net = tokenizer.encode("we our net")
    scores = torch.zeros(2, len(tokenizer))
    scores[1, our] = 20
    fusion(torch.tensor([[start], [start]]), scores)
    fusion(torch.tensor([[start, we], [start, our]]), scores)
    assert not fusion(torch.tensor([[start, our, net]]), scores[:1]).equal(scores[:1])
    assert fusion(torch.tensor([[start, we, net]]), scores[1:]).equal(scores[1:])


@pytest.mark.parametrize("search", SEARCHES[:3], ids=str)
def test_a_loop_that_the_model_leads_whisper_into_is_ended(search, tokenizer, fusion):
    (heard,) = transcripts(tokenizer, [[LOOPING, SPEECH]], fusion, **search)
    assert heard.endswith(MENDED)
    assert heard.count("no") <= 10


@pytest.mark.parametrize("search", SEARCHES[:2], ids=str)
def test_a_loop_that_varies_its_words_is_ended_too(search, tokenizer, fusion):
    (heard,) = transcripts(tokenizer, [[RAMBLING, SPEECH]], fusion, **search)
    assert heard.endswith(MENDED)
    assert len(heard.split()) <= 40


def test_a_sentence_may_be_said_twice_and_letters_of_several_tokens_may_recur():
    letters = random.Random(0).choices(range(2, 22), k=140)
    spelt_in_bytes = [token for letter in letters for token in (0, 1, letter)]
    for tokens, length in ((list(range(30)) * 2, 5), (spelt_in_bytes, 1 / 3)):
        transcript = Transcript()
        for token in tokens:
            transcript = transcript.extended(token, length)
            assert transcript.text_penalty() == 0


def test_commas_do_not_hide_a_loop(tokenizer, fusion):
    start, comma, no = tokenizer.convert_tokens_to_ids([START, ",", "Ġno"])
    row = [start, no, comma, no, no, no, comma, no, no, no, no, comma]
    scores = torch.zeros(1, len(tokenizer))
    assert fusion(torch.tensor([row]), scores)[0, no] <= -8


@pytest.mark.parametrize("period", [1, 2, 3, 7, 40])
def test_a_loop_of_any_period_costs_more_and_more(period):
    loop = list(range(period)) * 20
    free = max(2 * period, period + 4)
    assert not any(loop_penalties([99, *loop[:length]]) for length in range(free))
    for extra in range(6):
        assert loop_penalties([99, *loop[: free + extra]]) == {loop[free + extra]: 2**extra}


def test_a_phrase_that_recurs_among_other_words_is_no_loop():
    phrase = list(range(12))
    text = [token for other in range(20, 26) for token in [other, *phrase]]
    assert not any(loop_penalties(text[:length]) for length in range(len(text)))


@pytest.mark.parametrize("search", SEARCHES[:2], ids=str)
def test_a_model_that_cannot_predict_a_segment_has_no_say_in_it(
    search, tokenizer, fusion, foreign_model
):
    recordings = [[LONG_SPEECH, SPEECH]]
    (fitting,) = transcripts(tokenizer, recordings, fusion, **search)
    assert fitting == f"{OPENING} {MENDED} {MENDED}"
    foreign = FusionProcessor(foreign_model, tokenizer)
    (unfitting,) = transcripts(tokenizer, recordings, foreign, **search)
    assert unfitting.startswith(f"{OPENING} {MISHEARD}")


def test_a_model_of_another_domain_is_switched_off_until_it_fits_again(tokenizer, foreign_model):
    foreign = FusionProcessor(foreign_model, tokenizer)
    assert transcripts(tokenizer, [[SPEECH]], foreign) == [MENDED]
    transcripts(tokenizer, [[LONG_SPEECH]] * 3, foreign)
    assert transcripts(tokenizer, [[SPEECH]], foreign) == [MISHEARD]
    transcripts(tokenizer, [[SPEECH]] * 30, foreign)
    assert transcripts(tokenizer, [[SPEECH]], foreign) == [MENDED]
