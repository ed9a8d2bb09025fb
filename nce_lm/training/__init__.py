"""From a job to a finished run: its start, its plan, its steps and its loop."""
