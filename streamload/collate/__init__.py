"""Plans to tensors, without I/O."""
