"""The late steps: `decode`, and maps and filters with `late=True`, which run on the rows of each planned batch."""
