"""Suggests how to finish a word that is partly typed, as a keyboard does.

Unlike in `next_words`, a word here ends at punctuation as well as at a space, and only real words
are offered. Start with `completer`.

    completer    from the text so far to the suggestions
    characters   what counts as a word
    forms        the letter cases in which the corpus may have what was typed
    token_texts  the text of each token, and the tokens that begin with some text
    subwords     the search for whole words, if the model's tokens are subwords
    lexicon      which sequences of subwords are real words, according to the n-gram counts
    unspaced     the rest of a token, in a script that is written without spaces
"""
