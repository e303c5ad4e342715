"""Any input as a tensor table: a Parquet file with a row for each lifetime."""
