"""MegEngine's profiler files: the timeline, the memory-flow SVG and the graph profile."""
