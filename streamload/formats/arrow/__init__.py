"""Arrow IPC files and streams, and Arrow's arrays as columns."""
