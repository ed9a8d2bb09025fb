"""Programs that each run in a process of their own, so that its memory is theirs alone.

They are run by their paths, and import nothing from `benchmarks`, which would load torch.
"""
