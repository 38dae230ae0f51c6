"""Pinned buffers and the device."""
