"""What happens to a source's blocks before the sampler sees them: maps, filters, windows, typing and casting."""
