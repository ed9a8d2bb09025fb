"""Counts of n-grams, and the back-off models that are made from them. Nothing here needs torch.

Every language model with counts uses these files. Start with the first two.

    counts.py      `Matches`, the result of a look-up, and `Ngrams`, a list of n-grams
    trie.py        `Trie`, which stores the counts
    hash_index.py  a copy of them that is larger, and quicker to search
    counting.py    counts a corpus
    merging.py     merges the counts of two corpora
    pruning.py     removes n-grams, to save space or to hide rare text
    leave_out.py   takes a record back out of the counts, to score the model's own corpus
    migrations.py  converts the counts of stored format 4

Only the export of an ARPA file uses these.

    indexing.py       numbers a set of n-grams in memory
    backoff.py        a back-off model over such a set
    kneser_ney.py     discounts the counts
    blending.py       turns them into a back-off model, with the network's help
    blend_fitting.py  finds how much of that help suits the held-out text
    arpa.py           writes the model as text

Throughout, *level* k holds the n-grams of k + 1 words. An n-gram's *context* is all but its last
word, its *suffix* is all but its first, and a context's *successors* are the words that follow it.
One id, `end_id`, means <s> at the start of an n-gram and </s> at its end.
"""
