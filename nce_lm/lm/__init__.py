"""The language model: a network that is trained by NCE, mixed with n-gram counts by a gate.

To follow the scoring of a line, read `model`, `loading`, `scoring/scorer` and `backends/compiled`.
Each part imports only from those above it here.

    ngrams/      counting n-grams, and the trie that stores them
    nn/          the model in torch, which is the reference for the core
    model        a loaded model, as plain data
    loading      from a run folder or an exported file to such a model
    backends/    what computes a model's probabilities: the core, or torch
    scoring/     the scores of whole records, and perplexity
    decoding/    one token at a time: states, sampling and completion
    fitting/     what is fitted after training: the gate's correction, the ln Z head, a mixture
    export/      one small file, or an ARPA file
    training/    from a corpus to a run folder
"""
