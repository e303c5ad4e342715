"""Questions to the tensor table, answered by DuckDB."""
