"""Pools to plans, one sampler a file, without I/O."""
