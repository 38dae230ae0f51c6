"""What a rank has left of an epoch, how that is shared out, and how it becomes pools and plans."""
