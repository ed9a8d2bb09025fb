"""The language model: a network that is trained by NCE, mixed with n-gram counts.

The network's softmax and some distributions that come from the counts are the *components*. A small
second network, the *gate*, weighs them for each token. The softmax's normaliser Z is a sum over the
whole vocabulary, so a model also has an *ln Z head*: a small layer that estimates ln Z quickly.
A *mixture* is something else: a weighted mean of whole models, which are its *members*.

To follow the scoring of a line, read `model.py`, `loading.py`, `scoring/scorer.py` and
`backends/compiled.py`. Each of these imports only from those above it:

    ngrams/          counting n-grams, and the trie that stores them
    nn/              the model in torch, with its formulas; the reference for the C++ core
    model.py         a loaded model, as plain data
    kenlm_file.py    loads an ARPA or KenLM file, as a member of a mixture
    migrations.py    reads what earlier releases stored
    loading.py       from a run folder or an exported file to a loaded model
    saving.py        from a loaded model back to its files
    backends/        what computes a model's probabilities: the core, or torch
    scoring/         the scores of whole records, and perplexity
    decoding/        one token at a time: states, sampling and completion
    fitting/         what is fitted after training: the gate's correction and the ln Z head
    mixing/          from several models to a stored mixture
    export/          one small file, or an ARPA file
    training/        from a corpus to a run folder
"""
