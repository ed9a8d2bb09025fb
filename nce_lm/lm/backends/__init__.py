"""A backend computes the probabilities of a loaded model, given token ids.

base         the interface of all backends; start here
network      what the backends of a single model have in common
compiled     the C++ core, which serves wherever it can
pytorch      torch, for GPUs and the other networks
mixture      a weighted mean of other backends
kenlm        an ARPA or KenLM file, as a member of a mixture
choosing     makes the right backend for a model
log_z        chooses how a backend finds the softmax's normaliser, ln Z
calibration  measures how far off the quick ways of finding it are
"""
