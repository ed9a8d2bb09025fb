"""Run folders: what training leaves, and all that using a model needs."""
