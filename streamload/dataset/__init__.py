"""Data sets: immutable recipes that say where rows come from and what is done to them."""
