"""Options, progress and tables: a thin layer that imports torch only when a command needs it."""

import os

# Or after each product, numpy's threads would spin on our cores for a tenth of a second.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
