"""Carries a checkpoint over to a loader with other data or arguments, for `load_state_dict(strict=False)`."""

from streamload.checkpoint.adapt.adaptation import adapt

__all__ = ["adapt"]
