"""Where rows come from: the order of a source's blocks in an epoch, and each rank's share of them."""
