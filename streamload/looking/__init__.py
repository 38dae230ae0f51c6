"""Looks at data: `show`, and the media that `inspect` and `verify` find in it."""
