"""One rank's way through an epoch: its stream of rows, cut into pools and planned by the sampler."""
