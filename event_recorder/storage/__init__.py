"""A recording on disk: journals while they are written, Parquet parts afterwards, and a manifest per process."""
