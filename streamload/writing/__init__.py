"""Writes samples to shards."""
