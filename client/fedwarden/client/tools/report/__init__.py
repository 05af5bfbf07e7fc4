"""One self-contained HTML page on a run, from one kit."""
