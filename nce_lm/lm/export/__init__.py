"""Writes a language model as one file that can be handed on.

There are two kinds of file. Start with the `exporting.py` of either.

    ncelm/         the whole model, quantised and perhaps pruned, which nce-lm itself loads
    arpa/          a back-off n-gram model that imitates it, for other tools

Both use these modules.

    options.py     what the user can ask for
    redaction.py   drops the words and n-grams that could give a line of the corpus away
    judging.py     the held-out text that an export is tuned on and judged by
    members.py     the single models that an export is made from
"""
