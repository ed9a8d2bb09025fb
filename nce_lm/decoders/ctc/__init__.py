"""Stand-ins for the KenLM classes of two libraries that decode CTC recognisers by beam search.

pyctcdecode_lm  for pyctcdecode
flashlight_lm   for flashlight-text, and so for torchaudio
letter_case     what both share: a model that reads the decoder's words in its own letter case
"""
