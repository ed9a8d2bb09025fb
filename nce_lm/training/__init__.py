"""What every kind of run shares: its start, its budget, its loop and its checkpoints."""
