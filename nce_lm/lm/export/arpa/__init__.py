"""Exports a language model as an ARPA file, which Kaldi, KenLM and most decoders read.

An ARPA file holds a back-off n-gram model, and has no place for a network. So the export starts
from Kneser-Ney on the model's counts, and lets the network improve its probabilities and its choice
of bigrams. `lm/ngrams` has the arithmetic of back-off models.

Its terms are used here too. *Level* k of a model holds the n-grams of k + 1 words. An array of
n-grams has one in each column. A context's *leftover* is the probability that it gives by back-off.

    exporting.py    the steps of the export; start here
    limits.py       refuses the orders and the models that cannot be exported
    conversion.py   turns a model or a mixture into a back-off model
    teacher.py      asks the network for the probabilities of n-grams, and for new bigrams
    sampling.py     gives counts to a model that has none, from text that its network writes
    ranking.py      keeps a back-off model's most useful n-grams
    writing.py      writes as many of them as fit into a size
    nemo.py         spells the tokens as NeMo's decoders need them
"""
