"""Using a language model one token at a time, where the text is not known in advance.

Start with `states`, on which everything but the next two is built.

    states           a state for each history, and the step from one state to the next
    sampling         random lines, for `generate`
    predictors       what follows those lines as they grow
    word_boundaries  where words begin and end, if the model's tokens are subwords
    word_scores      the probability of each whole word of a text, for surprisal by word
    search           a best-first search for the likeliest words that subwords can spell
    next_words       the likeliest words after a prefix, with exact probabilities
    completion/      suggestions for a word that is partly typed, as on a keyboard

In the searches, a cost is a negated natural log-probability, so the lowest is the likeliest.
"""
