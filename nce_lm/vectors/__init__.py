"""Word vectors: training them, reading and writing their files, and using them.

Start with `word_vectors.py`. It has `WordVectors`, the words and the matrix that all else works on.

    loading.py          opens them, from a stored model or from another tool's file
    export.py           writes them for other tools
    formats/            the files of word2vec, GloVe and fastText
    queries.py          finds the nearest words to a word, or to a sum of words
    sentences.py        embeds sentences
    evaluation.py       measures them on the sets that `evaluation_sets.py` reads
    training/           trains them by skip-gram or CBOW
    weights.py          names a run's weights, and turns them into finished vectors
    subwords.py         character n-grams, which give any word a vector
    bags.py             sums and averages groups of a table's rows

Only training on a GPU needs torch.
"""
