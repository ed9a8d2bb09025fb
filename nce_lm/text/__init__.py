"""Turns clean text into token ids, for training and for scoring.

Start with `tokenizers.py` and `vocabulary.py`, which every model holds. Then read `preparation.py`,
which goes from a user's files to a corpus that is ready to train on.

From text to tokens:
    tokenizers.py          the base class, and the tokenizers that follow a rule
    subwords.py            the subword tokenizer, over `bpe.py` and `subword_libraries.py`
    factory.py             makes the tokenizer that the settings name
    definitions.py         reads, downloads or learns its definition
    auto_tokenizer.py      chooses one by looking at the text
    phrases.py             finds collocations, such as new_york

From tokens to ids:
    vocabulary.py          the known words and their counts
    word_lists.py          reads a user's list of words
    spelling.py            the probability of an unknown word's spelling
    file_encoder.py        encodes a whole corpus into a file, in parallel
    encoded_text.py        the result of that
    token_encoder.py       encodes text that is in RAM, for scoring
    coverage.py            warns when many words are unknown

Preparing a corpus:
    preparation.py         finds the corpus in the corpus cache, or has it built
    recipe.py              the settings that decide the result
    building.py            the steps that build it
    word_counter.py        counts its words before there is a vocabulary
    corpus.py              the result, and the files that store it
    cache.py               the corpus cache
    repeats/               drops copies of lines
    secrets/               replaces keys and passwords
"""
