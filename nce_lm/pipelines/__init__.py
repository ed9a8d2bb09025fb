"""Records in, answers out: score, filter and rescore. They import torch only to load a model."""
