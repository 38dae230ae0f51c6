"""Turns the bytes of a shard into columns. Each format has a package of its own."""
