"""Keeps secrets out of a model, by replacing them in the text before anything is learnt from it.

A network learns by heart a random string that it has seen once, and so do subwords and counts to
some degree. So each random string or passphrase that only one line has is overwritten with a
made-up one. The model then learns that such strings occur, and nothing of which ones did.
"""
