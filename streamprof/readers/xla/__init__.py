"""XLA: compiled modules, dump folders and profiler captures."""
