"""Blocks to blocks: maps, filters and windows."""
