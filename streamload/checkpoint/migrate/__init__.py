"""Turns a state of version 1 or 2, which tells how to replay its loader, into what each rank has left.

It is frozen: its sizes and orders are those that such states were saved under, and must follow no later change.
"""

from streamload.checkpoint.migrate.decoding import identity_of
from streamload.checkpoint.migrate.migration import migrate

__all__ = ["identity_of", "migrate"]
