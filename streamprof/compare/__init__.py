"""Functions of snapshots: differences, budgets, the ranks of a job and the runs of a sweep."""
