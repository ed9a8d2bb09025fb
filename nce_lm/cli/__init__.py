"""Options, progress and tables. The only place that imports typer and rich."""
