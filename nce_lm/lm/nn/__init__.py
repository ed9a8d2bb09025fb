"""The mathematics in plain torch, on any device: the reference for every kernel."""
