"""Says where the package keeps files between commands."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Return $NCE_LM_CACHE, or else nce-lm's folder in the user's cache. It may not exist yet."""
    if chosen := os.environ.get("NCE_LM_CACHE"):
        return Path(chosen)
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(user_cache) / "nce-lm"
