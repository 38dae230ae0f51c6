"""Where rows come from, and in which order and share a rank reads them."""
