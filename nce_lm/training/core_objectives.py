"""The sampled losses that the core can train with, and the numbers that it knows them by."""

# In the order of the enum `Objective` in `core/training/nce_loss.h`.
CORE_OBJECTIVES = ("ranking", "binary", "sampled-softmax", "negative")


def core_objective(name: str) -> int:
    """Return the core's number for one of the CORE_OBJECTIVES."""
    return CORE_OBJECTIVES.index(name)
