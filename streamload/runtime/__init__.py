"""The pipeline, its loop thread, and the hand-over to the caller."""
