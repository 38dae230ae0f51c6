"""The threads, tasks and processes on which a pass runs."""
