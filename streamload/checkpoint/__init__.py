"""Saved states: their format, and how a pass goes on from one."""
