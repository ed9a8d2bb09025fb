"""Text embeddings: a text's vector is the sum of its tokens' rows in a table, scaled to length 1.

Word vectors and classifiers both build on this. `vectors/text_training/` learns the tables.

    table.py        `TextEmbeddings`, a tokenizer with its table. Start here
    encoders.py     turns texts into their tokens' rows, for any `tokenizer.json`
    bags.py         sums groups of a table's rows
"""
