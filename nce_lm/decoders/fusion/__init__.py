"""Shallow fusion: a language model's opinion is added to a decoder's scores at every step.

"The decoder" is the network that `transformers` generates with, such as Whisper, and "the model" is
ours. They share a tokenizer, but number its tokens differently: a `token` here is the decoder's id.
A segment is one input of the decoder's batch, which for Whisper is up to 30 seconds of a recording.
docs/speech.md describes the effects. Start with `processor`.

    processor  `FusionProcessor`, and the formula by which it changes the scores
    token_map  from the decoder's tokens to the model's
    histories  the model's state after a hypothesis's tokens
    tracking   which hypothesis and which segment each row of the scores belongs to
    trust      how much the model counts for: nothing in silence, and less if it predicts badly
    loops      penalties for saying the same things over and over
"""
