"""Keeps secrets out of a model, by replacing them in the text before anything is learnt from it.

A network learns by heart a random string that it has seen once, and so do subwords and counts to
some degree. So each random string or passphrase that only one line has is overwritten with a
made-up one. The model then learns that such strings occur, and nothing of which ones did.

Start with `replacing.py`, which goes through a corpus. It uses:

    strings.py       finds random strings, by the model of spelling in `characters.py`
    passphrases.py   finds runs of random words
    substitutes.py   makes up the replacements
    words.py         splits text into words, and knows which of them several lines have
    spans.py         arrays of ranges in a text, which all of those work with

A word is *known* here if several lines of a sample have it. That is unrelated to the vocabulary,
which does not exist yet.

*Evidence* is the number of bits by which a character is more surprising than its *allowance*, which
is about what it would cost if it were drawn at random. So positive evidence says that a string is
random, and negative evidence says that it is spelt as the corpus's words are.
"""
