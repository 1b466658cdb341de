"""What `storage.writer` is made of: journals become Parquet here."""
