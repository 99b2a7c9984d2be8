"""CSV and Parquet flow tables: readers, writers and dialects."""
