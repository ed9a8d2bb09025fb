"""`nce-lm rescore` scores the n-best lists of a *decoder*: a speech recogniser or a translator.

A list has several *hypotheses* for each *utterance*. Given only the list, `add_scores` writes each
hypothesis's log-probability as it arrives. Given more, `rerank` chooses each utterance's best by

    total = decoder's score + Σ weight * model's log-probability + word bonus * length

and, if there are references, first fits the weights and the bonus to give the fewest errors.

    scoring.py       scores the hypotheses, and has `add_scores`
    reranking.py     has `rerank`, which calls all the rest. Start here
    formats.py       parses and writes the lines of Kaldi's and Moses's lists
    hypotheses.py    holds a whole scored list in memory
    letter_case.py   scores a list in the letter case that the model knows
    keyed_files.py   reads the decoder's scores and the references, and matches them to the list
    error_counts.py  counts each hypothesis's errors
    tuning.py        chooses by the total, and fits its weights
"""
