"""An epoch as pools: their order, ranks, and the position that replays them."""
