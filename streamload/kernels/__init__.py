"""The inner loops: a small C extension, and numpy versions that give the same results without it."""
