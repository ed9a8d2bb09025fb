"""Word vectors: training them, reading and writing their files, and using them.

Start with `word_vectors.py`. It has `WordVectors`, the words and the matrix that all else works on.

    loading.py          opens them, from a stored model or from another tool's file
    export.py           writes them for other tools
    formats/            the files of word2vec, GloVe, fastText and model2vec
    queries.py          finds the nearest words to a word, or to a sum of words
    word_embedder.py    embeds texts with them
    as_embeddings.py    turns them into text embeddings that have a tokenizer.json
    evaluation.py       measures them on the sets that `evaluation_sets.py` reads
    training/           trains them by skip-gram or CBOW
    text_training/      trains tables for embedding texts: from a teacher, pairs or spans
    weights.py          names a run's weights, and turns them into finished vectors
    subwords.py         character n-grams, which give any word a vector

Only a teacher, and training on a GPU, need torch.
"""
