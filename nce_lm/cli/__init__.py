"""Options, progress and tables: a thin layer that imports torch only when a command needs it."""
