"""The plan for a budget, the step, and the loop."""
