"""Names to bytes: local files, HTTP, cloud stores and the cache."""
