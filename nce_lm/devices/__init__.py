"""Where work runs: cores, accelerators and ranks."""
