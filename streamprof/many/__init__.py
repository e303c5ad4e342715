"""`ranks` and `runs`: finding many traces, and replaying them in parallel."""
