"""Exports a language model as a `.ncelm` file: the best one that fits into a given size.

Two things can be made smaller. Rare words' vectors get fewer bits, and the least useful n-grams are
pruned. *Packing* a model is choosing how far to go with each, and refitting what that upsets.

    exporting.py   redacts, packs, evaluates and writes the model; start here
    packer.py      divides a single model's bytes between its vectors and its n-grams
    shrinking.py   makes vectors, or n-grams, that take a given number of bytes
    mixture.py     divides a mixture's bytes among its members
    contents.py    a packed model with the contents of its file
"""
