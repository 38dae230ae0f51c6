"""Adapters for trainers, on the public interface alone."""
