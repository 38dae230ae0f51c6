"""Finds the shards, and their formats, among the files that a path stands for."""
