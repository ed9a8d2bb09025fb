"""Reads and writes other tools' files of word vectors.

`word2vec.py` has the formats that are a plain list of words and vectors: word2vec's text and binary
files, GloVe's, and fastText's `.vec`. `fasttext.py` has fastText's `.bin`, with its n-grams.
`static_models.py` has the folders of model2vec and sentence-transformers.
"""

from collections.abc import Callable

# Returns the text of a word in a file, or None to leave the word out.
WordDecoder = Callable[[bytes], str | None]
