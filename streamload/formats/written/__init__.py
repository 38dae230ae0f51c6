"""What `Writer` stores beside and inside its shards, and how that is read back."""
