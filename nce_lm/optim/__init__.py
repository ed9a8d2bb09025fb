"""Dense and row-sparse updates, and the schedule."""
