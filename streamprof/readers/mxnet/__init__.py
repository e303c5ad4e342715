"""MXNet: memory-plan and storage-type logs, and traces from `mx.profiler`."""
