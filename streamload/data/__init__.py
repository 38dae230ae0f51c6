"""Rows in memory: blocks, their columns and their dtypes."""
