"""The programs that nce-lm is compared with. None has to be installed for its module to import.

    kenlm.py          KenLM's n-gram models, the main peer
    ccnet.py          sentencepiece and then KenLM, for raw text
    fasttext.py       fastText's classifiers
    gigatoken.py      a very fast tokenizer
    output_layers.py  other output layers on nce-lm's network
    pytorch_nce.py    Pytorch-NCE's recipe for the Penn Treebank
    whisper.py        the recogniser that models are fused with, and fusion with KenLM

The peers for word vectors are in `benchmarks/word_vectors.py`.
"""
