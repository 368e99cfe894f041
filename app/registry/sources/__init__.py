"""Where an adapter's files come from: a folder, a bucket, the hub or an upload."""
