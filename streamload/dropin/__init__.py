"""`DataLoader`: torch's own loader and workers, with our transfer, `async for`, states and stats."""
