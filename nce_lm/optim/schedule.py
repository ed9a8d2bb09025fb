WARM_UP = 0.02
DECAY = 0.6


def rate_factor(progress: float) -> float:
    """The share of the peak rate when `progress` of the budget, from 0 to 1, is spent."""
    return max(0.0, min(0.05 + progress / WARM_UP, 1.0, (1 - progress) / DECAY))
