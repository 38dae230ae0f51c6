"""Runs a pass: which batch comes at each step, making it in worker threads, and handing it to the caller."""
