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

FRAMES = 20  # In a segment.

# The kinds of sound that a segment may have. `make_script` says what Whisper makes of each.
KINDS = range(5)
SPEECH, SILENCE, LOOPING, RAMBLING, LONG_SPEECH = KINDS

MENDED = "our net sales rose"
MISHEARD = "our net sails rose"
OPENING = "we are glad to report that in this last quarter all across europe and asia"
FILLERS = ["".join(letters) for letters in product("bdfgk", "aeiou", "lmnprstv")]

END = "<|endoftext|>"
START = "<|startoftranscript|>"
PREVIOUS = "<|startofprev|>"
NO_TIMESTAMPS = "<|notimestamps|>"
CONTROLS = [END, START, PREVIOUS, NO_TIMESTAMPS]
TIMESTAMPS = CONTROLS = [
    "<|endoftext|>",
    "<|startoftranscript|>",
    "<|startofprev|>",
    "<|notimestamps|>",
]
TIMESTAMPS = [f"<|{0.02 * step:.2f}|>" for step in range(FRAMES // 2 + 1)]

GREEDY = {}
BEAMS = {"num_beams": 4}
CONDITIONED = {"num_beams": 4, "condition_on_prev_tokens": True}
# No transcript meets this threshold, so every segment is searched again, by sampling.
FALLBACK = {"num_beams": 4, "temperature": (0.0, 0.001), "compression_ratio_threshold": 0.0}


@pytest.fixture(scope="module")
def tokenizer():
    bpe = tokenizers.ByteLevelBPETokenizer(add_prefix_space=True)
    texts = [OPENING, MENDED, MISHEARD, "no", *FILLERS]
    bpe.train_from_iterator(texts, vocab_size=900, min_frequency=1, show_progress=False)
    bpe.add_special_tokens(CONTROLS)
    bpe.add_tokens(TIMESTAMPS)
    backend = tokenizers.Tokenizer.from_str(bpe.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END)


def train_model(phrases, tokenizer, folder):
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
    return train_model(phrases, tokenizer, tmp_path_factory.mktemp("domain"))


@pytest.fixture(scope="module")
def foreign_model(tokenizer, tmp_path_factory):
    """It knows "net sales" as well as the other model does, but not the words of the opening."""
    return train_model([MENDED, "sails rose"], tokenizer, tmp_path_factory.mktemp("foreign"))


@pytest.fixture
def fusion(model, tokenizer):
    return FusionProcessor(model, tokenizer)


def make_script(kind, tokenizer):
    """Return Whisper's logits for one kind of sound, as [last token, next token]."""
    vocabulary = tokenizer.get_vocab()
    logits = torch.full((len(tokenizer), len(tokenizer)), -20.0)
    logits[:, vocabulary[END]] = -10

    def token_id(word):
        is_special = word.startswith("<")
        return vocabulary[word if is_special else f"Ġ{word}"]  # Ġ stands for a space.

    def follows(first, second, logit=5.0):
        logits[token_id(first), token_id(second)] = logit

    text = f"{OPENING} {MISHEARD}" if kind == LONG_SPEECH else MISHEARD
    words = text.split()
    for first, second in pairwise([START, TIMESTAMPS[0], *words, TIMESTAMPS[-1], END]):
        follows(first, second)
    follows(NO_TIMESTAMPS, words[0])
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


def make_whisper(tokenizer, hears=KINDS):
    """Build a scripted Whisper. `hears` is what it takes each kind of sound for."""
    end, start, previous, no_timestamps = tokenizer.convert_tokens_to_ids(CONTROLS)
    special_ids = {
        "bos_token_id": end,
        "eos_token_id": end,
        "pad_token_id": end,
        "decoder_start_token_id": start,
    }
    sizes = {"d_model": 4, "num_mel_bins": 1, "max_source_positions": FRAMES // 2}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 1, f"{side}_ffn_dim": 4}
    config = transformers.WhisperConfig(vocab_size=len(tokenizer), **sizes, **special_ids)
    whisper = ScriptedWhisper(config).eval()
    whisper.scripts = torch.stack([make_script(kind, tokenizer) for kind in hears])

    def pass_on_the_kind(encoder, arguments, keywords, outputs):
        outputs.last_hidden_state[:] = keywords["input_features"][:, :, :1]

    whisper.get_encoder().register_forward_hook(pass_on_the_kind, with_kwargs=True)
    whisper.generation_config = transformers.GenerationConfig(
        no_timestamps_token_id=no_timestamps,
        prev_sot_token_id=previous,
        suppress_tokens=list(range(256)),  # The single bytes.
        max_length=100,
        **special_ids,
    )
    return whisper


def transcribe(tokenizer, recordings, *processors, **search):
    """Transcribe a batch of recordings, each of which is a list of its segments' kinds."""
    features = torch.zeros(len(recordings), 1, FRAMES * max(map(len, recordings)))
    mask = torch.zeros_like(features[:, 0])
    for row, kinds in enumerate(recordings):
        features[row, 0, : FRAMES * len(kinds)] = torch.tensor(kinds).repeat_interleave(FRAMES)
        mask[row, : FRAMES * len(kinds)] = 1
    search = {"return_timestamps": True, "logits_processor": list(processors), **search}
    ids = make_whisper(tokenizer).generate(features, attention_mask=mask, **search)
    transcripts = []
    for row in ids.tolist():
        text_tokens = [token for token in row if token < tokenizer.eos_token_id]
        transcripts.append(tokenizer.decode(text_tokens).strip())
    return transcripts


def expected_transcript(kinds):
    """Return a recording's transcript if the model mends its speech, but has no say in silence."""
    return " ".join(MISHEARD if kind == SILENCE else MENDED for kind in kinds)


@pytest.mark.parametrize("search", [GREEDY, BEAMS, CONDITIONED, FALLBACK], ids=str)
def test_each_segment_gets_its_own_verdict_on_silence(search, tokenizer, fusion):
    """The recordings start with the same tokens, and the batch shrinks as they end."""
    recordings = [[SILENCE], [SPEECH, SILENCE, SPEECH], [SPEECH, SPEECH], [SILENCE, SPEECH]]
    assert "sales" not in " ".join(transcribe(tokenizer, recordings, **search))
    expected = [expected_transcript(kinds) for kinds in recordings]
    assert transcribe(tokenizer, recordings, fusion, **search) == expected


def test_silence_is_recognised_without_timestamps(tokenizer, fusion):
    recordings = [[SPEECH], [SILENCE]]
    search = {"return_timestamps": False, "num_beams": 2}
    assert transcribe(tokenizer, recordings, fusion, **search) == [MENDED, MISHEARD]


@pytest.mark.parametrize("timestamps", [False, True])
@pytest.mark.parametrize("hears", [(SPEECH, SILENCE), (SILENCE, SPEECH), (LONG_SPEECH,) * 2])
def test_an_assistant_changes_no_verdict_whatever_it_hears(hears, timestamps, tokenizer, fusion):
    assistant = make_whisper(tokenizer, hears)
    assistant.generation_config.num_assistant_tokens = 2
    # Draft by the plain search, as a decoder-only assistant does. Whisper's own `generate` would
    # move the place at which transformers forces the first timestamp.
    assistant.generate = partial(transformers.GenerationMixin.generate, assistant)
    search = {"assistant_model": assistant, "return_timestamps": timestamps}
    recordings = [[SILENCE, SPEECH, SILENCE]] if timestamps else [[SILENCE], [SPEECH]]
    for kinds in recordings:
        assert transcribe(tokenizer, [kinds], fusion, **search) == [expected_transcript(kinds)]


def test_a_verdict_follows_its_recording_when_rows_leave_the_batch(tokenizer, fusion):
    start = tokenizer.convert_tokens_to_ids(NO_TIMESTAMPS)
    we, our, net = tokenizer.encode("we our net")
    guess = torch.zeros(1, len(tokenizer))
    certainty = guess.clone()
    certainty[0, our] = 20
    # The first recording is silence, and the second is speech.
    both_scores = torch.cat([guess, certainty])
    fusion(torch.tensor([[start], [start]]), both_scores)
    fusion(torch.tensor([[start, we], [start, our]]), both_scores)
    # Each now goes on alone, with the other's scores. Only the speech is changed.
    assert not fusion(torch.tensor([[start, our, net]]), guess).equal(guess)
    assert fusion(torch.tensor([[start, we, net]]), certainty).equal(certainty)


@pytest.mark.parametrize("search", [GREEDY, BEAMS, CONDITIONED], ids=str)
def test_a_loop_that_the_model_leads_whisper_into_is_ended(search, tokenizer, fusion):
    (transcript,) = transcribe(tokenizer, [[LOOPING, SPEECH]], fusion, **search)
    assert transcript.endswith(MENDED)
    assert transcript.count("no") <= 10


@pytest.mark.parametrize("search", [GREEDY, BEAMS], ids=str)
def test_a_loop_that_varies_its_words_is_ended_too(search, tokenizer, fusion):
    (transcript,) = transcribe(tokenizer, [[RAMBLING, SPEECH]], fusion, **search)
    assert transcript.endswith(MENDED)
    assert len(transcript.split()) <= 40


def test_commas_do_not_hide_a_loop(tokenizer, fusion):
    start, comma, no = tokenizer.convert_tokens_to_ids([START, ",", "Ġno"])
    row = [start, no, comma, no, no, no, comma, no, no, no, no, comma]
    scores = torch.zeros(1, len(tokenizer))
    assert fusion(torch.tensor([row]), scores)[0, no] <= -8


@pytest.mark.parametrize("search", [GREEDY, BEAMS], ids=str)
def test_a_model_that_cannot_predict_a_segment_has_no_say_in_it(
    search, tokenizer, fusion, foreign_model
):
    recordings = [[LONG_SPEECH, SPEECH]]
    (transcript,) = transcribe(tokenizer, recordings, fusion, **search)
    assert transcript == f"{OPENING} {MENDED} {MENDED}"
    foreign_fusion = FusionProcessor(foreign_model, tokenizer)
    (foreign_transcript,) = transcribe(tokenizer, recordings, foreign_fusion, **search)
    assert foreign_transcript.startswith(f"{OPENING} {MISHEARD}")


def test_a_model_of_another_domain_is_switched_off_until_it_fits_again(tokenizer, foreign_model):
    foreign_fusion = FusionProcessor(foreign_model, tokenizer)
    assert transcribe(tokenizer, [[SPEECH]], foreign_fusion) == [MENDED]
    transcribe(tokenizer, [[LONG_SPEECH]] * 3, foreign_fusion)
    assert transcribe(tokenizer, [[SPEECH]], foreign_fusion) == [MISHEARD]
    for _ in range(10):
        transcribe(tokenizer, [[SPEECH]], foreign_fusion)
    assert transcribe(tokenizer, [[SPEECH]], foreign_fusion) == [MENDED]
