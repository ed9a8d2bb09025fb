"""Train language models fast, with noise-contrastive estimation."""

__version__ = "0.1.0"
