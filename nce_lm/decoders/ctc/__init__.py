"""Stand-ins for the KenLM classes of two libraries that decode CTC recognisers by beam search.

The first two modules are independent of each other, and both use the third.

    pyctcdecode_lm  for pyctcdecode
    flashlight_lm   for flashlight-text, and so for torchaudio
    letter_case     a model that reads the decoder's words in its corpus's letter case
"""
