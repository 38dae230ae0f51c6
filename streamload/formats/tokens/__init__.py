"""Files of raw tokens or arrays."""
