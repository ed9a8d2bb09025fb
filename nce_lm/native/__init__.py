"""The scorer for a CPU, as machine code that needs neither torch nor numba to run."""
