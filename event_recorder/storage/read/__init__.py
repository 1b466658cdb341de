"""What `storage.reader` is made of."""
